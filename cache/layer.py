"""One attention layer's part of a cache. In a forward pass it writes and reads, and at the commit it evicts."""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from minigpt.cache.eviction import Eviction, what_is_wrong_with
from minigpt.cache.policy import Policy
from minigpt.cache.slot_state import SLOT_STATE, follow_tokens
from minigpt.cache.step import Call, Inputs, Step
from minigpt.cache.store import Store
from minigpt.config import Config, LayerConfig
from minigpt.errors import InputError, require


class LayerCache:
    """A layer that reads an earlier layer's keys and values has that layer's store and policy, and writes nothing."""

    def __init__(self, config: Config, layer: LayerConfig, policy: Policy, store: Store) -> None:
        self.config = config
        self.index = layer.index
        self.owner = layer.owner
        self.window = layer.window
        self.stores_tokens = layer.stores_tokens
        self.policy = policy
        self.store = store
        self.reading = None if store.is_quantised else policy.plain_reading()
        self.has_own_attend = not policy.inherits(Policy, "rotate", "attend")
        self.keeps_row_by_row = policy.keeps_row_by_row
        self.policy_state: dict[Any, Any] = {}
        self.last_read: Tensor | float = 0  # by the last query: a (B, H or 1, S) mask, or a mean number of slots
        self.last_asked = 0  # the sequence's length when the policy's own code last ran

    # In the forward pass.

    def attend(self, call: Call, inputs: Inputs) -> Tensor:
        step = Step(self, call, inputs)
        if self.has_own_attend:
            self.last_asked = call.stop
        step.query = inputs.rope.queries(inputs.query)
        if self.stores_tokens:
            step.new = self.policy.rotate(inputs.kv, inputs.rope)  # (B, G, T, D)
            self.store.append(step.new, inputs.rope)
        else:
            step.store.own = call.stores[self.owner]
        out = step.output()  # (B, H, T, Dv)
        self.last_read = step.store.last_read if step.read_mask is None else step.read_mask
        if call.is_watched:
            self._note_for_observers(step, out)
        if self.has_work_at_commit(call):
            call.steps[self.index] = step
        return out

    def note_reading(self, call: Call, inputs: Callable[[], Inputs]) -> None:
        """A kernel has stood in for `attend`, and has read everything. Few layers need `inputs`, so it is lazy."""
        self.last_read = self.store.mean_length
        if self.has_work_at_commit(call):
            call.steps[self.index] = Step(self, call, inputs())

    def reads_everything(self, call: Call) -> bool:
        """True if each new token attends to all that is stored before it. A kernel can then stand in for `attend`."""
        if self.reading is None or not call.decoding:
            return False
        is_one_token = call.stop - call.start == 1
        if self.window is not None and call.stop > self.window:
            # The window hides old tokens. Only a local layer's policy has evicted them all, and only for one new token.
            return is_one_token and self.policy.is_exact and self.window > 1
        # In a chunk, a policy such as streaming hides from each query what it would have evicted by then.
        hides_some_in_a_chunk = self.has_own_attend and self.policy.may_evict(call)
        return is_one_token or not hides_some_in_a_chunk

    def has_work_at_commit(self, call: Call) -> bool:
        """Without an eviction, a policy's own tensors or a quantised store's exact copies can still shrink."""
        may_evict = self._drops_old_tokens(call) or self.policy.may_evict(call)
        may_shrink = bool(self.policy_state) and type(self.policy).keep is not Policy.keep
        return may_evict or may_shrink or call.is_watched or self.store.is_quantised

    def can_be_stacked(self, call: Call) -> bool:
        """True if stack.py may evict for this layer. It knows nothing of a model's sliding window."""
        is_one_row = call.ids.numel() == 1
        return self.keeps_row_by_row and is_one_row and self.policy.may_evict(call) and not self._drops_old_tokens(call)

    # At the commit.

    def choose_survivors(self, step: Step) -> Tensor | None:
        """The (B, sets, kept) slots that the policy keeps, or None for all."""
        self.last_asked = step.call.stop
        survivors = step.survivors()
        return self._inside_the_window(survivors, step) if self._drops_old_tokens(step.call) else survivors

    def drop_all_but(self, survivors: Tensor | None, call: Call) -> None:
        eviction = None if survivors is None else self._eviction(survivors, call)
        if eviction is None or SLOT_STATE not in self.policy_state:
            self.store.keep(eviction)
            return
        positions_before = self.store.positions.clone()
        self.store.keep(eviction)
        follow_tokens(self.policy_state, positions_before, self.store.positions)

    # Between passes.

    def why_no_rewind(self, undone: Call) -> str | None:
        """Why the tokens from undone.start to undone.stop can't be forgotten without a trace, or None if they can."""
        slots_left = self.config.slots_between(0, undone.start)
        if self.store.last_eviction > slots_left:
            evictor = "sliding window" if self.policy.is_exact else "policy"
            return f"its {evictor} has evicted or changed tokens since then"
        if not self.store.can_go_back_to(slots_left):
            return "its quantised store no longer has exact copies of the tokens before those"
        was_asked = self.stores_tokens and self.last_asked > undone.start
        if was_asked and not self.policy.can_rewind(undone, self.policy_state):
            return "its policy keeps state or is not chunk_invariant, so those tokens may have left a trace"
        return None

    def rewind(self, undone: Call) -> None:
        self.store.go_back_to(self.config.slots_between(0, undone.start))
        self.store.release_spare_pages()
        if self.last_asked > undone.start:
            self.policy.rewind(undone, self.policy_state)
            self.last_asked = undone.start
        self.last_read = 0

    def fork(self, store: Store) -> Self:
        twin = copy.copy(self)
        twin.store = store
        twin.policy_state = copy.deepcopy(self.policy_state)
        return twin

    @property
    def nbytes(self) -> int:
        of_store = self.store.nbytes if self.stores_tokens else 0
        return of_store + tensor_bytes(self.policy_state) if self.policy_state else of_store

    def _drops_old_tokens(self, call: Call) -> bool:
        """True once old tokens leave the model's sliding window, unless the policy's own `attend` may look past it."""
        return self.window is not None and call.stop >= self.window and not self.has_own_attend

    def _inside_the_window(self, survivors: Tensor | None, step: Step) -> Tensor:
        """The survivors, without those that have left the model's sliding window and can never be seen again."""
        positions = step.positions
        eviction = None if survivors is None else self._eviction(survivors, step.call)
        if eviction is not None:
            positions = positions.where(torch.tensor(eviction.is_kept, device=positions.device), -1)
        needed = (positions >= self.policy.first_needed(step)).sum(dim=2, keepdim=True).clamp(min=1)  # (B, sets, 1)
        latest_first = positions.argsort(dim=2, descending=True)[:, :, : int(needed.max())]
        if not self.policy.has_unequal_heads:  # a head keeps a few of those, so as to be as long as the others
            return latest_first
        is_needed = torch.arange(latest_first.size(2), device=positions.device) < needed
        return latest_first.where(is_needed, -1)

    def _eviction(self, survivors: Tensor, call: Call) -> Eviction | None:
        """A policy may give every layer the same tensor, which is then checked and planned once."""
        known, eviction = call.shared.get("latest eviction", (None, None))
        if known is not survivors:
            lengths = self.store.lengths
            problem = what_is_wrong_with(survivors, lengths, self.policy.has_unequal_heads)
            if problem:
                raise InputError(f"The policy's {problem}. Test the policy with minigpt.check_cache.")
            eviction = Eviction(survivors, lengths)
            call.shared["latest eviction"] = (survivors, eviction)
        return eviction if eviction.dropped else None

    def _note_for_observers(self, step: Step, out: Tensor) -> None:
        require(isinstance(out, Tensor), "A policy's attend must return the attention output, as a tensor.")
        step.notes["output"] = out
        length = step.store.length
        if isinstance(self.last_read, Tensor):
            step.read_mask = self.last_read
        elif 0 < self.last_read < length:  # a window read only the latest slots
            is_latest = torch.arange(length, device=out.device) >= length - self.last_read
            step.read_mask = is_latest.expand(len(out), 1, -1)


def tensor_bytes(held: object) -> int:
    if isinstance(held, dict):
        held = list(held.values())
    if isinstance(held, list | tuple):
        return sum(map(tensor_bytes, held))
    return held.nbytes if isinstance(held, Tensor) else 0
