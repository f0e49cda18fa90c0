"""What a policy is given: one layer's part of one forward pass."""

import copy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from minigpt.cache.access import StoreAccess
from minigpt.cache.interface import CachedModel, Expand, Rope, State
from minigpt.cache.slot_state import SLOT_STATE, fitted
from minigpt.cache.store import Store
from minigpt.config import Config
from minigpt.errors import require
from minigpt.kernels import reference
from minigpt.kernels.inputs import CAUSAL, KV, Visible
from minigpt.kernels.tables import Ranges

NO_IDS = torch.empty(0, 0, dtype=torch.long)


@dataclass
class Call:
    """One cache's part in one forward pass."""

    start: int = 0  # the number of tokens before this call
    stop: int = 0  # and after it
    prompt_length: int = 0
    ids: Tensor = NO_IDS  # (B, T): the call's tokens
    model: CachedModel | None = None
    is_watched: bool = False  # by an observer
    stores: dict[int, Store] = field(default_factory=dict)  # what each layer that stores tokens has written to
    states: dict[int, State] = field(default_factory=dict)  # of the DeltaNet layers, once they have run
    recurrences: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # their inputs and outputs, if watched
    steps: dict[int, "Step"] = field(default_factory=dict)  # of the layers that have something to do at the commit
    stacked: dict[int, Tensor | None] = field(default_factory=dict)  # survivors of the layers that stack.py evicts from
    shared: dict[Any, Any] = field(default_factory=dict)  # passed from layer to layer, for this call only
    evicts_layer_by_layer: bool = False  # True only while a draft is checked; see trial.py

    @property
    def decoding(self) -> bool:
        """True once the prompt is over."""
        return 0 < self.prompt_length <= self.start

    @property
    def ends_prompt(self) -> bool:
        return self.stop == self.prompt_length


class Inputs(NamedTuple):
    """What an attention hands to its cache."""

    query: Tensor  # (B, H, T, D), unrotated
    kv: KV  # of the new tokens, unrotated
    rope: Rope
    scale: float
    expand: Expand | None

    def part(self, rows: slice, tokens: slice) -> "Inputs":
        kv = KV._make(None if field is None else field[rows, :, tokens] for field in self.kv)
        return Inputs(self.query[rows, :, tokens], kv, self.rope.part(rows, tokens), self.scale, self.expand)


class StepSource(Protocol):
    """The `LayerCache` of cache/layer.py, as far as a step needs it."""

    config: Config
    index: int
    window: int | None
    store: Store
    policy: Any
    policy_state: dict[Any, Any]


