"""Which of an engine's values is which point of the reference. No name of the engine's plays a part.

A value is a point if it equals it. A wrong value cannot be found that way, but it gives itself away: the engine's next
value is what the reference's next module makes of it. A point that is found in neither way is unseen, which is no
fault, since a fused kernel keeps its inner steps to itself. Only where the next value that is seen is wrong are the
unseen ones in front of it looked for again, as the nearest that there is.

A linear layer's wrong output may be too small to spoil the next value. So a product of its input that comes near it is
taken for it at once. That is a guess, since an engine may move a factor elsewhere, and the next value has to agree.
"""

from __future__ import annotations

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import islice

import torch

from numdrift.workers.locating.matching import (
    Match,
    closest,
    equal_among,
    in_usual_layouts,
    match_of,
    token_errors,
    usual_layouts,
)
from numdrift.workers.locating.points import Point
from numdrift.workers.locating.record import Record, Value
from numdrift.workers.tracing.recorder import FROM_TOKENS, IS_LOOKUP, IS_PRODUCT, IS_VIEW

LAYERS_AHEAD = 2.5  # that are searched
AFTER_A_READ = 16  # values, among which a module's output lies
RELATED = 0.5  # a relative error; unrelated values have about 1.4
MISSES = 2  # layers, after which a point that was never seen is no longer looked for
PADDED_VOCABULARY = 1024
HANDS_ON = re.compile(r"cat|clone|contiguous|reshape|(_to_copy|to)|.*empty.*|.+gather.*|gather_")

Reader = Callable[[torch.Tensor], torch.Tensor]  # a module of the reference, for rows


