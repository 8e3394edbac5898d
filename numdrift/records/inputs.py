"""What a notebook judged, as every summary states it."""

from __future__ import annotations

import re
from dataclasses import dataclass

from numdrift.records.sentences import LEFT_OUT
from numdrift.records.wording import count, excerpt

COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass
class Inputs:
    model: str = ""  # empty where none was needed
    revision: str = ""  # as asked for
    commit: str = ""  # empty for a local folder
    prompt: str | None = None  # None where a notebook takes none
    source: str = ""  # of the texts: bundled, list, file, capture, rollouts or synthetic
    file: str = ""
    column: str = ""
    encoding: str = ""  # empty for UTF-8
    texts: int | None = None  # how many were used
    texts_read: int | None = None
    probes: int = 0  # texts that numdrift added

    def phrase(self) -> str:
        return "; ".join(filter(None, [self._model(), self._prompt(), self._texts()]))

    def _model(self) -> str:
        revisions = [self.revision] * (not self.commit.startswith(self.revision)) + [self.commit[:12]]
        at = ", ".join(filter(None, revisions))
        return self.model and f"model {self.model}" + (f" (revision {at})" if at else "")

    def _prompt(self) -> str:
        if self.prompt == LEFT_OUT:
            return f"prompt {LEFT_OUT}"
        return "" if self.prompt is None else f'prompt "{excerpt(self.prompt, 200)}"' if self.prompt else "no prompt"

    def _texts(self) -> str:
        if self.source == "rollouts":
            return "saved rollouts"
        noun = f"{self.source} text" if self.source in ("bundled", "synthetic") else "text"
        if self.texts_read is None or self.texts == self.texts_read:
            amount = f"{noun}s" if self.texts is None else count(self.texts, noun)
        else:
            amount = f"{'the first' if self.texts is None else f'{self.texts:,}'} of {count(self.texts_read, noun)}"
        place = {"file": f" from {self.file}", "list": " given as a list", "capture": " held by the captures"}
        is_bare = self.column.isdecimal() or self.column == LEFT_OUT
        parts = [
            amount + place.get(self.source, ""),
            self.column and (f"column {self.column}" if is_bare else f'column "{excerpt(self.column)}"'),
            self.encoding and f"read as {self.encoding}",
            f"and {count(self.probes, 'probe text')}" if self.probes else "",
        ]
        return self.source and ", ".join(filter(None, parts))
