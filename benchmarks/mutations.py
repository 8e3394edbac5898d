"""Classical mutation testing of the ports in ports/: one changed line each, drawn without regard to its meaning."""

from __future__ import annotations

import ast
import copy
import importlib.util
import itertools
import json
import random
import signal
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

PORTS = {"llama": "Llama", "gpt2": "GPT-2", "qwen3": "Qwen3", "mixtral": "Mixtral"}
# Each function and class of the forward pass, with the parts that its own lines compute or choose the inputs of.
PARTS = {
    "llama": {
        "apply_rotary_emb": ("rotary",),
        "RMSNorm": ("norm",),
        "Attention": ("attention", "rotary"),
        "FeedForward": ("mlp",),
        "TransformerBlock": ("residual", "norm", "attention", "mlp"),
        "Transformer": ("embeddings", "attention", "rotary", "norm", "head"),
    },
    "gpt2": {
        "new_gelu": ("mlp",),
        "LayerNorm": ("norm",),
        "CausalSelfAttention": ("attention",),
        "MLP": ("mlp",),
        "Block": ("residual", "norm", "attention", "mlp"),
        "GPT": ("embeddings", "norm", "head"),
    },
    "qwen3": {
        "rms": ("norm",),
        "rope": ("rotary",),
        "attend": ("attention", "norm", "rotary"),
        "swiglu": ("mlp",),
        "layer": ("residual", "norm", "attention", "mlp"),
        "run": ("embeddings", "norm", "head"),
        "Qwen": ("embeddings", "attention", "rotary"),
    },
    "mixtral": {
        "Rotary": ("rotary",),
        "GroupedAttention": ("attention", "rotary"),
        "Expert": ("experts",),
        "SparseMoE": ("experts",),
        "DecoderLayer": ("residual", "norm", "attention", "experts"),
        "Mixtral": ("embeddings", "norm", "head"),
    },
}
ARITHMETIC = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow)
COMPARISONS = (ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE)
LIBRARIES = ("torch", "F", "math")
SAME_SIGNATURE = (
    ("sqrt", "rsqrt", "exp", "log", "abs", "square", "sin", "cos", "tanh", "sigmoid"),
    ("silu", "gelu", "relu", "mish"),
    ("softmax", "log_softmax", "cumsum"),
    ("mean", "sum", "var", "std", "amax", "amin"),
    ("min", "max"),
    ("tril", "triu"),
    ("ones", "zeros"),
    ("ones_like", "zeros_like"),
    ("new_ones", "new_zeros"),
    ("cat", "stack"),
    ("split", "chunk"),
    ("view", "reshape", "permute", "expand", "repeat"),
    ("squeeze", "unsqueeze", "flatten"),
    ("float", "double", "half", "bfloat16"),
    ("pow", "mul", "add", "div"),
)


@dataclass(frozen=True)
class Slip:
    port: str
    line: int  # counted from 1
    kind: str
    before: str  # the line without its indentation
    after: str
    source: str  # the whole file
    parts: tuple[str, ...]


def source_of(port: str) -> str:
    return (Path(__file__).parent / "ports" / f"{port}.py").read_text()


def _with(node: ast.AST, **fields: Any) -> ast.AST:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _exchanged(node: ast.AST, field: str) -> Iterator[ast.AST]:
    for i, j in itertools.combinations(range(len(getattr(node, field))), 2):
        items = list(getattr(node, field))
        items[i], items[j] = items[j], items[i]
        yield _with(node, **{field: items})


def _locals(function: ast.FunctionDef, line: int) -> list[str]:
    """The arguments, and the names that earlier lines bind."""
    names = [node for node in ast.walk(function) if isinstance(node, ast.Name) and node.lineno < line]
    bound = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    return sorted((bound | {argument.arg for argument in function.args.args}) - {"self", "_"})


def _siblings(owner: ast.AST, base: ast.expr) -> list[str]:
    """The attributes that this function or class uses on the same object."""
    uses = [node for node in ast.walk(owner) if isinstance(node, ast.Attribute)]
    return sorted({use.attr for use in uses if ast.unparse(use.value) == ast.unparse(base)})