class Lane:
    def __init__(self, record: Record, values: list[Value], blocks: int, tolerance: float, layouts: dict) -> None:
        self.record, self.values, self.tolerance, self.layouts = record, values, tolerance, layouts
        self.span = int(LAYERS_AHEAD * len(values) / max(blocks, 1)) + 4 * AFTER_A_READ
        self.order = {value: number for number, value in enumerate(values)}
        self.matches: dict[Point, Match] = {}
        self.doubted: dict[Point, Value | None] = {}  # with the wrong value behind it, if that was found
        self.guessed: set[Point] = set()
        self.guesses = True
        self.logit_factor = 1.0  # between the head and what reads the logits
        self.left_out: set[str] = set()  # points, by name
        self.start = self.reached = 0
        self._sites: dict[str, set[tuple]] = defaultdict(set)
        self._misses: Counter = Counter()

    def again(self, doubted: dict[Point, Value | None]) -> None:
        self.matches, self.guessed, self.doubted, self.start, self.reached = {}, set(), doubted, 0, 0

    @property
    def window(self) -> list[Value]:
        return self.values[self.start : self.reached + self.span]

    def find(self, point: Point, wanted: torch.Tensor, readers: list[Reader]) -> None:
        if not wanted[self.values[self.reached].positions].isfinite().all():  # the engine's values are broken already
            return
        if point.name in self.left_out:
            return
        if point in self.doubted:
            match = self._read_by(point, wanted, readers) if point.feeds_a_linear else None
            match = match or self._equal(point, wanted)
            if match and point.is_stream:
                match = self._changed_since(match, self._read_by(point, wanted, readers), self.doubted[point])
            match = match or self._read_by(point, wanted, readers) or self._nearest(point, wanted)
        else:
            match = self._equal(point, wanted) or self._read_by(point, wanted, readers)
            if match is None and self.guesses and (match := self._near_product(point, wanted)):
                self.guessed.add(point)
        if point.kind == "head":
            match = self._logits(point, wanted, match)
        if match is None:
            self._misses[point.name] += 1
            return
        self.matches[point] = match
        self.reached = max(self.reached, self.order[match.value])
        if point.is_stream:
            self.start = self.order[match.value]

    def _equal(self, point: Point, wanted: torch.Tensor) -> Match | None:
        sites, known, window = self._sites[point.name], self.layouts[point.name, point.width], self.window
        usual = [value for value in window if value.site in sites]
        tried = (match_of(value, known[value.width], wanted) for value in usual if value.width in known)
        if match := closest(tried, self.tolerance):
            return match
        if not sites and self._misses[point.name] >= MISSES and not (point.is_stream or point in self.doubted):
            return None
        if match := equal_among(window, wanted, self.tolerance, known.items()):
            if match.value.site in sites and match.value.width in known:
                return None  # the same code gave another order of channels in another layer
            sites.add(match.value.site)
            known[match.value.width] = match.columns
        return match

    def _near_product(self, point: Point, wanted: torch.Tensor) -> Match | None:
        source = self.matches.get(point.source) if point.kind == "linear" and point.source else None
        if source is None:
            return None
        first = self.order[source.value]
        behind, nodes = self.values[first : first + 2 * AFTER_A_READ], self.record.ranks[0].nodes
        read = {own.nodes[0] for own in behind if own.site[0] == "input" and torch.equal(own.rows, source.value.rows)}
        products = (own for own in behind if own.flags & IS_PRODUCT and read.intersection(nodes[own.nodes[0]].parents))
        near = [own for own in in_usual_layouts(products, wanted) if own.typical < RELATED and self._is_free(own)]
        for match in sorted(near, key=lambda own: own.typical):
            gaps = match.rows.double() - wanted[match.value.positions]
            # The same gap for every token is a bias, which may be added later.
            if token_errors(match.rows - gaps.mean(0), wanted[match.value.positions]).max() > self.tolerance:
                return match
        return None

    def _changed_since(self, right: Match, read: Match | None, wrong: Value | None) -> Match:
        """The stream may be right at first, and be changed before the next norm reads it."""
        if not (read and wrong and self._follows(read.value, right.value)):
            return right
        # The stream goes on past the products. What a norm makes of it on the way, such as centring it, does not.
        rank = self.record.ranks[0]
        products = {own for own in range(read.value.nodes[0], wrong.nodes[0]) if rank.nodes[own].flags & IS_PRODUCT}
        is_carried_on = read.value.nodes[0] in rank.between(wrong.nodes[:1], products | {right.value.nodes[0]})
        return read if is_carried_on and not self._inside_a_norm(read.value)[0] else right

    def _logits(self, point: Point, wanted: torch.Tensor, match: Match | None) -> Match | None:
        """No module comes behind them. They may be right at first, and then be gathered or cut wrongly."""
        padded = range(point.width, point.width + PADDED_VOCABULARY)
        logits = [value for value in self.values[self.reached + 1 :] if value.width in padded]
        if match is None:
            return min(in_usual_layouts(logits, wanted), key=lambda own: own.typical, default=None)
        rank, made = self.record.ranks[0], match.value
        for value in (own for own in logits if own.site[0] == "input" and self._follows(own, made)):
            between = (rank.nodes[own] for own in rank.between(value.nodes[:1], {made.nodes[0]}))
            if all(own.flags & IS_VIEW or HANDS_ON.fullmatch(own.operation) for own in between):
                read = match_of(value, torch.arange(point.width), wanted)
                return read if read.worst > self.tolerance else match
            factors = value.rows[:, : point.width] / wanted[value.positions]
            if (factors / factors.median() - 1).abs().median() <= self.tolerance:  # such as a temperature
                self.logit_factor = float(factors.median())
        return match

    def _read_by(self, point: Point, wanted: torch.Tensor, readers: list[Reader]) -> Match | None:
        """The value of which the engine's next is what the reference's next module makes."""
        taken = {match.value.nodes[0] for match in self.matches.values()}
        window = [value for value in self.window if point.width in (value.width, value.width * value.ranks)]
        if not point.is_stream:
            window = [value for value in window if value.site[0] == "input"]
        found: list[tuple[Value, Match]] = []
        for value in window if readers else ():
            if found and self.order[value] >= self.order[found[0][1].value]:
                break
            behind = [own for own in islice(self._made_from(value), AFTER_A_READ) if own.nodes[0] not in taken]
            if point.is_stream:  # an earlier norm may have the same weights
                behind = [own for own in behind if self.order[own] > self.reached]
            rows = value.rows[:, : point.width].to(wanted)
            # Any norm makes zeros of zeros, so they would pass for the stream.
            for read in readers if rows.isfinite().all() and (rows.any(1).all() or not point.is_stream) else ():
                with contextlib.suppress(TypeError, RuntimeError):  # the module takes more than this
                    output = read(rows)
                    expected = output.new_full((len(wanted), output.shape[1]), torch.nan)
                    expected[value.positions] = output
                    if made := equal_among(behind, expected, self.tolerance):
                        found.append((value, made))
                        break
        if not found:
            return self._broken(point, wanted, window) if readers else None
        value = min(found, key=lambda own: self._inside_a_norm(own[0]))[0] if point.is_stream else found[0][0]
        match = match_of(value, torch.arange(point.width), wanted)
        if point.is_stream and not self._is_free(match):  # a module in front of the sum may have the reader's weights
            later = in_usual_layouts(islice(self._made_from(value), AFTER_A_READ), wanted)
            nearer = (own for own in later if own.typical < min(RELATED, match.typical / 2) and self._is_free(own))
            return min(nearer, key=lambda own: own.typical, default=match)
        return match

    def _follows(self, later: Value, earlier: Value) -> bool:
        return later in self._made_from(earlier, self.order[later] + 1)

    def _original(self, value: Value) -> Value:
        """Of a copy."""
        return next(own for own in self.values if own.stored_as == value.stored_as)

    def _made_from(self, value: Value, end: int | None = None) -> Iterator[Value]:
        """In order, up to `end` or to that of the window."""
        nodes, reached, done = self.record.ranks[0].nodes, {value.nodes[0]}, value.nodes[0]
        for later in self.values[self.order[value] + 1 : end or self.reached + self.span]:
            reached.update(own for own in range(done + 1, later.nodes[0] + 1) if reached & {*nodes[own].parents})
            if (done := later.nodes[0]) in reached and done != value.nodes[0]:
                yield later

    def _inside_a_norm(self, value: Value) -> tuple:
        """A norm makes the same of its input, centred or scaled. This sorts the input itself first."""
        is_scaled = bool(((value.rows.double().square().mean(1) - 1).abs() < 0.05).all())
        return is_scaled, len(value.site[1]), value.site[0] == "_to_copy", -self.order[value]

    def _broken(self, point: Point, wanted: torch.Tensor, window: list[Value]) -> Match | None:
        fresh = (value for value in window if self.order[value] > self.reached and value.flags & FROM_TOKENS)
        value = next((value for value in fresh if not value.rows.isfinite().all()), None)
        return match_of(value, torch.arange(point.width), wanted) if value else None

    def _nearest(self, point: Point, wanted: torch.Tensor) -> Match | None:
        if point.stage.endswith("post_norm") and (wrong := self.doubted[point]):  # it is what the sum has read
            read = self.record.ranks[0].nodes[wrong.nodes[0]].parents
            terms = in_usual_layouts((value for value in self.window if value.nodes[0] in read), wanted)
            return next(filter(self._is_free, terms), None)
        sums_up = point.feeds_a_linear or point.ends_a_part or point.is_stream or point.stage == "final_norm"
        if not (sums_up or point.kind in ("linear", "table")):
            return None
        wrong, window = self.doubted[point], self.window
        if wrong is not None:
            stops = {match.value.nodes[0] for own, match in self.matches.items() if own.is_stream}
            between = set(self.record.ranks[0].between(wrong.nodes[:1], stops))
            window = [value for value in window if value.nodes[0] in between]
            if not (point.is_stream or point.feeds_a_linear):  # neither the wrong value, nor that in another dtype
                window = [value for value in window if not torch.equal(value.rows.double(), wrong.rows.double())]
        matches = [match for match in in_usual_layouts(window, wanted) if self._is_free(match)]
        best = min(matches, key=lambda match: match.typical, default=None)
        if best is not None and best.typical < RELATED:
            return best
        if point.kind in ("linear", "table"):  # with other weights it is unrelated, but it is still the next product
            flag = IS_PRODUCT if point.kind == "linear" else IS_LOOKUP
            source = self.matches.get(point.source) if point.source else None
            known = self.layouts[point.name, point.width]
            for value in window if source or flag == IS_LOOKUP else ():
                if value.flags & flag and (source is None or self._follows(value, self._original(source.value))):
                    layouts = [known[value.width]] if value.width in known else usual_layouts(value, point.width)
                    options = (match_of(value, columns, wanted) for columns in layouts)
                    if match := next(filter(self._is_free, options), None):
                        return match
        fresh = [own for own in matches if own.value.width == point.width and self.order[own.value] > self.reached]
        return fresh[-1] if fresh and point.ends_a_part and wrong is not None else None

    def _is_free(self, match: Match) -> bool:
        """Whether no other point has these numbers."""
        others = (own for own in self.matches.values() if own.value.stored_as == match.value.stored_as)
        return not any(torch.isin(match.columns, own.columns).any() for own in others)


