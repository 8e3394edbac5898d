"""A generator's prompt as token ids: a text as it is, and a conversation through the model's chat template.

OpenAI's form of a conversation is not the one that templates take, and servers convert it in more than one right way.
Each of those is a *reading*.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from typing import Any

import jinja2
import tokenizers

from numdrift.protocol.channel import Message, pack_rows
from numdrift.protocol.inputs import Input, Request, texts_of
from numdrift.protocol.recipe import ModelSource
from numdrift.workers.huggingface.loading import find_file

REFUSED = (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError)  # by a template
PRINTED = re.compile(r"None|'type': 'text'|\\\"")  # a template was given what it does not take, and printed it
TOOL_FIELDS = ("name", "description", "parameters")
# With these, tokenizer_config.json itself asks for something else than tokenizer.json does.
ADDING = ("add_bos_token", "add_eos_token")
SPLITTING = ("add_prefix_space", "split_special_tokens", "do_lower_case", "auto_map")

Turn = dict[str, Any]


def _joined(separator: str, turn: Turn) -> Turn:
    return {**turn, "content": separator.join(texts_of(turn))}


def _in_parts(turn: Turn) -> Turn:
    return {**turn, "content": [{"type": "text", "text": text} for text in texts_of(turn)]}


def _with_parsed_arguments(turn: Turn) -> Turn:
    turn = copy.deepcopy(turn)
    for call in turn.get("tool_calls", ()):
        with contextlib.suppress(ValueError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return turn


def _with_reasoning(turn: Turn) -> Turn:
    """It has two usual names."""
    thought = turn.get("reasoning") or turn.get("reasoning_content")
    return {**turn, "reasoning": thought, "reasoning_content": thought} if thought else turn


CONTENTS: tuple[Callable[[Turn], Turn], ...] = (
    functools.partial(_joined, "\n"),
    _in_parts,
    functools.partial(_joined, ""),
    dict,
)


def _as_served(empty: dict[str, Any], kept: tuple[str, ...], tool: dict[str, Any]) -> dict[str, Any]:
    function = {"name": "", **empty} | tool["function"]
    return {**tool, "function": {name: function[name] for name in kept if name in function}}


def _in_usual_order(tool: dict[str, Any]) -> dict[str, Any]:
    return _as_served({}, (*TOOL_FIELDS, *tool["function"]), tool)


TOOLS: tuple[Callable[[dict[str, Any]], dict[str, Any]], ...] = (
    dict,
    _in_usual_order,
    functools.partial(_as_served, dict.fromkeys(TOOL_FIELDS), (*TOOL_FIELDS, "strict", "defer_loading")),  # as in vLLM
    functools.partial(_as_served, {"description": "", "parameters": {}}, TOOL_FIELDS),  # as in llama.cpp
)


def _with_older_role(turn: Turn) -> Turn:
    return {**turn, "role": "system"} if turn["role"] == "developer" else turn


def _forms(request: Request) -> Iterator[tuple[list[Turn], Any]]:
    """Messages and tools, the usual form first."""
    tools, seen = request.get("tools", []), set()
    steps = itertools.product(CONTENTS, (_with_parsed_arguments, dict), (dict, _with_older_role), TOOLS)
    for content, arguments, role, tool in steps:
        messages = [content(arguments(role(_with_reasoning(turn)))) for turn in request["messages"]]
        form = messages, list(map(tool, tools)) or None
        if (key := json.dumps(form)) not in seen:
            seen.add(key)
            yield form


def readings(tokenizer: Any, request: Request, day: str = "") -> list[str]:
    """The usual one first. Raises the template's error if it takes none. `day` is for one that tells the date."""
    continues = bool(request.get("continue_final_message"))
    options = {"add_generation_prompt": not continues, "continue_final_message": continues, "tokenize": False}
    clocks: list[dict[str, Any]] = [{}]
    if day and "strftime_now" in str(tokenizer.chat_template):  # a server may be in any time zone
        clocks = [{"strftime_now": (datetime.fromisoformat(day) + timedelta(days)).strftime} for days in (0, -1, 1)]
    found, errors = [], []
    for (messages, tools), clock in itertools.product(_forms(request), clocks):
        try:
            arguments = {**clock, **request.get("chat_template_kwargs", {})}
            found.append(tokenizer.apply_chat_template(messages, tools, chat_template=None, **options, **arguments))
        except REFUSED as error:
            errors.append(error)
    if not found:
        raise errors[0]
    texts = [text.strip() for turn in request["messages"] for text in texts_of(turn)]

    def flaws(prompt: str) -> tuple[int, int]:
        return sum(text not in prompt for text in texts), len(PRINTED.findall(prompt))

    fewest = min(map(flaws, found))
    return [prompt for prompt in dict.fromkeys(found) if flaws(prompt) == fewest]


