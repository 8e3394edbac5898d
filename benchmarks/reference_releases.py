"""Does another release of transformers give the same float64 reference as this one?

    python benchmarks/reference_releases.py OTHER_PYTHON [HUB_MODEL ...]

Both interpreters save tiny checkpoints, and both run all of them. The other one may refuse a checkpoint. It may not
crash or return other numbers, and the exit status is 1 if it does.
"""

from __future__ import annotations

import argparse
import copy
import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from tabulate import tabulate

from numdrift.inputs.model import read_model
from numdrift.measure.errors import relative_error
from numdrift.protocol.channel import Refusal
from numdrift.protocol.inputs import NO_TEXT
from numdrift.records.files import slug

SAME = 1e-11  # relative L2 error; one float32 operation would leave about 1e-8
TOKEN_IDS = [tuple(range(5, 12)), tuple(range(300, 100, -2))]  # the second exceeds the windows and unscaled positions
SHORT_CONTEXT = {"original_max_position_embeddings": 64}
# Settings of published checkpoints that releases have read in different ways: the architecture, and its changes.
VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "Llama, RoPE base": ("Llama", {"rope_theta": 500000.0}),
    "Llama, llama3 RoPE": (
        "Llama",
        {
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 4.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                **SHORT_CONTEXT,
            }
        },
    ),
    "Llama, bidirectional": ("Llama", {"is_causal": False}),
    "Qwen2, sliding window": ("Qwen2", {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}),
    "Qwen2, window turned off": ("Qwen2", {"use_sliding_window": False, "sliding_window": 16}),
    "Qwen3, window turned off": ("Qwen3", {"use_sliding_window": False, "sliding_window": 16}),
    "Qwen3, sliding window": ("Qwen3", {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}),
    "Qwen3, YaRN": ("Qwen3", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, **SHORT_CONTEXT}}),
    "Mixtral, sliding window": ("Mixtral", {"sliding_window": 16}),
    "Gemma 3, bidirectional": ("Gemma 3", {"use_bidirectional_attention": True}),
    "Phi-3, LongRoPE": (
        "Phi-3",
        {"rope_scaling": {"type": "longrope", "short_factor": [1.1] * 32, "long_factor": [3.3] * 32}, **SHORT_CONTEXT},
    ),
}
# A cause is confirmed by an edit of the reference, so the edits must mean the same too.
EDITS: dict[str, dict[str, Any]] = {
    "unedited": {},
    "causal": {"attention": "causal"},
    "bidirectional": {"attention": "bidirectional"},
    "window": {"attention": "bidirectional", "window": 4},
    "shifted positions": {"position_shift": 1},
    "attended padding": {"pad_to": 120, "pads_attended": True},
    "earlier layer": {"layer": -2},
}


def save_checkpoints(folder: Path) -> None:
    import tiny_checkpoints
    import transformers

    plain = {name: (name, {}) for name in tiny_checkpoints.ALL}
    found = {}
    for name, (architecture, changes) in {**plain, **VARIANTS}.items():
        if tiny_checkpoints.ALL[architecture][0] in transformers.CONFIG_MAPPING:
            paths = tiny_checkpoints.save(architecture, folder / slug(name), **copy.deepcopy(changes))
            _name_old_tokenizer_class(Path(paths[0]) / "tokenizer_config.json")
            found[f"{name}, saved by {transformers.__version__}"] = paths[0]
    (folder / "models.json").write_text(json.dumps(found))


def _name_old_tokenizer_class(path: Path) -> None:
    """transformers 4 fails on the name that 5 writes, which would hide how it reads the rest."""
    path.write_text(json.dumps({**json.loads(path.read_text()), "tokenizer_class": "PreTrainedTokenizerFast"}))


def reference_of(name: str) -> dict[str, list[list[float]]]:
    """Vectors by edit. An edit that the architecture does not take is left out."""
    from numdrift.workers.huggingface.reference import Worker

    model = read_model(name)
    recipe = model.through_head().recipe if model.is_generator else model.recipe
    worker = Worker()
    worker.load(vars(model.source))
    worker.describe(vars(recipe))
    found = {}
    for edit, changes in EDITS.items():
        jobs = [(replace(recipe, token_ids=ids, **changes), NO_TEXT) for ids in TOKEN_IDS]
        vectors = worker.replay.vectors(jobs, "float64", "cpu", keep_states=False)
        if all(vector is not None for vector in vectors):
            found[edit] = [vector.tolist() for vector in vectors]
    return found


def save_references(models: Path, path: Path) -> None:
    found: dict[str, dict[str, Any]] = {}
    for name, model in json.loads(models.read_text()).items():
        try:
            found[name] = {"vectors": reference_of(model)}
        except Refusal as error:
            found[name] = {"refused": str(error).replace(model, "the model")}
        except Exception as error:
            found[name] = {"crashed": repr(error)}
    path.write_text(json.dumps(found))


def outcome(ours: dict[str, Any], theirs: dict[str, Any]) -> tuple[str, str]:
    for kind in ("crashed", "refused"):
        if kind in theirs:
            return kind, theirs[kind][:150]
    if "vectors" not in ours:
        return "not compared", "this interpreter cannot run it"
    edits = [edit for edit in ours["vectors"] if edit in theirs["vectors"]]
    errors = {e: relative_error(np.array(theirs["vectors"][e]), np.array(ours["vectors"][e])).max() for e in edits}
    if differing := [f"{edit} {error:.1e}" for edit, error in errors.items() if not error < SAME]:
        return "differs", ", ".join(differing)
    return "same", f"{len(edits)} of {len(ours['vectors'])} recipes ran, within {max(errors.values()):.0e}"


def run_in(python: str, function: str, *paths: Path) -> None:
    subprocess.run([python, __file__, "--call", function, *map(str, paths)], check=True)


def compare(other_python: str, hub_models: list[str], folder: Path) -> int:
    pythons = {"ours": sys.executable, "theirs": other_python}
    models = {name: name for name in hub_models}
    for side, python in pythons.items():
        run_in(python, "save_checkpoints", folder / side)
        models |= json.loads((folder / side / "models.json").read_text())
    (folder / "models.json").write_text(json.dumps(models))
    for side, python in pythons.items():
        run_in(python, "save_references", folder / "models.json", folder / f"{side}.json")
    ours, theirs = (json.loads((folder / f"{side}.json").read_text()) for side in pythons)
    rows = [(name, *outcome(ours[name], theirs[name])) for name in models]
    print(tabulate(rows, ["Checkpoint", "Outcome", "Detail"], "github"))
    outcomes = {row[1] for row in rows}
    return int("same" not in outcomes or bool(outcomes & {"crashed", "differs"}))


def main() -> int:
    if sys.argv[1:2] == ["--call"]:
        function = {"save_checkpoints": save_checkpoints, "save_references": save_references}[sys.argv[2]]
        function(*map(Path, sys.argv[3:]))
        return 0
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other_python")
    parser.add_argument("hub_models", nargs="*")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        return compare(arguments.other_python, arguments.hub_models, Path(folder))


if __name__ == "__main__":
    sys.exit(main())
