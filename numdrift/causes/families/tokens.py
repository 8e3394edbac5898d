"""Causes in tokenizing: special tokens, text normalization, prompts and truncation."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from numdrift.engines.reference import as_request
from numdrift.measure.statistics import spearman
from numdrift.method.case import Screen
from numdrift.method.deadline import check_time
from numdrift.method.edits import Edit, edit
from numdrift.outputs.pooled import Pooled
from numdrift.protocol.text_edits import TEXT_EDIT_SLOTS, TEXT_EDITS, TOKENIZER_EDITS, TOKENIZER_FILE
from numdrift.records.public_names import is_plain_prompt
from numdrift.records.sentences import Public, Sentence, UserText, say
from numdrift.records.wording import code, excerpt

Token = TypeVar("Token")
Ids = tuple[int, ...]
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


def _change_at(place: Sentence, expected: Sequence[str], actual: Sequence[str]) -> Sentence:
    old, new = (say(" ").join(map(code, names)) for names in (expected, actual))
    if not expected:
        return say("adds {} at the {}", new, place)
    if not actual:
        return say("omits {} at the {}", old, place)
    if list(actual) == 2 * list(expected):
        return say("adds a second {} at the {}", old, place)
    return say("puts {} instead of {} at the {}", new, old, place)


def _change_at_the_ends(start: tuple[list[str], list[str]], end: tuple[list[str], list[str]]) -> Sentence:
    """Each end has the special tokens that are expected there, and the engine's."""
    ends = [(say("start"), *start), (say("end"), *end)]
    return say(" and ").join(_change_at(place, old, new) for place, old, new in ends if old != new)


def special_token_change(expected: Sequence[Token], actual: Sequence[Token], names: Mapping[Token, str]) -> Sentence:
    """Completes "The engine ..." for two rows of tokens that differ only in the special ones, which `names` holds."""

    def leading(tokens: Sequence[Token]) -> list[str]:
        return [names[token] for token in itertools.takewhile(names.__contains__, tokens)]

    start, end = (leading(expected), leading(actual)), (leading(expected[::-1])[::-1], leading(actual[::-1])[::-1])
    return _change_at_the_ends(start, end) or say("places special tokens differently inside the text")


def special_tokens(screen: Screen[Pooled]) -> Iterator[Edit]:
    output = screen.output
    special = output.facts["special_tokens"]
    added = (tuple(special["lead"]), tuple(special["trail"]))
    lead, trail = ((), ()) if output.recipe_under(screen.hypothesis).chat else added  # a template writes its own

    def options(own: Ids, *roles: str) -> list[Ids]:
        if own:
            return [own, (), own * 2]
        return [(), *((special["roles"][role],) for role in roles if special["roles"][role] is not None)]

    def names(ids: Ids) -> list[str]:
        return output.reference.cached("decode", rows=[list(ids)]).body["tokens"][0] if ids else []

    combinations = [*itertools.product(options(lead, "bos", "cls"), options(trail, "eos", "sep", "pad")), added]
    combinations += [pair for pair in _extra_tokens(screen) if set(pair[0] + pair[1]) <= set(special["all"])]
    for front, behind in combinations:
        if action := _change_at_the_ends((names(lead), names(front)), (names(trail), names(behind))):
            changed = partial(edit, "special-tokens", action, label=Public(action.replace("`", "")))
            yield changed(lead=front, trail=behind, specials_after_cut=False)
            yield changed(lead=front, trail=behind, specials_after_cut=True)


def _extra_tokens(screen: Screen[Pooled]) -> list[tuple[Ids, Ids]]:
    """The tokens that the engine reports before and after the text's own."""
    output, row = screen.output, screen.rows[0]
    if output.capture.token_ids is None:
        return []
    own = tuple(output.capture.token_ids[row].tolist())
    bare = edit("prompt", say("adds nothing to the text"), prompt="", chat="", lead=(), trail=())
    body = tuple(output.token_ids((bare,), [row])[0].tolist())
    # A prefix can change the text's first token, so that one may differ.
    for skip in (0, 1):
        for start in range(len(own) - len(body), -1, -1):
            if own[start + skip : start + len(body)] == body[skip:]:
                return [(own[:start], own[start + len(body) :])]
    return []


