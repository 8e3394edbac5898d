"""A GGUF file's weights under the checkpoint's names, and how far each tensor is from the checkpoint's.

llama.cpp's converter rearranges some tensors, by rules for each architecture. Which rule holds for a tensor is found by
setting its values against the checkpoint's, so no architecture is known here.
"""

from __future__ import annotations

import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import torch

from numdrift.protocol.channel import PublicRefusal, Refusal
from numdrift.protocol.recipe import gguf_parts
from numdrift.workers.huggingface.deferred import ALL, Fetch, Stored
from numdrift.workers.huggingface.loading import Tensors
from numdrift.workers.huggingface.rounding import dynamically_quantized, rounded

HEAD, TABLE = "output.weight", "token_embd.weight"
CONSTANTS = "rope_"  # in front of the names of tensors that the converter computes from config.json
FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
VOTERS = 5  # tensors of one kind that choose its layout, so that a damaged one does not
GROUP, PIECE = 32, 256  # weights: so many share a scale, and so many are judged together
WORST_PIECE = 1.5  # the worst of very many lies further out than a whole tensor
HALF_ROUNDING = 2**-8  # a file may have been converted through bfloat16
ROWS_AT_ONCE = 2048

Layout = Callable[[torch.Tensor], torch.Tensor]  # from the file's tensor to the checkpoint's


def _as_stored(values: torch.Tensor) -> torch.Tensor:
    return values


def _in_halves(heads: int, values: torch.Tensor) -> torch.Tensor:
    """llama.cpp rotates neighbours, where transformers pairs the two halves of a head."""
    return values.unflatten(0, (heads, -1, 2)).transpose(1, 2).reshape(values.shape)


def _layouts(held: torch.Size, wanted: torch.Size, heads: set[int]) -> Iterator[Layout]:
    if held == wanted:
        yield _as_stored
        yield from (functools.partial(_in_halves, own) for own in heads if held[0] % (2 * own) == 0)
    if len(held) == 2 and held[::-1] == wanted:
        yield torch.t
    if held.numel() == wanted.numel() and (len(held) == 1 or len(held) != len(wanted)):
        yield lambda values: values.reshape(wanted)
        yield lambda values: values.reshape(wanted) - 1  # a norm that adds 1 to its weight
        yield lambda values: values.reshape(wanted).neg().log()  # a state-space model's `A_log`


class Held(NamedTuple):
    """A tensor of the file, or one expert of it."""

    name: str
    kind: Any
    data: Any  # mapped bytes

    @property
    def shape(self) -> torch.Size:
        is_typed = self.data.dtype.itemsize > 1
        return torch.Size(self.data.shape if is_typed else gguf.quant_shape_from_byte_shape(self.data.shape, self.kind))

    def values(self, rows: Any = ALL) -> torch.Tensor:
        rows = rows.numpy() if isinstance(rows, torch.Tensor) else rows
        return torch.tensor(gguf.dequantize(self.data[rows], self.kind))

    def read(self, layout: Layout, fetch: Fetch, rows: Any) -> torch.Tensor:
        return fetch(self.values(rows) if layout is _as_stored else layout(self.values())[rows])

    @property
    def bits(self) -> int:
        """For a weight, without its share of the scales."""
        weights, size = gguf.GGML_QUANT_SIZES[self.kind]
        return min(math.floor(8 * size / weights - 0.01), 8) if self.kind.name not in FLOATS else 32


@functools.cache
def _input_rounding(kind: Any) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """On a CPU, llama.cpp brings a product's input to a type that goes with the weights'."""
    if kind.name in FLOATS:
        return None if kind.name == "F32" else functools.partial(rounded, dtype=FLOATS[kind.name])
    group = PIECE if gguf.GGML_QUANT_SIZES[kind][0] == PIECE else GROUP
    return functools.partial(dynamically_quantized, scheme=f"int8/{group}")


