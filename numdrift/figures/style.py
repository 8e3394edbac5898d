"""The one look of every figure: it must make sense pasted alone into an issue thread."""

from __future__ import annotations

import io
import textwrap
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any, ParamSpec, cast

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from numdrift.compare.comparison import Comparison
from numdrift.compare.measurement import WORST_FIRST, Measurement
from numdrift.engines.kinds import made_by
from numdrift.engines.spec import EngineSpec, short_names, told_apart
from numdrift.inputs import guard
from numdrift.protocol.capture import Capture
from numdrift.records.public_names import public_model
from numdrift.records.results import Verdict
from numdrift.records.sentences import Public, Sentence, paragraph, say

WIDTH = 9.0  # inches; at 800 pixels wide, 10-point text is 12 pixels high
BAND = "#dfe3e6"
INK = "#222222"
FAINT = "#6b7075"
ALARM = "#b2182b"
SPARE_COLOURS = ("#D55E00", "#000000", "#882255", "#999933", "#332288")  # safe for colour-blind readers
MARKERS = "os^DvPX"
SMALLEST_RATIO = 0.1  # where an axis of noise ratios starts
SETTINGS: dict[Any, Any] = {
    "font.size": 10,
    "axes.titlesize": 10.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 9.5,
    "figure.facecolor": "white",
    "text.parse_math": False,  # labels hold user text
}
ROUNDING = say("Rounding error is measured by running the reference in the engine's dtype.")
ESTIMATED = say("No reference ran, so rounding error is an estimate, and the evidence is weaker.")

Arguments = ParamSpec("Arguments")
Look = dict[str, Any]  # keyword arguments of matplotlib


class Chart(Figure):
    """A figure whose title states the finding, and whose footer says what ran. `height` is for the axes, in inches.

    Pixels cannot be cleaned later. So a chart spells the user's texts only through `spell`, which makes it private,
    and never draws any other private part of a sentence.
    """

    def __init__(self, title: Sentence, footer: Sequence[Sentence], height: float) -> None:
        super().__init__(layout="constrained")
        self.is_private = False
        self.set_label(self.spell(title))
        wrapped = textwrap.fill(self.spell(title), 84, break_on_hyphens=False)
        self._heading = self.text(0.012, 1, wrapped, size=12, weight="bold", va="top", color=INK)
        self._footer = self.text(0.012, 0, "", size=8, va="bottom", color=FAINT)
        self._room = height
        self.caption = title
        self.add_remark(*footer)

    def spell(self, sentence: Sentence) -> str:
        """The text to draw."""
        marked = say("{}", sentence)  # what a user passes may be plain text
        shown = marked.public(also=["texts"])
        if shown != marked.public():
            self.is_private = True
        return str(shown)

    def add_remark(self, *remarks: Sentence) -> None:
        """Add lines to the footer. The axes keep their size."""
        lines = self._footer.get_text().splitlines()
        for remark in remarks:
            lines += textwrap.wrap(self.spell(remark), 135, break_on_hyphens=False)
        lines = list(dict.fromkeys(lines))
        above = 0.14 + 0.23 * len(self._heading.get_text().splitlines())
        below = 0.1 + 0.145 * len(lines)
        total = self._room + above + below
        self.set_size_inches(WIDTH, total)
        self.get_layout_engine().set(rect=(0, below / total, 1, self._room / total))  # type: ignore[union-attr, call-arg]
        self._heading.set_y(1 - 0.08 / total)
        self._footer.set(text="\n".join(lines), y=0.05 / total)

    def stacked_axes(self, heights: Sequence[float], sharex: bool = False) -> list[Axes]:
        """One below the other, with these relative heights."""
        return list(self.subplots(len(heights), 1, sharex=sharex, squeeze=False, height_ratios=heights)[:, 0])

    def _repr_png_(self) -> tuple[bytes, dict[str, Any]]:
        return Picture(self)._repr_png_()


class EmptyChart(Chart):
    """Stands in where there is nothing to draw. It is false, and neither a notebook nor a report shows it."""

    def __init__(self) -> None:
        super().__init__(say("These results have nothing for this figure"), [], 0.2)

    def __bool__(self) -> bool:
        return False

    def _ipython_display_(self) -> None:
        return


class Picture:
    """A rendered figure, as a notebook shows it."""

    def __init__(self, figure: Figure) -> None:
        self.figure = figure
        buffer = io.BytesIO()
        with matplotlib.rc_context(SETTINGS), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure.savefig(buffer, format="png", dpi=140, facecolor="white")
        self.png = buffer.getvalue()

    def _repr_png_(self) -> tuple[bytes, dict[str, Any]]:
        return self.png, {"width": 820, "alt": self.figure.get_label()}

    def __repr__(self) -> str:
        return str(self.figure.get_label())


