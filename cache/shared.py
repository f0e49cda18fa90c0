"""Layers that share keys and values. The *owner* stores them, and each later *reader* attends over the owner's store.

The owner's policy chooses what to evict, from the owner's own queries. But the eviction waits until the last reader
has run. Otherwise the early queries of a chunk would miss tokens that are still inside their window.
"""

from dataclasses import dataclass

from torch import Tensor

from minigpt.cache.interface import Expand, Rope
from minigpt.cache.layer import LayerCache
from minigpt.cache.observers import Observed
from minigpt.cache.policy import Policy
from minigpt.cache.step import Call, Step
from minigpt.cache.stores.store import Store
from minigpt.config import Config, LayerConfig
from minigpt.kernels.inputs import KV


@dataclass
class Loan:
    """An owner's store, lent to its readers for one call."""

    owner: "OwnerCache"
    store: Store
    last_eviction: int
    survivors: Tensor | None = None  # of the eviction that is waiting


class OwnerCache(LayerCache):
    loan: Loan | None = None

    def attend(self, query: Tensor, kv: KV, rope: Rope, scale: float, expand: Expand | None = None) -> Tensor:
        # Speculation runs several tokens through this layer, each as a call, before any of them reaches a reader.
        # The last call's readers then get a copy of the store as it is now, and its eviction can go ahead.
        if self.loan:
            self.loan.store = self.store.fork()
            self.end_loan()
        self.loan = Loan(self, self.store, self.last_eviction)
        self.call.shared["loan", self.index] = self.loan
        return super().attend(query, kv, rope, scale, expand)

    def drop_all_but(self, survivors: Tensor | None) -> None:
        if self.loan:
            self.loan.survivors = survivors
        else:
            super().drop_all_but(survivors)

    def end_loan(self) -> None:
        assert self.loan is not None
        survivors = self.loan.survivors
        self.loan = None
        self.drop_all_but(survivors)


class ReaderCache(LayerCache):
    """It has its owner's policy, to read the way that the owner does. Between calls, its own store is empty."""

    stores_tokens = False

    def __init__(self, config: Config, layer: LayerConfig, policy: Policy, store: Store, kv_heads: int) -> None:
        super().__init__(config, layer, policy, store, kv_heads)
        self.owner = layer.reads_from
        self.is_last_reader = layer.last_reader == layer.index

    def attend(self, query: Tensor, kv: KV, rope: Rope, scale: float, expand: Expand | None = None) -> Tensor:
        """`kv` holds the owner's new tokens, which are in its store already."""
        loan: Loan = self.call.shared["loan", self.owner]
        step = Step(self, query, self.policy.rotate(kv, rope), rope, scale, expand)
        step.store = loan.store
        step.has_evicted = loan.last_eviction > 0
        out = self.policy.attend(step)
        self.last_read = loan.store.last_read if step.read_mask is None else step.read_mask

        if isinstance(self.policy, Observed):
            for observe in self.policy.observers:
                observe(step, loan.survivors)
        if self.is_last_reader:
            del self.call.shared["loan", self.owner]
            if loan.owner.loan is loan:
                loan.owner.end_loan()
        return out

    def why_no_rewind(self, undone: Call) -> str | None:
        """A reader stores nothing, so only its owner can have a reason."""
        return None

    def rewind(self, undone: Call) -> None:
        self.policy.rewind(undone, self.policy_state)
        self.last_read = 0


def new_layer_cache(config: Config, layer: LayerConfig, policy: Policy, store: Store, kv_heads: int) -> LayerCache:
    if layer.reads_from is not None:
        return ReaderCache(config, layer, policy, store, kv_heads)
    if layer.last_reader is not None:
        return OwnerCache(config, layer, policy, store, kv_heads)
    return LayerCache(config, layer, policy, store, kv_heads)
