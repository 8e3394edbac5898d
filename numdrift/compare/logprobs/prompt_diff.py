"""How the prompt that an engine made differs from the expected one, for a reader."""

from __future__ import annotations

import difflib
import json
import re
from dataclasses import dataclass
from functools import cached_property

from numdrift.compare.logprobs.chat_probes import STAND_INS, is_ours
from numdrift.compare.logprobs.exchanges import JudgedExchange, decoded, special_tokens
from numdrift.compare.logprobs.passes import shared_length
from numdrift.records.sentences import Public, Sentence, UserText, say
from numdrift.records.wording import count, excerpt

MOST_LINES = 14
LINE_LENGTH = 110
AROUND = 4  # tokens on each side of a change
USUAL_TAGS = ("think", "tools", "tool_call", "tool_response")
WORD = re.compile(r"\w+")


@dataclass(frozen=True)
class PromptDiff:
    judged: JudgedExchange

    @cached_property
    def _texts(self) -> list[str]:
        """The expected prompt, and the engine's."""
        return decoded(self.judged.reference, self.judged.expected, self.judged.ids)

    def _marked(self, text: str, whole: str = "") -> Sentence:
        """The engine's template may be private, and so may a local model's. `whole` is what `text` is a part of."""
        reference = self.judged.reference
        published = "" if reference.model.folder else self._texts[0]
        given = json.dumps(self.judged.prompt.to_json(), ensure_ascii=False)
        known = " ".join([published, given, *STAND_INS, *USUAL_TAGS, *special_tokens(reference).values()])
        is_public = is_ours(self.judged.prompt) and all(word in known for word in WORD.findall(whole or text))
        return (Public if is_public else UserText)(excerpt(text, LINE_LENGTH))

    @cached_property
    def _changes(self) -> list[tuple[str, int, int, int, int]]:
        matcher = difflib.SequenceMatcher(None, self.judged.expected, self.judged.ids, autojunk=False)
        return [change for change in matcher.get_opcodes() if change[0] != "equal"]

    @property
    def first_change(self) -> Sentence:
        """Completes "The engine ..."."""
        (_, start, end, first, last), expected = self._changes[0], self.judged.expected
        rows = expected[max(0, start - AROUND) : start], expected[start:end], self.judged.ids[first:last]
        context, old, new = decoded(self.judged.reference, *rows)
        while old[:1].isspace() and old[:1] == new[:1]:  # whitespace merges into other tokens around a change
            context, old, new = context + old[0], old[1:], new[1:]
        while old[-1:].isspace() and old[-1:] == new[-1:]:
            old, new = old[:-1], new[:-1]
        before, lost, added = (say('"{}"', self._marked(text)) for text in (context, old, new))
        place = say("behind {}", before) if context else say("at the start")
        if old and new:
            change = say("writes {} in place of {} {}", added, lost, place)
        else:
            change = say("adds {} {}", added, place) if new else say("leaves out {} {}", lost, place)
        others = len(self._changes) - 1
        return say("{}, and differs in {}", change, count(others, "further place")) if others else change

    @property
    def lines(self) -> list[Sentence]:
        """Those with `-` are expected, and those with `+` the engine's. The same text is shown token by token."""
        ours, theirs = (text.splitlines(keepends=True) for text in self._texts)
        if ours == theirs:
            return self._tokens()
        found = []
        for group in difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_grouped_opcodes(2):
            for kind, start, end, first, last in group:
                old, new = ours[start:end], theirs[first:last]
                same = shared_length(old[0], new[0]) if kind == "replace" else 0
                skipped = same - LINE_LENGTH // 3 if same > LINE_LENGTH // 2 else 0
                signed = [(" ", old)] if kind == "equal" else [("-", old), ("+", new)]
                found += [
                    say("{} {}", Public(sign), self._marked(f"…{line[skipped:]}" if skipped and not at else line, line))
                    for sign, lines in signed
                    for at, line in enumerate(lines)
                ]
        return found if len(found) <= MOST_LINES else [*found[:MOST_LINES], say("  …")]

    def _tokens(self) -> list[Sentence]:
        _, start, end, first, last = self._changes[0]
        sides = {"-": (self.judged.expected, start, end), "+": (self.judged.ids, first, last)}
        found = []
        for sign, (ids, low, high) in sides.items():
            shown = ids[max(0, low - AROUND) : min(high, low + 2 * AROUND) + AROUND]
            pieces = decoded(self.judged.reference, *([token] for token in shown))
            found.append(say("{} {}", Public(sign), self._marked(" ".join(f"[{piece}]" for piece in pieces))))
        return found