class GgufWeights:
    """`original` are the checkpoint's tensors."""

    def __init__(self, path: str, original: Tensors, config: Any) -> None:
        if not original:
            raise PublicRefusal("a GGUF file is matched with the checkpoint's safetensors files, and it has none.")
        text = config.get_text_config()
        self.heads = {getattr(text, name, 0) or 0 for name in ("num_attention_heads", "num_key_value_heads")} - {0}
        self.in_file, names = _opened(path, text.num_hidden_layers)
        self.original = dict(original)
        self.held: dict[str, Any] = {}
        for name in original:
            self._match(name, names)
        self.has_own_head = HEAD in self.in_file and all(own.name != HEAD for own in self.held.values())
        if self.has_own_head:  # the checkpoint ties it, and the file may hold it in another type
            table = next(name for name, own in self.held.items() if own.name == TABLE)
            self.original["lm_head.weight"], self.held["lm_head.weight"] = original[table], self.in_file[HEAD]
        used = {own.name for own in self.held.values()}
        if unused := [name for name in self.in_file if name not in used and not name.startswith(CONSTANTS)]:
            raise _of_another_model(f"the checkpoint has nothing that corresponds to its tensor {unused[0]}")
        self.layouts = self._chosen_layouts()

    def _match(self, name: str, names: Any) -> None:
        expert = re.search(r"(?<=\.experts)\.(\d+)", name)
        bare = (name.replace(f"experts{expert[0]}", "experts") if expert else name).replace("language_model.", "")
        found = (names.get_name(own, (".weight", ".bias")) for own in (bare, f"model.{bare}"))
        theirs = next(filter(None, found), "")
        theirs = TABLE if theirs == HEAD and HEAD not in self.in_file else theirs
        if held := self.in_file.get(theirs):
            self.held[name] = held._replace(data=held.data[int(expert[1])]) if expert else held

    def _chosen_layouts(self) -> dict[str, Layout]:
        kinds = defaultdict(list)
        layouts: dict[str, Layout] = {}
        for name, held in self.held.items():
            kinds[re.sub(r"\d+", "", name), held.shape, self.original[name].shape].append(name)
        for (_, held_as, wanted), names in kinds.items():
            if not (options := list(_layouts(held_as, wanted, self.heads))):
                name = self.held[names[0]].name
                raise _of_another_model(
                    f"its {name} has the shape {list(held_as)}, and the checkpoint's {list(wanted)}"
                )
            if len(options) > 1 and self.held[names[0]].name not in (HEAD, TABLE):
                pairs = [(self.held[name].values(), self.original[name].float()) for name in names[:VOTERS]]
                gaps = [[(own(held) - exact).norm() for held, exact in pairs] for own in options]
                options = [options[int(torch.tensor(gaps).nan_to_num(torch.inf).median(1).values.argmin())]]
            layouts |= dict.fromkeys(names, options[0])
        return layouts

    @property
    def tensors(self) -> Tensors:
        """The checkpoint's own stay where the file has none, such as those of a vision tower."""
        found = dict(self.original)
        for name, held in self.held.items():
            read, shape = functools.partial(held.read, self.layouts[name]), self.original[name].shape
            is_matrix = len(shape) > 1
            found[name] = (
                Stored.of(shape, torch.float32, read, _input_rounding(held.kind))
                if is_matrix
                else read(_as_stored, ALL)
            )
        return found

    def errors(self) -> list[dict[str, Any]]:
        """For each tensor, its relative `error` against the checkpoint's, its type's `floor`, and the noise `ratio`."""
        found = []
        for name, held in self.held.items():
            exact, layout = self.original[name], self.layouts[name]
            step = ROWS_AT_ONCE if layout is _as_stored else len(exact)
            parts = [slice(first, first + step) for first in range(0, len(exact), step)]
            sums = [_squares(held.read(layout, _as_stored, rows), exact[rows].float(), held.bits) for rows in parts]
            size, error, floor = torch.cat(sums, 1)
            floor = floor + HALF_ROUNDING**2 * size.clamp(min=size.mean() / 100) + 1e-30
            ratio = max((error.sum() / floor.sum()).sqrt(), (error / floor).max().sqrt() / WORST_PIECE)
            error, floor = (float((own.sum() / size.sum().clamp(min=1e-30)).sqrt()) for own in (error, floor))
            found.append(
                {"tensor": held.name, "type": held.kind.name, "error": error, "floor": floor, "ratio": float(ratio)}
            )
        return found


def _squares(values: torch.Tensor, exact: torch.Tensor, bits: int) -> torch.Tensor:
    """For each piece, the sums of squares of its weights, of their errors, and of those of rounding to nearest."""
    gaps = (values - exact).nan_to_num(torch.inf, torch.inf, torch.inf)
    exact, gaps = (
        torch.nn.functional.pad(own.flatten(), (0, -own.numel() % PIECE)).view(-1, PIECE) for own in (exact, gaps)
    )
    steps = 2 * exact.unflatten(1, (-1, GROUP)).abs().amax(2) / 2**bits
    return torch.stack([exact.square().sum(1), gaps.square().sum(1), GROUP * steps.square().sum(1) / 12]).double()


def _opened(path: str, layers: int) -> tuple[dict[str, Held], Any]:
    """The tensors of all parts by name, and what the converter calls a checkpoint's."""
    try:
        readers = [gguf.GGUFReader(part) for part in gguf_parts(Path(path))]
        architecture = readers[0].fields["general.architecture"].contents()
    except (OSError, ValueError, LookupError) as error:
        raise Refusal(f"{path} is no whole GGUF file ({error}). Download or convert it again.") from None
    known = {name: own for own, name in gguf.MODEL_ARCH_NAMES.items()}
    if architecture not in known:
        raise PublicRefusal("the `gguf` package does not know this file's architecture. Upgrade it.")
    tensors = {own.name: Held(own.name, own.tensor_type, own.data) for reader in readers for own in reader.tensors}
    return tensors, gguf.get_tensor_name_map(known[architecture], layers)


def _of_another_model(problem: str) -> PublicRefusal:
    return PublicRefusal(
        f"the GGUF file does not fit: {problem}. Name the checkpoint that it was converted from as the model. If you"
        " did, numdrift cannot undo the conversion of this architecture; leave `gguf` out and set a `tolerance`."
    )
