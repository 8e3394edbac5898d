"""What a quantization costs, and whether a GGUF file's tensors are the checkpoint's."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd

from numdrift.causes.catalogue import cause
from numdrift.engines.reference import Reference
from numdrift.measure.verdict import judge, limits_of
from numdrift.outputs.logprobs import Logprobs
from numdrift.records.results import HEALTHY, Finding
from numdrift.records.sentences import Public, Sentence, say
from numdrift.records.wording import code, count, listing, size, times

TENSOR_LIMITS = limits_of("bfloat16")  # as there, the error comes from storing values
CONVERT_ANEW = say(
    "Convert and quantize the file anew from this checkpoint, or download it again. If it comes from another"
    " checkpoint, name that as the model."
)


def cost_of_quantizing(output: Logprobs, tokens: pd.DataFrame, precision: str) -> dict[str, float]:
    """How far the original weights' logprobs of the judged `tokens` are from the quantized ones'. Empty without any."""
    model = output.reference.model
    if not model.original:
        return {}
    recipe = replace(output.recipe, checkpoint=model.original)
    original = output.replay.truth(recipe, output.tokens.loc[tokens.index], precision)
    gaps = np.abs(original - tokens["truth"].to_numpy())
    return {"quantization_cost": float(gaps.mean()), "largest_quantization_cost": float(gaps.max())}


def gguf_finding(reference: Reference) -> Finding:
    """The reference has the file's weights, so a damaged one shows only here."""
    tensors = pd.DataFrame(reference.cached("gguf_errors").body["tensors"]).astype({"ratio": float, "error": float})
    tensors = tensors.fillna({"ratio": np.inf}).sort_values("ratio", ascending=False).drop_duplicates("tensor")
    worst, total = tensors.iloc[0], count(len(tensors), "tensor")
    verdict = judge(worst["ratio"], TENSOR_LIMITS)
    metrics = {"noise_ratio": worst["ratio"], "tensors": len(tensors)}
    if verdict in HEALTHY:
        types = listing([Public(name) for name in tensors["type"].value_counts().index])
        summary = say(
            "Each of the GGUF file's {} ({}) is the checkpoint's, up to the error of its type. The largest relative"
            " error is {}.",
            total,
            types,
            size(tensors["error"].max()),
        )
        return Finding(Sentence(), verdict, summary, metrics=metrics)
    wrong = tensors[tensors["ratio"] > TENSOR_LIMITS.rounding]["tensor"].tolist()
    summary = say(
        "The GGUF file differs from the checkpoint in {} of its {}, by more than quantizing explains. The file is at"
        " fault there, and not the server.",
        len(wrong),
        total,
    )
    detail = say(
        "{names}: in {name}, the relative error is {error} where {kind} gives about {floor}, and its worst part is at"
        " {ratio} that.",
        names=listing([code(name) for name in wrong]),
        name=say("it") if len(wrong) == 1 else say("the first"),
        error=size(worst["error"]),
        kind=Public(worst["type"]),
        floor=size(worst["floor"]),
        ratio=times(worst["ratio"]),
    )
    found = cause("weights", "confirmed" if verdict == "defect" else "suspected", detail, CONVERT_ANEW)
    return Finding(Sentence(), verdict, summary, metrics=metrics | {"differing_weights": wrong}, causes=[found])
