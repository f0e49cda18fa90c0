"""`step.store`: a layer's store as a policy sees it. It reads copies, and changes tokens only through `write`.

One store reads a view of its memory, another gathers pages, and a third decodes them. A change made in place would
take effect on the first alone, and would reach its forks too. So such a change is an error on every store.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from minigpt.cache.store import Store
from minigpt.errors import InputError, require
from minigpt.kernels.inputs import KV


class Write(NamedTuple):
    """What a policy has written, for `--check` to follow."""

    kv: KV  # of every slot
    positions: Tensor  # (B, sets, S)
    is_changed: Tensor  # (B, sets, S)


class StoreAccess:
    def __init__(self, store: Store) -> None:
        self.own = store
        self.writes: list[Write] = []
        self.lent: list[tuple[Tensor, int]] = []  # PyTorch raises a tensor's version at each change in place

    def __getattr__(self, name: str) -> Any:
        """`length`, `positions` and the other measurements are the store's."""
        return getattr(self.own, name)

    @torch.inference_mode(False)  # a tensor that is made in that mode has no version
    def read(self, slots: Tensor | slice | None = None) -> KV:
        """A copy of every slot, or of the (B, heads, n) `slots`. A -1 among those gives some other slot."""
        if isinstance(slots, Tensor):
            return self.lend(self.own.read(slots.clamp(min=0)))
        kv = self.own.read(slots)
        return self.lend(kv.map(Tensor.clone) if self.own.is_one_run else kv)

    def write(self, slots: Tensor, kv: KV) -> None:
        """Give the (B, sets, n) `slots` new contents, shaped as `read(slots)`. A -1 or an empty slot is skipped."""
        self._check_write(slots, kv)
        self.require_nothing_changed()
        positions = self.own.positions.clone()
        columns = torch.arange(slots.size(2), device=slots.device).expand_as(slots)

        # For each slot, the column of `kv` that it takes, or -1. The last place is a spare, for the -1s in `slots`.
        source = slots.new_full((*slots.shape[:2], self.own.length + 1), -1)
        source = source.scatter(2, slots % source.size(2), columns)[:, :, :-1]
        require((source >= 0).sum() == (slots >= 0).sum(), "step.store.write got a slot twice; give distinct slots.")
        is_changed = (source >= 0) & (positions >= 0)
        if not is_changed.any():
            return

        def with_changes(old: Tensor, new: Tensor) -> Tensor:
            new = new.to(old.dtype).take_along_dim(source.clamp(min=0).unsqueeze(3), dim=2)
            return new.where(is_changed.unsqueeze(3), old)

        whole = self.own.read().map(with_changes, kv)
        is_changed = self.own.change(whole, is_changed)
        self.writes.append(Write(whole, positions, is_changed))

    def lend(self, kv: KV) -> KV:
        self.lent += [(field, field._version) for field in kv.fields if not field.is_inference()]
        return kv

    def require_nothing_changed(self) -> None:
        lent, self.lent = self.lent, []
        if any(field._version != version for field, version in lent):
            raise InputError(
                "The policy changed in place what `read` gave it. To change the stored tokens, call "
                "step.store.write(slots, kv) with new tensors; to work on a copy, clone it first."
            )

    def _check_write(self, slots: Tensor, kv: KV) -> None:
        batch, sets, length = self.own.positions.shape
        is_index = isinstance(slots, Tensor) and slots.dtype == torch.long and slots.ndim == 3
        require(
            is_index and slots.size(0) == batch and slots.size(1) in (1, sets),
            f"step.store.write needs an int64 tensor of slots with shape ({batch}, {sets}, n), as `keep` gives them.",
        )
        require(
            bool(((slots >= -1) & (slots < length)).all()),
            f"step.store.write needs slots from 0 to {length - 1} (a slot is an index, not a position).",
        )
        require(
            isinstance(kv, KV), "step.store.write needs what read(slots) gives; use its _replace(value=...) or map."
        )
        for name, given, stored in zip(KV._fields, kv, self.own.read(slice(0, 1)), strict=True):
            expected = None if stored is None else (batch, stored.size(1), slots.size(2), stored.size(3))
            shape = None if given is None else tuple(given.shape)
            require(shape == expected, f"step.store.write got {shape} as {name}, where read(slots) gives {expected}.")
            require(given is None or given.isfinite().all(), f"step.store.write got NaN or infinity in {name}.")
