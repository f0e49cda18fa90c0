"""The default codec: take out what is usual for each channel, and round what is left on a grid for each token.

Some channels of the keys are large in every token, and would stretch each token's grid. But they hardly change from
one token to the next, once RoPE's rotation is undone. So the first 32 tokens give each channel a mean and a scale,
and the grid has to span only the difference from the mean. Unlike KIVI's grids, those numbers serve the whole
sequence, so from then on evicting a token frees all of its bytes.

The very first token is an attention sink. It is unlike all others and gets much of the attention, so it is left out
of the mean and is kept in float16. That token, the means and the scales take as much as three tokens in float16.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from minigpt.cache.codecs.grid import TokenCodec
from minigpt.cache.codecs.quantised import QuantisedStore
from minigpt.cache.interface import Rope
from minigpt.cache.pool import Pool
from minigpt.kernels.inputs import KV
from minigpt.kernels.reference import upcast
from minigpt.kernels.tables import gather

SAMPLE = 32  # tokens, which stay exact until all of them are there
LEAST_SPREAD = 1e-3  # so that a text that begins with one repeated token still gets sound scales


class CentredStore(QuantisedStore):
    def __init__(
        self, pool: Pool | None, capacity: int | None, codec: "CentredCodec", tail: int, has_rotated_keys: bool
    ) -> None:
        super().__init__(pool, capacity, codec, tail)
        self.has_rotated_keys = has_rotated_keys
        self.frequencies = torch.empty(0)  # RoPE's. float32 is enough, since the same rotation is undone and redone.
        # For each field, three rows in float16: the first token, the channels' means and their scales. (B, G, 3, D).
        self.profile: KV | None = None

    def append(self, kv: KV, rope: Rope) -> None:
        if self.appended < SAMPLE <= self.appended + kv.key.size(2):
            self._learn_profile(self.exact.followed_by(kv) if self.appended else kv, rope)
        super().append(kv, rope)

    def _learn_profile(self, tokens: KV, rope: Rope) -> None:
        """From the exact tokens so far. The slots of those that came in earlier calls are then written again."""
        sample = tokens.slots(0, SAMPLE)
        frequencies = rope.frequencies if self.has_rotated_keys else torch.empty(0)
        self.frequencies = frequencies.float().to(sample.key.device)
        positions = torch.arange(SAMPLE, device=sample.key.device)
        unrotated = self._unrotated(sample, positions)
        self.profile = sample.map(_profile_of, unrotated)  # `map` pairs each field with the same one of `unrotated`
        if self.appended:
            packed = self._encode(sample, positions)  # (B, G, SAMPLE, bytes), in order of position
            in_slot_order = gather(packed, self.positions.clamp(min=0))
            self.rewrite(in_slot_order, self.positions >= 0)

    def change(self, kv: KV, is_changed: Tensor) -> Tensor:
        """The first token lives in the profile. The means and the scales stay as they were learned."""
        if self.profile is not None:
            slot = self._slots_of(0, 1, among=is_changed)
            is_new = (slot >= 0).unsqueeze(3)
            first_token = gather(kv, slot.clamp(min=0)).map(Tensor.half)
            first_token = first_token.map(lambda new, old: new.where(is_new, old), self.profile.slots(0, 1))
            self.profile = first_token.followed_by(self.profile.slots(1, None))
        return super().change(kv, is_changed)

    def _encode(self, kv: KV, positions: Tensor) -> KV:
        if self.profile is not None:  # otherwise these codes are never read
            kv = self._unrotated(kv, positions).map(_centre, self.profile)
        return super()._encode(kv, positions)

    def _decode(self, packed: KV, positions: Tensor) -> KV:
        centred = super()._decode(packed, positions)
        if self.profile is None:
            return centred
        if positions.equal(positions[:, :1].expand_as(positions)):  # one set of angles serves all heads
            positions = positions[:, :1]
        profile = self.profile.map(_for_each_head, centred)  # some policies read for each query head
        kv = self._rotated(centred.map(_uncentre, profile), positions)
        is_first = (positions == 0).unsqueeze(3)
        first_token = profile.slots(0, 1)
        kv = kv.map(lambda x, first: first.where(is_first, x), first_token)
        return kv.map(lambda x: x.to(centred.key.dtype))

    def _unrotated(self, kv: KV, positions: Tensor) -> KV:
        return self._rotated(kv.map(upcast), -positions)

    def _rotated(self, kv: KV, positions: Tensor) -> KV:
        pairs = len(self.frequencies)
        if not pairs:
            return kv
        keys = kv.key if kv.rope_key is None else kv.rope_key
        angles = positions.unsqueeze(-1) * self.frequencies
        cos = angles.cos()
        sin = angles.sin()
        rest, a, b = keys.split([keys.size(3) - 2 * pairs, pairs, pairs], dim=3)
        keys = torch.cat([rest, a * cos - b * sin, b * cos + a * sin], dim=3)
        return kv._replace(key=keys) if kv.rope_key is None else kv._replace(rope_key=keys)

    def _first_to_stay_exact(self, appended: int) -> int:
        return 0 if appended < SAMPLE else super()._first_to_stay_exact(appended)

    def go_back_to(self, appended: int) -> None:
        super().go_back_to(appended)
        if appended < SAMPLE:
            self.profile = None

    def state(self) -> dict[str, Any]:
        profile = None if self.profile is None else self.profile._asdict()
        return super().state() | {"frequencies": self.frequencies, "profile": profile}

    def load(self, state: dict[str, Any]) -> None:
        super().load(state)
        self.frequencies = state["frequencies"]
        self.profile = None if state["profile"] is None else KV(**state["profile"])

    @property
    def nbytes(self) -> int:
        fields = [] if self.profile is None else self.profile.fields
        return super().nbytes + sum(field.nbytes for field in fields)


def _profile_of(sample: Tensor, unrotated: Tensor) -> Tensor:
    """Scaling down a channel that varies widely helps the others, and harms that one. A square root balances them."""
    spread, mean = torch.std_mean(unrotated[:, :, 1:].contiguous(), dim=2, keepdim=True)
    spread = spread + LEAST_SPREAD
    typical = spread.median(dim=3, keepdim=True).values
    scale = (spread / typical).clamp(min=1).sqrt()
    return torch.cat([sample[:, :, :1].half(), mean.half(), scale.half()], dim=2)


def _for_each_head(profile: Tensor, like: Tensor) -> Tensor:
    return profile.repeat_interleave(like.size(1) // profile.size(1), dim=1)


def _centre(x: Tensor, profile: Tensor) -> Tensor:
    _, mean, scale = profile.split(1, dim=2)
    return (x - mean) / scale


def _uncentre(x: Tensor, profile: Tensor) -> Tensor:
    _, mean, scale = profile.split(1, dim=2)
    return upcast(x) * scale + mean


@dataclass(frozen=True)
class CentredCodec(TokenCodec):
    """How the centred numbers are rounded. Centring depends on other tokens, and so is done by `CentredStore`."""

    def label(self) -> str:
        return f"{self.bits} bits"

    def slow_round_sequence(self, x: Tensor, sample: Tensor, frequencies: Tensor) -> Tensor:
        """The slow form, for the (B, G, S, D) vectors of every position so far. RoPE has these `frequencies`.

        `sample` has the first of them as they were when the means were learned; a policy may have written since.
        """
        if x.size(2) < SAMPLE:
            return x
        angles = torch.arange(x.size(2), device=x.device)[:, None] * frequencies.float().to(x.device)
        cos = angles.cos()
        sin = angles.sin()
        widths = [x.size(3) - 2 * len(frequencies), len(frequencies), len(frequencies)]

        def unrotate(vectors: Tensor) -> Tensor:
            rest, a, b = upcast(vectors).split(widths, dim=3)
            own_cos = cos[: vectors.size(2)]
            own_sin = sin[: vectors.size(2)]
            return torch.cat([rest, a * own_cos + b * own_sin, b * own_cos - a * own_sin], dim=3)

        spread, mean = torch.std_mean(unrotate(sample)[:, :, 1:SAMPLE].contiguous(), dim=2, keepdim=True)
        spread = spread + LEAST_SPREAD
        relative_spread = spread / spread.median(dim=3, keepdim=True).values
        scale = relative_spread.clamp(min=1).sqrt().half()
        rounded = self.slow_round((unrotate(x) - mean.half()) / scale).to(x.dtype)

        rest, a, b = (upcast(rounded) * scale + mean.half()).split(widths, dim=3)
        rotated = torch.cat([rest, a * cos - b * sin, b * cos + a * sin], dim=3)
        rotated[:, :, 0] = x[:, :, 0].half()
        return rotated.to(x.dtype)
