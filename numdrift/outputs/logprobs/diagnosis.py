"""Look for the cause of wrong logprobs, and say what to do next."""

from __future__ import annotations

import numpy as np

from numdrift.causes.generators.case import Case, Suspects
from numdrift.causes.generators.proof import Diagnosis, diagnose
from numdrift.engines.bench import Bench
from numdrift.engines.local import checkpoint_of, config_given
from numdrift.engines.scoring import Scorer, TokenSequence
from numdrift.outputs.logprobs.errors import PASSES, LogprobErrors
from numdrift.outputs.logprobs.narrowing import first_wrong_stage
from numdrift.records.wording import progress


def can_search(errors: LogprobErrors) -> bool:
    """A quantized engine differs by design, and NaN fits no hypothesis."""
    is_finite = np.isfinite(errors.tokens["error"]).all() and np.isfinite(errors.ratio)
    return bool(is_finite) and not errors.setup.quantized and not errors.only_when_cached


def find_causes(errors: LogprobErrors, bench: Bench) -> Diagnosis:
    capture, case = errors.capture, _case(errors)
    with first_wrong_stage(bench, capture, case) as (stage, probe):
        place = f" at {stage}" if stage else ""
        progress(f"{capture.spec.subject}: trying changes to the model's config, modules and tensors{place}")
        return diagnose(case, stage, probe)


def _case(errors: LogprobErrors) -> Case:
    """Where only prefill or only decode is wrong, a cause has to explain only that."""
    capture, reference = errors.capture, errors.reference
    generations = [capture.generations[name] for name in ("greedy", "long") if name in capture.generations]
    sequences = [TokenSequence(ids, len(prompt)) for g in generations for prompt, ids in zip(g.prompts, g.sequences)]
    wrong = [name for name in PASSES["greedy"] if name not in errors.right_parts]
    tokens = errors.tokens[errors.tokens["pass"].isin(wrong)][["row", "position", "token", "logprob"]]
    held = checkpoint_of(capture.spec, reference.model)
    theirs, ours = held.source, reference.model.source
    is_other = (theirs.name, theirs.revision) != (ours.name, ours.revision)
    suspects = Suspects(
        config=capture.config or config_given(capture.spec, reference.model),
        checkpoints=(held.checkpoint,) if is_other else (),
        adapters=() if theirs.adapter in ("", ours.adapter) else (theirs.adapter,),
    )
    scorer = Scorer(reference, dict(enumerate(sequences)), errors.device)
    who = "vLLM" if errors.setup.software == "vllm" else "The engine"
    return Case(scorer, tokens, reference.recipe, errors.precisions, suspects, who=who)


def next_step(errors: LogprobErrors, search: Diagnosis | None = None) -> tuple[str | None, str]:
    """The notebook that can take this engine, if any, and the advice."""
    spec = errors.capture.spec
    if errors.only_when_cached:
        return "bisect", "Next, set `enable_prefix_caching=false`, or let `bisect` try that and the other switches."
    if search and search.stage:
        return None, f"Next, compare the engine's code and weights for {search.stage} with transformers'."
    if errors.right_parts == ["prefill"]:
        notebook = "layer_trace" if spec.is_local else None
        if spec.kind == "hf":
            return notebook, "Next, check the KV cache and the position ids, which decoding handles by itself."
        return notebook, (
            "Next, turn off what only decoding uses, one at a time: CUDA graphs, speculative decoding and a quantized"
            " KV cache."
        )
    if spec.kind in ("vllm", "hf"):
        return "layer_trace", "Next, run `layer_trace` with this model and engine to see every stage and token."
    if errors.precision != "float32":
        return None, "Next, run the engine in float32, where a cause is easier to confirm."
    if errors.setup.software == "vllm":
        return None, "Next, run the same checkpoint and settings as a `vllm` engine, which `layer_trace` can follow."
    return None, (
        "Next, compare the engine's hidden states with transformers' (`output_hidden_states=True`), layer by layer."
    )
