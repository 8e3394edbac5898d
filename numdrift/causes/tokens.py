"""Causes in tokenizing: special tokens, text normalization, prompts and truncation."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from numdrift.causes.edits import Edit, edit
from numdrift.causes.screen import Screen
from numdrift.engines.reference import as_request
from numdrift.measure.cost import spearman
from numdrift.protocol.text_edits import TEXT_EDITS, TOKENIZER_EDITS, TOKENIZER_FILE
from numdrift.records.wording import excerpt

# The prefixes that well-known embedding models ask for.
USUAL_PROMPTS = (
    *("query: ", "passage: ", "document: ", "search_query: ", "search_document: ", "classification: ", "clustering: "),
    *("Query: ", "Passage: ", "Document: ", "question: ", "text: ", "task: search result | query: "),
    "title: none | text: ",
    "Represent this sentence for searching relevant passages: ",
    "Instruct: Given a web search query, retrieve relevant passages that answer the query\nQuery: ",
    "Instruct: Retrieve semantically similar text.\nQuery: ",
)
USUAL_LIMITS = (16, 32, 48, 64, 77, 96, 100, 128, 192, 200, 256, 384, 512, 1024, 2048, 4096, 8192)
LARGEST_SEARCHED_MODEL = 2 * 10**8  # weights; the prefix search runs some thousand passes


def special_tokens(screen: Screen) -> Iterator[Edit]:
    special = screen.case.facts["special_tokens"]
    added = (tuple(special["lead"]), tuple(special["trail"]))
    (lead, trail), roles = ((), ()) if screen.recipe.chat else added, special["roles"]  # a template writes its own

    def options(own: tuple[int, ...], *names: str) -> list[tuple[int, ...]]:
        return list(
            dict.fromkeys([own, (), own * 2, *((roles[n],) for n in names if not own and roles[n] is not None)])
        )

    def change(own: tuple[int, ...], new: tuple[int, ...], place: str) -> str:
        names = " ".join(screen.case.reference.cached("decode", rows=[list(new or own)]).body["tokens"][0])
        return f"puts {names} {place}" + (" (doubled)" if own and new == 2 * own else "") if new else f"omits {names}"

    combinations = [*itertools.product(options(lead, "bos", "cls"), options(trail, "eos", "sep", "pad"))]
    combinations += [added]
    combinations += [pair for pair in _surplus(screen) if set(pair[0] + pair[1]) <= set(special["all"])]
    for front, behind in combinations:
        sides = [(lead, front, "in front"), (trail, behind, "behind")]
        if action := " and ".join(change(*side) for side in sides if side[0] != side[1]):
            for after_cut in (False, True):
                yield edit("special-tokens", action, lead=front, trail=behind, specials_after_cut=after_cut)


def _surplus(screen: Screen) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    """What the engine's own token ids hold in front of the text and behind it."""
    case, row = screen.case, screen.rows[0]
    if case.capture.token_ids is None:
        return []
    own = tuple(case.capture.token_ids[row].tolist())
    body = tuple(case.token_ids((edit("prompt", "", prompt="", chat="", lead=(), trail=()),), [row])[0].tolist())
    # A prefix can change the text's first token, so that one may differ.
    for skip in (0, 1):
        for start in range(len(own) - len(body), -1, -1):
            if own[start + skip : start + len(body)] == body[skip:]:
                return [(own[:start], own[start + len(body) :])]
    return []


def text_normalization(screen: Screen) -> Iterator[Edit]:
    cause = "text-normalization"
    for name in TEXT_EDITS:
        slot = "whitespace" if "whitespace" in name else "accents" if "strips" in name else name
        yield edit(cause, name, slot=slot, text_edits=(name,))
    for name, change in TOKENIZER_EDITS.items():
        declared = "tokenizer.json" if name == TOKENIZER_FILE else ""
        yield edit(cause, name, slot=change.slot, declared_in=declared, text_edits=(name,))
    if screen.recipe.lower_case:
        yield edit(cause, "ignores `do_lower_case`", slot="lower_case", lower_case=False)


def reported_ids(screen: Screen) -> Iterator[Edit]:
    if (token_ids := screen.case.capture.token_ids) is not None:
        rows = ("token_ids", (tuple(ids.tolist()) for ids in token_ids))
        action = "tokenizes differently, in a way that no known edit describes (its own token ids were replayed)"
        yield edit(
            "text-normalization", action, label="uses other token ids", slot="token_ids", by_row=rows, provable=False
        )


def _prompt_edit(screen: Screen, prompt: str) -> Edit:
    own = screen.case.reference.recipe.prompt
    if not prompt:
        return edit("prompt", f'leaves out the prefix "{excerpt(own, 120)}"', label="leaves out the prefix", prompt="")
    instead = f' instead of "{excerpt(own, 120)}"' if own else ""
    action = f'puts "{excerpt(prompt, 120)}" in front of the text{instead}'
    return edit("prompt", action, label="uses another prefix" if own else "adds a prefix", prompt=prompt)


