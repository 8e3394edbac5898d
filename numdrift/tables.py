"""Results in, a DataFrame out. One with nothing to list is empty, and a notebook displays nothing for it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from numdrift.causes.explanation import Explanation
from numdrift.compare.logprobs.comparison import LogprobComparison
from numdrift.compare.logprobs.passes import shared_length
from numdrift.compare.logprobs.text import spelt_fork
from numdrift.compare.measurement import Measurement
from numdrift.compare.rollouts.comparison import RolloutComparison
from numdrift.compare.vectors.comparison import VectorComparison
from numdrift.compare.vectors.diagnosis import Diagnosis
from numdrift.experiments.endpoint_profile import SPEED
from numdrift.experiments.sampler_paths import SamplerRun
from numdrift.experiments.trace import Stages
from numdrift.measure.errors import cosine_gap, is_broken
from numdrift.measure.verdict import largest
from numdrift.protocol.sampling import FilterCase
from numdrift.records.public_names import marked_setting
from numdrift.records.results import Finding, Verdicts, remark
from numdrift.records.sentences import Public, Sentence, say
from numdrift.records.wording import excerpt, listing
from numdrift.samplers.grid import described, filters_of
from numdrift.samplers.judging import judge_rows

REFERENCE = "reference"
SHOWN_MISMATCHES = 5  # texts whose token ids differ
SHOWN_TOKENS = 10
WORKLOAD = ("backend", "input_tokens", "output_tokens", "batch_size", "request_rate", "max_concurrency")
SAME_LENGTH = 1.05  # workloads whose mean lengths differ by less than this factor can be compared


Kind = TypeVar("Kind", bound=Measurement)


class EmptyTable(pd.DataFrame):
    def _ipython_display_(self) -> None:
        """Displays nothing."""


def _shown(table: pd.DataFrame) -> pd.DataFrame:
    return EmptyTable(table) if table.empty else table


def each_engine(results: Sequence[Measurement], kind: type[Kind]) -> list[Kind]:
    """What was measured against the reference and is of this kind. A side that several pairs share comes once."""
    found: list[Kind] = []
    for result in results:
        shared = {side.subject for side in found} if result.is_pair else set()
        found += [side for side in result.by_engine if isinstance(side, kind) and side.subject not in shared]
    return found


class SearchMade(NamedTuple):
    """A search for causes, with the result that it explains."""

    result: Measurement
    explanation: Explanation
    side: str = ""  # of rollouts

    @property
    def subject(self) -> str:
        return f"{self.result.subject} / {self.side}" if self.side else self.result.subject


def searches_in(results: Sequence[Measurement]) -> list[SearchMade]:
    searches = []
    for result in each_engine(results, Measurement):
        if isinstance(result, Diagnosis):
            searches.append(SearchMade(result, result.search))
        elif isinstance(result, RolloutComparison):
            searches += [SearchMade(result, side.search, name) for name, side in result.sides.items() if side.search]
        elif isinstance(result, LogprobComparison):
            for run in (result, result.wide):  # the second is the same engine in float32, if that ran
                if isinstance(run, LogprobComparison) and run.search:
                    searches.append(SearchMade(run, run.search))
    return searches


# Any kind of result


def stacked(values: Sequence[Measurement], table: str = "table") -> pd.DataFrame:
    """Each value's table of that name, one below the other, with the engine in the column `subject`."""
    parts = []
    for value in values:
        part = getattr(value, table)
        part = part.reset_index(drop=part.index.name is None)
        part.insert(0, "subject", value.subject)
        parts.append(part)
    return _shown(pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=["subject"]))


def metrics(values: Sequence[Measurement | Finding], *names: str) -> pd.DataFrame:
    """A row for each finding, with its verdict and the named metrics."""
    findings = [f for value in values for f in ([value] if isinstance(value, Finding) else value.findings)]
    rows = [[finding.subject, finding.verdict, *map(finding.metrics.get, names)] for finding in findings]
    return _shown(pd.DataFrame(rows, columns=["subject", "verdict", *names]).set_index("subject"))


