"""Conversations, as people save them: OpenAI's requests and logs of them, ShareGPT, and trainers' columns.

Each becomes the part of a chat request that decides the prompt: `messages`, and where they apply `tools`,
`chat_template_kwargs` and `continue_final_message`.
"""

from __future__ import annotations

import ast
import contextlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from numdrift.inputs.cells import (
    OTHER_NAMES,
    PRINTED_MESSAGES,
    TEXT_NAMES,
    holds_media,
    is_blank,
    is_media_name,
    is_missing,
    key_of,
)
from numdrift.inputs.formats import Format
from numdrift.inputs.limits import check_rows
from numdrift.inputs.tables.table import Table, column_of
from numdrift.protocol.inputs import Given, Request
from numdrift.records.errors import ContentError, InputError
from numdrift.records.files import plain
from numdrift.records.sentences import say
from numdrift.records.wording import count, excerpt

CONVERSATION_NAMES = ("messages", "conversations", "conversation", "chat", "prompt", "raw_prompt", "input")
REQUEST_NAMES = ("request", "body", "request_body", "payload", "kwargs", "proxy_server_request")  # in a log
MESSAGE_FIELDS = ("name", "tool_calls", "tool_call_id", "reasoning", "reasoning_content")  # beside role and content
SHAREGPT_ROLES = {"human": "user", "observation": "tool", "function": "tool", "function_response": "tool"}
SHAREGPT_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant")
TEXT_PARTS = ("text", "input_text", "output_text")


def _parsed(cell: Any) -> Any:
    """A cell may hold a list or a record as JSON, or as Python and NumPy print it."""
    if not (isinstance(cell, str) and cell.lstrip().startswith(("[", "{"))):
        return cell
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(cell)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(cell.strip().replace("}\n {", "}, {"))
    return cell


def _is_turn(item: Any) -> bool:
    return isinstance(item, Mapping) and ("role" in item or {"from", "value"} <= item.keys())


def _are_turns(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(PRINTED_MESSAGES.match(cell))
    return isinstance(cell, (list, tuple)) and any(map(_is_turn, cell[:1]))


def _by_key(record: Mapping[Any, Any]) -> dict[str, Any]:
    """The fields that are filled, with those of a request inside it."""
    fields = {key_of(name): cell for name, cell in record.items() if not (is_missing(cell) or is_blank(cell))}
    for name in (*REQUEST_NAMES, "extra_body"):
        if isinstance(inner := _parsed(fields.get(name)), Mapping):
            fields |= _by_key(inner)
    return fields


def _turns_in(fields: dict[str, Any]) -> Any:
    return next((fields[name] for name in CONVERSATION_NAMES if _are_turns(fields.get(name))), None)


def is_conversation(item: Any) -> bool:
    """A list of messages, or a record that has one."""
    return _are_turns(item) or (isinstance(item, Mapping) and _turns_in(_by_key(item)) is not None)


def as_request(item: Any) -> tuple[Request, bool]:
    """Of a conversation; and whether it ended in an answer, which is left out so that the engine writes it."""
    fields = _by_key(item) if isinstance(item, Mapping) else {"messages": item}
    if not isinstance(turns := _parsed(_turns_in(fields)), (list, tuple)):
        raise ContentError("holds messages that cannot be read as a list. Save the file as JSON Lines")
    messages = [_message(plain(turn), number) for number, turn in enumerate(turns)]
    _link_tool_calls(messages)
    system = fields.get("system") or fields.get("system_prompt") or fields.get("instructions")
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _content(system)})
    continues = key_of(fields.get("continue_final_message")) == "true"
    asked = messages if continues else _up_to_the_answer(messages)
    options = _parsed(fields.get("chat_template_kwargs", {}))
    if not isinstance(options, Mapping):
        raise ContentError("has `chat_template_kwargs` that are no object. Give names with values")
    if "reasoning_effort" in fields:
        options = {"reasoning_effort": fields["reasoning_effort"], **options}
    extras = {"tools": _tools(fields), "chat_template_kwargs": plain(options), "continue_final_message": continues}
    return {"messages": asked} | {name: value for name, value in extras.items() if value}, len(asked) < len(messages)


def _up_to_the_answer(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    asking = [number for number, message in enumerate(messages) if message["role"] != "assistant"]
    return messages[: asking[-1] + 1] if asking else messages


def _message(turn: Any, number: int) -> dict[str, Any]:
    role = (turn.get("role") or turn.get("from")) if isinstance(turn, dict) else None
    if not isinstance(role, str):
        raise ContentError(f"has a message without a role (number {number}, from 0). Give it `role` and `content`")
    role, content = role.strip().lower(), turn.get("content", turn.get("value"))
    message = {"role": SHAREGPT_ROLES.get(role, role), "content": _content(content)}
    message |= {name: turn[name] for name in MESSAGE_FIELDS if turn.get(name)}
    if role == "function_call":
        message |= {"content": None, "tool_calls": content}
    if calls := _parsed(message.get("tool_calls") or turn.get("function_call")):
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    elif content is None:
        raise ContentError(f"has a message without content (number {number}, from 0). Give it a string")
    return message


def _content(content: Any) -> Any:
    if content is None or isinstance(content, str):
        return content
    if holds_media("", content if isinstance(content, list) else [content]):
        raise ContentError("has an image, sound or video in a message. numdrift judges only text. Remove it")
    if not isinstance(content, list):
        return json.dumps(content, ensure_ascii=False)  # such as a tool's result
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    for part in parts:
        if not (isinstance(part, dict) and part.get("type") in TEXT_PARTS and isinstance(part.get("text"), str)):
            raise ContentError("has a part of a message that is no text. Give the messages in OpenAI's chat format")
    return [{"type": "text", "text": part["text"]} for part in parts]


def _call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ContentError("has a tool call without a name. Give it a `function` with `name` and `arguments`")
    arguments = function.get("arguments") or {}
    written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"id": call.get("id"), "type": "function", "function": {"name": function["name"], "arguments": written}}


