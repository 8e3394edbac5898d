"""Fetch vLLM releases with uv, from the package index that the user has configured."""

from __future__ import annotations

import ast
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import uv

from numdrift.records.errors import EngineError
from numdrift.records.files import cache_folder
from numdrift.records.progress import progress
from numdrift.records.sentences import OutsideText, Public, said_by, say
from numdrift.records.wording import excerpt

SAMPLER_FOLDER = Path("v1/sample/ops")
V2_SAMPLER_FOLDER = Path("v1/worker/gpu/sample")
DEFAULTS = Path("envs.py")  # every release has it, so a folder without it was cached before the V2 sampler was kept
PIP_SECTIONS = ("global", "install", ":env:")  # the later ones win
UV_VARIABLES = {
    "index-url": "UV_DEFAULT_INDEX",
    "extra-index-url": "UV_EXTRA_INDEX_URL",
    "trusted-host": "UV_INSECURE_HOST",
    "cert": "SSL_CERT_FILE",
}


@functools.cache
def pips_settings() -> dict[str, str]:
    """Where pip finds packages, from its files and variables, under uv's names. uv itself reads none of that."""
    listed = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True)
    if listed.returncode:
        reason = OutsideText(excerpt(listed.stderr + listed.stdout, 200))
        raise EngineError(say("pip cannot read its settings, so mend them: {}", reason))
    values = dict(line.split("=", 1) for line in listed.stdout.splitlines())
    found = {
        variable: " ".join(ast.literal_eval(values[key]).split())
        for section in PIP_SECTIONS
        for name, variable in UV_VARIABLES.items()
        if (key := f"{section}.{name}") in values
    }
    if found.get("UV_EXTRA_INDEX_URL"):
        found["UV_INDEX_STRATEGY"] = "unsafe-best-match"  # pip's own rule, by which the releases were listed
    return {variable: value for variable, value in found.items() if value}


def run_uv(*arguments: str | Path, text: str = "") -> str:
    """Run uv with pip's package index, and return its output."""
    env = {**pips_settings(), **os.environ, "NO_COLOR": "1"}
    command = [uv.find_uv_bin(), *map(str, arguments)]
    done = subprocess.run(command, input=text, env=env, capture_output=True, text=True)
    if done.returncode:
        lines = [line for line in done.stderr.splitlines() if not line.startswith(("Using", "Download", " Download"))]
        raise EngineError(excerpt(" ".join(" ".join(lines).split()), 500))
    return done.stdout


def unpack_wheel(version: str, folder: Path) -> None:
    """The official wheel's files, without what it depends on."""
    only = ["--no-deps", "--no-cache", "--only-binary", ":all:", "--python-version", "3.12"]
    platform = ["--python-platform", "x86_64-manylinux_2_39", "--python", sys.executable]
    run_uv("pip", "install", *only, *platform, "--target", folder, f"vllm=={version}")


def sampler_source(version: str) -> Path:
    """A folder laid out like the `vllm` package, with the sampler's Python files from the official wheel."""
    folder = cache_folder() / "kernels" / version
    if (folder / DEFAULTS).exists():
        return folder
    progress(f"downloading the official wheel of vLLM {version} (a few hundred MB, once); its sampler files are kept")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as name:
            unpack_wheel(version, Path(name))
            _keep_sampler(Path(name) / "vllm", Path(name) / "kept")
            if not (folder / DEFAULTS).exists():  # another run may have been faster
                shutil.rmtree(folder, ignore_errors=True)
                (Path(name) / "kept").rename(folder)
    except (EngineError, OSError) as error:
        if (folder / SAMPLER_FOLDER / "topk_topp_sampler.py").exists():
            return folder  # the paths that it lacks are reported as not run
        raise EngineError(
            say(
                "cannot get vLLM {} ({}). Check the version, the network and the disk.", Public(version), said_by(error)
            )
        ) from None
    return folder


def _keep_sampler(package: Path, kept: Path) -> None:
    parts = [part for part in (SAMPLER_FOLDER, V2_SAMPLER_FOLDER) if (package / part).is_dir()]
    if not parts:
        raise EngineError(say("it has no V1 sampler"))
    for part in parts:
        shutil.copytree(package / part, kept / part)
    shutil.copy(package / DEFAULTS, kept)
