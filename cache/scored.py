"""Most eviction methods differ only in how they score a token. This class does all the rest, once."""

import inspect
import math
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, ClassVar, Literal, cast

import torch
from torch import Tensor

from minigpt.cache import allocation
from minigpt.cache.history import History
from minigpt.cache.policies import Allocation, Evict
from minigpt.cache.policy import Policy
from minigpt.cache.step import Call, Step
from minigpt.config import Config
from minigpt.errors import require, require_choice, require_integer

WAITING = "queries that wait for the next eviction"


@dataclass(frozen=True)
class Scored(Policy):
    """Keep the `budget` tokens with the highest scores. Subclass this, and write `score`.

    The prompt is always read in full. The first eviction comes at its end.

    The query heads that share a KV head average their scores, so that GQA keeps its saving. A tie goes to the earlier
    token, and the scores of empty slots are ignored. To change a default, declare its field again.

    Three class attributes make a scorer faster. With `scores_row_by_row = True`, `--fast` scores the layers and
    requests of equal length in one call, as the rows of one batch, except under `pyramid` or while `every` collects
    queries. `score` must then treat each row alone and write no slot; it may use `step.slot_state`. With
    `between_evictions = "skip"`, the queries are not kept under `every`, which suits a score that needs only the latest
    one. With `scores_by_attention = True`, the CPU's kernel hands over the weights that `step.attention_received()` and
    `step.latest_weights()` would compute again.
    """

    budget: int = 256  # tokens kept by a head, including the sinks and the recent ones
    sinks: int = field(default=0, kw_only=True)
    """How many of the first tokens are always kept. Default: 4 for expected, kvzip and random, and otherwise 0."""
    recent: int | None = field(default=None, kw_only=True)
    """How many of the latest tokens are always kept. Default: half the budget for h2o, 1 for tova, the observation
    window for snapkv and rkv, 16 or a quarter of the budget if that is less for expected, and otherwise 0."""
    allocation: Allocation = field(default="uniform", kw_only=True)
    """Who gets the budget: all heads alike (uniform), early layers more (pyramid), or the heads with the highest
    scores, in each layer (adaptive) or in the whole model (global, only for kvzip). Default: uniform; global for
    kvzip, and adaptive for expected."""
    evict: Evict = field(default="always", kw_only=True)
    """When to evict: at the end of the prompt (once), also after each later turn of a chat (turns), or also after
    each new token (always). Default: always for h2o, tova, keynorm, keydiff and rkv, and otherwise once."""
    every: int | None = field(default=None, kw_only=True)
    """Go on evicting while decoding, but only once in so many tokens. In between, the cache outgrows its budget.
    Default for rkv: an eighth of the budget, from 8 to 128."""

    needs_prompt = True
    prefills_densely = True
    allocations: ClassVar[tuple[Allocation, ...]] = ("uniform", "pyramid", "adaptive")

    # Two promises that make a scorer faster. Each counts only in the class that defines `score`.
    scores_row_by_row: ClassVar[bool] = False  # `score` uses no `step.layer`, `step.call` or `step.state`
    # Under `every`, `score` gets all the queries at once, or is called for each token, or needs only the last.
    between_evictions: ClassVar[Literal["collect", "score", "skip"]] = "collect"

    def score(self, step: Step) -> Tensor:
        """How much each slot is worth keeping: (B, G, S). Scores for each query head, or one row for all, do too.

        It is called after every forward pass, until the last eviction, so that it can add to `step.slot_state`.
        """
        raise NotImplementedError

    def keep(self, step: Step) -> Tensor | None:
        if self.evict == "once" and step.call.decoding:
            return None
        if self.every and step.call.decoding and self._between_evictions == "collect":
            waiting = step.state.pop(WAITING, [])
            if self._is_between_evictions(step.call):
                step.state[WAITING] = [*waiting, step.unrotated_query.clone()]
                return None
            step = step.with_earlier_queries(waiting)
        elif not self.may_evict(step.call):
            return None
        scores = self.score(cast(Step, RowsOnly(step)) if self._said_beside_score("scores_row_by_row") else step)
        if self.evict == "once" and step.call.ends_prompt:
            step.state.clear()  # nothing will be scored again
        if not self.is_due(step.call):
            return None
        is_kept = self.best_of_layer(self.ranking_scores(scores, step), step)
        return self.survivors(is_kept, step)

    def best_of_layer(self, scores: Tensor, step: Step) -> Tensor:
        """(B, sets, S) scores -> a mask of the slots that stay."""
        budget = self.budget_of_layer(step.layer, step.config, step.call.stop)
        if self.allocation == "adaptive":
            return allocation.best_of_all_heads([scores], [step.positions], budget, self.guaranteed)[0]
        return allocation.best_of_each_head(scores, step.positions, budget)

    def is_due(self, call: Call) -> bool:
        """Whether this forward pass ends with an eviction. A turn is any pass of several tokens after the prompt."""
        is_turn = call.stop - call.start > 1
        is_due_again = self.evict == "always" or (self.evict == "turns" and is_turn)
        is_due_again = is_due_again and not self._is_between_evictions(call)
        return call.stop > self.budget and (call.ends_prompt or (call.decoding and is_due_again))

    def _is_between_evictions(self, call: Call) -> bool:
        if self.every is None or not call.decoding or call.stop - call.start > 1:
            return False
        return (call.stop - call.prompt_length) % self.every != 0

    @property
    def _between_evictions(self) -> object:
        return self._said_beside_score("between_evictions") or "collect"

    def ranking_scores(self, scores: Tensor, step: Step) -> Tensor:
        """One score for each set of heads. Protected tokens rank first, and those that no query can see rank last."""
        positions = step.positions
        self._check_scores(scores, step)
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        if scores.size(1) > positions.size(1):  # heads that must keep the same tokens average their scores
            scores = scores.unflatten(1, (positions.size(1), -1)).mean(dim=2)
        scores = _without_rounding_noise(scores).expand_as(positions)
        latest = step.rope.positions[:, -1:, None]
        is_protected = (positions < self.sinks) | (positions > latest - self.recent_tokens)
        return scores.masked_fill(is_protected, torch.inf).masked_fill(positions < step.first_visible, -torch.inf)

    def survivors(self, is_kept: Tensor, step: Step) -> Tensor | None:
        if is_kept.equal(step.positions >= 0):
            return None
        return allocation.slots_of(is_kept)

    def budget_of_layer(self, layer: int, config: Config, length: int) -> int:
        if self.allocation != "pyramid":
            return self.budget
        layers = config.compressible_layers
        protected = self.protected_tokens
        share = allocation.pyramid_share(self.budget - protected, length - protected, layers.index(layer), len(layers))
        return protected + share

    @property
    def recent_tokens(self) -> int:
        """`recent`, or else the method's default."""
        return self.recent or 0

    @property
    def protected_tokens(self) -> int:
        return self.sinks + self.recent_tokens

    @property
    def guaranteed(self) -> int:
        """How many tokens a head keeps, however low its scores."""
        if self.allocation == "adaptive":
            scored = self.budget - self.protected_tokens
            return self.protected_tokens + max(1, int(allocation.GUARANTEED_SHARE * scored))
        return 1

    @property
    def has_unequal_heads(self) -> bool:
        return self.allocation in ("adaptive", "global")

    @property
    def has_unequal_layers(self) -> bool:
        return self.allocation in ("pyramid", "global")

    # Its slow form.

    def slow_score(self, history: History, sees: Tensor) -> Tensor:
        """`score` written a second time, for `--check`: (H, S) by position. `sees` is this call's (H, T, S) mask."""
        raise NotImplementedError

    def slow_mask(self, history: History) -> Tensor:
        sees = history.mask_as_recorded()
        if not self.has_slow_form or history.is_reader or (self.evict == "once" and history.decoding):
            return sees
        call = Call(history.first, history.length, history.prompt_length)
        scored = history
        if self.every and history.decoding and self._between_evictions == "collect":
            history.state[WAITING] = [*history.state.get(WAITING, []), history.queries]
            if self._is_between_evictions(call):
                return sees
            scored = replace(history, queries=torch.cat(history.state.pop(WAITING), dim=1))
        scores = self.slow_score(scored, scored.mask_as_recorded())
        if self.is_due(call):
            self.slow_evict([history], [scores])
        return sees

    def slow_evict(self, layers: list[History], scores: list[Tensor]) -> None:
        """Leave each layer's survivors where `mask_as_recorded` finds them."""
        history = layers[0]
        budget = self.budget_of_layer(history.layer, history.config, history.length)
        candidates = []  # for each set of heads in each layer
        for layer, of_layer in zip(layers, scores, strict=True):
            candidates += [self._slow_candidates(layer, of_layer, index) for index in range(layer.sets)]
        kept = allocation.slow_choice(candidates, budget, self.guaranteed if self.has_unequal_heads else budget)
        for layer in layers:
            is_kept = [[position in each for position in range(layer.length)] for each in kept[: layer.sets]]
            layer.state["survivors"] = torch.tensor(is_kept).repeat_interleave(layer.heads // layer.sets, dim=0)
            kept = kept[layer.sets :]

    def _slow_candidates(self, history: History, scores: Tensor, index: int) -> dict[int, float]:
        heads = torch.arange(history.heads).chunk(history.sets)[index]
        means = _without_rounding_noise(scores[heads].mean(dim=0)).tolist()
        fast_picks = history.recording.picks.get("kept")
        favoured = set() if fast_picks is None else set(fast_picks[index].tolist())
        candidates = {}
        for position in history.stored()[heads[0]].nonzero().flatten().tolist():
            if position < history.first_visible:
                continue
            if position < self.sinks or position >= history.length - self.recent_tokens:
                candidates[position] = math.inf
            else:  # a near tie is decided as the fast run decided it
                nudge = history.recording.slack * abs(means[position]) if position in favoured else 0
                candidates[position] = means[position] + nudge
        return candidates

    @property
    def has_slow_form(self) -> bool:
        """A subclass that changes `score` does not inherit the slow form of the old one."""
        return bool(self._said_beside_score("slow_score"))

    # What other tools ask of it.

    def can_rewind(self, undone: Call, state: dict[Any, Any]) -> bool:
        is_over = self.evict == "once" and undone.decoding
        return is_over or (self.chunk_invariant and not state and not undone.decoding)

    def may_evict(self, call: Call) -> bool:
        is_over = self.evict == "once" and call.decoding
        is_resting = self._is_between_evictions(call) and self._between_evictions == "skip"
        return not ((is_over or is_resting) and type(self).keep is Scored.keep)

    def first_needed(self, step: Step) -> int:
        """Queries that wait to be scored must still find what they saw."""
        return max(0, step.first_visible - len(step.state.get(WAITING, [])))

    @property
    def keeps_row_by_row(self) -> bool:
        is_plain = self.inherits(Scored, "keep", "best_of_layer", "budget_of_layer", "is_due", "ranking_scores")
        collects_queries = self.every and self._between_evictions == "collect"
        is_alike = self.allocation != "pyramid" and not collects_queries and _is_hashable(self)
        return is_plain and is_alike and bool(self._said_beside_score("scores_row_by_row"))

    @property
    def keep_reads_keys(self) -> bool:
        return not self.scores_by_attention

    def most_stored(self, prompt_length: int, length: int, chunk: int) -> int:
        # A layer gets up to twice the budget from a pyramid, and any share of it if all layers compete.
        kept = {"pyramid": 2 * self.budget, "global": length}.get(self.allocation, self.budget)
        later = (self.every or 1) if self.evict == "always" else length - prompt_length
        return min(length, max(prompt_length, kept + later))

    def warning_for(self, prompt_length: int) -> str | None:
        if prompt_length > self.budget:
            return None
        later = {"always": " Eviction starts once the text outgrows it.", "turns": " A later turn may be compressed."}
        now = f"The prompt's {prompt_length} tokens fit the budget of {self.budget}, so nothing was dropped."
        return now + later.get(self.evict, "")

    def label(self) -> str:
        is_default = self.allocation == type(self).allocation
        label = super().label() if is_default else f"{super().label()}, {self.allocation}"
        return f"{label}, every {self.every}" if self.every else label

    def __post_init__(self) -> None:
        name = type(self).__name__
        require(type(self).score is not Scored.score, f"{name} has no score method; write score(self, step).")
        for option in vars(type(self)).keys() & vars(self).keys():  # without this, the value would be silently ignored
            is_field = "__dataclass_fields__" in vars(type(self)) and option in inspect.get_annotations(type(self))
            require(is_field, f"Put @dataclass(frozen=True) on {name}, and give its {option} a type annotation.")
        require(self.budget is not None, "budget is None; give the number of tokens to keep.")
        require_integer("budget", self.budget)
        require_integer("sinks", self.sinks, low=0)
        require_integer("recent", self.recent, low=0)
        require_choice(f"{name}'s allocation", self.allocation, self.allocations)
        require_choice("evict", self.evict, ("once", "turns", "always"))
        require_integer("every", self.every)
        require_choice("between_evictions", self.between_evictions, ("collect", "score", "skip"))
        if self.every is not None:
            is_left_alone = self.evict in (type(self).evict, "always")
            require(is_left_alone, f"every goes on evicting while decoding; leave out every or evict {self.evict}.")
            object.__setattr__(self, "evict", "always")
        protected = self.protected_tokens
        require(
            protected < self.budget,
            f"budget {self.budget} leaves no choice beside the {protected} sinks and recent tokens; raise it, or "
            "lower sinks or recent.",
        )

    @classmethod
    @cache
    def _said_beside_score(cls, name: str) -> object:
        """What the class that defines `score` says itself. An inherited promise was made about another score."""
        return vars(next(each for each in cls.__mro__ if "score" in vars(each))).get(name)

    def _check_scores(self, scores: object, step: Step) -> None:
        batch, _, slots = step.positions.shape
        name = f"{type(self).__name__}.score"
        rows = {1, step.kv_heads, step.unrotated_query.size(1)}
        is_shaped = isinstance(scores, Tensor) and any(scores.shape == (batch, count, slots) for count in rows)
        gave = f"shape {tuple(scores.shape)}" if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
        require(is_shaped, f"{name} must give a tensor of shape (B, G, S) = {batch, step.kv_heads, slots}; got {gave}.")
        assert isinstance(scores, Tensor)
        is_nan = scores.isnan().any(dim=1) & (step.positions >= 0).all(dim=1)
        require(not is_nan.any(), f"{name} gave NaN in layer {step.layer}; look for a division by zero.")


class RowsOnly:
    """A step for a scorer that promises `scores_row_by_row`. It refuses what belongs to a single layer."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def __getattr__(self, name: str) -> Any:
        is_of_one_layer = name in ("layer", "call", "state", "all_layers")
        require(not is_of_one_layer, f"This scorer uses step.{name}, so it must not set scores_row_by_row.")
        return getattr(self._step, name)


def _is_hashable(policy: Policy) -> bool:
    """Equal policies are found by their hash, and one with a list among its fields has none."""
    try:
        hash(policy)
    except TypeError:
        return False
    return True


def _without_rounding_noise(scores: Tensor) -> Tensor:
    """Drop the last few digits, so that scores which differ only by rounding tie, as repeated tokens' may."""
    as_integer, dropped = (torch.int64, 21) if scores.dtype == torch.float64 else (torch.int32, 6)  # bits
    bits = scores.nan_to_num().view(as_integer)
    unit = 1 << dropped  # the value of the last bit that stays
    is_odd = (bits >> dropped) & 1
    rounded = (bits + unit // 2 - 1 + is_odd) & -unit  # to the nearest multiple of `unit`, and a tie to the even one
    return rounded.view(scores.dtype).nan_to_num()
