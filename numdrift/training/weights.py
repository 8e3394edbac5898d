"""A copy of a live model's weights, which the reference can read like a checkpoint."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import re
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from numdrift.protocol.channel import Refusal
from numdrift.protocol.devices import GB, memory_limit
from numdrift.records.errors import InputError

HEADROOM = 3 * GB  # for the reference


@contextlib.contextmanager
def live_model() -> Iterator[Any]:
    """The code that needs torch, which a trainer has imported anyway."""
    try:
        yield importlib.import_module("numdrift.workers.training.live_model")
    except Refusal as refusal:
        raise InputError(str(refusal)) from None


class Weights:
    """The weights that `model` has now, kept in this machine's memory and never on disk.

    >>> before = Weights(model, "step 7")

    Give it to `check_trainer` later, as one of the `earlier` ones. Findings call it by its `name`. `tokenizer` is
    needed if the model was not loaded from a folder or the Hub, and `state_dict` if its weights are spread over
    processes. The memory is freed by `close()`, or once nothing refers to it.
    """

    def __init__(
        self, model: Any, name: str, tokenizer: Any = None, state_dict: Mapping[str, Any] | None = None
    ) -> None:
        if not hasattr(os, "memfd_create"):
            raise InputError("A live model can be checked only on Linux. Save a checkpoint and rollouts instead.")
        self._held = contextlib.ExitStack()
        self._closing = weakref.finalize(self, _close_in, os.getpid(), self._held)
        self.name = re.sub(r"[^\w.-]+", "-", str(name)).strip("-.") or "weights"
        self.folder = Path(self._held.enter_context(tempfile.TemporaryDirectory(prefix="numdrift-")), self.name)
        with live_model() as live:
            _require_room(live.stored_bytes(live.unwrapped(model), state_dict))
            live.save_description(model, tokenizer, self.folder)
            files: dict[str, str] = {}
            for number, (tensors, content) in enumerate(live.shards(model, state_dict)):
                files |= dict.fromkeys(tensors, self._in_memory(f"model-{number}.safetensors", content))
        (self.folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))

    def _in_memory(self, name: str, content: bytes) -> str:
        """A file without a path ends with this process, however that ends. The folder only links to it."""
        file = self._held.enter_context(os.fdopen(os.memfd_create(name), "wb"))
        file.write(content)
        file.flush()
        (self.folder / name).symlink_to(f"/proc/{os.getpid()}/fd/{file.fileno()}")
        return name

    @property
    def path(self) -> str:
        if not self._closing.alive:
            raise InputError(f"The weights `{self.name}` were closed. Keep them open for as long as they are tried.")
        return str(self.folder)

    def close(self) -> None:
        self._closing()

    def __repr__(self) -> str:
        return f"<Weights {self.name}>"


def _close_in(process: int, held: contextlib.ExitStack) -> None:
    """A forked data loader must not remove its parent's folder."""
    if os.getpid() == process:
        held.close()


def _require_room(needed: int) -> None:
    free = min(psutil.virtual_memory().available, memory_limit() - psutil.Process().memory_info().rss)
    if needed + HEADROOM > free:
        raise InputError(
            f"A copy of the weights and the reference need about {(needed + HEADROOM) / GB:.1f} GB of this machine's"
            f" memory, and {free / GB:.1f} GB are free. Keep fewer earlier weights, or check saved rollouts instead."
        )
