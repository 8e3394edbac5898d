"""The cases that sampler paths are run on."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from numdrift.protocol.sampling import LAYOUTS, FilterCase
from numdrift.records.sentences import Sentence, say
from numdrift.records.wording import count, listing

CRAFTED = ("bell", "ties", "flat", "one peak", "masked")
LOGITS = ("real", *CRAFTED, "reported")
LOGITS_IN_WORDS = {
    "real": say("the model's logits"),
    "bell": say("random logits"),
    "ties": say("heavily tied logits"),
    "flat": say("nearly equal logits"),
    "one peak": say("single-peak logits"),
    "masked": say("mostly masked logits"),
    "reported": say("evenly spaced logits"),
}
LAYOUTS_IN_WORDS = {
    "contiguous": say("contiguous in memory"),
    "padded rows": say("sliced from a wider tensor"),
    "storage offset": say("viewed at a storage offset"),
    "column stride": say("viewed with a column stride of 2"),
    "transposed": say("stored transposed"),
}
TEMPERATURES = (0.1, 0.7, 1.0, 1.5)
FILTERS = ("k", "p", "k and p", "mixed")
ROWS = (1, 7, 8)  # 0.17 to 0.21 change to Triton at 8 rows; an engine's other thresholds are added to its grid
VOCABULARIES = (1024, 1031, 8209)  # a power of two, a prime, and just over one GPU tile
TOP_KS = (1, 5, 20, 50, 200)
TOP_PS = (0.5, 0.8, 0.9, 0.95, 0.99)


def covering_pairs(factors: Sequence[Sequence[Any]], random: np.random.Generator) -> list[tuple[Any, ...]]:
    """Few combinations of levels, in which each level of any factor meets each level of any other."""
    combinations = list(itertools.product(*factors))
    pairs = {
        combinations[index]: set(itertools.combinations(enumerate(combinations[index]), 2))
        for index in random.permutation(len(combinations))
    }
    wanted, chosen = set().union(*pairs.values()), []
    while wanted:
        chosen.append(max(pairs, key=lambda combination: len(pairs[combination] & wanted)))
        wanted -= pairs[chosen[-1]]
    return sorted(chosen, key=combinations.index)


def crafted(kind: str, rows: int, vocabulary: int, random: np.random.Generator) -> np.ndarray:
    logits = random.normal(0, 3, (rows, vocabulary))
    if kind == "ties":
        return np.round(logits * 2) / 2
    if kind == "flat":  # all equal in the first row, and nearly so in the others
        return logits * 1e-3 * np.arange(rows)[:, None]
    if kind == "one peak":
        logits[np.arange(rows), random.integers(vocabulary, size=rows)] = 22
    if kind == "masked":  # as under a grammar: some rows allow fewer tokens than k
        allowed = np.resize([30, 3, vocabulary // 2], (rows, 1))
        logits[random.random(logits.shape).argsort(1) >= allowed] = -np.inf
    return logits


def reported() -> FilterCase:
    """The input of vLLM's issue 42684."""
    logits = np.tile(np.linspace(10, -10, 1024, dtype=np.float32), (16, 1))
    return FilterCase(logits, p=[0.95] * 16, layout="padded rows", kind="reported", sentinel=-1000)


def _settings(filters: str, rows: int, vocabulary: int, random: np.random.Generator) -> dict[str, Any]:
    """Each row's `k` and `p`, for one of the `FILTERS`."""
    if filters == "mixed":
        turn = np.arange(rows) % 4  # both, k alone, p alone, neither
        k, p = random.choice(TOP_KS, rows), random.choice(TOP_PS, rows)
        return {"k": np.where(turn < 2, k, vocabulary).tolist(), "p": np.where(turn % 2 == 0, p, 1.0).tolist()}
    settings: dict[str, Any] = {}
    if filters != "p":
        choices = TOP_KS if filters == "k" else TOP_KS[1:]  # k = 1 would leave top-p nothing to do
        settings["k"] = [int(random.choice(choices))] * rows
    if filters != "k":
        settings["p"] = [float(random.choice(TOP_PS))] * rows
    return settings


