"""Who guesses the next tokens in speculative decoding: the text itself, a smaller model, or a smaller cache.

A model that drafts for itself fills its small cache just as if it were decoding on it, so its acceptance rate shows how
much that cache loses. Copying the checked keys into it might raise the rate, but we don't.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from minigpt.cache.cache import Cache
from minigpt.cache.passes import Forward, advance
from minigpt.decoding import Sampler
from minigpt.errors import InputError, require, require_integer
from minigpt.model import Model
from minigpt.serving.fast import fast_forward
from minigpt.serving.request import Drafter, Proposal, feed

Draft = Literal["lookup", "self"] | Model | Cache

SHORTEST_MATCH = 2


@dataclass
class Lookup:
    """Prompt lookup: where the text's last tokens have occurred before, guess that the same will follow again."""

    tokens: int
    vocabulary: int  # a prompt may hold ids that are never sampled

    def propose(self, text: list[int], count: int, sample: Sampler) -> Proposal:
        ids = np.array(text)
        ends = np.arange(len(ids) - 1)  # of the earlier places that match the last `length` tokens
        length = 0
        while length < max(self.tokens, SHORTEST_MATCH) and len(ends):
            longer = ends[ends >= length]
            longer = longer[ids[longer - length] == ids[-1 - length]]
            if len(longer) == 0:
                break
            ends = longer
            length += 1
        if length < SHORTEST_MATCH:
            return [], None
        guesses = text[ends[-1] + 1 :][: min(count, length)]  # a short match is often chance, so it risks little
        return (guesses if max(guesses, default=0) < self.vocabulary else []), None


@dataclass
class ModelDrafter:
    """A model with a cache of its own, which holds only tokens that are certain."""

    tokens: int
    model: Model
    forward: Forward
    cache: Cache

    def propose(self, text: list[int], count: int, sample: Sampler) -> Proposal:
        if self.cache.context is not None:
            count = min(count, self.cache.context + 1 - len(text))
        if count <= 0:
            return [], None
        if self.cache.seen == 0:
            self.cache.expect_prompt(len(text))
        logits = feed(self.model, text[self.cache.seen :], self.cache, self.forward)

        scratch = self.cache if self.cache.is_plain else self.cache.fork_for_a_draft()
        guesses: list[int] = []
        distributions = []
        while True:
            distributions.append(sample.distribution(sample.penalised(logits, text + guesses)))
            guesses.append(sample.draw(distributions[-1]))
            if len(guesses) == count or scratch.is_full:
                break
            logits = advance(self.model, [(scratch, guesses[-1:])], self.forward)[0]
        self.cache.rewind(self.cache.seen - len(text))
        return guesses, distributions


def make_drafter(draft: Draft, tokens: int, model: Model, cache: Cache, fast: bool) -> Drafter:
    require(tokens is not None, "draft_tokens is None; give a whole number of at least 1.")
    require_integer("draft_tokens", tokens, high=1024)
    require(not cache.rows, "A draft can't continue a padded batch; give generate a cache with no padding.")
    if draft == "lookup":
        return Lookup(tokens, _sampled_ids(model))
    if isinstance(draft, Model):
        _require_same_vocabulary(draft, model)
        own_cache = draft.new_cache()
        return ModelDrafter(tokens, draft, fast_forward(draft, own_cache) if fast else draft, own_cache)
    if draft == "self":
        draft = small_cache(model)
    if not isinstance(draft, Cache):
        raise InputError(
            f"draft is a {type(draft).__name__}; give 'lookup', a model such as minigpt.load(name)[0], or a cache."
        )
    require(draft is not cache and draft.seen == 0, "The draft needs an empty cache of its own; make a new one.")
    draft.attach(model)
    return ModelDrafter(tokens, model, fast_forward(model, draft) if fast else model, draft)


def small_cache(model: Model, policy: str | None = None, budget: int | None = None) -> Cache:
    """The cache on which a model drafts for itself. By default it is streaming, if the model can take that."""
    config = model.config
    if policy is None:
        can_stream = config.position != "learned" and config.window_under_policy is None
        policy = "landmark" if config.landmark_block else "streaming" if can_stream else "window"
    return model.new_cache(policy, budget=budget)


def _sampled_ids(model: Model) -> int:
    return model.config.tokenizer_size or model.config.vocab_size


def _require_same_vocabulary(draft: Model, model: Model) -> None:
    way_out = "choose a draft with the same tokenizer, or use lookup"
    require(
        _sampled_ids(draft) == _sampled_ids(model),
        f"The draft's vocabulary has {_sampled_ids(draft):,} tokens, not {_sampled_ids(model):,}; {way_out}.",
    )
    if draft.tokenizer and model.tokenizer:
        is_same = draft.tokenizer.backend.get_vocab() == model.tokenizer.backend.get_vocab()
        require(is_same, f"The draft's vocabulary gives other ids to its tokens than the model's; {way_out}.")
