"""Before the reference judges anything, it must give what the model's plain `forward` gives."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from numdrift.protocol.architecture import removing
from numdrift.protocol.channel import PublicRefusal
from numdrift.protocol.inputs import NO_TEXT
from numdrift.protocol.recipe import Recipe
from numdrift.workers.huggingface.arithmetic import HalfCasts
from numdrift.workers.huggingface.replay import Batch, Replay
from numdrift.workers.huggingface.routing import Choices
from numdrift.workers.huggingface.sweep import sweep
from numdrift.workers.huggingface.wiring import Feed

# Only the first two begin alike.
INPUTS = ((5, 6, 7, 8, 9, 10, 11, 12), (5, 12, 7, 10, 9, 8, 11, 6), (13, 11, 9, 7, 5, 6, 8, 10))
# In float32 each way runs the same batch, so that rounding cannot send a token to another expert.
LARGEST_ERROR = 1e-4
SHARE_OF_BFLOAT16 = 0.01  # of its error; that of float32 is 2**-16 of it
AS_WRITTEN = Recipe(keeps_half_casts=True, linear_inputs="none")
REBUILT = replace(AS_WRITTEN, config=(removing("transformers_version"),))  # a change that changes nothing
REMEDY = "Compare two engines with `against` and `-p reference none`, or choose another model."


def check_against_forward(replay: Replay, recipe: Recipe, device: str) -> dict[str, Any]:
    """Refuses the model, or returns the facts that the check has found. Its passes share one reading of the weights."""
    network, casts, choices = replay.network, HalfCasts(), Choices()
    through_head = recipe.output == "logits" or bool(recipe.score_tokens)
    if through_head and getattr(network.model.config.get_text_config(), "prefix_lm", False):
        # transformers runs it causally unless it is told where the prompt ends, so the check below would pass.
        raise PublicRefusal(f"it reads its prompt in both directions (`prefix_lm`). {REMEDY}")
    try:
        rebuilds = bool(network.under(REBUILT.config))
    except ValueError:  # its own numbers are right, and only a search cannot change its config
        traceback.print_exc()
        rebuilds = False
    replayed = functools.partial(_replayed, replay, through_head, device)
    states_alone = replace(AS_WRITTEN, layer=len(network.blocks) if network.source.classifies else -1)
    plain, in_parts, rebuilt, exact, states = sweep(
        [
            lambda: _plain(replay, through_head, device, casts, choices),
            lambda: replayed(AS_WRITTEN),
            lambda: replayed(REBUILT) if rebuilds else None,
            lambda: replayed(AS_WRITTEN, "float64"),
            lambda: _replayed(replay, False, device, states_alone),
        ]
    )
    require_finite(plain, "float32")
    assert plain is not None
    if recipe.output == "logits" and _error(plain[0, 0], plain[1, 0]) > LARGEST_ERROR:
        raise PublicRefusal("its logits depend on later tokens, so they are no logprobs. Name a causal language model.")
    _require_same(in_parts, plain, "run in parts, as the reference runs it")
    _require_same_in_float64(exact, lambda: replayed(AS_WRITTEN, "bfloat16"), plain, bool(casts.seen))
    if rebuilds:
        _require_same(rebuilt, plain, "built anew from its unchanged config.json")
    if recipe.output != "logits":  # the rest of the recipe
        trial = replace(recipe, token_ids=INPUTS[0][:3])
        require_finite(replay.vectors([(trial, NO_TEXT)], "float64", device, keep_states=False)[0], "float64")
    assert states is not None
    is_causal = torch.allclose(states[0, 0], states[1, 0], rtol=1e-5, atol=1e-6)
    return {"rebuilds": rebuilds, "half_casts": casts.seen, "has_experts": bool(choices.seen), "causal": is_causal}


def require_finite(output: torch.Tensor | None, precision: str) -> None:
    if output is None or not output.isfinite().all():
        raise PublicRefusal(
            f"in transformers it gives NaN or infinity in {precision}, so nothing can be judged against it. Check its "
            "weights and config.json."
        )


def _plain(replay: Replay, through_head: bool, device: str, casts: HalfCasts, choices: Choices) -> torch.Tensor:
    network, ids = replay.network, torch.tensor(INPUTS, device=device)
    with (network.whole_running if through_head else network.running)("float32", device, AS_WRITTEN) as model:
        with casts, choices:
            output = model(input_ids=ids, return_dict=True)
        return (output.logits if through_head else output[0]).cpu()


def _replayed(
    replay: Replay, through_head: bool, device: str, recipe: Recipe, precision: str = "float32"
) -> torch.Tensor | None:
    feeds = [Feed.of(Recipe(), ids, 0) for ids in INPUTS]
    if not (found := replay.forward(Batch(recipe, precision, feeds), device)):
        return None
    states = torch.stack(found)
    return replay.network.logits(recipe, states.to(device)).cpu() if through_head else states


def _error(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found - expected).norm() / expected.norm().clamp(min=1e-30))


def _require_same_in_float64(
    exact: torch.Tensor | None, in_bfloat16: Callable[[], torch.Tensor | None], plain: torch.Tensor, casts_to_half: bool
) -> None:
    def gap(found: torch.Tensor | None, precision: str) -> float:
        """On the closest input: a wrong constant moves them all, and a near tie between experts only one."""
        if found is None:
            raise PublicRefusal(f"transformers cannot run it in {precision}. {REMEDY}")
        return min(map(_error, found.reshape(plain.shape), plain))

    # A model that amplifies rounding does so in bfloat16 too. One that casts to half rounds as coarsely in any dtype.
    share = 1.0 if casts_to_half else SHARE_OF_BFLOAT16
    error = gap(exact, "float64")
    require_finite(exact, "float64")
    if error > LARGEST_ERROR and error > share * gap(in_bfloat16(), "bfloat16"):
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