def build_grid(
    kinds: Sequence[str],
    seed: int,
    temperatures: Sequence[float] = (),
    vocabularies: Sequence[int] = (),
    real: np.ndarray | None = None,
    full: bool = False,
) -> list[FilterCase]:
    """`real` holds a model's logits, a row for each prompt."""
    random = np.random.default_rng(seed)
    vocabularies = vocabularies or VOCABULARIES
    varied_kinds = [kind for kind in kinds if kind != "reported"]
    factors: list[Sequence[Any]] = [varied_kinds, temperatures or TEMPERATURES, FILTERS, LAYOUTS, ROWS, vocabularies]
    combinations = itertools.product(*factors) if full else covering_pairs(factors, random)
    cases = []
    for kind, temperature, filters, layout, rows, vocabulary in combinations:
        if kind != "real":
            logits = crafted(kind, rows, vocabulary, random)
        elif real is None or (full and vocabulary != vocabularies[0]):  # real logits have only one vocabulary
            continue
        else:
            logits = real[random.choice(len(real), rows, replace=rows > len(real))]
        tempered = logits.astype(np.float32) / np.float32(temperature)
        settings = _settings(filters, rows, logits.shape[1], random)
        cases.append(FilterCase(tempered, layout=layout, kind=kind, temperature=temperature, **settings))
    for kind in CRAFTED:
        if kind in kinds:
            cases += _top_p_cases(kind, vocabularies[0], random)
    if "reported" in kinds:
        cases.append(reported())
    return cases


def _top_p_cases(kind: str, vocabulary: int, random: np.random.Generator) -> list[FilterCase]:
    """Top-p has the most ways to fail, so one row of logits gets every p, and the largest p after top-k."""
    row = crafted(kind, 2, vocabulary, random)[1:]  # the second, since a first `flat` row is all ties
    logits = np.repeat(row, len(TOP_PS), 0).astype(np.float32)
    return [
        FilterCase(logits, p=list(TOP_PS), kind=kind),
        FilterCase(logits[:2], k=[5, 20], p=[max(TOP_PS)] * 2, kind=kind),
    ]


def around(threshold: int, seed: int) -> list[FilterCase]:
    """Both sides of a dispatch threshold. Few rows are filtered, since the interpreter is slow."""
    random = np.random.default_rng([seed, threshold])
    case = FilterCase(crafted("bell", threshold, 257, random).astype(np.float32), kind="bell", layout="padded rows")
    busy = np.isin(np.arange(threshold), [0, 1, threshold // 2, threshold - 2, threshold - 1])
    k = np.where(busy & (np.arange(threshold) % 2 == 1), 20, case.vocabulary)
    case = replace(case, k=k.tolist(), p=np.where(busy, 0.9, 1).tolist())
    return [case.part(list(range(rows))) for rows in (threshold - 1, threshold) if rows not in (0, *ROWS)]


def _is_mixed(case: FilterCase) -> bool:
    return len({case.settings_of(row) for row in range(case.rows)}) > 1


def filters_of(case: FilterCase) -> str:
    if _is_mixed(case):
        return "mixed"
    settings = zip("kp", case.settings_of(0))
    return " ".join(f"{name}={value:.4g}" for name, value in settings if value) or "no filter"


def filters_in_words(case: FilterCase, row: int) -> Sentence:
    settings = zip((say("top-k"), say("top-p")), case.settings_of(row))
    return listing([say("{} {:.6g}", name, value) for name, value in settings if value]) or say("no filter")


def described(case: FilterCase) -> Sentence:
    """Such as "top-p 0.9, temperature 0.1, 8 rows of 1,024 tokens, random logits sliced from a wider tensor"."""
    filters = filters_in_words(case, 0)
    if _is_mixed(case):
        used = [name for name, values in ((say("top-k"), case.k), (say("top-p"), case.p)) if values is not None]
        filters = say("per-row {}", listing(used))
    logits = LOGITS_IN_WORDS.get(case.kind, say("logits"))
    if case.layout != "contiguous":
        logits = say("{} {}", logits, LAYOUTS_IN_WORDS[case.layout])
    shape = say("{} of {:,} tokens", count(case.rows, "row"), case.vocabulary)
    return say(", ").join([filters, say("temperature {:g}", case.temperature), shape, logits])


def label_of(case: FilterCase) -> str:
    return f"{case.kind}, T={case.temperature:g}, {filters_of(case)}, {case.rows}×{case.vocabulary}, {case.layout}"