def text_normalization(screen: Screen[Pooled]) -> Iterator[Edit]:
    changed = partial(edit, "text-normalization")
    for name in TEXT_EDITS:
        yield changed(Public(name), slot=TEXT_EDIT_SLOTS.get(name, name), text_edits=(name,))
    for name, change in TOKENIZER_EDITS.items():
        declared = "tokenizer.json" if name == TOKENIZER_FILE else ""
        yield changed(Public(name), slot=change.slot, declared_in=declared, text_edits=(name,))
    if screen.output.recipe_under(screen.hypothesis).lower_case:
        yield changed(say("ignores `do_lower_case`"), slot="lower_case", lower_case=False)


def reported_ids(screen: Screen[Pooled]) -> Iterator[Edit]:
    if (token_ids := screen.output.capture.token_ids) is not None:
        yield edit(
            "text-normalization",
            say("produces other token ids than Hugging Face, for a reason that numdrift does not know"),
            label=say("uses other token ids"),
            slot="token_ids",
            by_row=("token_ids", (tuple(ids.tolist()) for ids in token_ids)),
            provable=False,
        )


def _quoted(screen: Screen[Pooled], prompt: str) -> Sentence:
    """The model's own prompts are public, and so are the usual ones, unless the user typed them."""
    output, model = screen.output, screen.output.reference.model
    typed = [*screen.case.suspects.prompts, output.capture.settings.get("prompt"), output.recipe.prompt]
    is_usual = prompt in USUAL_PROMPTS and prompt not in typed
    is_public = is_usual or is_plain_prompt(prompt) or prompt in (model.recipe.prompt, *model.prompts.values())
    quoted = f'"{excerpt(prompt, 120)}"'
    return Public(quoted) if is_public else UserText(quoted)


def _prompt_edit(screen: Screen[Pooled], prompt: str) -> Edit:
    own = screen.output.recipe.prompt
    if not prompt:
        action, label = say("leaves out the prefix {}", _quoted(screen, own)), say("leaves out the prefix")
    elif own:
        action = say("adds the prefix {} to the text instead of {}", _quoted(screen, prompt), _quoted(screen, own))
        label = say("uses another prefix")
    else:
        action, label = say("adds the prefix {} to the text", _quoted(screen, prompt)), say("adds a prefix")
    return edit("prompt", action, label=label, prompt=prompt)


def _spellings(prefix: str) -> list[str]:
    return [prefix.replace(" :", ":").rstrip() + " ", prefix + " ", prefix] if prefix.strip() else []


def prompts(screen: Screen[Pooled]) -> Iterator[Edit]:
    output, own = screen.output, screen.output.recipe.prompt
    known = ["", 2 * own, output.capture.settings.get("prompt") or "", *screen.case.suspects.prompts]
    known += output.reference.model.prompts.values()
    for front, _ in _extra_tokens(screen):
        words = [token for token in front if token not in output.facts["special_tokens"]["all"]]
        known += _spellings(output.reference.call("decode", rows=[words]).body["texts"][0])
    yield from (_prompt_edit(screen, prompt) for prompt in dict.fromkeys(known) if prompt != own)
    yield from screen.best((_prompt_edit(screen, prompt) for prompt in USUAL_PROMPTS if prompt != own), keep=2)
    if output.recipe.chat:
        action, label = say("does not apply the model's chat template"), say("skips the chat template")
        yield edit("prompt", action, label=label, slot="chat", chat="")
    elif output.facts["has_chat_template"]:
        action, label = say("applies the model's chat template"), say("applies the chat template")
        yield edit("prompt", action, label=label, slot="chat", chat="auto")


