"""From a cache's options to its stores."""

import logging
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch
from torch import Tensor

from minigpt.cache.codecs.centred import CentredCodec, CentredStore
from minigpt.cache.codecs.codec import Codec
from minigpt.cache.codecs.grid import TokenCodec
from minigpt.cache.codecs.kivi import KiviCodec, KiviStore
from minigpt.cache.codecs.quantised import QuantisedStore
from minigpt.cache.codecs.turbo import TurboCodec
from minigpt.cache.policy import Policy
from minigpt.cache.pool import PAGE_SIZE, Pool
from minigpt.cache.store import Store
from minigpt.config import Config
from minigpt.errors import require, require_choice, require_integer, require_memory
from minigpt.user_code import import_class, require_no_arguments

log = logging.getLogger(__name__)

CODECS = {"centred": CentredCodec, "token": TokenCodec, "kivi": KiviCodec, "turbo": TurboCodec}
DEFAULT_BITS = 4
EXACT_TAIL = 32


@dataclass
class StoreChoice:
    capacity: int | None  # of a fixed store; None for one that grows
    page_size: int | None  # of a paged store
    codec: Codec | None
    kv_tail: int

    def new_store(self, is_compressible: bool, policy: Policy, pool: Pool | None = None) -> Store:
        """With a `pool`, it takes its pages from there."""
        if pool is None and self.page_size is not None:
            pool = Pool(self.page_size)
        if self.codec is None or not is_compressible:
            return Store(pool, self.capacity)
        if isinstance(self.codec, KiviCodec):
            return KiviStore(pool, self.capacity, self.codec, self.kv_tail)
        if isinstance(self.codec, CentredCodec):
            return CentredStore(pool, self.capacity, self.codec, self.kv_tail, policy.stores_rotated_keys)
        return QuantisedStore(pool, self.capacity, self.codec, self.kv_tail)

    @classmethod
    def of(
        cls,
        config: Config,
        policy: Policy,
        store: str,
        capacity: int | None,
        page_size: int | None,
        codec: Codec | None,
        kv_tail: int | None,
    ) -> "StoreChoice":
        """Check the options, and fill in their defaults."""
        require_choice("store", store, ("growing", "fixed", "paged"))
        require_integer("page_size", page_size, high=1 << 16)
        require(store == "paged" or page_size is None, "page_size is an option of store='paged'; leave it out.")
        require_integer("capacity", capacity)
        require(store == "fixed" or capacity is None, "capacity is an option of store='fixed'; leave it out.")
        require_integer("kv_tail", kv_tail, low=0)
        require(codec or kv_tail is None, "kv_tail is an option of kv_bits; leave it out.")
        if codec and not config.compressible_layers:
            log.warning("No layer of this model grows, so nothing is quantised.")

        if kv_tail is None:  # the tail is stored twice, so it must be small beside the budget
            budget = getattr(policy, "budget", None)
            kv_tail = min(EXACT_TAIL, budget // 4) if isinstance(budget, int) and budget else EXACT_TAIL
        if store == "fixed":
            capacity = capacity or config.slots_between(0, config.max_seq_len)
            require_memory(2 * capacity * config.values_per_token, "The fixed store", "Lower its capacity.")
        if store == "paged":
            page_size = page_size or PAGE_SIZE
        return cls(capacity, page_size, codec, kv_tail)

    def as_options(self) -> dict[str, Any]:
        """The keywords of `Cache` that make the same choice."""
        name = next((name for name, each in CODECS.items() if type(self.codec) is each), None)
        return {
            "store": "fixed" if self.capacity else "paged" if self.page_size else "growing",
            "page_size": self.page_size,
            "capacity": self.capacity,
            "kv_bits": vars(self.codec)["bits"] if name else None,
            "kv_codec": name or self.codec,
            "kv_tail": self.kv_tail if self.codec else None,
        }


def make_codec(kv_codec: str | Codec | None, kv_bits: int | None) -> Codec | None:
    """One of ours by its name, or the user's own: an instance, file.py:Class or module:Class."""
    require(kv_bits in (None, 2, 4, 8), f"kv_bits is {kv_bits}; choose 8, 4 or 2.")
    if kv_codec is None:
        return CentredCodec(kv_bits) if kv_bits else None
    if isinstance(kv_codec, str) and kv_codec in CODECS:
        return CODECS[kv_codec](kv_bits or DEFAULT_BITS)
    if isinstance(kv_codec, str) and ":" in kv_codec:
        codec_class: Any = import_class(kv_codec, Codec)
        takes_bits = is_dataclass(codec_class) and "bits" in codec_class.__dataclass_fields__
        options = {"bits": kv_bits} if kv_bits and takes_bits else {}
        require(options or not kv_bits, f"{kv_codec} has no field named bits; leave out kv_bits.")
        require_no_arguments(codec_class, kv_codec, but=options)
        return _checked(codec_class(**options))
    require(
        isinstance(kv_codec, Codec),
        f"kv_codec is {kv_codec!r}; choose one of {', '.join(CODECS)}, or give your own as file.py:Class, or in "
        "Python as an instance of a minigpt.Codec.",
    )
    require(not kv_bits, f"kv_bits can't be given beside a codec object; pass it to {type(kv_codec).__name__}(...).")
    return _checked(kv_codec)


def _checked(codec: Any) -> Codec:
    """Try a user's codec on two tokens, so that a mistake shows here and not inside the store."""
    name = type(codec).__name__
    for method in ("encode", "decode"):
        require(getattr(type(codec), method) is not getattr(Codec, method), f"{name} has no {method}; write one.")
    x = torch.linspace(-1, 1, 128).view(1, 1, 2, 64)
    parts = codec.encode(x)
    is_tuple = isinstance(parts, tuple | list) and parts and all(isinstance(part, Tensor) for part in parts)
    require(
        is_tuple and all(part.shape[:-1] == x.shape[:-1] for part in parts),
        f"{name}.encode must give a tuple of tensors, each shaped like its input except in the last dimension; try "
        "keepdim=True, or `return (codes,)`.",
    )
    rounded = codec.decode(parts, 64)
    is_shaped = isinstance(rounded, Tensor) and rounded.shape == x.shape
    require(is_shaped, f"{name}.decode must give a tensor with the shape that encode was given.")
    return codec
