"""Is it the choice of GEMM kernel, and how much of the error is that?"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from numdrift.causes.catalogue import cause
from numdrift.compare.setup import rounding_in, when_recorded
from numdrift.compare.vectors.comparison import Analysis, VectorComparison
from numdrift.compare.vectors.judging import compare_vectors
from numdrift.engines.local import spec_for_hooks
from numdrift.engines.spec import EngineSpec
from numdrift.experiments.inside import open_engine, recorded, worst_rows
from numdrift.lab import AnyEngine, Lab
from numdrift.measure.verdict import judge, largest
from numdrift.protocol.channel import Message
from numdrift.protocol.inputs import Given
from numdrift.records.progress import progress
from numdrift.records.results import Cause, Finding
from numdrift.records.sentences import Sentence, paragraph, say
from numdrift.records.wording import count, size

KIND = "gemm_kernels"
FOLLOWED = 2  # texts whose vectors are watched while the kernel changes
INPUT_TEXTS = 8  # whose activations are multiplied to map the kernels
MOST_CLASSES = 5  # of row counts, for which the whole model is run
BATCH_LIKE_ROWS = 64
FAR_TOO_SMALL = 0.2  # a kernel's effect, as a share of the engine's error


def verbose(spec: EngineSpec) -> EngineSpec:
    """Makes oneDNN name its primitives. It changes no result."""
    return replace(spec, options={**spec.options, "env": {"ONEDNN_VERBOSE": "1", **spec.get("env", {})}})


def _engines_own(classes: pd.DataFrame) -> pd.DataFrame:
    """Without those of transformers, which are listed after another engine's for comparison."""
    return classes[classes["path"] == classes["path"][0]]


def _row_counts_to_try(classes: pd.DataFrame, most_rows: int) -> list[int]:
    """The first row count of a few classes, spread over all, and last one that a large batch would have."""
    *smaller, last = sorted({1, *_engines_own(classes)["first_rows"].tolist()})
    smaller = smaller or [1]
    spread = np.unique(np.linspace(0, len(smaller) - 1, MOST_CLASSES).astype(int))
    return [*(smaller[index] for index in spread), max(last, min(BATCH_LIKE_ROWS, most_rows))]


def survey_kernels(lab: Lab, engine: AnyEngine, texts: Sequence[Given] | None = None, most_rows: int = 512) -> Survey:
    """Map which row counts give the same bits, then change only the kernel and follow that to the final vector.

    `engine` is a `vllm` or `hf` spec, or a `file` that names the capture of an earlier survey.
    """
    spec, inputs = open_engine(lab, engine, texts, KIND)
    if not spec.is_live:
        return Survey(compare_vectors(lab.reference, recorded(lab, spec, inputs)))
    capture = replace(lab.bench.earlier_capture(spec, inputs) or lab.bench.capture(verbose(spec), inputs), spec=spec)
    comparison = compare_vectors(lab.reference, capture)
    rows = worst_rows(comparison, FOLLOWED)
    hooked = lab.bench.local_engine(spec_for_hooks(verbose(spec), capture.settings)[0])
    progress(f"{spec.name}: sweeping row counts")
    found = hooked.call("kernel_map", texts=inputs[:INPUT_TEXTS], most_rows=most_rows).body
    row_counts = _row_counts_to_try(pd.DataFrame(found["classes"]), most_rows)
    progress(f"{spec.name}: changing only the kernel")
    followed = [inputs[row] for row in rows]
    effect = hooked.call("kernel_effect", texts=followed, row_counts=row_counts).body
    body = {"kind": KIND, "rows": rows, "most_rows": most_rows, "effect": effect, **found}
    return Survey(replace(comparison, capture=replace(capture, inside=Message(body), path=None)))