def _spellings(prefix: str) -> list[str]:
    return [prefix.replace(" :", ":").rstrip() + " ", prefix + " ", prefix] if prefix.strip() else []


def prompts(screen: Screen) -> Iterator[Edit]:
    case, own = screen.case, screen.case.reference.recipe.prompt
    known = [
        "",
        2 * own,
        case.capture.settings.get("prompt") or "",
        *case.prompts,
        *case.reference.model.prompts.values(),
    ]
    for front, _ in _surplus(screen):
        words = [token for token in front if token not in case.facts["special_tokens"]["all"]]
        known += _spellings(case.reference.call("decode", rows=[words]).body["texts"][0])
    yield from (_prompt_edit(screen, prompt) for prompt in dict.fromkeys(known) if prompt != own)
    yield from screen.best((_prompt_edit(screen, prompt) for prompt in USUAL_PROMPTS if prompt != own), keep=2)
    if case.reference.recipe.chat:
        yield edit(
            "prompt",
            "does not put the text into the model's chat template",
            label="skips the chat template",
            slot="chat",
            chat="",
        )
    elif case.facts["has_chat_template"]:
        yield edit(
            "prompt",
            "puts the text into the model's chat template",
            label="applies the chat template",
            slot="chat",
            chat="auto",
        )


def searched_prompt(screen: Screen) -> Iterator[Edit]:
    """For a prefix that is on no list. A prefix harms every text, and short ones most."""
    case, recipe, fit = screen.case, screen.recipe, screen.fit
    judged = np.isfinite(fit.errors)
    if len(fit.failing) < 0.8 * judged.sum() or not judged.any() or "pooler_output" in recipe.pooling or recipe.chat:
        return
    if case.facts["parameters"] < LARGEST_SEARCHED_MODEL and spearman(case.lengths[judged], fit.errors[judged]) < 0:
        rows = sorted(screen.rows, key=lambda row: case.lengths[row])[:3]
        found = case.reference.call(
            "find_prefix",
            targets=case.vectors[rows],
            recipe=vars(recipe),
            texts=[case.texts[row] for row in rows],
            good_enough=float(np.sum((fit.limits.rounding * fit.floor[rows]) ** 2)),
        )
        yield from (_prompt_edit(screen, prompt) for prompt in _spellings(found.body["prefix"]))


def truncation(screen: Screen) -> Iterator[Edit]:
    case = screen.case

    def limited(limit: int, side: str, raw: bool = False) -> Edit:
        kept = {"right": "the start", "left": "the end"}[side] + (", special tokens cut too" if raw else "")
        action = f"cuts texts at {limit} tokens, keeping {kept} (the reference's limit is {case.reference.max_length})"
        return edit(
            "truncation",
            action,
            label=f"truncates to {limit} tokens",
            max_length=limit,
            truncation_side=side,
            cut_specials=raw,
        )

    request = as_request(case.jobs(screen.hypothesis, screen.rows))
    uncut = dict(zip(screen.rows, case.reference.call("tokenize", **request).arrays["full_lengths"].tolist()))
    row = max(uncut, key=uncut.__getitem__)
    room, longest = case.facts["position_limit"], int(case.reference.uncut_lengths(case.texts).max())
    if case.reference.max_length < longest <= room:  # these texts cannot show where the engine's limit is
        action = (
            f"does not cut texts at {case.reference.max_length} tokens as the reference does: it reads all {longest} of"
            " the longest"
        )
        yield edit("truncation", action, label="does not truncate", max_length=room)
    high = min(uncut[row] - 1, room)
    # A text that is right as it stands was not cut, which bounds the limit from below.
    clean = np.flatnonzero(screen.fit.ratios <= screen.fit.limits.rounding)
    shorter = [length for length in screen.lengths[clean].tolist() if length < uncut[row] - 1]
    low = max(3, int(0.8 * np.quantile(shorter, 0.9)) if shorter else 3)
    stated = case.capture.settings.get("max_length")
    for side in ("right", "left"):
        scanned = screen.scan(lambda limit, side=side: limited(limit, side), low, high, row)  # type: ignore[misc]
        limits = [] if scanned is None else [n for n in range(scanned - 1, scanned + 2) if n <= high]
        limits += [n for n in (*USUAL_LIMITS, stated, room) if isinstance(n, int) and low <= n < longest and n <= room]
        yield from screen.best((limited(n, side, raw) for n in limits for raw in (False, True)), keep=2, rows=[row])


def character_limit(screen: Screen) -> Iterator[Edit]:
    def limited(limit: int) -> Edit:
        return edit("truncation", f"cuts texts at {limit} characters", max_characters=limit)

    texts = screen.case.texts
    row = max(screen.rows, key=lambda row: len(texts[row]))
    if (best := screen.scan(limited, 8, len(texts[row]) - 1, row)) is not None:
        nearby = sorted(range(max(1, best - 8), best + 9), key=lambda limit: (limit % 10 > 0, limit % 8 > 0))
        yield from screen.best(map(limited, nearby), keep=4, rows=screen.rows)