def prompt_ids(tokenizer: Any, prompt: Input) -> list[int]:
    text = readings(tokenizer, prompt.request)[0] if prompt.is_conversation else prompt.text
    return _encoded(tokenizer, text, prompt)


def _encoded(tokenizer: Any, text: str, prompt: Input) -> list[int]:
    """A template writes its own special tokens."""
    return tokenizer(text, add_special_tokens=not prompt.is_conversation, verbose=False)["input_ids"]


class TokenizerFile:
    """tokenizer.json as it stands. A tokenizer class of transformers may build another pipeline from its vocabulary."""

    def __init__(self, source: ModelSource, tokenizer: Any) -> None:
        path, config = find_file(source, "tokenizer.json"), find_file(source, "tokenizer_config.json")
        self.stated = json.loads(config.read_bytes()) if config else {}
        self.plain = tokenizers.Tokenizer.from_file(str(path)) if path else None
        if self.plain:
            self.plain.no_truncation()
            self.plain.no_padding()
            known = self.plain.get_added_tokens_decoder()
            self.plain.add_tokens(
                [own for at, own in sorted(tokenizer.added_tokens_decoder.items()) if at not in known]
            )

    @property
    def overridden_by(self) -> str:
        """A field of tokenizer_config.json that may ask for other ids, so that neither file is surely right."""
        if self.stated.get("legacy") is False:
            return "legacy"
        return next((name for name in SPLITTING if self.stated.get(name)), "")

    def ids(self, text: str, prompt: Input, lead: tuple[int, ...], trail: tuple[int, ...]) -> list[int]:
        """`lead` and `trail` are the special tokens that transformers adds."""
        assert self.plain
        if prompt.is_conversation or not self.stated.keys() & ADDING:
            return self.plain.encode(text, add_special_tokens=not prompt.is_conversation).ids
        return [*lead, *self.plain.encode(text, add_special_tokens=False).ids, *trail]


class Prompting:
    """The reference's requests about prompts."""

    tokenizing: Any

    def prompt_ids(self, texts: list[Input], day: str = "") -> Message:
        """No ids, and the reason in `refusals`, for a conversation that the template does not take."""
        tokenizer, rows, refusals = self.tokenizing.tokenizer, [], {}
        for row, prompt in enumerate(texts):
            try:
                rows.append(prompt_ids(tokenizer, prompt))
            except REFUSED as error:
                rows.append([])
                refusals[row] = str(error)
        return Message({"refusals": refusals}, pack_rows(rows))

    def prompt_readings(self, texts: list[Input], day: str) -> Message:
        """For each, its readings: as `texts`, as ids of transformers' `class`, and as those of the `file`."""
        tokenizing, rows = self.tokenizing, []
        file = _file_of(tokenizing.source, tokenizer := tokenizing.tokenizer)
        for prompt in texts:
            found = [] if prompt.is_conversation else [prompt.text]
            if prompt.is_conversation:
                with contextlib.suppress(*REFUSED):
                    found = readings(tokenizer, prompt.request, day)
            by_class = [_encoded(tokenizer, text, prompt) for text in found]
            by_file = [file.ids(text, prompt, tokenizing.lead, tokenizing.trail) for text in found if file.plain]
            rows.append({"texts": found, "class": by_class, "file": by_file or by_class})
        return Message({"rows": rows})

    def tokenizer_facts(self) -> Message:
        tokenizer = self.tokenizing.tokenizer
        return Message(
            {
                "class": type(tokenizer).__name__,
                "overridden_by": _file_of(self.tokenizing.source, tokenizer).overridden_by,
                "special": [[at, own.content] for at, own in tokenizer.added_tokens_decoder.items() if own.special],
            }
        )


_file_of = functools.lru_cache(1)(TokenizerFile)