def styled(draw: Callable[Arguments, Chart | None]) -> Callable[Arguments, Chart]:
    @wraps(draw)
    def drawn(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Chart:
        with matplotlib.rc_context(SETTINGS):
            figure = draw(*args, **kwargs) or EmptyChart()
        guard.mark(figure, guard.runs_of([*args, *kwargs.values()]))
        return figure

    return drawn


class Engines:
    """How one figure tells its engines apart. The first of a kind has that kind's colour in every figure."""

    def __init__(self, results: Iterable[Measurement]) -> None:
        results = list(results)
        drawn = {result.spec.subject: result.spec for result in results}
        others = {result.against.spec.subject: result.against.spec for result in results if result.is_pair}
        specs = drawn | others
        # A notebook's names also tell its engines from those that are not in this figure.
        have_own_names = len({spec.name for spec in specs.values()}) == len(specs)
        self._specs = specs if have_own_names else dict(zip(specs, told_apart(list(specs.values()))))
        self._series = dict(zip(specs, short_names(list(specs.values()), ignoring=["dtype"])))
        self._looks: dict[str, Look] = {}
        kinds: set[str] = set()
        for spec in drawn.values():
            if self.series(spec) in self._looks:
                continue
            number = len(self._looks)
            spare = SPARE_COLOURS[(number - len(kinds)) % len(SPARE_COLOURS)]
            colour = spare if spec.kind in kinds else spec.engine.colour
            self._looks[self.series(spec)] = {"color": colour, "marker": MARKERS[number % len(MARKERS)]}
            kinds.add(spec.kind)

    def name(self, spec: EngineSpec) -> Sentence:
        return self._specs[spec.subject].name

    def capitalized_name(self, spec: EngineSpec) -> Sentence:
        return self._specs[spec.subject].capitalized_name

    def other_side(self, comparison: Comparison) -> Sentence:
        """What it was compared with."""
        return self.name(comparison.against.spec) if comparison.against else comparison.other

    def series(self, spec: EngineSpec) -> Sentence:
        """The name without the dtype, which figures show by panel or by line style."""
        return self._series[spec.subject]

    def look(self, spec: EngineSpec) -> Look:
        """Colour and marker."""
        return self._looks[self.series(spec)]

    def colour(self, spec: EngineSpec) -> str:
        return self.look(spec)["color"]


def severity(verdict: Verdict, ratio: float = 0) -> tuple[int, float]:
    """The worst is the largest."""
    return -WORST_FIRST.index(verdict), float(np.nan_to_num(ratio))


def opening(verdict: Verdict) -> Sentence:
    return Public(verdict.capitalize())


def limit_of(comparisons: Sequence[Comparison]) -> Sentence:
    """What the errors that pass are within."""
    if any(comparison.tolerance for comparison in comparisons):
        return say("rounding error or the stated tolerance")
    return say("rounding error")


def shortened(name: Sentence, length: int = 44) -> str:
    """The public form of a name, for a tick or a legend. Its end tells it from others, so its middle goes."""
    shown = str(say("{}", name).public())
    if len(shown) <= length:
        return shown
    start = length // 3
    return f"{shown[:start]}…{shown[-(length - start - 1) :]}"


def spell(axes: Axes, sentence: Sentence) -> str:
    return cast(Chart, axes.figure).spell(sentence)


def panel_title(axes: Axes, title: Sentence, width: int = 88, **options: Any) -> None:
    axes.set_title(textwrap.fill(spell(axes, title), width, break_on_hyphens=False), **options)


def below(axes: Axes) -> Look:
    """Puts a legend under the axes and their label."""
    return {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": axes.transAxes, "borderaxespad": 3.6}


def power_label(value: float, _position: float = 0) -> str:
    return f"{value:,g}" if 0.01 <= value < 1e4 else f"{value:.0e}".replace("e-0", "e-").replace("e+0", "e")


def log_ticks(axis: Axis, label: Callable[[float, float], str] = power_label, most: int = 8) -> None:
    axis.set_major_locator(LogLocator(numticks=most))
    axis.set_major_formatter(FuncFormatter(label))
    axis.set_minor_locator(NullLocator())


def log_range(values: Iterable[np.ndarray], fallback: tuple[float, float]) -> tuple[float, float]:
    """Whole decades around the positive values."""
    flat = np.concatenate([np.ravel(value) for value in [np.array([]), *values]])
    shown = flat[np.isfinite(flat) & (flat > 0)]
    if not len(shown):
        return fallback
    return 10 ** np.floor(np.log10(shown.min() / 1.2)), 10 ** np.ceil(np.log10(shown.max() * 1.2))


def top_ratio(ratios: Iterable[np.ndarray], at_least: float) -> float:
    """Where an axis of noise ratios ends."""
    return log_range([*ratios, np.array([at_least])], (SMALLEST_RATIO, 100))[1]


def footer_of(results: Sequence[Measurement], *remarks: Sentence) -> list[Sentence]:
    """The model, each engine's release and device, and the reference; and below those, the remarks."""
    parts = [describe(result) for result in results]
    parts += [describe(result.against) for result in results if result.is_pair]
    reference = next((result.reference for result in results if result.reference), None)
    if reference:
        parts.insert(0, public_model(reference.model.source.name))
    if reference and reference.runs:
        release = reference.facts["environment"]["versions"]["transformers"]
        parts.append(
            say("reference: transformers {} in float64, or float32 where that is exact enough", Public(release))
        )
    elif reference:
        remarks = tuple(ESTIMATED if remark is ROUNDING else remark for remark in remarks)
    return [in_one_line(parts), paragraph(*remarks)]


def engine_dtypes(results: Sequence[Measurement]) -> Sentence:
    dtypes = dict.fromkeys(Public(result.settings["dtype"]) for result in results)
    return say("Engine dtype: {}.", say(", ").join(dtypes))


def in_one_line(parts: Iterable[Sentence]) -> Sentence:
    return say(" · ").join(dict.fromkeys(parts))


def describe(source: Measurement | Capture) -> Sentence:
    """The release and the device that gave these outputs."""
    environment, origin = source.environment, source.origin
    engine = made_by(origin)
    if not environment.get("versions"):
        return Public(origin["planted"]) if origin.get("planted") else engine.described
    build = engine.build_in(environment["versions"], origin)
    remarks = []
    if "build" in environment:
        remarks.append(say("community build"))
    if "recorded" in origin:
        remarks.append(say("recorded {}", Public(origin["recorded"])))
    if remarks:
        build += say(" ({})", say(", ").join(remarks))
    if environment.get("gpu"):
        return say("{} on {}", build, Public(environment["gpu"]))
    cpu = environment.get("cpu")
    return say("{} on CPU ({})", build, Public(cpu)) if cpu else build
