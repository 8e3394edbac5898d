"""The words that numdrift itself can write. A sentence with any other word in it holds text from outside."""

from __future__ import annotations

import ast
import builtins
import functools
import re

from numdrift.records.files import PACKAGE

# Joined parts count as one word, so that a host name or an address is never taken for several harmless ones.
WORD = re.compile(r"\w+(?:[-./@\\]+\w+)*|[^\x00-\x7f]")
NUMBER = re.compile(r"\d{1,6}(\.\d+){0,2}(e-?\d+)?|\d{4}-\d\d-\d\d")
DTYPE = re.compile(r"(u?int|b?float|fp)\d{1,2}")  # often put together from parts
LARGE_SETTING = re.compile(r"(?<=\w=)\d+\b(?!\.)|(?<=-bytes )\d+")


def _words(text: str) -> list[str]:
    return WORD.findall(text.lower())


@functools.cache
def vocabulary() -> frozenset[str]:
    """From the string literals of the package, so that it never falls behind the wording."""
    words = {name.lower() for name in dir(builtins) if name.endswith("Error")}
    # Stored results hold the sentences of earlier releases, so a word that leaves the source goes into this file.
    words.update((PACKAGE / "records" / "earlier_words.txt").read_text("utf-8").split())
    for path in PACKAGE.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        docstrings = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in docstrings:
                words.update(_words(node.value), _words(re.sub("[_/]", " ", node.value)))
            elif isinstance(node, ast.keyword) and node.arg:
                words.add(node.arg.lower())
    return frozenset(word.replace("-", "_") for word in words)  # a setting is also written as a flag


def _is_own(word: str) -> bool:
    forms = {word.replace("-", "_"), word.removesuffix("s"), re.sub(r"^\d+-", "", word)}
    return bool(NUMBER.fullmatch(word) or DTYPE.fullmatch(word)) or not forms.isdisjoint(vocabulary())


def in_own_words(text: str) -> bool:
    return all(map(_is_own, _words(LARGE_SETTING.sub("", text))))
