"""Many forward passes through the model at once, so that each matrix is read and widened once for all of them.

A pass is transformers' own `forward`, in a greenlet. It is suspended at each linear layer until the others have come as
far, and one product serves all that wait for the same matrix. Rows of a product do not affect each other, so neither
do passes: each keeps its own lengths, masks, edits and precision. Equal inputs are multiplied once, so an edit costs
next to nothing in front of the first layer that it changes.
"""

from __future__ import annotations

import contextlib
import functools
import math
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import greenlet
import torch
from torch.nn import functional
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode

from numdrift.workers.huggingface.arithmetic import LINEAR
from numdrift.workers.huggingface.matrices import Matrix
from numdrift.workers.serving import is_out_of_memory

T = TypeVar("T")
UNFIT = (TypeError, ValueError, RuntimeError, LookupError, AttributeError, ArithmeticError, AssertionError)
ADDMM, BMM = torch.addmm, torch.bmm
MARK = 4  # values of an input, which tell most inputs apart


@contextlib.contextmanager
def unless_unfit(is_edited: bool = True) -> Iterator[None]:
    """Passes over an error that says that the model does not take an edit. A lack of memory says nothing."""
    try:
        yield
    except UNFIT as error:
        if not is_edited or is_out_of_memory(error) or "CUDA error" in str(error):
            raise
        traceback.print_exc()


class Product(NamedTuple):
    inputs: torch.Tensor  # (tokens, width)
    matrix: Matrix
    bias: torch.Tensor | None

    @property
    def key(self) -> tuple:
        return self.matrix.key, id(self.bias)

    @property
    def turn(self) -> tuple[int, float]:
        """Shared experts wait for the routed ones, of which each pass needs others."""
        return self.matrix.source.block, math.inf if self.matrix.expert is None else self.matrix.expert


class Pass(greenlet.greenlet):
    pass


@contextlib.contextmanager
def _set_aside() -> Iterator[None]:
    """Takes back for a while all that the running pass has changed of Python's and torch's global state."""
    dtype, modes, patches = torch.get_default_dtype(), _get_current_function_mode_stack(), _patches()
    for _ in modes:
        _pop_mode()
    torch.set_default_dtype(torch.float32)
    _swap(patches[::-1])
    try:
        yield
    finally:
        _swap(patches)
        torch.set_default_dtype(dtype)
        for mode in modes:
            _push_mode(mode)


def _patches() -> list[list[Any]]:
    """Each is an object, the name of its attribute, and the value that is not in place."""
    return vars(greenlet.getcurrent()).setdefault("patches", [])


def _swap(patches: list[list[Any]]) -> None:
    for patch in patches:
        owner, name, value = patch
        patch[2] = getattr(owner, name)
        setattr(owner, name, value)


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute of something that passes share, such as a Python module, for this pass alone."""
    patches = _patches()
    patches.append([owner, name, value])
    _swap(patches[-1:])
    try:
        yield
    finally:
        _swap([patches.pop()])


@contextlib.contextmanager
def sharing_products() -> Iterator[None]:
    """A greenlet must not be suspended inside torch's C++, as it would be in a `__torch_function__`."""
    with patched(functional, "linear", _linear), patched(torch, "addmm", _addmm), patched(torch, "bmm", _bmm):
        yield


def _addmm(bias: torch.Tensor, inputs: torch.Tensor, weight: torch.Tensor, **options: Any) -> torch.Tensor:
    """GPT-2's linear layer."""
    if isinstance(weight, Matrix) and bias.ndim == 1 and not options:
        return _linear(inputs, weight.transposed, bias)
    return ADDMM(bias, inputs, weight, **options)


def _bmm(inputs: torch.Tensor, weights: torch.Tensor, **options: Any) -> torch.Tensor:
    """Llama 4's experts."""
    if isinstance(weights, Matrix) and not options:
        return torch.stack([own @ weights[expert] for expert, own in enumerate(inputs)])
    return BMM(inputs, weights, **options)


