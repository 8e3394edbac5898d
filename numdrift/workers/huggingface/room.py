"""What the reference keeps of the weights between their uses, and how much it takes on at once."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable

import torch
from cachetools import LRUCache

from numdrift.protocol import devices
from numdrift.protocol.devices import GB, memory_limit

ACTIVATIONS_SHARE = 0.25  # of the free memory
BLOCKS_SHARE = 0.9  # of the room for weights
MOST_TOKENS = {"cpu": 2048, "cuda": 65536}  # with these, reading a matrix costs little beside multiplying by it


class Room:
    """Of one device. Files are mapped, so on the host only a small model is kept, and a card keeps what fits."""

    def __init__(self, device: str) -> None:
        self.device, self.is_card = device, device.startswith("cuda")
        self.place = torch.empty(0, device=device).device  # with a card's number
        self.release()

    def release(self, is_short: bool = False) -> None:
        """Frees everything, and measures the memory anew. If it `is_short`, no weights are kept from now on."""
        self._free, self._is_short = 0, is_short
        self._copies: LRUCache | None = None
        self._on_card: dict[Hashable, tuple[torch.Tensor, torch.Tensor]] = {}
        self._card_bytes = 0
        self._scratch: torch.Tensor | None = None

    @property
    def free(self) -> int:
        if not self._free and self.is_card:
            unused = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
            self._free = torch.cuda.mem_get_info(self.device)[0] + unused
        return self._free or memory_limit()

    @property
    def for_weights(self) -> int:
        if self._is_short:
            return 0
        if limit := os.environ.get(devices.WEIGHTS_VARIABLE):
            return int(float(limit) * GB)
        return int(devices.WEIGHTS_SHARE * self.free) if self.is_card else min(devices.KEPT_ON_HOST, self.free // 8)

    def tokens_at_once(self, bytes_a_token: int) -> int:
        return max(1, min(MOST_TOKENS[self.device[:4]], int(ACTIVATIONS_SHARE * self.free) // bytes_a_token))

    def fetch(self, tensor: torch.Tensor, is_head: bool = False) -> torch.Tensor:
        """A tensor of the files, on the device. Passes go round the layers, so the first that fit stay.

        The head comes last, and is needed for every block of logits, so a part of the room is left for it.
        """
        if not self.is_card:
            return tensor
        key = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
        if key in self._on_card:
            return self._on_card[key][1]
        moved = tensor.to(self.device)
        if self._card_bytes + moved.nbytes <= (self.for_weights - self.copies.maxsize) * (
            1 if is_head else BLOCKS_SHARE
        ):
            self._on_card[key] = (tensor, moved)  # with its source, so that no other tensor gets that address
            self._card_bytes += moved.nbytes
        return moved

    @property
    def copies(self) -> LRUCache:
        if self._copies is None:
            size = self.for_weights // 8 if self.is_card else self.for_weights
            self._copies = LRUCache(size, getsizeof=lambda tensor: tensor.nbytes)
        return self._copies

    def kept(self, key: Hashable, make: Callable[[], torch.Tensor]) -> torch.Tensor:
        if (found := self.copies.get(key)) is None:
            found = self.copies[key] = make()
        return found

    def scratch(self, like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Valid until the next call. On a CPU, fresh memory costs several times as much as the cast into it."""
        size = like.numel() * dtype.itemsize
        if self._scratch is None or len(self._scratch) < size:
            self._scratch = torch.empty(size, dtype=torch.uint8, device=self.device)
        return self._scratch[:size].view(dtype).view(like.shape)
