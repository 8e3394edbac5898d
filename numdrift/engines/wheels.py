"""Fetch vLLM releases with uv, from the package index that the user has configured."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import uv

from numdrift.records.errors import EngineError
from numdrift.records.files import cache_folder
from numdrift.records.wording import excerpt, progress

SAMPLER_FOLDER = Path("v1/sample/ops")


def run_uv(*arguments: str | Path, text: str = "") -> str:
    """uv's output. It ignores pip's settings, so the usual ones are handed over."""
    borrowed = {"UV_DEFAULT_INDEX": os.environ.get("PIP_INDEX_URL"), "SSL_CERT_FILE": os.environ.get("PIP_CERT")}
    env = {**{name: value for name, value in borrowed.items() if value}, **os.environ, "NO_COLOR": "1"}
    command = [uv.find_uv_bin(), *map(str, arguments)]
    done = subprocess.run(command, input=text, env=env, capture_output=True, text=True)
    if done.returncode:
        lines = [line for line in done.stderr.splitlines() if not line.startswith(("Using", "Download", " Download"))]
        raise EngineError(excerpt(" ".join(" ".join(lines).split()), 500))
    return done.stdout


def sampler_source(version: str) -> Path:
    """A folder laid out like the `vllm` package, with the sampler's Python files from the official wheel."""
    folder = cache_folder() / "kernels" / version
    if (folder / SAMPLER_FOLDER / "topk_topp_sampler.py").exists():
        return folder
    progress(f"downloading the official wheel of vLLM {version} (a few hundred MB, once); its sampler files are kept")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as name:
            scratch = Path(name)
            only = ["--no-deps", "--no-cache", "--only-binary", ":all:", "--python-version", "3.12"]
            platform = ["--python-platform", "x86_64-manylinux_2_39", "--python", sys.executable]
            run_uv("pip", "install", *only, *platform, "--target", scratch, f"vllm=={version}")
            if not (scratch / "vllm" / SAMPLER_FOLDER).is_dir():
                raise EngineError("it has no V1 sampler")
            shutil.copytree(scratch / "vllm" / SAMPLER_FOLDER, scratch / "kept" / SAMPLER_FOLDER)
            if not (folder / SAMPLER_FOLDER / "topk_topp_sampler.py").exists():  # another run may have been faster
                shutil.rmtree(folder, ignore_errors=True)
                (scratch / "kept").rename(folder)
    except (EngineError, OSError) as error:
        raise EngineError(
            f"cannot get vLLM {version} ({error}). Check the version, the network and the disk."
        ) from None
    return folder
