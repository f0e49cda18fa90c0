"""Keys and values in fewer bits. This is the store with a codec around its fields, and works under any policy."""

from typing import Any

import torch
from torch import Tensor

from minigpt.cache.codecs.codec import Codec, as_bytes, from_bytes
from minigpt.cache.eviction import Eviction
from minigpt.cache.interface import Rope
from minigpt.cache.pool import Pool
from minigpt.cache.store import Store, values_per_token
from minigpt.kernels.inputs import KV
from minigpt.kernels.tables import gather, gather_slots


class QuantisedStore(Store):
    """Every token is packed. The latest `tail` tokens, and those of the pass in progress, also have an exact copy."""

    is_quantised = True

    def __init__(self, pool: Pool | None, capacity: int | None, codec: Codec, tail: int) -> None:
        super().__init__(pool, capacity)
        self.codec = codec
        self.tail = tail
        self.exact = KV(torch.empty(0, 0, 0, 0))  # it is replaced and never written to, so forks share it
        self.first_exact = 0  # the position of its first token
        self.examples: dict[int, list[Tensor]] = {}  # what the codec gives for no tokens of each width

    def append(self, kv: KV, rope: Rope) -> None:
        self.exact = self.exact.followed_by(kv) if self.appended else kv
        positions = torch.arange(self.appended, self.appended + kv.key.size(2), device=kv.key.device)
        super().append(self._encode(kv, positions), rope)

    def read(self, slots: Tensor | slice | None = None) -> KV:
        """Only the slots that are asked for are unpacked."""
        positions = self.positions
        if isinstance(slots, slice):
            positions = positions[:, :, slots]
        elif slots is not None:
            positions = gather_slots(positions.unsqueeze(3), slots).squeeze(3)
        rounded = self._decode(super().read(slots), positions)
        if self.first_exact == self.appended:
            return rounded

        index_of_copy = positions - self.first_exact  # negative if the token has no exact copy
        has_copy = (index_of_copy >= 0).unsqueeze(3)
        copies = gather(self.exact, index_of_copy.clamp(min=0))
        return copies.map(lambda exact, other: exact.where(has_copy, other), rounded)

    def change(self, kv: KV, is_changed: Tensor) -> Tensor:
        if self.first_exact < self.appended:
            slots = self._slots_of(self.first_exact, self.appended, among=is_changed)
            is_new = (slots >= 0).unsqueeze(3)
            self.exact = gather(kv, slots.clamp(min=0)).map(lambda new, old: new.where(is_new, old), self.exact)
        return super().change(self._encode(kv, self.positions), is_changed)

    def _slots_of(self, first: int, stop: int, among: Tensor) -> Tensor:
        """The slot of each position from `first` up to `stop`, or -1 if it is not in the mask `among`: (B, sets, n)."""
        index = self.positions - first
        index = index.where(among & (index >= 0) & (index < stop - first), stop - first)  # the rest go to a spare place
        slots = torch.arange(self.length, device=index.device).expand_as(index)
        return index.new_full((*index.shape[:2], stop - first + 1), -1).scatter(2, index, slots)[:, :, :-1]

    def keep(self, eviction: Eviction | None) -> None:
        super().keep(eviction)
        first = self._first_to_stay_exact(self.appended)
        exact = self.exact.slots(first - self.first_exact, None).map(Tensor.clone)
        self.exact, self.first_exact = exact, first  # at once, in case of Ctrl-C

    def can_go_back_to(self, appended: int) -> bool:
        """The tokens just before that point would become the exact tail, so their exact copies must still be here."""
        first = self._first_to_stay_exact(appended)
        return first == appended or self.first_exact <= first

    def go_back_to(self, appended: int) -> None:
        super().go_back_to(appended)
        self.exact = self.exact.slots(0, max(0, appended - self.first_exact)).map(Tensor.clone)
        self.first_exact = min(self.first_exact, appended)

    def state(self) -> dict[str, Any]:
        return super().state() | {"exact": self.exact._asdict()}

    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        self.exact = KV(**state["exact"])
        self.first_exact = self.appended - self.exact.key.size(2)

    @property
    def nbytes(self) -> int:
        return super().nbytes + sum(field.nbytes for field in self.exact.fields)

    @property
    def values_per_token(self) -> int:
        return values_per_token(self.exact)

    # The stores in centred.py and kivi.py override these three.

    def _encode(self, kv: KV, positions: Tensor) -> KV:
        return kv.map(self._encode_field)

    def _decode(self, packed: KV, positions: Tensor) -> KV:
        return packed.map(self._decode_field, self.exact)

    def _first_to_stay_exact(self, appended: int) -> int:
        return max(0, appended - self.tail)

    def _encode_field(self, x: Tensor) -> Tensor:
        """A slot holds the bytes of everything that the codec gives for its token."""
        return torch.cat([as_bytes(part) for part in self.codec.encode(x)], dim=-1)

    def _decode_field(self, packed: Tensor, like: Tensor) -> Tensor:
        width = like.size(3)
        if width not in self.examples:
            self.examples[width] = [part[:0].clone() for part in self.codec.encode(like.new_ones(1, 1, 1, width))]
        examples = self.examples[width]
        pieces = packed.split([part.size(-1) * part.itemsize for part in examples], dim=-1)
        parts = [from_bytes(piece, part.dtype) for piece, part in zip(pieces, examples, strict=True)]
        return self.codec.decode(parts, width).to(like.dtype)
