"""The search for the cause of a generator's wrong logprobs, and what to try if it finds none."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from numdrift.causes.bias_finding import NO_CHECK
from numdrift.causes.detectors.broken import cause_of_broken
from numdrift.causes.diagnosis import explain_logprobs
from numdrift.causes.explanation import Explanation
from numdrift.causes.families.wiring import with_the_fit
from numdrift.compare.bias_sample import Budget, cut_to
from numdrift.compare.logprobs.passes import PASSES, sequences_of
from numdrift.compare.setup import suspects_of
from numdrift.engines.bench import Bench
from numdrift.engines.kinds import engine_named
from numdrift.outputs.logprobs import Logprobs
from numdrift.outputs.stage import Look, looked_into, record_sequence
from numdrift.records.captures import MAIN
from numdrift.records.progress import progress
from numdrift.records.sentences import Public, Sentence, say
from numdrift.records.wording import code

if TYPE_CHECKING:
    from numdrift.compare.logprobs.comparison import LogprobComparison

NO_FIT = say("No cause can be confirmed, since NaN would fit any change that breaks the model.")


def find_causes(comparison: LogprobComparison, bench: Bench) -> Explanation:
    """Where only prefill or only decode is wrong, a cause has to explain only that."""
    capture, reference, tokens = comparison.capture, comparison.reference, comparison.tokens
    sequences = [own for name in MAIN if name in capture.generations for own in sequences_of(capture.generations[name])]
    replay = comparison.output.replay.for_search(dict(enumerate(sequences)))
    wrong_passes = [name for name in PASSES["greedy"] if name not in comparison.right_parts]
    wrong = tokens.loc[tokens["pass"].isin(wrong_passes), ["row", "position", "token", "logprob"]]
    output = Logprobs(replay, wrong, reference.recipe, comparison.setup.precisions)
    row = int(output.row_of[~output.judged][0]) if not output.judged.all() else output.screened[0]

    def look_into(row: int) -> AbstractContextManager[Look]:
        return looked_into(bench, capture, comparison.precision, partial(record_sequence, bench, capture, output, row))

    who = capture.spec.capitalized_name
    with look_into(row) as look:
        if comparison.not_finite:
            causes = cause_of_broken(output, row, look.placement, look_into, who)
            is_proven = any(own.evidence == "confirmed" for own in causes)
            stopped = Sentence() if is_proven else NO_FIT
            found = Explanation(comparison.precision, comparison.limits.rounding, causes, stopped=stopped)
        else:
            progress(f"{comparison.name}: trying changes to the model's config, modules and tensors")
            suspects = suspects_of(capture, reference, placement=look.placement)
            found = explain_logprobs(output, suspects, who, look)
            found = replace(found, causes=with_the_fit(found.causes, look.placement, who))
    return replace(found, look=replace(look, ask=None))


def with_bias_check(comparison: LogprobComparison, bias_tokens: int) -> LogprobComparison:
    """On each token once. A list of top tokens favours those that rounding has raised, and so is left out."""
    if not comparison.is_open_to_bias or comparison.bias is not NO_CHECK or comparison.is_explained_without_search:
        return comparison
    whole, reference = comparison.output, comparison.reference
    tokens = (
        whole.tokens.loc[comparison.counted.index].query("chosen").drop_duplicates(["context", "token"], keep="last")
    )
    positions = tokens.groupby("row")["position"]
    sample = cut_to(Budget.of(reference, bias_tokens).ends(positions.min(), positions.max() + 1), whole.replay, tokens)
    output = Logprobs(*sample, reference.recipe, (comparison.precision,)) if sample else None
    suspects = suspects_of(comparison.capture, reference)
    return comparison.tested_for_bias(output, suspects, comparison.spec.capitalized_name)


def next_step(comparison: LogprobComparison) -> tuple[str | None, Sentence]:
    """The notebook that can take this engine, if any, and the advice."""
    engine, search = comparison.spec.engine, comparison.search
    if search and search.stage:
        return None, say("Next, compare the engine's code and weights for {} with transformers'.", Public(search.stage))
    if comparison.right_parts == ["prefill"]:
        return "layer_trace" if engine.can_trace else None, say("Next, {}.", engine.decoding_advice)
    if engine.can_trace:
        return "layer_trace", say("Next, run `layer_trace` with this model and engine to see every stage and token.")
    if comparison.precision != "float32":
        return None, say("Next, run the engine in float32, where a cause is easier to confirm.")
    if (local := engine_named(comparison.setup.software.kind)).can_trace:
        return None, say(
            "Next, run the same checkpoint and settings as a {} engine, which `layer_trace` can follow.",
            code(local.kind),
        )
    return None, say(
        "Next, compare the engine's hidden states with transformers' (`output_hidden_states=True`), layer by layer."
    )
