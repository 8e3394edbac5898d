"""Which fields of config.json does an engine ignore? Each that moves the reference's output is changed in turn.

python benchmarks/config_fields.py [--engine SPEC] [ARCHITECTURE ...]
"""

import argparse
import contextlib
import io
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tiny_checkpoints
import transformers

import numdrift as nd
from numdrift.causes.families import config
from numdrift.protocol.architecture import changed, flattened, setting
from numdrift.records.errors import ENGINE_FAILURES

ARCHITECTURES = ("Llama", "Gemma 2", "Qwen3-MoE")
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
YARN |= {"attention_factor": 1.0, "beta_fast": 8.0, "beta_slow": 1.0, "truncate": True}
PROBE = {"sequences": [{"ids": list(range(5, 105)), "start": 1, "temperature": 1}], "device": "cpu"}
PROBE |= {"wanted": [[0] * 99, list(range(1, 100)), list(range(6, 105))], "precision": "float32", "keep_states": False}
CLEAR = 1e-3  # a mean change of logprob, far above float32's rounding error


def moving_changes(lab: nd.Lab) -> Iterator[str]:
    """For each field, the first other value that the weights fit and that clearly changes the logprobs."""

    def logprobs(*changes: str) -> Any:
        recipe = vars(lab.reference.recipe) | {"config": changes}
        return lab.reference.call("score", recipe=recipe, **PROBE).arrays.get("logprobs")

    model, plain, done = lab.reference.cached("editable").body, logprobs(), set()
    numbers = {path: own for path, own in flattened(model["written"]).items() if type(own) in (int, float)}
    changes = [
        (path, setting(path, type(own)(own * factor)))
        for path, own in numbers.items()
        if not config.INERT.search(path)
        for factor in (0.5, 2, 0.01, 1000)
        if own * factor >= 1 or isinstance(own, float)
    ]
    changes += [(item.slot, *dict(item.changes)["config"]) for item in config.misreadings(model)]
    for path, change in changes:
        if path not in done and (values := logprobs(change)) is not None and abs(values - plain).mean() > CLEAR:
            done.add(path)
            yield change


def outcome(folder: str, engine: str) -> str:
    texts = nd.read_texts(Path(__file__).parents[1] / "data" / "prompts.jsonl")[:4]
    try:
        lab = nd.Lab(folder)
        capture = lab.capture(engine, texts, generation={"new_tokens": 4, "samples": 16})
        finding = lab.diagnose(lab.compare(capture)).findings[0]
    except ENGINE_FAILURES as error:
        return f"not-run: {str(error)[:160]}"
    return " ".join([finding.verdict, *(f"({cause.evidence}) {cause.detail}" for cause in finding.causes)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default="vllm:dtype=float32")
    parser.add_argument("architectures", nargs="*", default=ARCHITECTURES)
    arguments = parser.parse_args()
    transformers.utils.logging.set_verbosity(transformers.utils.logging.CRITICAL)
    for name in arguments.architectures:
        with tempfile.TemporaryDirectory() as scratch:
            base = tiny_checkpoints.save(name, Path(scratch), **({"rope_parameters": YARN} if name == "Llama" else {}))[
                0
            ]
            written = json.loads(Path(base, "config.json").read_text())
            for number, change in enumerate(list(moving_changes(nd.Lab(base)))):
                folder = tiny_checkpoints.with_config(base, Path(scratch, str(number)), **changed(written, [change]))
                with contextlib.redirect_stdout(io.StringIO()):
                    said = outcome(folder, arguments.engine)
                print(f"{name}, {change}: {said}", flush=True)


if __name__ == "__main__":
    main()
