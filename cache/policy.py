"""A policy decides three things: how keys are rotated, what a query reads, and which tokens are kept."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from minigpt.cache.history import History
from minigpt.cache.interface import Rope
from minigpt.cache.step import Call, Step
from minigpt.config import Config, LayerConfig
from minigpt.errors import require
from minigpt.kernels.inputs import KV


class Reading(NamedTuple):
    """Says that a decoded token attends to everything in the store, so that a kernel can do it without the policy."""

    sinks: int = 0  # StreamingLLM reads so many of the first slots with a query at another position
    sink_query_stops_at: int = 0  # that query's position goes no higher


class Policy:
    """Subclass this as a dataclass, and override a method or two. Its fields become command-line flags.

    A policy holds only settings, because all layers and forks share it. What it must remember goes in `step.state`.

    Forking and saving work if its fields and state hold only tensors, numbers, strings, lists, tuples, sets and dicts.
    To load such a cache, define or import the class first. Rewinding works if the policy is `chunk_invariant`, has no
    state, and has evicted nothing since.

    `for_layer` is asked only about the layers that grow. If every layer has a sliding window, the cache drops the
    tokens before `step.first_visible` whatever `keep` says, unless the policy has its own `attend`. A sweep shares one
    prefill among the policies that set `prefills_densely`.
    """

    chunk_invariant: ClassVar[bool] = False  # a promise that logits don't depend on how tokens are split into calls
    needs_prompt: ClassVar[bool] = False  # it acts once the prompt is over, so only later tokens show its quality
    prefills_densely: ClassVar[bool] = False  # it reads and keeps the whole prompt, so CritiPrefill may wrap it
    stores_rotated_keys: ClassVar[bool] = True
    scores_by_attention: ClassVar[bool] = False  # a hint that `keep` asks for the weights, which a kernel may then save

    def rotate(self, kv: KV, rope: Rope) -> KV:
        """The new tokens' keys and values, as they are to be stored."""
        return rope.keys(kv)

    def attend(self, step: Step) -> Tensor:
        """The attention output: (B, H, T, Dv)."""
        return step.attend()

    def keep(self, step: Step) -> Tensor | None:
        """Once every layer has run, the slots that survive: (B, sets, kept). None keeps them all."""
        return None

    @property
    def has_unequal_heads(self) -> bool:
        """True if `keep` may give some heads fewer slots than others, and pad those with -1."""
        return False

    @property
    def has_unequal_layers(self) -> bool:
        """True if some layers keep far more than others. In an engine, they then take their pages from one pool."""
        return False

    @property
    def unwrapped(self) -> "Policy":
        """The policy that decides what is kept. CritiPrefill wraps that one, as its `inner`."""
        return getattr(self, "inner", self)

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

    def check_draft(self) -> None:
        """Raise a ValueError, with the reason, if this policy can't be used with speculative decoding."""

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

    def plain_reading(self) -> Reading | None:
        """How a decoded token reads the store, or None if only `rotate` and `attend` can say."""
        return Reading() if self.inherits(Policy, "rotate", "attend") else None

    def may_evict(self, call: Call) -> bool:
        """False if `keep` has nothing to do after this call. The call's queries then need not be kept for it."""
        return type(self).keep is not Policy.keep

    @property
    def keeps_row_by_row(self) -> bool:
        """True if `keep` treats each row of a batch alone, so that stack.py may batch many layers and requests."""
        return False

    @property
    def keep_reads_keys(self) -> bool:
        """True if `keep` reads the stored keys. That copies them, so stack.py gives it fewer rows at a time."""
        return False

    def is_due(self, call: Call) -> bool:
        """Whether this pass is one at which `keep` evicts. stack.py batches only rows that give the same answer."""
        return True

    def first_needed(self, step: Step) -> int:
        """Whatever `keep` says, the cache drops the tokens before this position."""
        return step.first_visible

    def inherits(self, base: type["Policy"], *methods: str) -> bool:
        """What a class says about its methods holds for a subclass only if that has left them alone."""
        return all(getattr(type(self), name) is getattr(base, name) for name in methods)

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
