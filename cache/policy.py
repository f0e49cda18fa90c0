"""A policy decides three things: how keys are rotated, what a query reads, and which tokens are kept."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from minigpt.cache.history import History
from minigpt.cache.interface import Rope
from minigpt.cache.step import Call, Step
from minigpt.config import Config, LayerConfig
from minigpt.errors import require
from minigpt.kernels.inputs import KV


@dataclass(frozen=True)
class StaticRule:
    """A decoding step in a form that `--fast` can run as one piece. The query reads every stored token."""

    sinks: int = 0  # the first slots, which are read with a query at another position
    sink_query_stops_at: int | None = None  # that query's position goes no higher
    budget: int | None = None  # beyond this many tokens, `survivors` chooses which stay
    survivors: Callable[[Tensor], Tensor] | None = None  # (B, 1, S) positions -> (B, 1, budget) slots


class Policy:
    """Subclass this as a dataclass, and override a method or two. Its fields become command-line flags.

    A policy holds only settings, because all layers and forks share it. What it must remember goes in `step.state`.
    """

    chunk_invariant: ClassVar[bool] = False  # a promise that logits don't depend on how tokens are split into calls
    needs_prompt: ClassVar[bool] = False  # it acts once the prompt is over, so only later tokens show its quality
    prefills_densely: ClassVar[bool] = False  # it reads and keeps the whole prompt, so CritiPrefill may wrap it
    stores_rotated_keys: ClassVar[bool] = True

    def rotate(self, kv: KV, rope: Rope) -> KV:
        """The new tokens' keys and values, as they are to be stored."""
        return rope.keys(kv)

    def attend(self, step: Step) -> Tensor:
        """The attention output: (B, H, T, Dv)."""
        return step.attend()

    def keep(self, step: Step) -> Tensor | None:
        """After attention, the slots that survive: (B, sets, kept). None keeps them all."""
        return None

    @property
    def has_unequal_heads(self) -> bool:
        """True if `keep` may give some heads fewer slots than others, and pad those with -1."""
        return False

    # Which models it serves.

    def for_layer(self, layer: LayerConfig) -> "Policy":
        """The policy of one layer. Override this to give the layers different budgets, or different methods."""
        return self

    def check(self, config: Config) -> None:
        """Raise a ValueError, with the reason, if this policy can't serve such a model."""
        require(
            not config.landmark_block,
            "This model was trained to read through landmarks, which this cache ignores; use cache landmark or full.",
        )

    def context(self, config: Config) -> int | None:
        """The most tokens that a sequence may have, or None for no limit."""
        return config.max_seq_len

    # Its slow form, which `--check` compares it with.

    def slow_mask(self, history: History) -> Tensor:
        """Which earlier tokens each query sees: (H, T, S). By default, those that the fast run kept and read."""
        return history.mask_as_recorded()

    def slow_weights(self, history: History) -> Tensor:
        """The attention weights: (H, T, S). Override this if the method does more than hide tokens."""
        return history.softmax(history.queries, self.slow_mask(history))

    @property
    def has_slow_form(self) -> bool:
        return type(self).slow_mask is not Policy.slow_mask or type(self).slow_weights is not Policy.slow_weights

    @property
    def is_exact(self) -> bool:
        """True if its logits are those of the uncached pass."""
        return False

    # What other tools ask of it.

    def can_rewind(self, undone: Call, state: dict[Any, Any]) -> bool:
        """Whether `rewind` can restore `state` to what it was before the tokens from undone.start to undone.stop."""
        return self.chunk_invariant and not state

    def rewind(self, undone: Call, state: dict[Any, Any]) -> None:
        """Remove what those tokens added to `state`."""

    def static_rule(self) -> StaticRule | None:
        """Its decoding step for `--fast`, or None if it has no such form. `--fast` then calls `attend` and `keep`."""
        return None

    def compilable_rule(self) -> StaticRule | None:
        """`static_rule`, unless a subclass has changed the behaviour that the rule describes."""
        for cls in type(self).__mro__:
            if "static_rule" in vars(cls):
                return self.static_rule()
            if vars(cls).keys() & {"rotate", "attend", "keep"}:
                break
        return None

    def last_weights(self, step: Step) -> Tensor:
        """The last query's attention weights, for the inspector: (B, H, S)."""
        return step.last_weights(step.logits(step.query[:, :, -1:]))

    def segment_edges(self, step: Step) -> range | None:
        """If it reads tokens in whole segments, the positions at which those begin and end, for the inspector."""
        return None

    def most_stored(self, prompt_length: int, length: int, chunk: int) -> int:
        """The most tokens that a head holds on the way to `length`, if no call has more than `chunk`."""
        return length

    def prefill_segment(self) -> int:
        """A prompt is fed in chunks that are multiples of this many tokens."""
        return 1

    def warning_for(self, prompt_length: int) -> str | None:
        """What the user should know about how this policy treats such a prompt."""
        return None

    def label(self) -> str:
        """Its name and size, for a reader."""
        parts = [type(self).__name__]
        for name in ("budget", "top_blocks", "target_tokens"):
            if getattr(self, name, None):
                parts.append(f"{name.replace('_', ' ')} {getattr(self, name)}")
        return ", ".join(parts)


@dataclass(frozen=True)
class Full(Policy):
    """Keep and read every token."""

    chunk_invariant = True
    prefills_densely = True

    def slow_mask(self, history: History) -> Tensor:
        return history.causal_mask()

    @property
    def is_exact(self) -> bool:
        return type(self) is Full  # a subclass may well drop tokens

    def static_rule(self) -> StaticRule:
        return StaticRule()


class Wrapper(Policy):
    """A policy that changes one thing about another, and leaves the rest to it."""

    inner: Policy

    def rotate(self, kv: KV, rope: Rope) -> KV:
        return self.inner.rotate(kv, rope)

    def attend(self, step: Step) -> Tensor:
        return self.inner.attend(step)

    def keep(self, step: Step) -> Tensor | None:
        return self.inner.keep(step)

    @property
    def has_unequal_heads(self) -> bool:
        return self.inner.has_unequal_heads

    def can_rewind(self, undone: Call, state: dict[Any, Any]) -> bool:
        return self.inner.can_rewind(undone, state)

    def rewind(self, undone: Call, state: dict[Any, Any]) -> None:
        self.inner.rewind(undone, state)


def best(scores: Tensor, count: int) -> Tensor:
    """The indices of the `count` highest scores, in rising order. Unlike topk, ties always go to the lower index."""
    ranking = scores.argsort(dim=-1, descending=True, stable=True)
    return ranking[..., :count].sort(dim=-1).values


def random_scores(heads: int, candidates: int, seeds: tuple[int, ...], device: torch.device) -> Tensor:
    """Scores for a baseline that picks by chance, and picks the same on every run: (heads, candidates)."""
    return torch.from_numpy(np.random.default_rng(seeds).random((heads, candidates), np.float32)).to(device)


def require_unexpanded(config: Config, method: str) -> None:
    require(
        config.mla_decode == "absorbed",
        f"Expanded MLA reads every latent at every step, so {method} would save nothing; use --mla-decode absorbed.",
    )


def require_no_window(config: Config, method: str) -> None:
    require(
        (config.window_under_policy or config.max_seq_len) >= config.max_seq_len,
        f"{method} picks among old tokens, which this model's sliding window hides; use another method.",
    )
