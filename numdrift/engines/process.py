"""A child process that answers requests. If it crashes, the caller gets an error and lives on."""

from __future__ import annotations

import atexit
import contextlib
import math
import multiprocessing
import os
import re
import signal
import socket
import struct
import subprocess
from pathlib import Path
from typing import Any

import numpy as np

from numdrift.inputs.model import OFFLINE
from numdrift.protocol.channel import PROGRESS, Message, receive, send
from numdrift.records.errors import EngineError
from numdrift.records.files import PACKAGE
from numdrift.records.progress import Pace
from numdrift.records.public_names import marked_setting
from numdrift.records.sentences import OutsideText, Public, Sentence, say
from numdrift.records.wording import excerpt

# By default vLLM reports usage and looks for a public route. Its batches can be observed only in its own process.
DEFAULT_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYTHONUNBUFFERED": "1",
}
# glibc's caches of small blocks keep freed tensors from merging, so that a model's worker grows with every batch.
NO_SMALL_CACHES = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
# Small results would pin large tensors in the heap, so those are mapped, in huge pages, whose first use costs far less.
LARGE_TENSORS_APART = f"glibc.malloc.mmap_threshold={2**23}:glibc.malloc.trim_threshold={2**26}:glibc.malloc.hugetlb=1"
ALLOCATORS = {
    "huggingface.reference": f"{NO_SMALL_CACHES}:{LARGE_TENSORS_APART}",
    "huggingface.engine": NO_SMALL_CACHES,
    "vllm.engine": NO_SMALL_CACHES,
}

# An exception or a refused flag, with the indented lines that go on with it
ERROR_IN_LOG = re.compile(r"(?:\b\w*(?:Error|Exception)|\berror): .*(?:\n(?:\(.*?\) )?  +\S.*)*")
POINTS_AT_THE_LOG = "See root cause above"  # vLLM's words when a process of its own has failed


def reason_in(output: str) -> Sentence:
    """The last error that a process wrote, or else its last line."""
    errors = [error for error in ERROR_IN_LOG.findall(output) if POINTS_AT_THE_LOG not in error]
    last = (errors or output.strip().splitlines() or ["no output"])[-1]
    return OutsideText(excerpt(" ".join(re.sub(r"\(\w+ pid=\d+\)|\x1b\[[\d;]*m", "", last).split()), 400))


class WorkerProcess:
    def __init__(self, module: str, python: str, env: dict[str, str], log: Path) -> None:
        self.log = log
        self.connection, far_end = multiprocessing.Pipe()
        watched, self.lifeline = os.pipe()
        descriptors = (far_end.fileno(), watched)
        allocator = {"GLIBC_TUNABLES": ALLOCATORS[module]} if module in ALLOCATORS else {}
        inherited = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}
        # As in an activated environment: engines build kernels with its tools, such as FlashInfer with ninja.
        inherited["PATH"] = os.pathsep.join([str(Path(python).absolute().parent), *os.get_exec_path()])
        try:
            log.parent.mkdir(parents=True, exist_ok=True)
            with log.open("ab") as output:
                self._answered_at = output.tell()  # what the log holds up to here is not about a later failure
                self.child = subprocess.Popen(
                    [python, str(PACKAGE / "workers" / "launch.py"), module, *map(str, descriptors)],
                    env={**DEFAULT_ENVIRONMENT, **allocator, **OFFLINE, **inherited, **env},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    pass_fds=descriptors,
                    start_new_session=True,
                )
        except OSError as error:
            os.close(self.lifeline)
            named, why = marked_setting("python", python), Public(error.strerror)
            raise EngineError(say("cannot start {}: {}. Check the engine's `python`.", named, why)) from None
        finally:
            far_end.close()
            os.close(watched)
        self.alive = True
        atexit.register(self.close)

    def call(self, op: str, /, **arguments: Any) -> Message:
        arrays = {name: arguments.pop(name) for name in list(arguments) if isinstance(arguments[name], np.ndarray)}
        timeout = float(os.environ.get("NUMDRIFT_TIMEOUT", 6 * 3600))
        try:
            self._limit_sending(timeout)
            send(self.connection, Message({"op": op, "arguments": arguments}, arrays))
            reply = self._reply(timeout)
        except BlockingIOError:
            reply = None
        except (EOFError, OSError):
            raise EngineError(self._why_it_ended()) from None
        except BaseException:  # an interrupt: the worker is still busy with a request that nobody wants
            self.close()
            raise
        if reply is None:
            self.close()
            raise EngineError(say("no answer in {:g} s. Raise NUMDRIFT_TIMEOUT, or see {}.", timeout, self._log_name))
        if "failure" in reply.body:
            raise EngineError(self._failure(reply.body))
        with contextlib.suppress(OSError):
            self._answered_at = self.log.stat().st_size
        return reply

    def _failure(self, reply: dict[str, Any]) -> Sentence:
        if POINTS_AT_THE_LOG in reply["failure"]:
            reason = self._logged_reason()
        else:
            reason = Public(reply["failure"]) if reply.get("is_public") else OutsideText(reply["failure"])
        return reason if reply["explained"] else say("{} (the whole error is in {})", reason, self._log_name)

    def _limit_sending(self, timeout: float) -> None:
        """A hung worker stops reading, and a large request would then block forever."""
        with socket.fromfd(self.connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as own:
            own.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", math.ceil(timeout), 0))

    def _reply(self, timeout: float) -> Message | None:
        """None if it does not come in time."""
        pace = Pace()
        while pace.elapsed < timeout:
            if self.connection.poll(max(0, min(pace.due, timeout) - pace.elapsed)):
                message = receive(self.connection)
                if PROGRESS not in message.body:
                    return message
                pace.advance(*message.body[PROGRESS])
            pace.print_if_due()
        return None

    @property
    def _log_name(self) -> Sentence:
        """numdrift names both the folder and the file."""
        return Public(f"{self.log.parent.name}/{self.log.name}")

    def _why_it_ended(self) -> Sentence:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.child.wait(5)
        self.close()
        status = self.child.returncode
        if status == -signal.SIGKILL:
            return say("the worker was killed, most often for lack of memory. Try a smaller batch or model.")
        ending = say("signal {}", Public(signal.Signals(-status).name)) if status < 0 else say("status {}", status)
        return say("the worker ended with {}: {} (see {}).", ending, self._logged_reason(), self._log_name)

    def _logged_reason(self) -> Sentence:
        output = self.log.read_bytes()[self._answered_at :] if self.log.exists() else b""
        return reason_in(output.decode(errors="replace"))

    def close(self) -> None:
        if not self.alive:
            return
        self.alive = False
        atexit.unregister(self.close)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.child.pid, signal.SIGKILL)
        self.child.wait()
        self.connection.close()
        os.close(self.lifeline)