class Step:
    """The new tokens are already in the store. A policy reads from the store, and later says which slots to keep.

    Under MLA the stored key is the latent, `value` is None, and `values` gives the latent too. `whole_keys()` joins the
    shared `rope_key` to each head's key. The cache's `tokens_read` counts the slots of the last read in `attend`.
    """

    read_mask: Tensor | None = None  # (B, H or 1, S): set it if the last query saw only some of what was read
    known_weights: Tensor | None = None  # (B, H, S): of a lone query, if the kernel that attended has left them

    def __init__(self, cache: StepSource, call: Call, inputs: Inputs) -> None:
        self.call = call
        self.config = cache.config
        self.layer = cache.index
        self.window = cache.window  # the layer's own sliding window, if the model has one
        self.store = StoreAccess(cache.store)
        self.state = cache.policy_state  # what the policy remembers for this layer; it counts in the cache's bytes
        self.unrotated_query, self.unrotated_kv, self.rope, self.scale, self.expand = inputs
        self.kv_heads = inputs.kv.key.size(1)  # G; under MLA it is 1, since all query heads read the one latent
        self.notes: dict[Any, Tensor] = {}  # what a policy chose in this step, for its slow form and the inspector
        self.policy = cache.policy

    # `LayerCache.attend` sets these two. If a kernel stood in for it, they are computed only if a policy asks.

    @cached_property
    def query(self) -> Tensor:
        """(B, H, T, D), rotated."""
        return self.rope.queries(self.unrotated_query)

    @cached_property
    def new(self) -> KV:
        """The new tokens' keys and values, as the store gets them."""
        return self.policy.rotate(self.unrotated_kv, self.rope)

    def output(self) -> Tensor:
        """Ask the policy for the attention's output."""
        out = self.policy.attend(self)
        require(not self.store.writes, "A policy's attend must not change the store; call step.store.write in keep.")
        self.store.require_nothing_changed()
        return out

    def survivors(self) -> Tensor | None:
        """Ask the policy which slots stay."""
        slots = self.policy.keep(self)
        self.store.require_nothing_changed()
        return slots

    @property
    def all_layers(self) -> dict[int, "Step"]:
        """For `keep`: the steps of every layer that may evict in this pass, by the layer's index."""
        require(
            not self.call.evicts_layer_by_layer,
            "This policy looks at other layers in `keep`, but a draft is checked layer by layer; leave out the draft.",
        )
        return self.call.steps

    def with_earlier_queries(self, earlier: list[Tensor]) -> "Step":
        """This step, as if the tokens of these unrotated queries had come in the same call."""
        twin = copy.copy(self)
        twin.unrotated_query = torch.cat([*earlier, self.unrotated_query], dim=2)
        twin.call = replace(self.call, start=self.call.stop - twin.unrotated_query.size(2))
        twin.rope = self.rope.at(torch.arange(twin.call.start, twin.call.stop, device=self.positions.device)[None])
        twin.query = twin.rope.queries(twin.unrotated_query)
        twin.known_weights = None
        return twin

    def attend(self, visible: Visible | None = None) -> Tensor:
        """Ordinary attention of the new queries over everything stored: (B, H, T, Dv)."""
        visible = visible or self.visible()
        kv = self.read() if visible is CAUSAL else self._read_only(visible)
        return self.rope.kernels.attend(self.query, kv, self.scale, visible)

    def read(self, slots: Tensor | slice | None = None) -> KV:
        """The stored tokens, or only the (B, sets, n) `slots`, as keys and values that match `query`."""
        kv = self.store.lend(self.store.own.read(slots))  # unlike `store.read`, this may be a view
        return self.expand(kv) if self.expand else kv

    def visible(self) -> Visible:
        """What each query may see. Causal order is enough, unless a window or empty slots make positions matter."""
        if self.window is None and not self.store.has_empty_slots:
            return CAUSAL
        if self.store.last_eviction or self.store.has_empty_slots:
            return Visible(self.rope.positions, self.positions, self.window)
        return Visible(window=self.window)

    def attend_ranges(self, ranges: Ranges) -> Tensor:
        """Attention over some runs of slots. No other slot is read."""
        kv, ranges = self.store.read_ranges(ranges)
        return self.rope.kernels.attend_through(self.query, kv, self.scale, ranges)

    @property
    def positions(self) -> Tensor:
        """(B, sets, S): the position of each slot's token, or -1 for an empty slot."""
        return self.store.positions

    @property
    def first_visible(self) -> int:
        """The earliest position that a later query can see. It is 0 unless the model has a sliding window."""
        return 0 if self.window is None else max(0, self.call.stop + 1 - self.window)

    def logits(self, query: Tensor) -> Tensor:
        """The attention logits of rotated queries over every slot, unmasked: (B, H, T, S)."""
        return reference.logits(query, self.read(), self.scale)

    def weights(self, query: Tensor | None = None) -> Tensor:
        """The (B, H, T, S) attention weights of this call's queries, or of `query`, taken as the latest T tokens'."""
        query = self.query if query is None else query
        positions = self.rope.positions[:, -1:] + torch.arange(1 - query.size(2), 1, device=query.device)
        visible = Visible(positions, self._positions_for_a_mask(), self.window)
        return reference.masked_logits(query, self.read(), self.scale, visible).softmax(dim=-1)

    def latest_weights(self) -> Tensor:
        """The attention weights of the last query: (B, H, S)."""
        return self.weights(self.query[:, :, -1:])[:, :, 0] if self.known_weights is None else self.known_weights

    def attention_received(self) -> Tensor:
        """The weight that each slot got from this call's queries, as a mean over a KV head's query heads: (B, G, S)."""
        if self.known_weights is not None:
            return self.known_weights.unflatten(1, (self.kv_heads, -1)).mean(dim=2)
        kv = self.read()
        chunks = self.query.split(reference.QUERIES_AT_ONCE, dim=2)  # all the weights at once would take T × S
        chunk_positions = self.rope.positions.split(reference.QUERIES_AT_ONCE, dim=1)
        received = []
        for query, positions in zip(chunks, chunk_positions, strict=True):
            visible = Visible(positions, self._positions_for_a_mask(), self.window)
            received.append(reference.masked_logits(query, kv, self.scale, visible).softmax(dim=3).sum(dim=2))
        return torch.stack(received).sum(dim=0).unflatten(1, (self.kv_heads, -1)).mean(dim=2)

    def slot_state(self, name: str) -> Tensor:
        """A number for each slot, (B, G, S), which starts at 0 and moves with its token. Change it in place."""
        batch, _, slots = self.positions.shape
        named = self.state.setdefault(SLOT_STATE, {})
        if name not in named:
            named[name] = reference.upcast(self.unrotated_query.new_zeros(batch, self.kv_heads, slots))
        named[name] = fitted(named[name], slots)
        return named[name]

    def last_weights(self, logits: Tensor) -> Tensor:
        """The softmax of the last query's (B, H, 1, S) logits over the slots that it read: (B, H, S)."""
        is_read = self.positions[:, :1] >= 0 if self.read_mask is None else self.read_mask
        return logits[:, :, 0].masked_fill(~is_read, -torch.inf).softmax(dim=-1)

    def _positions_for_a_mask(self) -> Tensor:
        """Until something is evicted, all heads hold the same tokens, and one mask serves them."""
        return self.positions if self.store.last_eviction else self.positions[:, :1]

    def _read_only(self, visible: Visible) -> KV:
        """Read the slots that some query may see, and note which of them the last query does."""
        tokens = self.query.size(2)
        slots = self.positions.size(2)
        latest = None
        if visible.window and visible.key_positions is None and visible.causal:  # a window on slots that are in order
            latest = slice(max(0, slots - tokens + 1 - visible.window), None)
        if not visible.is_plain(slots) and (tokens > 1 or latest is None):
            last_query = visible._replace(query_positions=self.rope.positions[:, -1:])
            sees = reference.mask(last_query, self.query[:, :, -1:], slots)
            self.read_mask = None if sees is None else sees[:, :, 0]
        return self.read(latest)
