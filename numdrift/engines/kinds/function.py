"""Engine `function`: a top-k/top-p filter in a Python file of the user's."""

from __future__ import annotations

from pathlib import Path

from numdrift.engines.engine import Engine, Facts
from numdrift.engines.keys import COMMON_KEYS, PROCESS_KEYS, TEXT
from numdrift.engines.spec import EngineSpec
from numdrift.inputs.source import existing_file
from numdrift.records.files import digest
from numdrift.records.public_names import base_name, marked_setting
from numdrift.records.sampler_captures import SamplerCapture
from numdrift.records.sentences import Sentence, say

SCRIPT = """
{% set standard = ["runpy", "sys"] %}

{% macro load_filter() %}
    top_k_top_p = runpy.run_path(sys.argv[1] if len(sys.argv) > 1 else {{ file | py }})[{{ path | py }}]
{% endmacro %}

{% macro filter() %}
    result = top_k_top_p(view, k, p)
    result = (view if result is None else result).cpu()  # it may work in place
{% endmacro %}
"""


class FilterFunction(Engine):
    kind = "function"
    name = say("the filter")
    rank = 7
    colour = "#882255"

    keys = COMMON_KEYS | PROCESS_KEYS | {"path": TEXT, "name": TEXT, "device": TEXT}
    required_key = "path"
    outputs = ("filters",)
    script = SCRIPT

    def name_of(self, spec: EngineSpec) -> Sentence:
        return base_name(spec.get("path"))

    def require_files(self, spec: EngineSpec) -> None:
        _file_of(spec)

    def filter_source(self, spec: EngineSpec) -> tuple[str, str]:
        file = _file_of(spec)
        return str(file), digest(file.read_bytes().hex())

    def filter_facts(self, spec: EngineSpec, capture: SamplerCapture, path: str) -> Facts:
        file = str(Path(spec.get("path")).absolute()) if spec.is_live else ""
        # The path is named after the user's function. A count alone would miss a filter that works in place.
        return {"file": file, "path": marked_setting("name", path), "by_count": False}


def _file_of(spec: EngineSpec) -> Path:
    return existing_file(spec.get("path"), "the filter function").absolute()


FILTER_FUNCTION = FilterFunction()
