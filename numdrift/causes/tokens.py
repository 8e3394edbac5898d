"""Causes in tokenizing: special tokens, text normalization, prompts and truncation."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from numdrift.causes.deadline import check_time
from numdrift.causes.edits import Edit, edit
from numdrift.causes.screen import Screen
from numdrift.engines.reference import as_request
from numdrift.measure.cost import spearman
from numdrift.protocol.text_edits import TEXT_EDIT_SLOTS, TEXT_EDITS, TOKENIZER_EDITS, TOKENIZER_FILE
from numdrift.records.wording import excerpt

Token = TypeVar("Token")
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


def _change_at(place: str, expected: Sequence[str], actual: Sequence[str]) -> str:
    old, new = (" ".join(f"`{name}`" for name in names) for names in (expected, actual))
    if not expected:
        return f"adds {new} at the {place}"
    if not actual:
        return f"omits {old} at the {place}"
    if list(actual) == 2 * list(expected):
        return f"adds a second {old} at the {place}"
    return f"puts {new} instead of {old} at the {place}"


def special_token_change(expected: Sequence[Token], actual: Sequence[Token], names: Mapping[Token, str]) -> str:
    """Completes "The engine ..." for two rows of tokens that differ only in the special ones, which `names` holds."""

    def leading(tokens: Sequence[Token]) -> list[str]:
        return [names[token] for token in itertools.takewhile(names.__contains__, tokens)]

    ends = {
        "start": (leading(expected), leading(actual)),
        "end": (leading(expected[::-1])[::-1], leading(actual[::-1])[::-1]),
    }
    changes = [_change_at(place, old, new) for place, (old, new) in ends.items() if old != new]
    return " and ".join(changes) or "places special tokens differently inside the text"


def special_tokens(screen: Screen) -> Iterator[Edit]:
    special = screen.case.facts["special_tokens"]
    added = (tuple(special["lead"]), tuple(special["trail"]))
    (lead, trail), roles = ((), ()) if screen.recipe.chat else added, special["roles"]  # a template writes its own

    def options(own: tuple[int, ...], *names: str) -> list[tuple[int, ...]]:
        return list(
            dict.fromkeys([own, (), own * 2, *((roles[n],) for n in names if not own and roles[n] is not None)])
        )

    def names(ids: tuple[int, ...]) -> list[str]:
        return screen.case.reference.cached("decode", rows=[list(ids)]).body["tokens"][0] if ids else []

    combinations = [*itertools.product(options(lead, "bos", "cls"), options(trail, "eos", "sep", "pad"))]
    combinations += [added]
    combinations += [pair for pair in _extra_tokens(screen) if set(pair[0] + pair[1]) <= set(special["all"])]
    for front, behind in combinations:
        ends = [("start", lead, front), ("end", trail, behind)]
        if action := " and ".join(_change_at(place, names(old), names(new)) for place, old, new in ends if old != new):
            label = action.replace("`", "")
            for after_cut in (False, True):
                yield edit(
                    "special-tokens", action, label=label, lead=front, trail=behind, specials_after_cut=after_cut
                )


def _extra_tokens(screen: Screen) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The tokens that the engine reports before and after the text's own."""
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
        yield edit(cause, name, slot=TEXT_EDIT_SLOTS.get(name, name), text_edits=(name,))
    for name, change in TOKENIZER_EDITS.items():
        declared = "tokenizer.json" if name == TOKENIZER_FILE else ""
        yield edit(cause, name, slot=change.slot, declared_in=declared, text_edits=(name,))
    if screen.recipe.lower_case:
        yield edit(cause, "ignores `do_lower_case`", slot="lower_case", lower_case=False)


def reported_ids(screen: Screen) -> Iterator[Edit]:
    if (token_ids := screen.case.capture.token_ids) is not None:
        rows = ("token_ids", (tuple(ids.tolist()) for ids in token_ids))
        action = "produces other token ids than Hugging Face, for a reason that numdrift does not know"
        yield edit(
            "text-normalization", action, label="uses other token ids", slot="token_ids", by_row=rows, provable=False
        )


def _prompt_edit(screen: Screen, prompt: str) -> Edit:
    own = screen.case.reference.recipe.prompt
    if not prompt:
        return edit("prompt", f'leaves out the prefix "{excerpt(own, 120)}"', label="leaves out the prefix", prompt="")
    instead = f' instead of "{excerpt(own, 120)}"' if own else ""
    action = f'adds the prefix "{excerpt(prompt, 120)}" to the text{instead}'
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
    for front, _ in _extra_tokens(screen):
        words = [token for token in front if token not in case.facts["special_tokens"]["all"]]
        known += _spellings(case.reference.call("decode", rows=[words]).body["texts"][0])
    yield from (_prompt_edit(screen, prompt) for prompt in dict.fromkeys(known) if prompt != own)
    yield from screen.best((_prompt_edit(screen, prompt) for prompt in USUAL_PROMPTS if prompt != own), keep=2)
    if case.reference.recipe.chat:
        yield edit(
            "prompt",
            "does not apply the model's chat template",
            label="skips the chat template",
            slot="chat",
            chat="",
        )
    elif case.facts["has_chat_template"]:
        yield edit(
            "prompt",
            "applies the model's chat template",
            label="applies the chat template",
            slot="chat",
            chat="auto",
        )


def searched_prompt(screen: Screen) -> Iterator[Edit]:
    """Search the vocabulary for a prefix. Worth it only if nearly every text fails, and short ones most."""
    case, recipe, fit = screen.case, screen.recipe, screen.fit
    judged = np.isfinite(fit.errors)
    if len(fit.failing) < 0.8 * judged.sum() or not judged.any() or "pooler_output" in recipe.pooling or recipe.chat:
        return
    if case.facts["parameters"] < LARGEST_SEARCHED_MODEL and spearman(case.lengths[judged], fit.errors[judged]) < 0:
        check_time()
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
        action = f"truncates texts to their {'first' if side == 'right' else 'last'} {limit} tokens"
        if raw:
            action += ", cutting off special tokens too"
        action += f" (Hugging Face's limit is {case.reference.max_length})"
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
            f"reads all {longest} tokens of the longest text, while Hugging Face truncates to"
            f" {case.reference.max_length}"
        )
        yield edit("truncation", action, label="does not truncate", max_length=room)
    high = min(uncut[row] - 1, room)
    # A text that already matches was not truncated, so the limit is at least its length.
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
        return edit("truncation", f"truncates texts to {limit} characters", max_characters=limit)

    texts = screen.case.texts
    row = max(screen.rows, key=lambda row: texts[row].characters)
    if (best := screen.scan(limited, 8, texts[row].characters - 1, row)) is not None:
        nearby = sorted(range(max(1, best - 8), best + 9), key=lambda limit: (limit % 10 > 0, limit % 8 > 0))
        yield from screen.best(map(limited, nearby), keep=4, rows=screen.rows)
