"""One layer's cache. For each call it rotates the new keys, appends them, attends, and evicts."""

import copy
from typing import Any, Self

import torch
from torch import Tensor

from minigpt.cache.interface import Expand, Rope
from minigpt.cache.policy import Policy
from minigpt.cache.slot_state import SLOT_STATE, follow_tokens
from minigpt.cache.step import Call, Step
from minigpt.cache.stores.store import Store
from minigpt.config import Config, LayerConfig
from minigpt.errors import InputError
from minigpt.kernels.inputs import KV


class LayerCache:
    stores_tokens = True  # False in a layer that reads another's keys and values, and in a DeltaNet layer
    attends = True  # False in a DeltaNet layer

    def __init__(self, config: Config, layer: LayerConfig, policy: Policy, store: Store, kv_heads: int) -> None:
        self.config = config
        self.index = layer.index
        self.window = layer.window
        self.policy = policy
        self.store = store
        self.kv_heads = kv_heads
        self.policy_state: dict[Any, Any] = {}
        self.call = Call()
        self.last_read: Tensor | int = 0  # by the last query: a (B, H or 1, S) mask, or a number of slots
        self.last_eviction = 0  # the sequence's length at that time
        self.earlier_peak_nbytes = 0

    def attend(self, query: Tensor, kv: KV, rope: Rope, scale: float, expand: Expand | None = None) -> Tensor:
        new = self.policy.rotate(kv, rope)  # (B, G, T, D)
        self.store.append(new, rope.positions)
        step = Step(self, query, new, rope, scale, expand)  # this also rotates the queries
        out = self.policy.attend(step)  # (B, H, T, Dv)
        self.evict(step)
        return out

    def evict(self, step: Step) -> None:
        self.last_read = self.store.last_read if step.read_mask is None else step.read_mask
        survivors = self.policy.keep(step)  # None keeps every token
        # Without an eviction, a policy's own tensors or a quantised store's exact copies can still shrink.
        if survivors is not None or self.policy_state or self.store.shrinks_after_call:
            self.drop_all_but(survivors)

    def drop_all_but(self, survivors: Tensor | None) -> None:
        """Keep only the (B, sets, kept) slots in `survivors`, and remember how large the cache was before."""
        if survivors is not None:
            self._check_survivors(survivors)
            if survivors.size(2) < self.store.length or self.store.allows_unequal_heads:
                self.last_eviction = self.call.stop
        self.earlier_peak_nbytes = self.peak_nbytes
        if survivors is None or SLOT_STATE not in self.policy_state:
            self.store.keep(survivors)
            return
        positions_before = self.store.positions.clone()
        self.store.keep(survivors)
        follow_tokens(self.policy_state, positions_before, self.store.positions)

    def note_eviction(self) -> None:
        """For `--fast`, which evicts in the store's own buffers."""
        self.last_eviction = self.call.stop
        self.earlier_peak_nbytes = self.peak_nbytes

    def why_no_rewind(self, undone: Call) -> str | None:
        """Why the tokens from undone.start to undone.stop can't be forgotten without a trace, or None if they can."""
        if self.last_eviction > undone.start:
            evictor = "sliding window" if self.policy.is_exact else "policy"
            return f"its {evictor} has evicted tokens since then"
        if not self.store.can_drop_last(self.config.slots_between(undone.start, undone.stop)):
            return "its quantised store no longer has exact copies of the tokens before those"
        if not self.policy.can_rewind(undone, self.policy_state):
            return "its policy keeps state or is not chunk_invariant, so those tokens may have left a trace"
        return None

    def rewind(self, undone: Call) -> None:
        self.earlier_peak_nbytes = self.peak_nbytes
        self.store.drop_last(self.config.slots_between(undone.start, undone.stop))
        self.policy.rewind(undone, self.policy_state)
        self.last_read = 0

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.store = self.store.fork()
        twin.policy_state = copy.deepcopy(self.policy_state)
        return twin

    def state(self) -> dict[str, Any]:
        """The contents, for saving. `load` takes the same."""
        return {
            "policy": self.policy,
            "policy_state": self.policy_state,
            "store": self.store.state(),
            "last_read": self.last_read,
            "last_eviction": self.last_eviction,
            "peak_nbytes": self.peak_nbytes,
        }

    def load(self, state: dict[str, Any]) -> None:
        self.policy = state["policy"]
        self.policy_state = state["policy_state"]
        self.store.load(state["store"])
        self.last_read = state["last_read"]
        self.last_eviction = state["last_eviction"]
        self.earlier_peak_nbytes = state["peak_nbytes"]

    @property
    def decoding(self) -> bool:
        return self.call.decoding

    @property
    def nbytes(self) -> int:
        return self.store.nbytes + (_tensor_bytes(self.policy_state) if self.policy_state else 0)

    @property
    def peak_nbytes(self) -> int:
        return max(self.earlier_peak_nbytes, self.nbytes)

    def _check_survivors(self, slots: Tensor) -> None:
        if self.call.shared.get("checked survivors") is slots:  # a policy may give every layer the same tensor
            return
        problem = what_is_wrong_with(slots, self.store)
        if problem:
            raise InputError(f"The policy's {problem}. Test the policy with minigpt.check_cache.")
        self.call.shared["checked survivors"] = slots


def what_is_wrong_with(slots: object, store: Store) -> str | None:
    """Why `slots` can't be the survivors of this store, or None if they can."""
    batch, sets = store.positions.shape[:2]
    expected = f"keep must give None or an int64 tensor of slots with shape ({batch}, {sets}, kept)"
    if not isinstance(slots, Tensor):
        return f"{expected}, and gave a {type(slots).__name__}"
    is_shaped = slots.ndim == 3 and slots.size(0) in (1, batch) and slots.size(1) in (1, sets)
    if not is_shaped or slots.dtype != torch.long:
        return f"{expected}, and gave {slots.dtype} with shape {tuple(slots.shape)}"
    is_in_use = (slots >= 0) & (slots < store.length)
    in_order = slots.sort(dim=2).values
    is_repeated = in_order.diff(dim=2) == 0
    if store.allows_unequal_heads:  # -1 pads a head that keeps fewer than the others
        if not is_in_use.any(dim=2).all():
            return "keep must leave each head at least one slot"
        is_filled = store.positions.take_along_dim(slots.clamp(0, store.length - 1), dim=2) >= 0
        is_in_use = (is_in_use & is_filled) | (slots == -1)
        is_repeated &= in_order[:, :, 1:] >= 0
    if not is_in_use.all() or is_repeated.any():
        return f"keep must give distinct slots, from 0 to {store.length - 1} (a slot is an index, not a position)"
    return None


def _tensor_bytes(held: object) -> int:
    if isinstance(held, dict):
        held = list(held.values())
    if isinstance(held, list | tuple):
        return sum(map(_tensor_bytes, held))
    return held.nbytes if isinstance(held, Tensor) else 0
