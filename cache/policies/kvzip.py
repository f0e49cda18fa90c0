"""KVzip (Kim et al., 2025): keep what the model needs in order to repeat the context.

After the prompt, the model reads the prompt a second time, as if it were copying it out. A token's score is the
highest attention weight that it gets during this replay. Copying needs every fact, so the scores suit questions that
have not been asked yet. The replay costs more than the prefill did, and its own keys are thrown away.

The paper puts a request to repeat before the replay. We don't, so that no tokenizer is needed. We also take the
weights over everything stored, where the paper takes them over one piece of the context at a time.

The authors' pieces have 2,000 tokens, and ours 2,048, or fewer near the context's end. They keep the system prompt
outside the budget, and we keep 4 sinks inside it. The query heads that share a KV head take their highest score. The
paper is "KVzip: Query-Agnostic KV Cache Compression with Context Reconstruction".
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from minigpt.cache import allocation
from minigpt.cache.history import History
from minigpt.cache.interface import AttentionCache, CachedModel, Expand, Rope, Update
from minigpt.cache.policies import Allocation, Evict
from minigpt.cache.scored import Scored
from minigpt.cache.step import Call, Step
from minigpt.config import Config, LayerConfig
from minigpt.errors import require
from minigpt.kernels import reference
from minigpt.kernels.inputs import CAUSAL, KV, Visible


@dataclass(frozen=True)
class KVzip(Scored):
    sinks: int = field(default=4, kw_only=True)
    allocation: Allocation = field(default="global", kw_only=True)
    evict: Evict = field(default="once", kw_only=True)

    allocations = ("global", "uniform", "pyramid", "adaptive")

    def score(self, step: Step) -> Tensor:
        return step.slot_state("highest weight")

    def keep(self, step: Step) -> Tensor | None:
        call = step.call
        if self.evict == "once" and (call.decoding or call.prompt_length <= self.budget):
            return None
        if not self.is_due(call):
            step.state.setdefault("ids", []).extend(call.ids.T.tolist())  # they will be replayed with the later ones
            return None
        if self not in call.shared:  # the first layer that is asked chooses for them all
            call.shared[self] = self._choose(call, [each for each in step.all_layers.values() if _is_under(self, each)])
        return self.survivors(call.shared[self][step.layer], step)

    def _choose(self, call: Call, steps: list[Step]) -> dict[int, Tensor]:
        """For each of these layers, a mask of the slots that stay."""
        self._replay(call, steps)
        scores = [self.ranking_scores(self.score(step), step) for step in steps]
        if self.allocation == "global":
            positions = [step.positions for step in steps]
            masks = allocation.best_of_all_heads(scores, positions, self.budget, self.guaranteed)
        else:
            masks = list(map(self.best_of_layer, scores, steps))
        for step in steps:
            step.state.pop("ids", None)
            if self.evict == "once":
                step.state.clear()
        return {step.layer: mask for step, mask in zip(steps, masks, strict=True)}

    def _replay(self, call: Call, steps: list[Step]) -> None:
        assert call.model is not None
        ids = torch.tensor(steps[0].state.get("ids", []) + call.ids.T.tolist(), device=call.ids.device).T
        for piece in ids.split(_piece_length(call.model.config, call.stop), dim=1):
            replay = Replay(call)
            call.model(piece, replay, last_only=True)
            for step in steps:
                highest = self.score(step)
                highest.copy_(highest.maximum(replay.layers[step.layer].highest_weights))

    def check_draft(self) -> None:
        require(
            not self.every,
            "KVzip with every scores all layers at once, and so can't check a draft; leave out every or the draft.",
        )

    def may_evict(self, call: Call) -> bool:
        return not (self.evict == "once" and call.decoding and self.inherits(KVzip, "keep"))

    def slow_mask(self, history: History) -> Tensor:
        if self.has_slow_form and not history.is_reader:
            history.state["ids"] = history.state.get("ids", []) + history.ids
            if self.is_due(Call(history.first, history.length, history.prompt_length)):
                history.shared.setdefault(self, []).append(history)
                history.afterwards[self] = partial(self._slow_replay, history.shared[self])
        return history.mask_as_recorded()

    def _slow_replay(self, layers: list[History], continue_with: Callable[[list[int]], list[History]]) -> None:
        ids = layers[0].state["ids"]
        size = _piece_length(layers[0].config, layers[0].length)
        for start in range(0, len(ids), size):
            continued = continue_with(ids[start : start + size])
            for history in layers:
                replay = continued[history.layer]
                weights = replay.softmax(replay.queries, replay.mask_as_recorded())[:, :, : history.length]
                earlier = history.state.get("highest", weights[:, 0, :0])
                earlier = F.pad(earlier, (0, history.length - earlier.size(1)))
                history.state["highest"] = weights.amax(dim=1).maximum(earlier)
        for history in layers:
            history.state["ids"] = []
        for competing in [layers] if self.allocation == "global" else [[history] for history in layers]:
            self.slow_evict(competing, [self.slow_score(history, history.stored()) for history in competing])

    def slow_score(self, history: History, sees: Tensor) -> Tensor:
        groups = history.state["highest"].chunk(history.stored_heads)
        return torch.cat([group.amax(dim=0).expand_as(group) for group in groups])

    def __post_init__(self) -> None:
        super().__post_init__()
        is_possible = self.evict != "always" or self.every
        require(is_possible, "KVzip scores a whole text by replaying it; give evict once or turns, or give every.")


def _piece_length(config: Config, seen: int) -> int:
    """A long text is replayed in pieces, each placed right after it, so as to stay inside the model's context."""
    return min(2048, max(64, config.max_seq_len - seen))