def settings(values: Sequence[Measurement]) -> pd.DataFrame:
    """A column for each engine, with the settings that it resolved."""
    return _shown(pd.DataFrame({value.subject: value.settings for value in values}, dtype=object))


def differing_settings(results: Sequence[Measurement]) -> pd.DataFrame:
    """The settings and versions that both sides of a pair report, and in which they differ."""
    rows = []
    for pair in [result for result in results if result.is_pair]:
        one, other = ({**side.environment.get("versions", {}), **side.settings} for side in (pair, pair.against))
        rows += [
            (pair.subject, name, one[name], other[name]) for name in one if other.get(name, one[name]) != one[name]
        ]
    return _shown(pd.DataFrame(rows, columns=["subject", "setting", "engine", "against"], dtype=object))


def changes_tried(results: Sequence[Measurement]) -> pd.DataFrame:
    """Each change to the model that was tried, and the error that it leaves as a multiple of the floor."""
    tables = {made.subject: made.explanation.table for made in searches_in(results)}
    return _shown(pd.concat(tables, names=["subject", "rank"])) if tables else EmptyTable()


# Embeddings and scores


def worst_texts(comparisons: Sequence[VectorComparison], number: int = 10) -> pd.DataFrame:
    table = stacked(comparisons, "table_with_probes")
    if table.empty:
        return table
    worst = table.sort_values(["broken", "noise_ratio"], ascending=False, kind="stable").head(number)
    return worst.assign(text=worst["text"].map(excerpt)).reset_index(drop=True)


def agreement(comparisons: Sequence[VectorComparison]) -> pd.DataFrame:
    """1 − cosine of the worst text, for each pair of engines. NaN where they cannot be compared."""
    vectors = {first.other if first.is_pair else REFERENCE: first.truth for first in comparisons[:1]}
    vectors |= {comparison.spec.subject: comparison.vectors for comparison in comparisons}
    other_texts = {c.spec.subject for c in comparisons if c.capture.inputs != comparisons[0].capture.inputs}
    table = pd.DataFrame(np.nan, index=list(vectors), columns=list(vectors))
    for (one, first), (other, second) in itertools.combinations_with_replacement(vectors.items(), 2):
        is_comparable = first.shape == second.shape and not {one, other} & other_texts
        if is_comparable and not (is_broken(first) | is_broken(second)).any():
            table.loc[one, other] = table.loc[other, one] = largest(cosine_gap(first, second))
    return table


def declared_settings(diagnoses: Sequence[Diagnosis]) -> pd.DataFrame:
    """The settings that the model declares, beside those that each engine resolved."""
    columns: dict[str, Any] = {}
    for diagnosis in diagnoses:
        recipe, capture = diagnosis.reference.recipe, diagnosis.capture
        columns["declared by the model"] = {
            "pooling": "+".join(recipe.pooling),
            "normalize": recipe.normalize,
            "prompt": recipe.prompt,
            "max_length": diagnosis.reference.max_length,
        }
        tokens = sum(map(len, capture.token_ids)) if capture.token_ids else capture.settings.get("prompt_tokens")
        surplus = None if tokens is None else tokens - int(diagnosis.comparison.lengths.sum())
        columns[diagnosis.subject] = {**capture.settings, "tokens more than the reference": surplus}
    return _shown(pd.DataFrame(columns, dtype=object).dropna(how="all").fillna(""))


