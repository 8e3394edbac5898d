"""02_triage: rounding or defect, and which cause?"""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from numdrift.inputs.parameters import EmbeddingParameters, Texts
from numdrift.protocol.capture import Capture
from numdrift.records.results import HEALTHY, Finding
from numdrift.records.spec import parse_spec
from numdrift.records.wording import excerpt, listing
from numdrift.studies import probing
from numdrift.studies.embedding import EmbeddingStudy
from numdrift.studies.investigation import Investigation, conclude, explain
from numdrift.studies.live_investigation import investigate_live
from numdrift.studies.study import ENGINE_FAILURES, Verdicts

CONTROL_TEXTS = 24
SHOWN_MISMATCHES, SHOWN_TOKENS = 5, 10


class TriageParameters(EmbeddingParameters):
    try_prompts: Texts = []


class Triage(EmbeddingStudy[TriageParameters]):
    name = "triage"
    default_dtypes = ("bfloat16",)

    def __init__(self, parameters: TriageParameters) -> None:
        super().__init__(parameters)
        self.investigations: list[Investigation] = []
        self.control: Investigation | None = None

    def investigate(self) -> pd.DataFrame:
        """Judge each engine and look for causes. Returns a row for each hypothesis that was tried."""
        self.start_over()
        self.investigations = []
        prompts = self.parameters.try_prompts
        for spec in self.specs:
            try:
                if spec.is_live:
                    investigation = investigate_live(self.lab, spec, self.texts, prompts, self.result.notes)
                else:
                    investigation = explain(self.lab, spec, self.lab.capture(spec, self.texts), prompts)
            except ENGINE_FAILURES as error:
                self.record_failure(spec, error)
                continue
            conclude(investigation)
            self._note_tokens(investigation)
            self.investigations.append(investigation)
            self.record_engine(spec, investigation.capture)
            self.record_measured(investigation, investigation.smallest.rows if investigation.smallest else None)
        self._note_the_wrong_side()
        return self.hypotheses()

    def _mismatches(self, capture: Capture) -> list[tuple[int, np.ndarray, np.ndarray]]:
        pairs = zip(self.lab.reference.token_ids(capture.texts), capture.token_ids or [])
        return [(row, ours, theirs) for row, (ours, theirs) in enumerate(pairs) if not np.array_equal(ours, theirs)]

    def _note_tokens(self, investigation: Investigation) -> None:
        capture, metrics = investigation.capture, investigation.finding.metrics
        metrics["probe_texts"] = len(set(capture.texts) - set(self.texts))
        if capture.token_ids is not None:
            metrics["texts_with_other_token_ids"] = len(self._mismatches(capture))

    def _note_the_wrong_side(self) -> None:
        hugging_face = [i for i in self.investigations if i.spec.kind in ("hf", "st") and i.finding.verdict == "defect"]
        others = [i for i in self.investigations if i.spec.kind not in ("hf", "st") and i.finding.verdict in HEALTHY]
        if hugging_face and others and self.lab.model.declares_pooling:
            right, wrong = (listing([i.finding.subject for i in side]) for side in (others, hugging_face))
            self.result.notes.append(
                f"{right} follows the model's declared configuration and the Hugging Face side ({wrong}) does not: "
                "fix that side."
            )
            self.save()

    def run_control(self) -> Verdicts:
        """With no engine named, plant two faults in sentence-transformers and triage its vectors alone."""
        self.result.controls, self.control = [], None
        if self.parameters.engines:
            return Verdicts([], ["The planted control runs only when no engine is named."])
        texts = [probing.text_of_length(self.lab, 8 + 2 * index, 50 * index) for index in range(CONTROL_TEXTS)]
        limit = int(np.random.default_rng(self.parameters.seed).integers(24, 40))
        prefix = "passage: " if self.lab.reference.recipe.prompt != "passage: " else "query: "
        label = f'planted control: prefix "{prefix}" and a limit of {limit} tokens'
        spec = parse_spec({"kind": "st", "dtype": "float32", "prompt": prefix, "max_length": limit, "label": label})
        try:
            vectors = self.lab.capture(spec, texts).vectors
            origin = {"planted": "faults planted in sentence-transformers"}
            self.control = explain(
                self.lab, spec, Capture(vectors, settings={"dtype": "float32"}, texts=texts, origin=origin), []
            )
            conclude(self.control)
            finding = self.control.finding
            confirmed = {cause.id for cause in finding.causes if cause.evidence == "confirmed"}
            finding.metrics["caught"] = confirmed == {"prompt", "truncation"}
        except ENGINE_FAILURES as error:
            finding = Finding(label, "not-run", f"Could not run: {error}")
        self.result.controls = [finding]
        self.save()
        outcome = (
            "were both confirmed, and nothing else" if finding.metrics.get("caught") else "were NOT both confirmed"
        )
        return Verdicts([finding], [f"The two planted faults {outcome}."])

    def hypotheses(self) -> pd.DataFrame:
        rows = [
            {"subject": i.finding.subject, **asdict(trial)} for i in self.investigations for trial in i.diagnosis.trials
        ]
        return pd.DataFrame(rows, columns=["subject", "cause", "action", "ratio"])

    def settings(self) -> pd.DataFrame:
        """The settings that the model declares, beside those that each engine resolved."""
        reference = self.lab.reference
        recipe = reference.recipe
        declared = {"pooling": "+".join(recipe.pooling), "normalize": recipe.normalize, "prompt": recipe.prompt}
        columns: dict[str, Any] = {"declared by the model": {**declared, "max_length": reference.max_length}}
        for investigation in self.investigations:
            capture = investigation.capture
            tokens = sum(map(len, capture.token_ids)) if capture.token_ids else capture.settings.get("prompt_tokens")
            surplus = None if tokens is None else tokens - int(reference.lengths(capture.texts).sum())
            columns[investigation.finding.subject] = {**capture.settings, "tokens more than the reference": surplus}
        return pd.DataFrame(columns, dtype=object).dropna(how="all").fillna("")

    def token_differences(self) -> pd.DataFrame | Verdicts:
        """Both sides' tokens from where they first differ."""
        table = []
        for investigation in self.investigations:
            for row, *sides in self._mismatches(investigation.capture)[:SHOWN_MISMATCHES]:
                shared = min(map(len, sides))
                start = int(np.append(sides[0][:shared] != sides[1][:shared], True).argmax())
                shown = [side[start : start + SHOWN_TOKENS].tolist() for side in sides]
                names = self.lab.reference.call("decode", rows=shown).body["tokens"]
                table.append([investigation.finding.subject, row, start, *shown, *map(" ".join, names)])
        if table:
            columns = [
                "subject",
                "row",
                "from token",
                "reference ids",
                "engine ids",
                "reference tokens",
                "engine tokens",
            ]
            return pd.DataFrame(table, columns=columns)
        told = [i.finding.subject for i in self.investigations if i.capture.token_ids is not None]
        return Verdicts(
            [],
            [
                f"Every token id of {listing(told)} equals the reference's."
                if told
                else "No engine reports its token ids."
            ],
        )

    def smallest_batches(self) -> pd.DataFrame | Verdicts:
        table = [
            [i.finding.subject, row, row == i.smallest.target, i.smallest.minimal, excerpt(i.capture.texts[row])]
            for i in self.investigations
            if i.smallest
            for row in i.smallest.rows
        ]
        if not table:
            return Verdicts([], ["No live engine failed, so there is nothing to shrink."])
        return pd.DataFrame(table, columns=["subject", "row", "is the wrong one", "batch is minimal", "text"])