def _linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if not isinstance(weight, Matrix):
        return LINEAR(input, weight, bias)
    with _set_aside():
        if (input.dtype, input.shape[-1:]) == (weight.dtype, weight.shape[1:]) and input.numel():
            product, own = Product(input.reshape(-1, input.shape[-1]), weight, bias), greenlet.getcurrent()
            if isinstance(own, Pass) and own.parent is not None:
                return own.parent.switch(product).view(*input.shape[:-1], -1)
            if input.requires_grad and torch.is_grad_enabled():
                return _Differentiable.apply(input, weight, bias)
            return weight.times(product.inputs, bias, weight.narrow).view(*input.shape[:-1], -1)
    return LINEAR(input, weight, bias)


class _Differentiable(torch.autograd.Function):
    """A linear layer that reads its matrix again on the way back, where torch would have kept a widened copy."""

    @staticmethod
    def forward(context: Any, inputs: torch.Tensor, weight: Matrix, bias: torch.Tensor | None) -> torch.Tensor:
        context.weight = weight
        outputs = weight.times(inputs.reshape(-1, inputs.shape[-1]), bias, weight.narrow)
        return outputs.view(*inputs.shape[:-1], -1).detach()  # model code may change it in place

    @staticmethod
    def backward(context: Any, gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        found = context.weight.backward_from(gradients.reshape(-1, gradients.shape[-1]))
        return found.view(*gradients.shape[:-1], -1), None, None


def sweep(runs: Sequence[Callable[[], T]], reached: Callable[[int], None] = lambda block: None) -> list[T]:
    """What each returns. If one raises, all end. `reached` is told each block's number."""
    passes = [Pass(run) for run in runs]
    states: dict[Pass, Any] = {}  # the product that a pass waits for, or its result
    with _set_aside(), torch.no_grad():
        try:
            for own in passes:
                states[own] = own.switch()
            while waiting := [own for own in passes if not own.dead]:
                turn = min(states[own].turn for own in waiting)
                reached(turn[0])
                _serve([own for own in waiting if states[own].turn == turn], states)
        finally:
            for own in filter(None, passes):  # started, and not finished
                own.throw()
    return [states[own] for own in passes]


def _serve(passes: list[Pass], states: dict[Pass, Any]) -> None:
    """Precisions that wait for one matrix share its reading."""
    by_source: dict[tuple, dict[tuple, list[Pass]]] = defaultdict(lambda: defaultdict(list))
    for own in passes:
        by_source[states[own].matrix.key[:3]][states[own].key].append(own)
    for groups in by_source.values():
        narrow = functools.cache(states[next(iter(groups.values()))[0]].matrix.narrow)
        for group in groups.values():
            for own, outputs in zip(group, _multiplied([states[own] for own in group], narrow)):
                states[own] = own.switch(outputs)


def _multiplied(products: list[Product], narrow: Callable[[], torch.Tensor]) -> list[torch.Tensor]:
    """They differ only in their inputs."""
    inputs, (_, matrix, bias) = [own.inputs for own in products], products[0]
    firsts = _first_equal(inputs)
    distinct = [inputs[number] for number in dict.fromkeys(firsts)]
    joined = matrix.times(torch.cat(distinct) if len(distinct) > 1 else distinct[0], bias, narrow)
    outputs = dict(zip(dict.fromkeys(firsts), joined.split([len(own) for own in distinct])))
    # Model code may change its tensor in place.
    return [outputs[first] if first == number else outputs[first].clone() for number, first in enumerate(firsts)]


def _first_equal(tensors: list[torch.Tensor]) -> list[int]:
    """For each, the number of the first that has the same values."""
    if len({len(own) for own in tensors}) == len(tensors):
        return list(range(len(tensors)))
    marks = torch.stack([own[-1, :MARK] for own in tensors]).tolist()
    seen: dict[tuple, list[int]] = defaultdict(list)
    firsts = []
    for number, (own, mark) in enumerate(zip(tensors, marks)):
        alike = seen[(len(own), *mark)]
        firsts.append(next((other for other in alike if torch.equal(tensors[other], own)), number))
        if firsts[-1] == number:
            alike.append(number)
    return firsts