def _is_under(policy: KVzip, step: Step) -> bool:
    """Whether this policy, perhaps inside CritiPrefill, evicts from that step's store."""
    return step.policy.unwrapped == policy and step.config.layers[step.layer].stores_tokens


class Replay:
    """Stands in for the cache during a replay, which reads the cache and adds nothing to it."""

    def __init__(self, call: Call) -> None:
        self.call = call

    def begin(self, model: CachedModel, ids: Tensor) -> tuple[Tensor, Sequence[AttentionCache]]:
        new_kv: dict[int, KV] = {}
        self.layers = [ReplayLayer(self.call, layer, new_kv) for layer in model.config.layers]
        positions = self.call.stop + torch.arange(ids.size(1), device=ids.device)[None]
        if model.config.position == "learned":  # their table ends with the context
            positions = positions.clamp(max=model.config.max_seq_len - 1)
        return positions, self.layers

    def commit(self) -> None:
        """Nothing is kept."""


class ReplayLayer:
    decoding = False
    highest_weights: Tensor  # (B, G, S)

    def __init__(self, call: Call, layer: LayerConfig, new_kv: dict[int, KV]) -> None:
        self.call = call
        self.layer = layer
        self.new_kv = new_kv  # of each layer whose keys and values later layers read

    def recur(self, update: Update, inputs: Tensor) -> Tensor:
        return update(inputs, self.call.states[self.layer.index])[0]

    def attend(self, query: Tensor, new: KV | None, rope: Rope, scale: float, expand: Expand | None = None) -> Tensor:
        kv = self.new_kv[self.layer.owner] if new is None else new
        if self.layer.last_reader is not None:
            self.new_kv[self.layer.owner] = kv
        store = self.call.stores[self.layer.owner]
        if store.is_quantised:  # the replay reads the context as later tokens will, without this pass's exact copies
            store = store.fork()
            store.keep(None)
        batch, sets, slots = store.positions.shape
        both = store.read().followed_by(rope.keys(kv))
        both = expand(both) if expand else both
        query = rope.queries(query)
        visible = CAUSAL
        if self.layer.window or store.has_empty_slots:
            own = self.call.stop + torch.arange(query.size(2), device=query.device)[None]
            positions = torch.cat([store.positions, own.expand(batch, sets, -1)], dim=2)
            visible = Visible(own, positions, self.layer.window)
        out, log_denominator = rope.kernels.attend_with_lse(query, both, scale, visible)

        highest = []  # a fused kernel gives no weights, so work out those of the stored tokens from their logits
        for start in range(0, query.size(2), reference.QUERIES_AT_ONCE):
            some = slice(start, start + reference.QUERIES_AT_ONCE)
            sees = Visible(causal=False)
            if visible is not CAUSAL:
                sees = Visible(own[:, some], store.positions, self.layer.window)
            log_weights = reference.masked_logits(query[:, :, some], both.slots(0, slots), scale, sees)
            log_weights -= log_denominator[:, :, some, None]
            highest.append(reference.fold_heads(log_weights, kv.key.size(1)).amax(dim=2))
        self.highest_weights = torch.stack(highest).amax(dim=0).exp()
        return out
