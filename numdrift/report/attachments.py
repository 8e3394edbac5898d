"""A result's figures and scripts. One that it no longer names would pass for its own, if it stayed in the folder."""

from __future__ import annotations

import contextlib
from pathlib import Path

from numdrift.records.errors import InputError
from numdrift.records.files import inside
from numdrift.records.results import Result, load_result


class Attachments:
    def __init__(self, out: Path, name: str) -> None:
        self.out, self.name, self.paths = out, name, set[str]()
        with contextlib.suppress(InputError):  # no earlier result, or a damaged one
            self.paths = self._named_in(load_result(out / f"{name}.json"))

    def _named_in(self, result: Result) -> set[str]:
        paths = [*result.figures, *(str(finding.metrics.get("repro")) for finding in result.findings)]
        own = (f"figures/{self.name}-", f"repro/{self.name}-")
        return {path for path in paths if path.startswith(own) and path.count("/") == 1}

    def keep_only_those_of(self, result: Result) -> None:
        earlier, self.paths = self.paths, self._named_in(result)
        for path in earlier - self.paths:
            with contextlib.suppress(InputError, OSError):
                inside(self.out, path).unlink()
