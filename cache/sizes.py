"""What a cache costs, measured from its tensors and from what its stores were asked to read."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from minigpt.cache.layer import LayerCache


class Sizes(NamedTuple):
    nbytes: int = 0
    values_per_token: int = 0
    tokens_stored: float = 0.0
    tokens_read: float = 0.0
    entries_read: float = 0.0


class Measured(ABC):
    """The measurements that a `Cache` offers."""

    @abstractmethod
    def layers_by_sequence(self) -> Sequence[Sequence[LayerCache]]: ...

    def sizes(self) -> Sizes:
        """The five measurements below, taken together."""
        sequences = self.layers_by_sequence()
        return measure([layer for layers in sequences for layer in layers], len(sequences))

    @property
    def nbytes(self) -> int:
        """Bytes in use, measured from the tensors. Spare room and the slots' positions are not counted."""
        return self.sizes().nbytes

    @property
    def values_per_token(self) -> int:
        """How many numbers one token stores in all layers, measured from the tensors; 0 while it is empty."""
        return self.sizes().values_per_token

    @property
    def tokens_stored(self) -> float:
        """As a mean over heads and rows, and over the layers that store tokens."""
        return self.sizes().tokens_stored

    @property
    def tokens_read(self) -> float:
        """How many tokens the latest one attended to, as a mean over attention layers, heads and rows."""
        return self.sizes().tokens_read

    @property
    def entries_read(self) -> float:
        """How many slots of a KV head any of its query heads read. This is the real memory traffic."""
        return self.sizes().entries_read

    @property
    def nbytes_by_kind(self) -> dict[str, int]:
        """`nbytes` for each kind of layer: global, local, nope or deltanet. Shared keys and values count once."""
        by_kind: dict[str, int] = {}
        for layers in self.layers_by_sequence():
            for layer in layers:
                kind = layer.config.layers[layer.index].kind
                by_kind[kind] = by_kind.get(kind, 0) + layer.nbytes
        return by_kind

    @property
    def peak_nbytes(self) -> int:
        """The sum of each layer's largest size, which it reaches just before it evicts."""
        return sum(layer.peak_nbytes for layers in self.layers_by_sequence() for layer in layers)


def measure(layers: Sequence[LayerCache], sequences: int) -> Sizes:
    """Add up the bytes of these layers, which belong to so many sequences, and average their counts of tokens."""
    if not layers:
        return Sizes()
    nbytes = values = storing = attending = 0
    stored = read = entries = 0.0
    for layer in layers:
        nbytes += layer.nbytes
        storing += layer.stores_tokens
        attending += layer.attends
        values += layer.store.values_per_token
        is_ragged = layer.store.allows_unequal_heads and layer.store.length
        stored += _mean_count(layer.store.positions >= 0) if is_ragged else layer.store.length
        if isinstance(layer.last_read, int):
            read += layer.last_read
            entries += layer.last_read
        else:
            read += _mean_count(layer.last_read)
            entries += _mean_count(_by_kv_head(layer.last_read, layer.kv_heads))
    storing = storing or 1  # a model with only DeltaNet layers has none of either
    attending = attending or 1
    return Sizes(nbytes, values // sequences, stored / storing, read / attending, entries / attending)


def _by_kv_head(mask: Tensor, kv_heads: int) -> Tensor:
    """A KV head's slot is loaded if any of its query heads reads it: (B, H, S) -> (B, G, S)."""
    return mask if mask.size(1) <= kv_heads else mask.unflatten(1, (kv_heads, -1)).any(dim=2)


def _mean_count(mask: Tensor) -> float:
    return mask.sum().item() / (mask.size(0) * mask.size(1))