def token_differences(diagnoses: Sequence[Diagnosis]) -> pd.DataFrame | Verdicts:
    """Both sides' tokens from where they first differ."""
    rows = []
    for diagnosis in diagnoses:
        for row, *sides in diagnosis.other_token_ids[:SHOWN_MISMATCHES]:
            start = shared_length(*(side.tolist() for side in sides))
            shown = [side[start : start + SHOWN_TOKENS].tolist() for side in sides]
            names = diagnosis.reference.call("decode", rows=shown).body["tokens"]
            rows.append([diagnosis.subject, row, start, *shown, *map(" ".join, names)])
    if rows:
        columns = ["subject", "row", "from token", "reference ids", "engine ids", "reference tokens", "engine tokens"]
        return pd.DataFrame(rows, columns=columns)
    if told := [diagnosis.subject for diagnosis in diagnoses if diagnosis.capture.token_ids is not None]:
        return remark(say("Every token id of {} equals the reference's.", listing(told)))
    return remark(say("No engine reports its token ids.")) if diagnoses else EmptyTable()


def smallest_batches(diagnoses: Sequence[Diagnosis]) -> pd.DataFrame:
    rows = [
        [
            diagnosis.subject,
            row,
            row == batch.target,
            batch.minimal,
            excerpt(diagnosis.capture.inputs[row].in_one_string()),
        ]
        for diagnosis in diagnoses
        if (batch := diagnosis.smallest)
        for row in batch.rows
    ]
    return _shown(pd.DataFrame(rows, columns=["subject", "row", "is the wrong one", "batch is minimal", "text"]))


def self_checks(results: Sequence[Measurement]) -> pd.DataFrame:
    return _shown(pd.DataFrame({trace.subject: trace.checks for trace in each_engine(results, Stages)}))


def costs(values: Sequence[Measurement | Finding]) -> pd.DataFrame:
    """What each engine's error costs in search. The Spearman columns are there only if pairs were scored."""
    table = metrics(values, "noise_ratio", "nearest_changed", "neighbours_kept", "spearman", "spearman_change")
    if table["spearman"].isna().all():
        table = table.drop(columns=["spearman", "spearman_change"])
    return _shown(table)


def timings(values: Sequence[Measurement | Finding]) -> pd.DataFrame:
    return metrics(values, "texts_per_second", "slowest", "fastest", "max_error", "noise_ratio", "share_in_model")


# Generators


def forks(results: Sequence[Measurement]) -> pd.DataFrame | Verdicts:
    """Where each greedy text first differs from the reference's, with both sides' likeliest tokens."""
    comparisons = each_engine(results, LogprobComparison)
    if not comparisons:
        return EmptyTable()
    rows = []
    for comparison in comparisons:
        for fork, *_ in filter(None, comparison.forks()):
            kind = "near tie" if fork.margin <= comparison.tie_margin else "disagreement"
            lists = [_spelt(comparison, top) for top in (fork.engine_top, fork.truth_top)]
            after, _, _ = spelt_fork(comparison.capture.generations["greedy"], fork, comparison.reference)
            rows.append([comparison.subject, fork.row, fork.step, fork.margin, kind, str(after), *lists])
    if not rows:
        return remark(say("No greedy text differs from the reference's."))
    return pd.DataFrame(
        rows, columns=["subject", "row", "step", "margin", "kind", "after", "engine's top", "reference's top"]
    )


def _spelt(comparison: LogprobComparison, top: list[tuple[int, float]]) -> str:
    texts = comparison.reference.cached("token_texts").body["texts"]
    return ", ".join(
        f"{excerpt(texts[token]) if token < len(texts) else token!r} (id {token}) {value:.3f}" for token, value in top
    )


def importance(results: Sequence[Measurement]) -> pd.DataFrame:
    """The importance ratios that a trainer would see, beside those of transformers decoding the same tokens."""
    names = {"engine": "{}", "transformers": "transformers' own decoding of the tokens of {}"}
    rows = {
        names[side].format(comparison.subject): figures
        for comparison in each_engine(results, LogprobComparison)
        for side, figures in comparison.importance.items()
    }
    return _shown(pd.DataFrame(rows).T)


def trainer_metrics(results: Sequence[Measurement]) -> pd.DataFrame:
    """The figures that trainers log about the gap, beside what rounding alone would give for this model."""
    tables = {value.subject: value.trainer_metrics for value in each_engine(results, RolloutComparison)}
    return pd.concat(tables, names=["subject"]) if tables else EmptyTable()