def _link_tool_calls(messages: list[dict[str, Any]]) -> None:
    """Servers want ids, which data sets leave out. Mistral's templates take only nine letters or digits."""
    waiting: list[str] = []
    for number, message in enumerate(messages):
        for index, call in enumerate(calls := message.get("tool_calls", [])):
            call["id"] = call["id"] or f"call{number:03}{index:02}"
        waiting = [call["id"] for call in calls] or waiting
        if message["role"] == "tool" and waiting:
            message.setdefault("tool_call_id", waiting.pop(0))


def _tools(fields: dict[str, Any]) -> list[dict[str, Any]]:
    listed = _parsed(fields.get("tools") or fields.get("functions") or [])
    tools = [_parsed(tool) for tool in listed] if isinstance(listed, (list, tuple)) else [listed]
    if not all(isinstance(tool, Mapping) and ("function" in tool or "name" in tool) for tool in tools):
        raise ContentError("has `tools` that are no functions. Give a list of OpenAI's function tools")
    functions = (tool.get("function") or {name: tool[name] for name in tool if name != "type"} for tool in tools)
    return [{"type": "function", "function": plain(function)} for function in functions]


def _without_nulls(value: Any) -> Any:
    """Parquet gives every record of a column the fields of all the others."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _column_of_turns(table: Table, column: str) -> int | None:
    """The one that the user chose, or the only one with words."""
    holding = [index for index in range(table.width) if any(map(_are_turns, column_of(table.sample, index)))]
    if column:
        named = table.named([key_of(column)])
        return next((index for index in holding if index in named or column == str(index + 1)), None)
    if not holding or table.named([*CONVERSATION_NAMES, *TEXT_NAMES, *OTHER_NAMES]):
        return None
    if len(holding) > 1:
        raise InputError(
            f"{table.path} has several columns of messages: {table.described(holding)}. Pick one with `--column NAME`."
        )
    return holding[0]


def _records(table: Table, column: str) -> Iterable[tuple[int, Any]] | None:
    """Each row as a record or a list of messages, with its number. None if the table holds no conversations."""
    header = table.header or []
    if not header and any(_is_turn(cells[0]) for _, cells in table.sample if cells):  # a list of messages on each line
        return table.scan()
    if not column and {"role", "content"} <= set(header):
        if not set(header) <= {"role", "content", *MESSAGE_FIELDS}:
            raise InputError(
                f"{table.path} has a message in each row, and further columns. Put each conversation into one record"
                " with `messages`, or take the rows as plain texts with `--column content`."
            )
        turns = (dict(zip(header, cells)) for _, cells in table.scan())
        return [(1, [{name: cell for name, cell in turn.items() if not is_missing(cell)} for turn in turns])]
    chosen = _column_of_turns(table, column)
    if chosen is None and (column or not any(is_conversation(dict(zip(header, cells))) for _, cells in table.sample)):
        return None
    names = [*header, *[""] * (table.width - len(header))]
    if chosen is not None:
        names = ["" if key_of(name) in CONVERSATION_NAMES else name for name in names]
        names[chosen] = "messages"
    return ((number, dict(zip(names, cells))) for number, cells in table.rows(range(table.width)))


def conversations_in(table: Table, column: str) -> list[Given] | None:
    """None if it holds none. In a log, plain prompts may stand between them."""
    if (records := _records(table, column)) is None:
        return None
    found: list[Given] = []
    answered = skipped = 0
    for number, record in records:
        record = _without_nulls(record) if Format.of(table.path) is Format.PARQUET else record
        fields = _by_key(record) if isinstance(record, dict) else {}
        if media := [name for name, cell in fields.items() if is_media_name(name) and holds_media(name, cell)]:
            raise table.refusal(
                number, f"has an image, sound or video in `{excerpt(media[0])}`. numdrift judges only text. Remove it"
            )
        if is_conversation(record):
            try:
                request, is_answered = as_request(record)
            except ContentError as error:
                raise table.refusal(number, str(error)) from None
            found.append(request)
            answered += is_answered
        elif prompts := [fields[name] for name in TEXT_NAMES if isinstance(fields.get(name), str)]:
            found.append(prompts[0])
        elif isinstance(record, dict) and any(key_of(name) in REQUEST_NAMES for name in record):
            skipped += 1  # a log has health checks too
        else:
            raise table.refusal(number, "has neither messages nor a prompt. Fill it in or remove the row")
        check_rows(table.path, len(found), is_all=False)
    if skipped:
        table.notes.append(
            say("{} left out, for want of a prompt.", count(skipped, "logged request is", "logged requests are"))
        )
    if answered:
        ending = count(answered, "conversation ends", "conversations end")
        table.notes.append(say("{} with the assistant's answer. That is left out, and the engine writes it.", ending))
    return found