@dataclass(frozen=True, eq=False, repr=False)
class Survey(Analysis):
    """An engine's matrix-product kernels. Its verdict is the engine's; `kernel_alone` judges the kernels by themselves.

    `table` has the runs of row counts that give the same bits, and `factors` what else changes those bits.
    """

    comparison: VectorComparison

    @property
    def _recorded(self) -> dict[str, Any]:
        assert self.capture.inside
        return self.capture.inside.body

    @property
    def rows(self) -> list[int]:
        """The texts that the causal test follows."""
        return self._recorded["rows"]

    @property
    def most_rows(self) -> int:
        return self._recorded["most_rows"]

    @property
    def effect(self) -> dict[str, Any]:
        return self._recorded["effect"]

    @cached_property
    def classes(self) -> pd.DataFrame:
        return pd.DataFrame(self._recorded["classes"])

    @property
    def table(self) -> pd.DataFrame:
        return self.classes

    @property
    def factors(self) -> pd.DataFrame:
        return pd.DataFrame(self._recorded["factors"])

    @property
    def observed(self) -> float:
        """The engine's worst error on the followed texts, in the user's batch."""
        return largest(self.comparison.errors[self.rows])

    def curve(self, name: str) -> np.ndarray:
        """`real`, `pinned` or `emulated`: the divergence after each block and in the final vector."""
        return np.fmax.reduce(np.array(self.effect[name], float))

    def moved(self, name: str = "real") -> float:
        return float(self.curve(name)[-1])

    @property
    def boundaries(self) -> list[int]:
        """The row counts at which the engine's bits change."""
        return sorted(set(_engines_own(self.classes)["first_rows"].tolist()) - {1})

    @property
    def varies(self) -> bool:
        """Whether batching can change the kernel for these texts. No forward pass is shorter than the shortest."""
        return any(boundary > self._shortest for boundary in self.boundaries)

    @property
    def _shortest(self) -> int:
        return min(map(len, self.capture.token_ids or []))

    def _share(self, name: str) -> float | None:
        """How much of the engine's error that change of kernel would explain. None if it does not apply."""
        if name == "emulated" and self.effect["emulated_dtype"] != self.comparison.precision:
            return None
        return min(1.0, self.moved(name) / self.observed) if self.observed > 0 else np.nan

    @property
    def is_ruled_out(self) -> bool:
        """Whether the engine has a defect that neither its own kernels nor a GPU's could explain."""
        shares = [share for name in ("real", "emulated") if (share := self._share(name)) is not None]
        return self.comparison.verdict == "defect" and all(share < FAR_TOO_SMALL for share in shares)

    @property
    def kernel_alone(self) -> KernelEffect:
        return KernelEffect(self.comparison)

    def _metrics(self) -> dict[str, Any]:
        return {
            "kernel_classes": int(_engines_own(self.classes).groupby("stage")["class"].nunique().max()),
            "kernel_boundaries": self.boundaries,
            "kernel_varies": self.varies,
            "kernel_divergence": self.moved(),
            "pinned_divergence": self.moved("pinned"),
            "emulated_divergence": self.moved("emulated"),
            "observed_error": self.observed,
            "kernel_share": self._share("real"),
            "emulated_share": self._share("emulated"),
        }

    def _measured(self) -> Sentence:
        few, many = self.effect["rows"]
        if self.moved():
            effect = say("moves the final vector by {}", size(self.moved()))
        else:
            effect = say("changes no bit of the final vector")
        sentences = [
            say(
                "Running every matrix product with {} in place of {}, and so with the kernel for that size, {}.",
                count(few, "row"),
                many,
                effect,
            )
        ]
        if self._share("emulated") is not None:
            sentences.append(say("Emulated split-K, as on a GPU, moves it by {}.", size(self.moved("emulated"))))
        if self.boundaries and not self.varies:
            sentences.append(
                say(
                    "But every batch of these texts has at least {} rows, which all get the same bits, so batching does"
                    " not change the kernel here.",
                    self._shortest,
                )
            )
        return paragraph(*sentences)

    def _summary(self) -> Sentence:
        whole = self.comparison
        if not self.observed > 0:
            return paragraph(whole.summary, self._measured())
        observed = say(
            "The engine's relative error is {}, and {} explains about {}.",
            size(self.observed),
            rounding_in(whole.precision),
            size(largest(whole.floor[self.rows])),
        )
        return paragraph(
            whole.impact if whole.verdict == "defect" else None,
            observed,
            self._measured(),
            say("So the choice of kernel is far too small to explain the error.") if self.is_ruled_out else None,
            when_recorded(self.capture),
        )

    def _findings(self) -> list[Finding]:
        whole = self.comparison
        metrics = whole.metrics | self._metrics() | {"ruled_out": ["kernel-choice"] if self.is_ruled_out else []}
        causes = [*whole.precision_causes, *self._kernel_cause()]
        return [Finding(self.subject, whole.verdict, self._summary(), None, metrics, causes)]

    def _kernel_cause(self) -> list[Cause]:
        if not (self.observed > 0 and self.moved() and self.varies and self.comparison.verdict == "rounding"):
            return []
        moves = say("Changing only the row count of every product moves the vector by {}", size(self.moved()))
        if remains := self.moved("pinned"):
            detail = say("{}, and with a fixed row count {} remains.", moves, size(remains))
            return [cause("kernel-choice", "suspected", detail)]
        return [cause("kernel-choice", "confirmed", say("{}, and a fixed row count removes that.", moves))]


class KernelEffect(Survey):
    """The verdict on the choice of kernel alone: does it move a vector by more than rounding?"""

    def _findings(self) -> list[Finding]:
        ratio = self.moved() / (np.sqrt(2) * largest(self.comparison.floor[self.rows]))
        verdict = judge(ratio, self.comparison.limits, same_bits=self.moved() == 0)
        if self.is_ruled_out:
            answer = say("The choice of kernel is ruled out.")
        else:
            answer = say("The choice of kernel is not ruled out.")
        to_explain = say("The error to explain is {}.", size(self.observed))
        summary = paragraph(answer, self._measured(), to_explain, when_recorded(self.capture))
        metrics = self.comparison.metrics | self._metrics() | {"noise_ratio": ratio}
        return [Finding(self.subject, verdict, summary, None, metrics)]
