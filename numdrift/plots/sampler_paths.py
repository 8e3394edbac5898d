"""Figures of 06_sampler_paths."""

from __future__ import annotations

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from numdrift.plots import style
from numdrift.protocol.sampling import LAYOUTS, Case
from numdrift.records.wording import count, listing
from numdrift.samplers.findings import PathResult
from numdrift.samplers.grid import label_of
from numdrift.samplers.judging import Judged
from numdrift.studies.sampler_paths import SamplerPaths

# State: legend, colour, and a letter for readers who cannot tell the colours apart.
CELLS = {
    "": ("not taken", "#ffffff", ""),
    "exact": ("exact", style.BAND, ""),
    "ties": ("tie broken another way", "#b5dcf2", "t"),
    "edge": ("valid: edge, or sampled", "#a6dcc8", "e"),
    "unsure": ("inconclusive", "#F0E442", "?"),
    "raised": ("raised an error", "#999999", "!"),
    "wrong": ("wrong", "#E69F00", "W"),
    "layout": ("wrong by layout", "#D55E00", "L"),
}
MOST_CASES = 60


def _figure(study: SamplerPaths, paths: list[PathResult], title: str, height: float) -> Figure:
    lines = [
        " · ".join(["reference: the exact filter in float64", *dict.fromkeys(style.describe(p.capture) for p in paths)])
    ]
    if any(item.trial.case.kind == "real" for path in paths for item in path.judged):
        lines[0] += f" · real logits: {style.model_of(study)}"
    for how in dict.fromkeys(path.record.how for path in paths if path.judged and path.record.how):
        lines.append(f"{how[0].upper()}{how[1:]}: {listing([_name(path) for path in paths if path.record.how == how])}")
    if missing := [_name(path) for path in paths if not path.judged]:
        lines.append(f"Not run: {listing(missing)}")
    return style.new_figure(title, "\n".join(lines), height)


def _name(path: PathResult) -> str:
    return f"{style.shortened(path.spec.subject, 28)} / {style.shortened(path.record.name, 20)}"


@style.styled
def matrix(study: SamplerPaths) -> Figure:
    paths = [path for path in study.paths if path.judged]
    if not paths:
        return _figure(study, study.paths, "No path could run, so there is nothing to show", 0.2)
    order = list(CELLS)
    cases = sorted((item.trial.case for p in paths for item in p.judged), key=lambda case: LAYOUTS.index(case.layout))
    crowded = len(set(map(label_of, cases))) > MOST_CASES

    def name_of(case: Case) -> str:
        return f"{case.kind}, {case.layout}" if crowded else label_of(case)

    lines = {name: line for line, name in enumerate(dict.fromkeys(map(name_of, cases)))}
    cells = np.zeros((len(lines), len(paths)), int)
    for column, path in enumerate(paths):
        for item in path.judged:
            line = lines[name_of(item.trial.case)]
            cells[line, column] = max(cells[line, column], order.index(item.state))
    faulty = [_name(path) for path in paths if path.finding.verdict == "defect"]
    title = f"Defect in {len(faulty)} of {count(len(paths), 'sampler path')}: {listing(faulty, 3)}"
    if not faulty:
        title = f"No defect in {count(len(paths), 'sampler path')}"
    figure = _figure(study, study.paths, title, 2.3 + 0.175 * len(lines))
    axes = figure.subplots()
    colours = ListedColormap([colour for _, colour, _ in CELLS.values()])
    axes.pcolormesh(cells, cmap=colours, vmin=-0.5, vmax=len(order) - 0.5, edgecolors="white", linewidth=1)
    for (line, column), state in np.ndenumerate(cells):
        axes.text(column + 0.5, line + 0.55, CELLS[order[state]][2], ha="center", va="center", size=8.5)
    axes.set_yticks(np.arange(len(lines)) + 0.5, list(lines), size=8.5)
    axes.set_xticks(np.arange(len(paths)) + 0.5, map(_name, paths), rotation=30, ha="right", rotation_mode="anchor")
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    shown = [CELLS[order[state]] for state in np.unique(cells)]
    handles = [
        Patch(fc=colour, ec=style.FAINT, label=f"{mark}: {name}" if mark else name) for name, colour, mark in shown
    ]
    axes.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1), fontsize=9)
    return figure


def _worst_case(study: SamplerPaths) -> tuple[PathResult, Judged] | None:
    def badness(entry: tuple[PathResult, Judged]) -> tuple[float, ...]:
        item = entry[1]
        wrong = sum(row.state == "wrong" for row in item.rows)
        return wrong > 0, item.trial.case.kind == "reported", wrong, sum(r.kept != r.expected for r in item.rows)

    masks = [(path, item) for path in study.paths for item in path.judged if item.trial.outcome.kept is not None]
    return max(masks, key=badness, default=None)


@style.styled
def kept_per_row(study: SamplerPaths) -> Figure:
    if not (worst := _worst_case(study)):
        return _figure(study, study.paths, "No path returned a kept set, so there is nothing to show", 0.2)
    path, item = worst
    label, wrong = label_of(item.trial.case), sum(row.state == "wrong" for row in item.rows)
    title = f"{_name(path)} keeps the wrong tokens in {wrong} of {count(len(item.rows), 'row')}"
    same = [
        (p, i)
        for p in study.paths
        for i in p.judged
        if label_of(i.trial.case) == label and i.trial.outcome.kept is not None
    ]
    figure = _figure(
        study, [p for p, _ in same], title if wrong else "Every path keeps a valid set of tokens in every row", 3.6
    )
    axes = figure.subplots()
    rows = np.arange(len(item.rows))
    axes.bar(rows, [row.expected for row in item.rows], color=style.BAND, label="exact filter")
    looks, series = style.looks(study.specs), [(_name(p), p, i.rows) for p, i in same]
    if item.hurt_by_layout:
        series.append((f"{_name(path)}, contiguous copy", path, item.plain))
    for index, (name, owner, verdicts) in enumerate(series):
        colour = looks[style.engine_name(owner.spec)]["color"]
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
        title=label,
        xlabel="row of the batch (filled: wrong)",
        ylabel="tokens kept",
        ylim=(0, 2 * item.trial.case.vocabulary),
    )
    axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=9)
    return figure


@style.styled
def memory(study: SamplerPaths) -> Figure:
    path = next((path for path in [*study.paths, *study.planted] if path.record.of("memory")), None)
    if not path:
        return _figure(study, study.paths, "No path was seen to use memory outside its own rows", 0.2)
    (trial,) = path.record.of("memory")
    case, used = trial.case, np.asarray(trial.used)
    own = case.own_cells(used.shape[1])
    astray = int((used & ~own).any(1).sum())
    title = f"{_name(path)}: {astray} of {count(case.rows, 'row')} use memory that is not theirs ({case.layout})"
    figure = _figure(study, [path], title, 3.4)
    axes = figure.subplots()
    layers = {
        "the row's own logits": (own, -0.38, style.FAINT),
        "used, its own": (used & own, 0, "#56B4E9"),
        "used, another row's": (used & ~own & own.any(0), 0, "#D55E00"),
        "used, padding": (used & ~own.any(0), 0, style.INK),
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
