"""Numbers and user text inside sentences."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from numdrift.records.sentences import Public, Sentence, say


def size(error: float) -> Sentence:
    """A relative error: 3.1e-4, 0.042."""
    if not math.isfinite(error):
        return say("not finite")
    if error == 0 or error >= 0.01:
        return say("{:.2g}", error) if error < 10 else say("{:,.0f}", error)
    return Public(f"{error:.1e}".replace("e-0", "e-"))


def times(ratio: float) -> Sentence:
    if not math.isfinite(ratio):
        return say("∞×")
    return say("{:.1f}×", ratio) if ratio < 10 else say("{:,.0f}×", float(f"{ratio:.3g}"))


def cosine(value: float) -> Sentence:
    """With enough places to show how far it is from 1, up to nine."""
    gap = 1 - value
    if not gap >= 1e-9:
        return say("1") if math.isfinite(gap) else say("not finite")
    return Public(f"{value:.{min(9, max(2, 1 - math.floor(math.log10(gap))))}f}")


def count(number: int, noun: str, plural: str = "") -> Sentence:
    """The noun is numdrift's own word."""
    return Public(f"{number:,} {noun if number == 1 else plural or noun + 's'}")


def code(name: object) -> Sentence:
    """In backticks, a name that is nobody's secret: a setting, or a field or module of the model."""
    return Public(f"`{name}`")


def listing(items: Sequence[object], most: int = 5) -> Sentence:
    """Numbers are public, and text is as it was marked."""
    shown = [say("{}", item) for item in items[:most]]  # type: ignore[arg-type]
    if len(items) > most:
        shown.append(say("{} more", len(items) - most))
    if len(shown) < 2:
        return say("").join(shown)
    return say("{} and {}", say(", ").join(shown[:-1]), shown[-1])


def excerpt(text: str, length: int = 60) -> str:
    """The start of a text on one line, with what cannot be seen spelt out."""
    visible = "".join(
        c if c.isprintable() or c == "\N{NO-BREAK SPACE}" else c.encode("unicode_escape").decode()
        for c in text[: length + 1]
    )
    return visible if len(visible) <= length else visible[: length - 1] + "…"


def markdown(text: str) -> str:
    """`text` as Markdown that shows exactly that text and mentions nobody. Paired backticks still mark code."""
    parts = re.split(r"`([^`]+)`", " ".join(text.splitlines()))
    return "".join(_as_code(part) if index % 2 else _escaped(part) for index, part in enumerate(parts))


def _as_code(text: str) -> str:
    """Backticks do not protect a `|` in a table, or a tag in an HTML block."""
    return f"<code>{_escaped(text)}</code>" if re.search("[|<]", text) else f"`{text}`"


def _escaped(text: str) -> str:
    text = re.sub(r"[\\`*\[\]<>&|~$#]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"&#{ord(match[0])};", text)
    return text.replace("@", "@&#8203;").replace("://", ":&#8203;//")


def code_span(value: object) -> str:
    """A Markdown code span that nothing in `value` can close."""
    text = excerpt(str(value), 2000)
    ticks = "`" * max([0, *map(len, re.findall("`+", text))]) + "`"
    return f"{ticks} {text} {ticks}" if "`" in text else f"`{text}`"


def fenced(text: str, language: str) -> str:
    """A Markdown code block that nothing in `text` can close."""
    fence = "`" * max([2, *map(len, re.findall("`+", text))]) + "`"
    return f"{fence}{language}\n{text.strip()}\n{fence}"
