"""KIVI (Liu et al., 2024): each channel of the keys gets its own grid, which 32 consecutive tokens share.

Keys have a few channels that are large in every token. A grid for each token must stretch over them, but a grid for
each channel need not. Values have no such channels, so they are rounded token by token.

A group's keys can be rounded only once the group is complete, and stay exact until then. Its grids are freed only
when all of its tokens have been evicted. MLA's latent and the shared rotary key are treated as keys.

Groups of 32 and an exact tail of 32 are the settings of the authors' example. They round all the waiting keys once the
tail is full, so between 0 and 31 keys are exact. We keep an exact copy of the whole tail beside its codes, and give
keys and values the same number of bits. When a policy writes a key, the others of its group are rounded again.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from minigpt.cache.codecs.codec import Codec
from minigpt.cache.codecs.grid import TokenCodec, round_to_grid, slow_round_to_grid
from minigpt.cache.codecs.quantised import QuantisedStore
from minigpt.cache.eviction import Eviction
from minigpt.cache.interface import Rope
from minigpt.cache.pool import Pool
from minigpt.cache.store import Store
from minigpt.kernels.inputs import KV
from minigpt.kernels.tables import gather, gather_slots

GROUP = 32  # tokens


@dataclass(frozen=True)
class KiviCodec(TokenCodec):
    """How the values are rounded. A key depends on its neighbours, so keys are the business of `KiviStore`."""

    def slow_round_keys(self, keys: Tensor) -> Tensor:
        """(B, G, S, D) keys of every position so far. Those of an incomplete group stay as they are."""
        groups = keys.split(GROUP, dim=2)
        rounded = [slow_round_to_grid(each, self.bits, dim=2) if each.size(2) == GROUP else each for each in groups]
        return torch.cat([each.to(keys.dtype) for each in rounded], dim=2)

    def label(self) -> str:
        return f"KIVI in {self.bits} bits"


class KiviStore(QuantisedStore):
    def __init__(self, pool: Pool | None, capacity: int | None, codec: KiviCodec, tail: int) -> None:
        super().__init__(pool, capacity, codec, tail)
        self.bits = codec.bits
        self.groups = torch.empty(0, dtype=torch.long)  # the groups that have grids; position p is in p // GROUP
        self.grids: dict[str, Tensor] = {}  # for each field of keys: (B, G, groups, 2 × D), the minima and the steps

    def append(self, kv: KV, rope: Rope) -> None:
        first = self.appended // GROUP
        super().append(kv, rope)
        if self.appended // GROUP > first:
            self._round_groups(first, stop=self.appended // GROUP)

    def _round_groups(self, first: int, stop: int) -> None:
        """Round the keys of these groups from their exact copies, and write the codes into the tokens' slots."""
        exact = self.exact.slots(first * GROUP - self.first_exact, stop * GROUP - self.first_exact)
        index = self.positions - first * GROUP  # of each slot's token among those
        is_new = (index >= 0) & (index < (stop - first) * GROUP)
        index = index.clamp(0, (stop - first) * GROUP - 1)

        packed = Store.read(self)._asdict()
        for name, keys in _key_fields(exact).items():
            grids, packed[name] = self._round(keys, index)
            earlier = [self.grids[name]] if name in self.grids else []
            self.grids[name] = torch.cat([*earlier, grids], dim=2)
        self.rewrite(KV(**packed), is_new)
        self.groups = torch.cat([self.groups.to(index.device), torch.arange(first, stop, device=index.device)])

    def change(self, kv: KV, is_changed: Tensor) -> Tensor:
        """A new key may lie outside its group's grids. So the whole group is rounded again, on grids made anew."""
        if not len(self.groups):
            return super().change(kv, is_changed)
        groups = self.appended // GROUP  # that are complete
        is_stored = self.positions >= 0
        slots = self._slots_of(0, groups * GROUP, among=is_stored).unflatten(2, (groups, GROUP))
        changed_slots = self._slots_of(0, groups * GROUP, among=is_changed).unflatten(2, (groups, GROUP))
        stand_in = changed_slots.amax(dim=3, keepdim=True)  # for the evicted tokens, which must not widen a grid
        slots = slots.where(slots >= 0, stand_in.clamp(min=0)).flatten(2)
        is_group_new = stand_in >= 0  # (B, sets, groups, 1)

        index = self.positions.clamp(0, groups * GROUP - 1)
        is_rounded_again = is_group_new[..., 0].gather(2, index // GROUP) & (index == self.positions)
        is_changed = super().change(kv, is_changed | is_rounded_again)
        packed = Store.read(self)._asdict()
        for name, keys in _key_fields(gather(kv, slots)).items():
            grids, packed[name] = self._round(keys, index)
            self.grids[name] = grids[:, :, self.groups].where(is_group_new[:, :, self.groups], self.grids[name])
        self.rewrite(KV(**packed), is_rounded_again)
        return is_changed

    def _round(self, keys: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        """The keys of whole groups, in order -> their grids, and the codes of the (B, sets, S) `index` among them."""
        grids, codes = round_to_grid(keys.unflatten(2, (-1, GROUP)), self.bits, dim=3)  # (B, G, groups, ·, D)
        return grids.flatten(3), gather_slots(Codec.pack_bits(codes.flatten(2, 3), self.bits), index)

    def _encode(self, kv: KV, positions: Tensor) -> KV:
        """The keys' codes are zeros until their group is complete."""
        blank = {name: Codec.pack_bits(torch.zeros_like(keys), self.bits) for name, keys in _key_fields(kv).items()}
        return KV(value=None if kv.value is None else self._encode_field(kv.value), **blank)

    def _decode(self, packed: KV, positions: Tensor) -> KV:
        fields = {}
        for name, like in _key_fields(self.exact).items():
            keys = Codec.unpack_bits(getattr(packed, name), self.bits, like.size(3)).float()
            if len(self.groups):  # a token with no grid yet gets a wrong one, and then its exact copy
                grid_of_slot = torch.searchsorted(self.groups, positions // GROUP).clamp(max=len(self.groups) - 1)
                low, step = gather_slots(self.grids[name], grid_of_slot).float().chunk(2, dim=3)
                keys = torch.addcmul(low, keys, step)
            fields[name] = keys.to(like.dtype)
        value = None if packed.value is None else self._decode_field(packed.value, self.exact.values)
        return KV(value=value, **fields)

    def _first_to_stay_exact(self, appended: int) -> int:
        return max(0, appended - max(self.tail, appended % GROUP))

    def keep(self, eviction: Eviction | None) -> None:
        super().keep(eviction)
        if eviction is not None:
            is_needed = torch.isin(self.groups, self.positions.to(self.groups.device) // GROUP)
            self._keep_grids(is_needed.nonzero()[:, 0])

    def go_back_to(self, appended: int) -> None:
        super().go_back_to(appended)
        self._keep_grids(slice(int((self.groups < appended // GROUP).sum())))

    def _keep_grids(self, kept: Tensor | slice) -> None:
        self.groups = self.groups[kept]
        self.grids = {name: grids[:, :, kept].clone() for name, grids in self.grids.items()}

    def fork(self, as_a_copy: bool = False) -> Self:
        twin = super().fork(as_a_copy)
        twin.grids = dict(self.grids)  # they are replaced, and never written to
        return twin

    def state(self) -> dict[str, Any]:
        return super().state() | {"groups": self.groups, "grids": self.grids}

    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        self.groups = state["groups"]
        self.grids = state["grids"]

    @property
    def nbytes(self) -> int:
        return super().nbytes + sum(grids.nbytes for grids in self.grids.values())


def _key_fields(kv: KV) -> dict[str, Tensor]:
    return {"key": kv.key} if kv.rope_key is None else {"key": kv.key, "rope_key": kv.rope_key}
