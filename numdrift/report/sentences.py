"""Which part of a sentence is numdrift's own. Only that is shown in public.

Text from outside (a server's reply, an exception, a line of a log) cannot be cleaned, so it is never looked into. It
follows a colon in a sentence about a failure, and everything from there on is left out. What remains must then be made
of numdrift's own words, numbers and known names, or it is left out too. A failure may quote the user's file in its own
words as well, so there a quotation is never shown, and a number only as a place, a count or a status.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from numdrift.records.own_words import in_own_words
from numdrift.records.privacy import scrubbed
from numdrift.records.public_names import file_name
from numdrift.records.sentences import LEFT_OUT

OWN_REASON = re.compile(r"(Could not run|Not measured): ")  # numdrift's own account follows, and then the outside's
FAILURE = (
    r"could not|cannot|no \w+ could|not (checked|tested|measured|judged|read)|has no|raised|failed|refused|crashed"
    r"|ended early"
)
AFTER_A_FAILURE = re.compile(rf"(\b({FAILURE})\b((?!\. ).)*?|requests failed\. .*?)(?P<start>:\s)", re.IGNORECASE)
IN_A_FAILURE = re.compile(r"(?P<start>:\s| \((?![\d,]+\)))")
QUOTATION = re.compile(r""""(?:[^"]|"(?=\w))*"|(?<!\w)'[^']*'(?!\w)""")  # a quote before a word opens an inner one
NUMBER = r"[-+]?\d+(?:[.,]\d+)*(?:e[-+]?\d+)?"
NUMBERS = rf"{NUMBER}(?:(?:, | and | of | to ){NUMBER})*"
TOKEN_IDS = re.compile(rf"(\bids?:? )[(\[]?{NUMBERS}[)\]]?")
PLACES = (
    "records?|rows?|lines?|columns?|rollouts?|positions?|ids from|status|signal|answered|HTTP|vLLM|transformers|Python"
)
COUNTED = (
    "(?:token|position|text|prompt|input|pair|rollout|record|row|line|column|vector|score|dimension|logprob|request"
    "|case|layer|GPU|minute|second|byte)s?|replies|tries|s|[MG]i?B"
)
ANY_NUMBERS = re.compile(rf"(?P<plain>\b(?:{PLACES}) {NUMBERS}|{NUMBERS} (?:{COUNTED})\b)|(?<![\w.]){NUMBERS}\b")
ABSOLUTE_PATH = re.compile(r"""(?<![^\s(='"])~?(/[^\s/,;"'():]+){2,}(?<!\.)""")
SPECIAL_TOKEN = re.compile(r"\[[A-Z]{3,4}\]|</?(s|bos|eos|pad|unk)>|<\|\w+\|>")
SENTENCE_END = re.compile(r"(?<=[.?])(?= )")
FIRST_MARK = 0xF0000  # of the private-use characters that stand in for names
MARK = re.compile("[\U000f0000-\U000ffffd]")


class Sentences:
    """`names` maps each name that may occur, such as a subject or a model, to its public form."""

    def __init__(self, names: dict[str, str], hosts: set[str], keep_outside_text: bool) -> None:
        self.names = {name: shown for name, shown in names.items() if name != shown or not in_own_words(name)}
        longest_first = "|".join(map(re.escape, sorted(filter(None, self.names), key=len, reverse=True)))
        self._name = re.compile(rf"(?<![\w/.-])({longest_first or '(?!)'})(?![\w/-]|\.\w)")
        self.hosts, self.keep_outside_text = hosts, keep_outside_text
        self.has_left_out = False

    def public(self, text: str, is_failure: bool = False, may_quote: Callable[[str], bool] = lambda _: False) -> str:
        known: list[str] = []

        def mark(shown: str) -> str:
            known.append(shown)
            return chr(FIRST_MARK + len(known) - 1)

        def restored(marked: str) -> str:
            return MARK.sub(lambda match: restored(known[ord(match[0]) - FIRST_MARK]), marked)

        text = self._name.sub(lambda match: mark(MARK.sub("", self.names[match[0]])), MARK.sub("", text))
        if self.keep_outside_text:
            return restored(scrubbed(text, self.hosts))
        is_failure = is_failure or bool(OWN_REASON.match(text))
        own, rest = _before_outside_text(text, is_failure)
        own = _without_quotations(own, mark, may_quote, may_quote_a_word=not is_failure)
        own = ABSOLUTE_PATH.sub(lambda match: mark(file_name(match[0])), own)
        own = TOKEN_IDS.sub(lambda match: match[1] + mark(LEFT_OUT), own)
        if is_failure:
            own = ANY_NUMBERS.sub(lambda match: match["plain"] or mark(LEFT_OUT), own)
        own = SPECIAL_TOKEN.sub(lambda match: mark(match[0]), own)
        kept = ""
        for sentence in SENTENCE_END.split(own):
            if not in_own_words(MARK.sub(" ", sentence)):
                lead = OWN_REASON.match(sentence)
                kept, rest = kept + (lead[0].rstrip() if lead else ""), f" {LEFT_OUT}"
                break
            kept += sentence
        self.has_left_out |= bool(rest) or (is_failure and LEFT_OUT in known)
        return (restored(kept) + rest).strip()


def _before_outside_text(text: str, is_failure: bool) -> tuple[str, str]:
    """What precedes it, and what stands in its place."""
    lead = OWN_REASON.match(text)
    found = (IN_A_FAILURE if is_failure else AFTER_A_FAILURE).search(text, lead.end() if lead else 0)
    return (text[: found.start("start")], f": {LEFT_OUT}") if found else (text, "")


def _without_quotations(
    text: str, mark: Callable[[str], str], may_quote: Callable[[str], bool], may_quote_a_word: bool
) -> str:
    """A quotation may hold quotes itself, so one that is private takes all up to the last quote with it."""
    for match in QUOTATION.finditer(text):
        inner = match[0][1:-1]
        if not (may_quote(inner) or (may_quote_a_word and " " not in inner and in_own_words(MARK.sub("", inner)))):
            text = text[: match.start()] + mark(LEFT_OUT) + text[text.rindex(match[0][0]) + 1 :]
            break
    return QUOTATION.sub(lambda match: mark(match[0]) if may_quote(match[0][1:-1]) else match[0], text)
