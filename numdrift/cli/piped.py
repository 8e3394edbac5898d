"""Notebooks run in another process, which cannot read this one's pipes. They get copies in the report's folder."""

from __future__ import annotations

import sys
from typing import Any

from numdrift.engines.spec import parse_spec
from numdrift.inputs.limits import TEXT_GB, VECTOR_GB
from numdrift.inputs.pairs import PAIR_NAMES
from numdrift.inputs.parameters import listed
from numdrift.inputs.pipes import is_pipe, keep_copy
from numdrift.inputs.tables.table import Names
from numdrift.inputs.texts import column_names
from numdrift.inputs.vectors.values import VECTOR_NAMES
from numdrift.records.files import output_folder


def with_pipes_copied(given: dict[str, Any]) -> dict[str, Any]:
    parameters = dict(given)

    def copied(pipe: str, names: Names, gigabytes: int) -> str:
        out = output_folder(str(parameters.get("out") or ""))
        parameters["out"], copy = str(out), keep_copy(pipe, out / "inputs", names, gigabytes)
        print(f"{pipe} is read as {copy.suffix}, from the copy {copy}.", file=sys.stderr)
        return str(copy)

    texts = {"texts": column_names(str(given.get("column") or "")), "queries": column_names(""), "pairs": PAIR_NAMES}
    for name, names in texts.items():
        if isinstance(given.get(name), str) and is_pipe(given[name]):
            parameters[name] = copied(given[name], names, TEXT_GB)
    for name in ("engines", "against"):
        try:
            engines = list(listed(given.get(name)))
            specs = [parse_spec(engine) for engine in engines]
        except (ValueError, TypeError, AttributeError):  # reported later, when the parameters are checked
            continue
        for index, spec in enumerate(specs):
            if spec.engine.reads_file and is_pipe(spec.get("path")):
                path = copied(spec.get("path"), [VECTOR_NAMES], VECTOR_GB)
                engines[index] = {"kind": "file", **spec.options, "path": path, "label": spec.subject}
                parameters[name] = engines if name == "engines" else engines[0]
    return parameters