def _changes(node: ast.AST, names: list[str], owner: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """Each kind of mutation that applies to a node, with each replacement for it."""
    match node:
        case ast.BinOp() | ast.AugAssign():
            yield from (("arithmetic", _with(node, op=op())) for op in ARITHMETIC)
        case ast.Compare():
            yield from (("comparison", _with(node, ops=[op()])) for op in COMPARISONS)
        case ast.UnaryOp(op=ast.USub()):
            yield "removal", node.operand
        case ast.Constant(value=bool(value)):
            yield "boolean", ast.Constant(not value)
        case ast.Constant(value=int(value) | float(value)):
            values = (value + 1, value - 1, value * 2, value / 2, 0)
            yield from (("constant", ast.parse(repr(type(value)(new)), mode="eval").body) for new in values)
        case ast.Name(ctx=ast.Load()) if node.id in names:
            yield from (("variable", ast.Name(name)) for name in names)
        case ast.Attribute(value=ast.Name(id=base)) if base not in LIBRARIES:
            yield from (("attribute", _with(node, attr=name)) for name in _siblings(owner, node.value))
        case ast.Subscript(slice=ast.Constant(value=str())):  # a key is to a dict what an attribute is to an object
            uses = [use for use in ast.walk(owner) if isinstance(use, ast.Subscript)]
            keys = [use.slice for use in uses if ast.unparse(use.value) == ast.unparse(node.value)]
            yield from (("attribute", _with(node, slice=key)) for key in keys)
        case ast.Tuple() | ast.List():
            yield from (("exchange", new) for new in _exchanged(node, "elts"))
        case ast.Call(func=called):
            yield from (("exchange", new) for new in _exchanged(node, "args"))
            if isinstance(called, ast.Attribute) and ast.unparse(called.value) not in (*LIBRARIES, "self"):
                yield "removal", called.value
            elif node.args:
                yield "removal", node.args[0]
            field = "attr" if isinstance(called, ast.Attribute) else "id"
            for family in SAME_SIGNATURE:
                if getattr(called, field, None) in family:
                    yield from (("function", _with(node, func=_with(called, **{field: name}))) for name in family)


def _text(statement: ast.stmt, old: ast.AST | None = None, new: ast.AST | None = None) -> str:
    """The first line of a statement, with one node replaced."""
    return ast.unparse(copy.deepcopy(statement, {id(old): new})).splitlines()[0].replace("'", '"')


def _forward_statements(port: str) -> Iterator[tuple[Any, ast.FunctionDef, ast.stmt]]:
    for owner in ast.parse(source_of(port)).body:
        if getattr(owner, "name", None) in PARTS[port]:
            for function in owner.body if isinstance(owner, ast.ClassDef) else [owner]:
                if function.name != "__init__":
                    statements = [node for node in ast.walk(function) if isinstance(node, ast.stmt)]
                    yield from ((owner, function, statement) for statement in statements[1:])


def _sites(port: str) -> dict[str, list[tuple[int, str, list[str]]]]:
    """For each kind, its sites: the line, the function or class around it, and the lines that it can become."""
    sites: dict[str, list[tuple[int, str, list[str]]]] = {}
    for owner, function, statement in _forward_statements(port):
        line, original = statement.lineno, _text(statement)
        names = _locals(function, line)
        for node in [node for node in ast.walk(statement) if getattr(node, "lineno", None) == line]:
            texts: dict[str, set[str]] = {}
            for kind, new in _changes(node, names, owner):
                if (text := _text(statement, node, new)) != original:
                    texts.setdefault(kind, set()).add(text)
            for kind, choices in texts.items():
                sites.setdefault(kind, []).append((line, owner.name, sorted(choices)))
    return sites


def slips(port: str, seed: int) -> Iterator[Slip]:
    """Every mutant once. Each draw is uniform: first the kind, then its site, then the replacement."""
    draw, sites, seen = random.Random(f"{port} {seed}"), _sites(port), set()
    lines = source_of(port).splitlines(keepends=True)
    while kinds := sorted(kind for kind in sites if sites[kind]):
        kind = draw.choice(kinds)
        index = draw.randrange(len(sites[kind]))
        line, owner, choices = sites[kind][index]
        after = choices.pop(draw.randrange(len(choices)))
        if not choices:
            del sites[kind][index]
        if (line, after) not in seen:
            seen.add((line, after))
            before = lines[line - 1].strip()
            source = "".join([*lines[: line - 1], lines[line - 1].replace(before, after), *lines[line:]])
            yield Slip(port, line, kind, before, after, source, PARTS[port][owner])


def built(what: Slip | str, checkpoint: Path | str, dtype: torch.dtype, scratch: Path | str) -> torch.nn.Module:
    """A mutant, or the port of this name, imported from scratch/<a new folder>/<port>.py and loaded."""
    port, source = (what.port, what.source) if isinstance(what, Slip) else (what, source_of(what))
    Path(scratch).mkdir(parents=True, exist_ok=True)
    path = Path(tempfile.mkdtemp(prefix=f"{port}_", dir=scratch), f"{port}.py")
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.parent.name, path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)  # where `inspect` looks for a class
    spec.loader.exec_module(module)
    model = module.load(str(checkpoint), dtype)
    model.logits_width = json.loads(Path(checkpoint, "config.json").read_text())["vocab_size"]
    return model


def runs(module: torch.nn.Module, ids: torch.Tensor, seconds: float = 10) -> bool:
    """Whether a module from `built` gives logits of the right shape in time, finite or not. For the main thread."""

    def give_up(*_: Any) -> None:
        raise TimeoutError

    previous = signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        with torch.no_grad():
            logits = module(ids)
        return logits.shape == (*ids.shape, module.logits_width) and logits.is_floating_point()
    except Exception:
        return False
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
