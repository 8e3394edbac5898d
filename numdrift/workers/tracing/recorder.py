"""Records what a PyTorch model computes for one sequence, and the line of code behind each value.

    with record("trace.safetensors", token_ids):
        model(token_ids)

This file needs only torch and safetensors, so it can be copied to where numdrift is not installed. Judge what it writes
with `numdrift run layer_trace --model MODEL --engine file:path=trace.safetensors`.
"""

from __future__ import annotations

import contextlib
import dis
import json
import linecache
import math
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode

FORMAT = 1
MOST_STEPS = 64  # forward passes
MOST_OPERATIONS = 500_000
FIRST_TOKENS = 8  # are kept however long the sequence is
WIDEST = 2**19  # values for one token
MOST_VALUES = 2**25  # of one tensor; of a larger one only the last token is kept
LARGEST_HEAD = 256  # two axes of the tokens' length are attention scores if they are longer
LOOKUPS = {"embedding", "index", "index_select"}
PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "matmul", "linear", "einsum", "mv", "_scaled_mm", "_int_mm"}
READ_LOGITS = {"argmax", "log_softmax", "_log_softmax"}
WITHOUT_NEWS = {"clone", "contiguous", "empty", "empty_like", "new_empty", "empty_strided", "zeros_like"}
PLUMBING = {"torch", "numdrift", "contextlib", "functools", "typing_extensions", "unittest", __name__}
# What is known of an operation
IS_VIEW, IS_PRODUCT, FROM_TOKENS, IS_WEIGHT, IS_LOOKUP = 1, 2, 4, 8, 16


