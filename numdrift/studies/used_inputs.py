"""Which texts a study really uses: some take only a part of those given, and some bring their own."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from numdrift.inputs.parameters import Parameters
from numdrift.records import logprob_captures
from numdrift.records.errors import InputError
from numdrift.records.files import user_path
from numdrift.records.inputs import Inputs
from numdrift.records.spec import EngineSpec


def with_texts(inputs: Inputs, parameters: Parameters, used: Sequence[str] | None) -> Inputs:
    """`used` is None where the study does not tell how many of the texts it takes."""
    if used is not None and not used:
        return replace(inputs, source="synthetic")
    origin, given = parameters.texts_origin(), parameters.texts
    return replace(
        inputs,
        source="list" if isinstance(given, list) else "file" if given else "bundled",
        file=origin["file"],
        column=origin["column"],
        encoding=origin["encoding"],
        texts=None if used is None else len(used),
        texts_read=origin["count"],
    )


def prompts_held(specs: list[EngineSpec]) -> int:
    """How many prompts the logprob captures among `specs` hold. They are judged on those, whatever `texts` is."""
    prompts: list[str] = []
    for path in (user_path(spec.get("path")) for spec in specs if not spec.is_live):
        with contextlib.suppress(InputError):  # its finding says what is wrong
            prompts += [text for text in logprob_captures.load_logprob_capture(path).texts if text not in prompts]
    return len(prompts)
