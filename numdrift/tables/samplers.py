"""Tables about sampler paths."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd

from numdrift.experiments.sampler_paths import SamplerRun
from numdrift.protocol.sampling import Case
from numdrift.records.verdicts import Verdicts, remark
from numdrift.samplers.grid import described, filters_of
from numdrift.samplers.judging import judge_rows


def sampler_cases(cases: Sequence[Case]) -> pd.DataFrame:
    columns = ("kind", "temperature", "rows", "vocabulary", "layout")
    rows = [[filters_of(case), *(getattr(case, name) for name in columns)] for case in cases]
    return pd.DataFrame(rows, columns=["filter", *columns])


def layout_chain(runs: Sequence[SamplerRun]) -> pd.DataFrame | Verdicts:
    """From the first layout fault to the server's error, beside what fixes it."""
    faults = ((path, failing) for run in runs for path in run.paths if (failing := path.worst_layout_case()))
    if not (fault := next(faults, None)):
        return remark("No path has a layout fault.")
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


def smallest_cases(runs: Sequence[SamplerRun]) -> pd.DataFrame | Verdicts:
    findings = [finding for run in runs for finding in run.findings]
    rows = [{"path": f.subject, **case} for f in findings for case in f.metrics.get("smallest_cases", [])]
    return pd.DataFrame(rows) if rows else remark("No path failed, so there is no failing case to show.")
