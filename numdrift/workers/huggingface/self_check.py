"""Before the reference judges anything, it must give what the model's plain `forward` gives."""

from __future__ import annotations

import traceback
from dataclasses import replace
from typing import Any

import torch

from numdrift.protocol.architecture import removing
from numdrift.protocol.channel import PublicRefusal
from numdrift.protocol.inputs import NO_TEXT
from numdrift.protocol.recipe import Recipe
from numdrift.workers.huggingface.arithmetic import HalfCasts
from numdrift.workers.huggingface.replay import Replay

# Only the first two begin alike.
INPUTS = ((5, 6, 7, 8, 9, 10, 11, 12), (5, 12, 7, 10, 9, 8, 11, 6), (13, 11, 9, 7, 5, 6, 8, 10))
# In float32 each way runs the same batch, so that rounding cannot send a token to another expert.
LARGEST_ERROR = 1e-4
SHARE_OF_BFLOAT16 = 0.01  # of its error; that of float32 is 2**-16 of it
AS_WRITTEN = Recipe(keeps_half_casts=True, linear_inputs="none")
REBUILT = replace(AS_WRITTEN, config=(removing("transformers_version"),))  # a change that changes nothing
REMEDY = "Compare two engines with `against` and `-p reference none`, or choose another model."


def check_against_forward(replay: Replay, recipe: Recipe, device: str) -> dict[str, Any]:
    """Refuses the model, or returns the facts that the check has found."""
    through_head = recipe.output == "logits" or bool(recipe.score_tokens)
    casts = HalfCasts()
    plain = _plain(replay, through_head, device, casts)
    require_finite(plain, "float32")
    if recipe.output == "logits" and _error(plain[0, 0], plain[1, 0]) > LARGEST_ERROR:
        raise PublicRefusal("its logits depend on later tokens, so they are no logprobs. Name a causal language model.")
    _require_same(_replayed(replay, AS_WRITTEN, through_head, device), plain, "run in parts, as the reference runs it")
    _require_same_in_float64(replay, through_head, device, plain, bool(casts.seen))
    try:
        replay.network.under(REBUILT.config)
    except ValueError:  # its own numbers are right, and only a search cannot change its config
        traceback.print_exc()
        return {"rebuilds": False, "half_casts": casts.seen}
    _require_same(_replayed(replay, REBUILT, through_head, device), plain, "built anew from its unchanged config.json")
    return {"rebuilds": True, "half_casts": casts.seen}


def require_finite(output: torch.Tensor | None, precision: str) -> None:
    if output is None or not output.isfinite().all():
        raise PublicRefusal(
            f"in transformers it gives NaN or infinity in {precision}, so nothing can be judged against it. Check its "
            "weights and config.json."
        )


def _plain(replay: Replay, through_head: bool, device: str, casts: HalfCasts) -> torch.Tensor:
    network, ids = replay.network, torch.tensor(INPUTS, device=device)
    with network.running("float32", device, AS_WRITTEN) as model:
        if not through_head:
            with casts:
                return model(input_ids=ids)[0].cpu()
        with network.head(AS_WRITTEN).cast_to(torch.float32, ids.device), casts:
            return network.whole(input_ids=ids, return_dict=True).logits.cpu()


def _replayed(
    replay: Replay, recipe: Recipe, through_head: bool, device: str, precision: str = "float32"
) -> torch.Tensor | None:
    jobs = [(replace(recipe, token_ids=ids), NO_TEXT) for ids in INPUTS]
    found = {number: states for number, _, states in replay.states(jobs, precision, device, keep=False)}
    if len(found) < len(jobs):
        return None
    states = torch.stack([found[number] for number in range(len(jobs))])
    return replay.network.logits(recipe, states.to(device)).cpu() if through_head else states


def _error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found - expected).norm() / expected.norm().clamp(min=1e-30))


def _require_same_in_float64(
    replay: Replay, through_head: bool, device: str, plain: torch.Tensor, casts_to_half: bool
) -> None:
    def gap(precision: str) -> float:
        """On the closest input: a wrong constant moves them all, and a near tie between experts only one."""
        found = _replayed(replay, AS_WRITTEN, through_head, device, precision)
        if found is None:
            raise PublicRefusal(f"transformers cannot run it in {precision}. {REMEDY}")
        return min(map(_error, found.reshape(plain.shape), plain))

    # A model that amplifies rounding does so in bfloat16 too. One that casts to half rounds as coarsely in any dtype.
    share = 1.0 if casts_to_half else SHARE_OF_BFLOAT16
    if (error := gap("float64")) > LARGEST_ERROR and error > share * gap("bfloat16"):
        raise PublicRefusal(
            f"in float64 its output differs by {error:.2g} from that of its plain `forward`, which is more than "
            f"rounding explains. {REMEDY}"
        )


def _require_same(found: torch.Tensor | None, plain: torch.Tensor, how: str) -> None:
    if found is None or found.numel() != plain.numel():
        raise PublicRefusal(f"it does not give the output of its plain `forward` when it is {how}. {REMEDY}")
    if not (error := _error(found.reshape(plain.shape), plain)) <= LARGEST_ERROR:
        raise PublicRefusal(
            f"its output differs by {error:.2g} from that of its plain `forward` when it is {how}. {REMEDY}"
        )
