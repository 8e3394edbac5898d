"""Figures of sampler runs."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

from numdrift.experiments.sampler_paths import SamplerRun
from numdrift.figures import style
from numdrift.figures.style import Chart, Engines, describe
from numdrift.protocol.sampling import LAYOUTS
from numdrift.records.public_names import public_model
from numdrift.records.sentences import Public, Sentence, say
from numdrift.records.wording import count, listing
from numdrift.samplers.findings import PathResult
from numdrift.samplers.grid import LAYOUTS_IN_WORDS, described
from numdrift.samplers.judging import JudgedTrial

# From best to worst: legend, colour, and a word for readers who cannot tell the colours apart.
CELLS = (
    ("not run on this path", "#ffffff", ""),
    ("keeps a valid set of tokens", style.BAND, "ok"),
    ("inconclusive", "#F0E442", "?"),
    ("raises an error", "#999999", "raises"),
    ("wrong in any memory layout", "#E69F00", "wrong"),
    ("wrong only in this memory layout", "#D55E00", "layout"),
)
VALID = 1
RANKS = {"exact": VALID, "ties": VALID, "edge": VALID, "unsure": 2, "raised": 3, "wrong": 4, "layout": 5}
MOST_CASES = 8


def _paths(runs: Sequence[SamplerRun]) -> list[PathResult]:
    return [path for run in runs for path in run.paths]


def _figure(runs: Sequence[SamplerRun], paths: list[PathResult], title: Sentence, height: float) -> Chart:
    shown = [run for run in runs if any(path.capture is run.capture for path in paths)]
    parts = [say("reference: the exact filter in float64"), *map(describe, shown)]
    if any(item.trial.case.kind == "real" for path in paths for item in path.judged):
        parts += [
            say("logits of {}", public_model(run.origin["logits_of"])) for run in shown if "logits_of" in run.origin
        ]
    footer, engines = [style.in_one_line(parts)], Engines(runs)
    for how in dict.fromkeys(path.record.how for path in paths if path.judged and path.record.how):
        names = [_name(path, engines) for path in paths if path.record.how == how]
        footer.append(say("{}: {}", Public(how).capitalize(), listing(names)))
    if missing := [_name(path, engines) for path in paths if not path.judged]:
        footer.append(say("Not run: {}", listing(missing)))
    return Chart(title, footer, height)


def _name(path: PathResult, engines: Engines) -> Sentence:
    engine, implementation = engines.name(path.spec), Public(path.record.name)
    return Public(f"{style.shortened(engine, 36)} / {style.shortened(implementation, 20)}")


def _matrix_lines(paths: list[PathResult]) -> dict[str, np.ndarray]:
    """A line for each of a few failing cases, as varied as possible, and one for each group of the others."""
    ranks: dict[str, np.ndarray] = {}
    layouts: dict[str, str] = {}
    for column, path in enumerate(paths):
        for item in path.judged:
            line = ranks.setdefault(name := described(item.trial.case), np.zeros(len(paths), int))
            line[column], layouts[name] = max(line[column], RANKS[item.state]), item.trial.case.layout
    failing = [name for name, line in ranks.items() if line.max() > VALID]
    kinds = {(ranks[name].tobytes(), layouts[name]): name for name in reversed(failing)}
    shown = list(dict.fromkeys([*reversed(kinds.values()), *failing]))[:MOST_CASES]
    lines = {name: ranks[name] for name in sorted(shown, key=lambda name: LAYOUTS.index(layouts[name]))}
    if more := [ranks[name] for name in failing if name not in shown]:
        lines[f"{count(len(more), 'more failing case')}, at their worst"] = np.max(more, 0)
    for layout in LAYOUTS:
        if passing := [line for name, line in ranks.items() if layouts[name] == layout and name not in failing]:
            noun = "other case" if failing else "case"
            lines[f"{count(len(passing), noun)} with logits {LAYOUTS_IN_WORDS[layout]}"] = np.max(passing, 0)
    return lines


@style.styled
def failing_cases(runs: Sequence[SamplerRun]) -> Chart | None:
    """The cases that some path gets wrong, with a column for each path."""
    paths = [path for path in _paths(runs) if path.judged]
    if not paths:
        return None
    engines = Engines(runs)
    total = count(len(paths), "top-k/top-p implementation")
    verdict = max((path.finding.verdict for path in paths), key=style.severity)
    title = say("No defect in {}", total)
    if verdict in ("defect", "inconclusive"):
        worst = [_name(path, engines) for path in paths if path.finding.verdict == verdict]
        title = say("{} in {} of {}: {}", style.opening(verdict), len(worst), total, listing(worst, 3))
    lines = _matrix_lines(paths)
    cells = np.array(list(lines.values()))
    figure = _figure(runs, _paths(runs), title, 1.9 + 0.36 * len(lines))
    axes = figure.subplots()
    colours = ListedColormap([colour for _, colour, _ in CELLS])
    axes.pcolormesh(cells, cmap=colours, vmin=-0.5, vmax=len(CELLS) - 0.5, edgecolors="white", linewidth=2)
    for (line, column), rank in np.ndenumerate(cells):
        axes.text(
            column + 0.5, line + 0.5, CELLS[rank][2], ha="center", va="center", size=8.5 if len(paths) < 10 else 6.5
        )
    axes.set_yticks(np.arange(len(lines)) + 0.5, [textwrap.fill(name, 58) for name in lines], size=8.5)
    axes.set_xticks(
        np.arange(len(paths)) + 0.5,
        [_name(path, engines) for path in paths],
        rotation=25,
        ha="right",
        rotation_mode="anchor",
        size=9,
    )
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    handles = [Patch(fc=CELLS[rank][1], ec=style.FAINT, label=CELLS[rank][0]) for rank in np.unique(cells)]
    axes.legend(handles=handles, loc="lower right", bbox_to_anchor=(1, 1), ncols=2, fontsize=9, borderaxespad=0.2)
    return figure


def _with_masks(paths: list[PathResult]) -> list[tuple[PathResult, JudgedTrial]]:
    return [(path, item) for path in paths for item in path.judged if item.trial.outcome.kept is not None]


def _worst_case(paths: list[PathResult]) -> tuple[PathResult, JudgedTrial] | None:
    def badness(entry: tuple[PathResult, JudgedTrial]) -> tuple[float, ...]:
        item = entry[1]
        wrong = sum(row.state == "wrong" for row in item.rows)
        return wrong > 0, item.trial.case.kind == "reported", wrong, sum(r.kept != r.expected for r in item.rows)

    return max(_with_masks(paths), key=badness, default=None)


@style.styled
def kept_per_row(runs: Sequence[SamplerRun]) -> Chart | None:
    """How many tokens each path keeps in the case that goes furthest wrong."""
    paths = _paths(runs)
    if not (worst := _worst_case(paths)):
        return None
    (path, item), engines = worst, Engines(runs)
    label, wrong = described(item.trial.case), sum(row.state == "wrong" for row in item.rows)
    title = say("Every path keeps a valid set of tokens in every row")
    if wrong:
        title = say("{} keeps the wrong tokens in {} of {}", _name(path, engines), wrong, count(len(item.rows), "row"))
    same = [(owner, other) for owner, other in _with_masks(paths) if described(other.trial.case) == label]
    figure = _figure(runs, [owner for owner, _ in same], title, 3.8)
    axes = figure.subplots()
    rows = np.arange(len(item.rows))
    axes.bar(rows, [row.expected for row in item.rows], color=style.BAND, label="exact filter")
    series = [(_name(owner, engines), owner, other.rows) for owner, other in same]
    if item.hurt_by_layout:
        series.append((say("{}, contiguous copy", _name(path, engines)), path, item.plain))
    for index, (name, owner, verdicts) in enumerate(series):
        colour = engines.colour(owner.spec)
        fill = [colour if row.state == "wrong" else "none" for row in verdicts]
        offset, marker = 0.7 * ((index + 0.5) / len(series) - 0.5), style.MARKERS[index % len(style.MARKERS)]
        axes.scatter(
            rows + offset,
            [row.kept for row in verdicts],
            30,
            marker=marker,
            facecolors=fill,
            edgecolors=colour,
            label=name,
            clip_on=False,
        )
    axes.set_yscale("symlog", linthresh=1)
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.set(
        title=textwrap.fill(label, 56),
        xlabel="row of the batch (filled: wrong)",
        ylabel="tokens kept",
        ylim=(0, 2 * item.trial.case.vocabulary),
    )
    axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=9)
    return figure


@style.styled
def memory_used(runs: Sequence[SamplerRun]) -> Chart | None:
    """Which cells of the storage each row really used, for the first path with a layout fault."""
    path = next((path for path in _paths(runs) if path.record.of("memory")), None)
    if not path:
        return None
    (trial,) = path.record.of("memory")
    case, used = trial.case, np.asarray(trial.used)
    own = case.own_cells(used.shape[1])
    astray = int((used & ~own).any(1).sum())
    title = say(
        "{path}: {astray} of {rows} read memory that is not theirs when the logits are {layout}",
        path=_name(path, Engines(runs)),
        astray=astray,
        rows=count(case.rows, "row"),
        layout=LAYOUTS_IN_WORDS[case.layout],
    )
    figure = _figure(runs, [path], title, 3.4)
    axes = figure.subplots()
    layers = {
        "the row's own logits": (own, -0.38, style.FAINT),
        "read: its own": (used & own, 0, "#56B4E9"),
        "read: another row's": (used & ~own & own.any(0), 0, "#D55E00"),
        "read: padding": (used & ~own.any(0), 0, style.INK),
    }
    for name, (cells, shift, colour) in layers.items():
        for row, line in enumerate(cells):
            starts, ends = np.flatnonzero(np.diff(line, prepend=False, append=False)).reshape(-1, 2).T
            spans = list(zip(starts, ends - starts))
            axes.broken_barh(spans, (row + shift, 0.34), color=colour, linewidth=0, label=name if row == 0 else None)
    _, row_stride, column_stride = case.geometry
    axes.set_title(f"{case.rows} rows of {case.vocabulary:,} logits, strides ({row_stride:,}, {column_stride})")
    axes.set(xlabel="cell of the storage", ylabel="row", ylim=(case.rows - 0.4, -0.6))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return figure