def searched_prompt(screen: Screen[Pooled]) -> Iterator[Edit]:
    """Search the vocabulary for a prefix. Worth it only if nearly every text fails, and short ones most."""
    output, fit = screen.output, screen.fit
    recipe, judged = output.recipe_under(screen.hypothesis), np.isfinite(fit.errors)
    if len(fit.failing) < 0.8 * judged.sum() or not judged.any() or "pooler_output" in recipe.pooling or recipe.chat:
        return
    if output.facts["parameters"] < LARGEST_SEARCHED_MODEL and spearman(output.lengths[judged], fit.errors[judged]) < 0:
        check_time()
        rows = sorted(screen.rows, key=lambda row: output.lengths[row])[:3]
        found = output.reference.call(
            "find_prefix",
            targets=output.values[rows],
            recipe=vars(recipe),
            texts=[output.texts[row] for row in rows],
            good_enough=float(np.sum((fit.limits.rounding * fit.floor.each[rows]) ** 2)),
        )
        yield from (_prompt_edit(screen, prompt) for prompt in _spellings(found.body["prefix"]))


def _truncated(own_limit: int, side: str, limit: int, cuts_specials: bool = False) -> Edit:
    action = say("truncates texts to their {} {} tokens", say("first") if side == "right" else say("last"), limit)
    if cuts_specials:
        action += say(", cutting off special tokens too")
    action += say(" (Hugging Face's limit is {})", own_limit)
    label = say("truncates to {} tokens", limit)
    return edit("truncation", action, label=label, max_length=limit, truncation_side=side, cut_specials=cuts_specials)


def truncation(screen: Screen[Pooled]) -> Iterator[Edit]:
    """A pooled vector nears the engine's as the limit does, so a scan finds it."""
    output, own_limit = screen.output, screen.output.reference.max_length
    request = as_request(output.jobs(screen.hypothesis, screen.rows))
    uncut = dict(zip(screen.rows, output.reference.call("tokenize", **request).arrays["full_lengths"].tolist()))
    row = max(uncut, key=uncut.__getitem__)
    room, longest = output.facts["position_limit"], int(output.reference.uncut_lengths(output.texts).max())
    if own_limit < longest <= room:  # these texts cannot show where the engine's limit is
        action = say("reads all {} tokens of the longest text, while Hugging Face truncates to {}", longest, own_limit)
        yield edit("truncation", action, label=say("does not truncate"), max_length=room)
    high = min(uncut[row] - 1, room)
    # A text that already matches was not truncated, so the limit is at least its length.
    clean = output.lengths_under(screen.hypothesis)[screen.fit.ratios <= screen.fit.limits.rounding]
    shorter = clean[clean < uncut[row] - 1]
    low = max(3, int(0.8 * np.quantile(shorter, 0.9))) if len(shorter) else 3
    known = [limit for limit in (*USUAL_LIMITS, output.capture.settings.get("max_length"), room) if type(limit) is int]
    for side in ("right", "left"):
        truncated = partial(_truncated, own_limit, side)
        scanned = screen.scan(truncated, low, high, row)
        limits = [] if scanned is None else list(range(scanned - 1, min(scanned + 1, high) + 1))
        limits += [limit for limit in known if low <= limit < longest and limit <= room]
        yield from screen.best(itertools.starmap(truncated, itertools.product(limits, (False, True))), 2, [row])


def character_limit(screen: Screen[Pooled]) -> Iterator[Edit]:
    def limited(limit: int) -> Edit:
        return edit("truncation", say("truncates texts to {} characters", limit), max_characters=limit)

    characters = screen.output.characters
    row = max(screen.rows, key=lambda row: characters[row])
    if (best := screen.scan(limited, 8, int(characters[row]) - 1, row)) is not None:
        round_first = sorted(range(max(1, best - 8), best + 9), key=lambda limit: (limit % 10 > 0, limit % 8 > 0))
        yield from screen.best(map(limited, round_first), keep=4, rows=screen.rows)