class ForwardPass:
    """One forward pass over token ids of the shape (texts, length). A packed batch is one text."""

    def __init__(self, shape: tuple[int, int], sequences: int, first_node: int) -> None:
        self.shape, self.sequences, self.first_node = shape, sequences, first_node
        self.places: list[tuple[int, int, int]] = []  # sequence, position, and place on the flattened token axis
        self.ends: list[tuple[int, int, int]] = []  # the same for last tokens, by the sequence's place in the batch
        self.values: dict[str, torch.Tensor] = {}  # by "node.reading"
        self.copies: dict[str, str] = {}  # readings that equal a stored one

    def readings(self, tensor: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        """The followed tokens' rows, under each guess at where the token axis lies."""
        (texts, length), shape = self.shape, tensor.shape
        flat = [place for _, _, place in self.places]
        if texts * length == 1:
            yield "0", tensor.reshape(1, -1).clone()
            return
        axes = [axis for axis, size in enumerate(shape) if size == texts * length]
        if len(axes) > 1 and length > LARGEST_HEAD:
            axes = axes[:1] if tensor.numel() == length**2 else []
        elif not axes and texts > 1 and shape[0] == texts and length in shape[1:]:
            axes = [axis for axis in range(1, len(shape)) if shape[axis] == length]
            for number, axis in enumerate(axes[: 1 if length in (1, *shape[-1:]) and length > LARGEST_HEAD else 2]):
                rows = tensor.movedim(axis, 1)[[at // length for at in flat], [at % length for at in flat]]
                yield str(number), rows.reshape(len(flat), -1)
            return
        for number, axis in enumerate(axes):
            yield str(number), tensor.movedim(axis, 0)[flat].reshape(len(flat), -1)
        if not axes and len(shape) > 1 and math.prod(shape[:-1]) == self.sequences:
            yield "last", tensor.reshape(self.sequences, -1)[[place for _, _, place in self.ends]]
        elif not axes and len(shape) == 2 and shape[0] % (texts * length) == 0:
            yield "0", tensor.reshape(texts * length, -1)[flat]


class Recorder(TorchDispatchMode):
    """With `token_ids`, a step starts where they are looked up in a table. Without, the caller calls `begin`."""

    supports_higher_order_operators = True

    def __init__(self, token_ids: Sequence[int] = (), megabytes: float = 256) -> None:
        super().__init__()
        self.token_ids, self.room, self.used, self.stride = list(token_ids), megabytes * 2**20, 0, 1
        self.steps: list[ForwardPass] = []
        self.step: ForwardPass | None = None
        self.lengths: dict[int, int] = {}  # by sequence, how many of its tokens have run
        self.nodes: list[tuple[str, int, list[int], int]] = []  # operation, stack, the nodes that it read, flags
        self.stacks: dict[tuple[int, ...], int] = {}
        self.functions: list[dict[str, Any]] = []
        self.on_gpu = False
        self.in_front: list[int] = []  # the tokens before the sequence, in its row
        self._function_of: dict[Any, int | None] = {}
        self._makers: dict[tuple, int] = {}  # by a tensor's address and layout
        self._writers: dict[int, int] = {}  # by storage, the last change in place
        self._stored: dict[int, int] = {}  # by storage, the last node whose values were kept
        self._widths: set[int] = set()
        self._table: int | None = None
        self._was_another = False  # the last tokens were those of a text that only starts alike
        self._outside: set[int] = set()
        if self.token_ids:  # in case the model is given embeddings
            self.begin((1, len(self.token_ids)), {0: range(len(self.token_ids))})

    def __enter__(self) -> Recorder:
        if not self._outside:
            frame = sys._getframe(1)
            while frame.f_back and frame.f_globals.get("__name__") in ("contextlib", __name__):
                frame = frame.f_back
            self._callers = list(_frames(frame.f_back))  # held, so that no other frame gets their ids
            self._outside = set(map(id, self._callers))
        return super().__enter__()

    def begin(self, shape: tuple[int, int], places: dict[int, range], batch: Sequence[int] = (0,)) -> None:
        """The next tokens of these sequences lie at those `places`. `batch` lists all sequences of the pass."""
        if not places or len(self.steps) >= MOST_STEPS * len(self.lengths.keys() | places.keys()):
            self.step = None
            for known in (self._makers, self._writers, self._stored):
                known.clear()
            return
        self.step = step = ForwardPass(shape, len(batch), len(self.nodes))
        for sequence, span in places.items():
            start = self.lengths.get(sequence, 0)
            self.lengths[sequence] = start + len(span)
            step.places += [(sequence, start + offset, place) for offset, place in enumerate(span)]
            step.ends.append((sequence, start + len(span) - 1, list(batch).index(sequence)))
        self.steps.append(step)
        self._thin(step)

    def _look_up(self, table: torch.Tensor, ids: torch.Tensor) -> bool:
        """Begins a step if these are the sequence's next tokens, or the sequence from its start."""
        is_first = self._table is None
        if not is_first and table.data_ptr() != self._table:
            return False
        rows = ids.reshape(-1, ids.shape[-1] if ids.ndim else 1).tolist()
        if ids.ndim == 2 and ids.shape[1] == 1 and is_first:  # the sequence comes first, as in Megatron
            rows = [[token for (token,) in rows]]
        done, length = 0 if is_first else self.lengths[0], len(rows[0])
        runs = [
            (start + _shared(row[offset:], self.token_ids[start:]), start, number * length + offset)
            for start in {0 if self._was_another else done, 0}
            for number, row in enumerate(rows)
            for offset, token in enumerate(row)
            if self.token_ids[start : start + 1] == [token]
        ]
        end, start, place = max(runs, key=lambda run: (run[0], run[1], -run[2]), default=(0, 0, 0))
        if is_first and end < min(2, length, len(self.token_ids)):
            return False
        if is_first or (self._was_another and start == 0 and end > done):
            self._table, self.steps, self.lengths, self.used, done = table.data_ptr(), [], {}, 0, 0
            self.in_front = rows[place // length][: place % length]
        if end > done:
            self._was_another = end < len(self.token_ids) and place % length + end - start < length
        span = range(place + done - start, place + end - start)
        batch = [0 if number == place // length else -1 for number in range(len(rows))]
        self.begin((len(rows), length), {0: span} if span else {}, batch)
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if not hasattr(func, "overloadpacket"):  # such as flex attention; its result shows in what reads it
            return func(*args, **(kwargs or {}))
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        given = list(_tensors((*args, *kwargs.values())))
        is_lookup = name in LOOKUPS and len(given) == 2 and _is_lookup(*given)
        if is_lookup and self.token_ids:
            is_lookup = self._look_up(*given)
        if self.step is None or len(self.nodes) > MOST_OPERATIONS or torch._C._current_graph_task_id() != -1:
            return func(*args, **kwargs)  # a backward pass is left out too
        stack, is_custom = self._stack(), func.namespace not in ("aten", "prims")
        is_product = is_custom or name in PRODUCTS or "attention" in name
        # A kernel that is no operator, such as Triton's, shows only in what the next one reads. So does a view.
        if is_product or name in READ_LOGITS:
            for tensor in given:
                if (read := self._parents([tensor])) and not self.nodes[read[0]][3] & IS_WEIGHT:
                    self._add("input", stack, read, IS_VIEW, tensor, is_kept=True)
        parents, storages = self._parents(given), {_storage(tensor) for tensor in given}
        if is_custom and given and (key := _python_kernel(func, given[0].device.type)):
            with self:
                return func._op_dk(key, *args, **kwargs)
        result = func(*args, **kwargs)
        written = list(_written(func, args, kwargs))
        if func.namespace == "c10d":  # collectives work in place, and do not say so
            written = given
        flags = IS_PRODUCT * is_product | (IS_LOOKUP | FROM_TOKENS) * is_lookup
        for tensor in written:
            self._writers[_storage(tensor)] = self._add(name, stack, parents, flags, tensor, is_kept=True)
        for tensor in _tensors([result]):
            if any(_key(tensor) == _key(own) for own in written):
                continue
            if _storage(tensor) in storages:
                is_weight = all(self.nodes[parent][3] & IS_WEIGHT for parent in parents)
                self._add(name, stack, parents, IS_VIEW | IS_WEIGHT * is_weight, tensor, is_kept=False)
            else:
                self._writers.pop(_storage(tensor), None)
                self._add(name, stack, parents, flags, tensor, is_kept=name not in WITHOUT_NEWS)
        return result

    def _parents(self, tensors: list[torch.Tensor]) -> list[int]:
        found = (node for own in tensors for node in (self._makers.get(_key(own)), self._writers.get(_storage(own))))
        return [node for node in dict.fromkeys(found) if node is not None]

    def _add(self, name: str, stack: int, parents: list[int], flags: int, tensor: torch.Tensor, is_kept: bool) -> int:
        node = len(self.nodes)
        if any(self.nodes[parent][3] & FROM_TOKENS for parent in parents):
            flags |= FROM_TOKENS
        self.nodes.append((name, stack, parents, flags))
        self._makers[_key(tensor)] = node
        if is_kept and tensor.is_complex():
            tensor = torch.view_as_real(tensor.resolve_conj())
        if is_kept and tensor.is_floating_point() and tensor.ndim and tensor.numel() and tensor.element_size() > 1:
            self._keep(node, tensor, may_be_known=name == "input")
        return node

    def _keep(self, node: int, tensor: torch.Tensor, may_be_known: bool) -> None:
        step = self.step
        assert step
        tokens = math.prod(step.shape)
        # One token's pass has no axis to tell its values from a whole cache, but it has the widths of a longer pass.
        is_cache = tokens == 1 and self._widths and tensor.numel() not in self._widths
        if not step.places or is_cache or tensor.numel() > tokens * WIDEST or self.used > self.room:
            return
        self.on_gpu |= tensor.is_cuda
        for reading, rows in step.readings(tensor.detach()):
            if rows.numel() > MOST_VALUES or rows.numel() * rows.element_size() > self.room / 2:  # such as logits
                if step.places[-1][:2] != step.ends[-1][:2] or len(step.ends) > 1:
                    continue
                reading, rows = "last", rows[-1:].clone()
            rows, earlier = rows.cpu(), f"{self._stored.get(_storage(tensor))}.{reading}"
            if tokens > 1:
                self._widths.add(rows.shape[1])
            known = step.values.get(earlier) if may_be_known else None
            if known is not None and known.dtype == rows.dtype and torch.equal(known, rows):
                step.copies[f"{node}.{reading}"] = earlier
                continue
            step.values[f"{node}.{reading}"] = rows
            self.used += rows.numel() * rows.element_size()
            self._stored[_storage(tensor)] = node
        while self.used > self.room and self.stride < max(self.lengths.values()):
            self.stride *= 2
            for own in self.steps:
                self._thin(own)

    def _thin(self, step: ForwardPass) -> None:
        last = step.ends[-1][1] if len(step.places) > 1 else -1
        positions = (at for _, at, _ in step.places)
        kept = [row for row, at in enumerate(positions) if at < FIRST_TOKENS or at % self.stride == 0 or at == last]
        if len(kept) < len(step.places):
            step.places = [step.places[row] for row in kept]
            for name, rows in step.values.items():
                if not name.endswith("last"):
                    step.values[name] = rows[kept]
                    self.used -= (len(rows) - len(kept)) * rows.shape[1] * rows.element_size()

    def _stack(self) -> int:
        """Each frame's function and line, the innermost first."""
        found: list[int] = []
        frame: Any = sys._getframe(2)
        while frame and id(frame) not in self._outside:
            if frame.f_code not in self._function_of:
                self._function_of[frame.f_code] = self._describe(frame)
            if (number := self._function_of[frame.f_code]) is not None:
                found += (number, frame.f_lineno)
            frame = frame.f_back
        return self.stacks.setdefault(tuple(found), len(self.stacks))

    def _describe(self, frame: Any) -> int | None:
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        if module == __name__ or module.partition(".")[0] in PLUMBING:
            return None
        last = max(line for _, line in dis.findlinestarts(code) if line is not None)
        lines = linecache.getlines(code.co_filename, frame.f_globals)
        depth = module.count(".") + 1 + code.co_filename.endswith("__init__.py")
        self.functions.append(
            {
                "file": "/".join(Path(code.co_filename).parts[-depth:]),
                "is_installed": "-packages" + os.sep in code.co_filename,
                "is_function": code.co_name != "<module>",
                "lines": dict(enumerate(lines[code.co_firstlineno - 1 : last + 1], code.co_firstlineno)),
            }
        )
        return len(self.functions) - 1

    def save(self, path: str | os.PathLike[str]) -> None:
        steps = [step for step in self.steps if step.places]
        ran = {frame for stack in self.stacks for frame in zip(stack[::2], stack[1::2])}
        for number, own in enumerate(self.functions):
            if not own["is_function"]:  # of a script, only the lines that ran
                own["lines"] = {line: text for line, text in own["lines"].items() if (number, line) in ran}
        ends = dict(zip(self.steps, [*(step.first_node for step in self.steps[1:]), len(self.nodes)]))
        graph = {
            "nodes": self.nodes,
            "stacks": list(self.stacks),
            "functions": self.functions,
            "steps": [
                {
                    "nodes": [step.first_node, ends[step]],
                    "shape": step.shape,
                    "places": [place[:2] for place in step.places],
                    "ends": [place[:2] for place in step.ends],
                    "copies": step.copies,
                }
                for step in steps
            ],
        }
        tensors = {name: rows.contiguous() for step in steps for name, rows in step.values.items()}
        products = [own for name, own in tensors.items() if self.nodes[int(name.partition(".")[0])][3] & IS_PRODUCT]
        dtypes = [str(own.dtype).removeprefix("torch.") for own in products or tensors.values()]
        facts = {
            "format": FORMAT,
            "token_ids": self.token_ids[: self.lengths.get(0, 0)],
            "tokens_given": len(self.token_ids),
            "in_front": self.in_front,
            "dtype": max(sorted(set(dtypes)), key=dtypes.count, default=""),
            "device": "cuda" if self.on_gpu else "cpu",
            "tf32": self.on_gpu and _allows_tf32(),
            "torch": str(torch.__version__),
        }
        tensors["graph"] = torch.frombuffer(bytearray(json.dumps(graph).encode()), dtype=torch.uint8)
        save_file(tensors, os.fspath(path), {"numdrift_record": json.dumps(facts)})


def eagerly() -> contextlib.AbstractContextManager:
    """Without this, `torch.compile` gives up for good on each function that it meets in a recording."""
    can_switch = "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance")
    return torch.compiler.set_stance("force_eager") if can_switch else contextlib.nullcontext()


@contextlib.contextmanager
def record(path: str | os.PathLike[str], token_ids: Any, megabytes: float = 256) -> Iterator[None]:
    """Writes to `path` what is computed inside the `with` for this one sequence, in any batch, with or without a cache.

    `token_ids` is a list or a tensor without padding. Past `megabytes`, the values of fewer tokens are kept. The file
    holds the ids, activations, and the source of the functions that ran. It holds no weight matrices.
    """
    ids = torch.as_tensor(token_ids)
    if ids.is_floating_point() or not ids.numel() or ids.numel() != max(ids.shape, default=1) or ids.min() < 0:
        raise ValueError("`token_ids` must be the ids of one sequence, without padding. It is found in any batch.")
    if not Path(path).absolute().parent.is_dir():
        raise ValueError(f"The folder of {os.fspath(path)} does not exist. Create it first.")
    recorder = Recorder(ids.flatten().tolist(), megabytes)
    with eagerly(), recorder:
        yield
    if not any(step.values for step in recorder.steps):
        raise ValueError(
            "No PyTorch operation on these tokens was seen. Run the model inside the `with`, in the same thread,"
            " without CUDA graphs or a cached prefix."
        )
    recorder.save(path)


def _allows_tf32() -> bool:
    """The older switch cannot be read once the newer one is set."""
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else bool(matmul.allow_tf32)


def _frames(frame: Any) -> Iterator[Any]:
    while frame:
        yield frame
        frame = frame.f_back


def _tensors(values: Sequence[Any]) -> Iterator[torch.Tensor]:
    """Those with plain memory of their own."""
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from _tensors(value)
        elif type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided:
            yield value


def _written(func: Any, args: tuple, kwargs: dict[str, Any]) -> Iterator[torch.Tensor]:
    for number, argument in enumerate(func._schema.arguments if func._schema.is_mutable else ()):
        if argument.alias_info and argument.alias_info.is_write:
            yield from _tensors(args[number : number + 1] or [kwargs.get(argument.name)])


def _python_kernel(func: Any, device: str) -> Any:
    """An engine's operator may only wrap more Python, to hide it from a compiler."""
    key = getattr(torch._C.DispatchKey, device.upper(), None)
    return key if func.namespace in ("vllm", "sglang") and key and func.has_kernel_for_dispatch_key(key) else None


def _is_lookup(table: torch.Tensor, ids: torch.Tensor) -> bool:
    return table.ndim == 2 and table.is_floating_point() and ids.dtype in (torch.int32, torch.int64) and ids.numel() > 0


def _shared(one: list[int], other: list[int]) -> int:
    return next((at for at, pair in enumerate(zip(one, other)) if pair[0] != pair[1]), min(len(one), len(other)))


def _key(tensor: torch.Tensor) -> tuple:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