class Alignment:
    def __init__(self, record: Record, points: list[Point], tolerance: float) -> None:
        self.record, self.points, self.tolerance = record, [own for own in points if not own.is_shared], tolerance
        layouts: dict[tuple, dict[int, torch.Tensor]] = defaultdict(dict)
        blocks = max(point.block for point in points)
        self.lanes = [Lane(record, values, blocks, tolerance, layouts) for values in record.lanes]

    def find(self, point: Point, wanted: torch.Tensor, readers: list[Reader]) -> None:
        for lane in self.lanes:
            lane.find(point, wanted, readers)

    def has(self, point: Point) -> bool:
        return any(point in lane.matches for lane in self.lanes)

    def theirs(self, point: Point) -> tuple[torch.Tensor, torch.Tensor]:
        """The positions at which the point was seen, and the engine's values there."""
        matches = [lane.matches[point] for lane in self.lanes if point in lane.matches]
        return torch.cat([own.value.positions for own in matches]), torch.cat([own.rows.double() for own in matches])

    def unseen_before(self, lane: Lane, point: Point) -> list[Point]:
        """The points back to the last one that sums up all before it. That one comes first."""
        earlier = self.points[: self.points.index(point)]
        seen = [at for at, own in enumerate(earlier) if own in lane.matches and (own.is_stream or own.feeds_a_linear)]
        start = seen[-1] if seen else 0
        return [own for at, own in enumerate(earlier[start:]) if at == 0 or own not in lane.matches]

    def drop_moved(self, is_wrong: Callable[[Point], bool], is_mended: Callable[[Point], bool]) -> bool:
        """Prepares a search without the points whose difference a later step undoes, as when a factor is moved."""
        moved: set[str] = set()
        wrong: list[str] = []
        for point in self.points:
            if is_wrong(point) and is_mended(point):
                moved.update(wrong)
            wrong = [] if point.is_stream else [*wrong, point.name] if is_wrong(point) else wrong
        for lane in self.lanes if moved else ():
            lane.left_out |= moved
            lane.again({})
        return bool(moved)

    def drop_guesses(self, is_wrong: Callable[[Point, Match], bool]) -> bool:
        """Prepares a search without them, if the next value that sums up a guessed one does not agree with it."""

        def is_refuted(lane: Lane, guess: Point) -> bool:
            later = [own for own in self.points[self.points.index(guess) + 1 :] if own in lane.matches]
            sums = next((own for own in later if own.is_stream or own.feeds_a_linear), None)
            return sums is None or is_wrong(sums, lane.matches[sums])

        is_dropped = any(is_refuted(lane, guess) for lane in self.lanes for guess in lane.guessed)
        for lane in self.lanes if is_dropped else ():
            lane.guesses = False
            lane.again({})
        return is_dropped

    def doubt(self, is_wrong: Callable[[Point, Match], bool]) -> bool:
        """Prepares a second search if a wrong value has unseen ones in front of it, or if a lane was lost."""
        doubts: list[dict[Point, Value | None]] = [{} for _ in self.lanes]
        streams = [point for point in self.points if point.is_stream]
        for lane, doubted in zip(self.lanes, doubts):
            for point, match in lane.matches.items():
                before = self.unseen_before(lane, point) if is_wrong(point, match) else []
                if any(own not in lane.matches and own.is_in_every_engine for own in before):
                    doubted |= dict.fromkeys(before, match.value)
                if before and point in streams[1:] and point.kind != "norm":
                    doubted[streams[streams.index(point) - 1]] = match.value
            last = max((at for at, own in enumerate(self.points) if own in lane.matches), default=-1)
            is_broken = any(not match.rows.isfinite().all() for match in list(lane.matches.values())[-1:])
            if last < max(at for at, own in enumerate(self.points) if own.kind != "head") and not is_broken:
                lost = self.points[last + 1]
                doubted |= dict.fromkeys([*self.unseen_before(lane, lost), *self.points[last + 1 :]])
        if any(doubts):
            for lane, doubted in zip(self.lanes, doubts):
                lane.again(doubted)
        return any(doubts)