# Samplers


def sampler_cases(cases: Sequence[FilterCase]) -> pd.DataFrame:
    columns = ("kind", "temperature", "rows", "vocabulary", "layout")
    rows = [[filters_of(case), *(getattr(case, name) for name in columns)] for case in cases]
    return pd.DataFrame(rows, columns=["filter", *columns])


def layout_chain(runs: Sequence[SamplerRun]) -> pd.DataFrame:
    """From the first layout fault to the server's error, beside what fixes it."""
    faults = ((path, failing) for run in runs for path in run.paths if (failing := path.worst_layout_case()))
    if not (fault := next(faults, None)):
        return EmptyTable()
    path, trial = fault[0], fault[1].trial
    outcomes = {"as given": trial.outcome, "on a contiguous copy": trial.copied}
    outcomes["the PyTorch path, same view"] = next((other.outcome for other in path.record.of("pytorch")), None)
    table = {}
    for name, outcome in outcomes.items():
        if outcome and (rows := judge_rows(trial.case, outcome)):
            table[name] = {
                "wrong rows": sum(row.state == "wrong" for row in rows),
                "emptied rows": sum(row.kept == 0 for row in rows),
                "rows with NaN logprobs": len(outcome.nan_rows),
                "encoding them as a server does": outcome.json_error or "valid JSON",
            }
    return pd.DataFrame(table).rename_axis(columns=f"{path.finding.subject}: {described(trial.case)}")


def smallest_cases(runs: Sequence[SamplerRun]) -> pd.DataFrame:
    findings = [finding for run in runs for finding in run.findings]
    rows = [{"path": f.subject, **case} for f in findings for case in f.metrics.get("smallest_cases", [])]
    return _shown(pd.DataFrame(rows))


# Saved results of `numdrift profile` and `vllm bench serve`


def _filled(results: Sequence[dict[str, Any]]) -> pd.DataFrame:
    table = pd.DataFrame(results).rename(columns={"model_id": "model"})
    needed = ["model", "total_input_tokens", "total_output_tokens", "wrong_values", *WORKLOAD, *SPEED]
    table = table.reindex(columns=list(dict.fromkeys([*table.columns, *needed])))
    for side in ("input", "output"):
        total = pd.to_numeric(table[f"total_{side}_tokens"], errors="coerce")
        table[f"{side}_tokens"] = (total / table["completed"].clip(lower=1)).round()
    table = table.astype(dict.fromkeys(("model", "max_concurrency", "wrong_values"), object)).fillna(
        {"batch_size": 1, "max_concurrency": "unlimited", "model": "not stated", "wrong_values": "not checked"}
    )
    return table.assign(backend=table["backend"].replace("vllm", "openai"))  # two names of one endpoint


def saved_benchmarks(results: Sequence[dict[str, Any]]) -> pd.DataFrame:
    """By hardware, model and precision."""
    if not results:
        return EmptyTable()
    table = _filled(results).set_index(["hardware", "model", "precision"]).sort_index()
    return table[[*SPEED, "wrong_values", *WORKLOAD, "file"]]


def workload_warning(results: Sequence[dict[str, Any]]) -> Sentence:
    """Empty if the saved results can be compared."""
    if not results:
        return say("")
    table, differing = _filled(results), []
    for name in WORKLOAD:
        levels = table[name].dropna().unique().tolist()
        if len(levels) > 1 and not (name.endswith("tokens") and max(levels) <= SAME_LENGTH * min(levels)):
            shown = [marked_setting(name, level) if isinstance(level, str) else say("{:g}", level) for level in levels]
            differing.append(say("{} ({})", Public(name.replace("_", " ")), listing(shown)))
    if not differing:
        return say("")
    return say("The saved results' workloads differ in {}, so their figures cannot be compared.", listing(differing, 9))
