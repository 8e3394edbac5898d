"""Conversations that provoke a chat template's usual faults, and simpler forms of one that shows a fault."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from numdrift.protocol.inputs import Input, Request, texts_of
from numdrift.records.privacy import strings_in
from numdrift.records.sentences import Sentence, say

Turn = dict[str, Any]

STAND_INS = {"system": "Be brief.", "user": "Hi", "assistant": "Hello", "tool": "12"}
SYSTEM, USER, ASSISTANT = ({"role": role, "content": STAND_INS[role]} for role in ("system", "user", "assistant"))
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "weather", "description": "In °C", "parameters": PARAMETERS}}
CALL = {"id": "call00000", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Zürich"}'}}
CALLING = {"role": "assistant", "content": None, "tool_calls": [CALL]}
REPLY = {"role": "tool", "content": STAND_INS["tool"], "tool_call_id": CALL["id"]}
THOUGHT = dict.fromkeys(("reasoning", "reasoning_content"), "A greeting.")
AWKWARD_TEXT = "I don't think it's $1,234.50: x = f(a)[0]; see http://a.example/b_c.\n\n\tÄrger, 東京 🦊"


class ChatProbe(NamedTuple):
    request: Request
    is_in: Callable[[Request], object]  # whether a conversation has what it probes


def _has(role: str = "", field: str = "content") -> Callable[[Request], bool]:
    return lambda request: any(turn.get(field) and role in ("", turn["role"]) for turn in request["messages"])


def _thinks(is_on: bool) -> ChatProbe:
    options = {"enable_thinking": is_on, "thinking": is_on}  # the two usual names
    return ChatProbe(
        {"messages": [USER], "chat_template_kwargs": options},
        lambda request: any(request.get("chat_template_kwargs", {}).get(name) is is_on for name in options),
    )


def _is_awkward(request: Request) -> bool:
    return any(text != text.strip() for turn in request["messages"] for text in texts_of(turn))


def _spaced(turn: Turn) -> Turn:
    return {**turn, "content": f"\n {turn['content']}  \n\n"}


# By what each has, as a finding lists it
CHAT_PROBES = {
    "a first turn": ChatProbe({"messages": [USER]}, lambda request: len(request["messages"]) == 1),
    "a system turn": ChatProbe({"messages": [SYSTEM, USER]}, _has("system")),
    "a history": ChatProbe(
        {"messages": [USER, ASSISTANT, USER]},
        lambda request: any(turn["role"] == "assistant" for turn in request["messages"][:-1]),
    ),
    "tools": ChatProbe({"messages": [SYSTEM, USER], "tools": [TOOL]}, lambda request: request.get("tools")),
    "a tool call and its reply": ChatProbe({"messages": [USER, CALLING, REPLY], "tools": [TOOL]}, _has("tool")),
    "thinking turned on": _thinks(True),
    "thinking turned off": _thinks(False),
    "earlier thinking": ChatProbe(
        {"messages": [USER, ASSISTANT | THOUGHT, USER]},
        lambda request: any(_has(field=name)(request) for name in THOUGHT),
    ),
    "a continued last message": ChatProbe(
        {"messages": [USER, ASSISTANT], "continue_final_message": True},
        lambda request: request.get("continue_final_message"),
    ),
    "awkward whitespace": ChatProbe({"messages": list(map(_spaced, (USER, ASSISTANT, USER)))}, _is_awkward),
    "content in parts": ChatProbe(
        {"messages": [{"role": "user", "content": [{"type": "text", "text": STAND_INS["user"]}]}]},
        lambda request: any(isinstance(turn["content"], list) for turn in request["messages"]),
    ),
}
OUR_TEXTS = {AWKWARD_TEXT, *strings_in([probe.request for probe in CHAT_PROBES.values()])}


def features_of(conversation: Input) -> list[str]:
    request = conversation.request
    return [name for name, probe in CHAT_PROBES.items() if probe.is_in(request)]


def has_several_readings(conversation: Input) -> bool:
    """Whether right servers may render it differently."""
    roles = {turn["role"] for turn in conversation.request["messages"]}
    return bool({"tools", "content in parts"} & {*features_of(conversation)} or roles & {"tool", "developer"})


def lacking_in(conversations: list[Input]) -> dict[str, Input]:
    """The probes for what none of them has."""
    had = {name for conversation in conversations for name in features_of(conversation)}
    return {name: Input.of(probe.request) for name, probe in CHAT_PROBES.items() if name not in had}


def is_ours(prompt: Input) -> bool:
    """Whether nothing of the user's is left in it, so that anyone may see it."""
    given = json.loads(json.dumps(prompt.to_json()), parse_int=str, parse_float=str)
    return all(any(text in own for own in OUR_TEXTS) for text in strings_in(given))


# Shrinking


def simpler(prompt: Input) -> Iterator[Input]:
    """Each a step simpler, the larger steps first."""
    if not prompt.is_conversation:
        yield from map(Input.of_text, _shorter(prompt.text))
        return
    request, seen = prompt.request, {prompt}
    turns = request["messages"]
    fewer = (turns[:first] + turns[first + size :] for size in _spans(len(turns)) for first in range(0, len(turns)))
    candidates = itertools.chain(
        ({name: value for name, value in request.items() if name != dropped} for dropped in list(request)[1:]),
        ({**request, "messages": own} for own in fewer),
        ({**request, "tools": tools} for tools in _fewer_tools(request.get("tools", []))),
        ({**request, "messages": own} for own in _plainer(turns)),
    )
    probes = sorted((Input.of(probe.request) for probe in CHAT_PROBES.values()), key=weight_of)
    lighter = (own.request for own in probes if weight_of(own) < weight_of(prompt))
    for candidate in itertools.chain(lighter, (own for own in candidates if _is_usual(own, request))):
        if (found := Input.of(candidate)) not in seen:
            seen.add(found)
            yield found


def _spans(turns: int) -> list[int]:
    """How many turns to drop at once."""
    return [2**power for power in range(turns.bit_length())][::-1]


def _shorter(text: str) -> list[str]:
    cuts = sorted({len(text) // 2, len(text) // 4, 1} - {0}, reverse=True)
    return [part for cut in cuts for part in (text[:-cut], text[cut:]) if part.strip()]


def _fewer_tools(tools: list[Any]) -> list[list[Any]]:
    half = len(tools) // 2
    return [own for own in ([TOOL], tools[:half], tools[half:]) if tools and own]


def _stand_in(turn: Turn) -> Turn:
    if turn["role"] == "tool" or turn.get("tool_calls"):
        return REPLY if turn["role"] == "tool" else CALLING
    return {"role": turn["role"], "content": STAND_INS.get(turn["role"], STAND_INS["user"])}


def _plainer(turns: list[Turn]) -> Iterator[list[Turn]]:
    yield list(map(_stand_in, turns))
    for at, turn in enumerate(turns):
        others = [_stand_in(turn)]
        if turn != others[0] and isinstance(turn["content"], str):
            others += [{**turn, "content": others[0]["content"]}, _spaced(others[0])]
            others += [{**turn, "content": text} for text in _shorter(turn["content"])[:2]]
        yield from ([*turns[:at], other, *turns[at + 1 :]] for other in others if _weight(other) < _weight(turn))


def weight_of(prompt: Input) -> tuple[bool, int]:
    """One that anyone may see is lighter than a shorter one."""
    return not is_ours(prompt), len(json.dumps(prompt.to_json()))


def _weight(turn: Turn) -> tuple[bool, int]:
    return weight_of(Input.of({"messages": [turn]}))


def _is_usual(request: Request, like: Request) -> bool:
    """Servers differ on what no client sends, and that would pass for the fault."""
    roles, theirs = ([turn["role"] for turn in own["messages"]] for own in (request, like))
    steps = set(itertools.pairwise(["", *theirs])) | {("", "user"), ("system", "user")}
    if "user" not in roles or not steps.issuperset(itertools.pairwise(["", *roles])):
        return False
    answered = (turn for turn, following in itertools.pairwise(request["messages"]) if following["role"] == "tool")
    is_continued = bool(request.get("continue_final_message"))
    return (roles[-1] == "assistant") == is_continued and all(_stand_in(turn) in (CALLING, REPLY) for turn in answered)


# What an engine may do to a conversation before the template gets it


def _each_turn(change: Callable[[Turn], Turn]) -> Callable[[Request], Request]:
    return lambda request: {**request, "messages": list(map(change, request["messages"]))}


def _without(*names: str) -> Callable[[dict[str, Any]], dict[str, Any]]:
    return lambda fields: {name: value for name, value in fields.items() if name not in names}


def _with_thinking(is_on: bool, is_forced: bool = True) -> Callable[[Request], Request]:
    def changed(request: Request) -> Request:
        own, asked = _thinks(is_on).request["chat_template_kwargs"], request.get("chat_template_kwargs", {})
        return {**request, "chat_template_kwargs": asked | own if is_forced else own | asked}

    return changed


# Each completes "That is what the model's template gives ..."
CHANGES: dict[Sentence, Callable[[Request], Request]] = {
    say("without the tools"): _without("tools"),
    say("without the template's arguments"): _without("chat_template_kwargs"),
    say("with thinking turned on"): _with_thinking(True),
    say("with thinking turned off"): _with_thinking(False),
    say("if thinking is on by default"): _with_thinking(True, is_forced=False),
    say("if thinking is off by default"): _with_thinking(False, is_forced=False),
    say("without the earlier thinking"): _each_turn(_without(*THOUGHT)),
    say("without the tool calls"): _each_turn(_without("tool_calls")),
    say("if the last message is not continued"): _without("continue_final_message"),
    say("if whitespace is stripped from each message"): _each_turn(
        lambda turn: {**turn, "content": "\n".join(texts_of(turn)).strip()}
    ),
    say("without the system turn"): lambda request: {
        **request,
        "messages": [turn for turn in request["messages"] if turn["role"] != "system"],
    },
}
