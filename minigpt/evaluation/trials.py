"""One sample on several caches at once.

Two things make this much quicker than running each cache alone, and neither changes a result. Caches that read the
prompt in full share one prefill, through a tape. And all of them decode together, as the spans of one batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import Tensor

from minigpt.cache.batch import Batch, Span
from minigpt.cache.cache import Cache
from minigpt.cache.tape import Tape
from minigpt.data.tokenizer import Tokenizer
from minigpt.evaluation.tasks import Sample
from minigpt.generation.loop import prefill
from minigpt.model import Model


@dataclass
class Trial:
    """How one cache did on one sample. The sizes are those of the first step that is scored."""

    cache_bytes: int
    tokens_read: float
    answer: str = ""
    losses: list[float] = field(default_factory=list)  # of each scored token
    divergences: list[float] = field(default_factory=list)  # KL(full cache ‖ this one) at each scored token


@torch.inference_mode()
def run_trials(
    model: Model, tokenizer: Tokenizer, sample: Sample, caches: Sequence[Cache], sees_question: bool
) -> list[Trial]:
    """`caches` are empty, and the first is the full cache."""
    if not sample.references:
        _prefill_all(model, sample.context, caches)
        return _score_text(model, sample.following, caches)

    # The question's last token always comes alone, so that every token of the answer is decoded by the method.
    *question, last_token = sample.following
    if sees_question:
        _prefill_all(model, sample.context + question, caches)
    else:
        _prefill_all(model, sample.context, caches)
        _feed(model, [question] * len(caches), caches)
    return _answer(model, tokenizer, sample, last_token, caches)


def _prefill_all(model: Model, ids: list[int], caches: Sequence[Cache]) -> None:
    full, *others = caches
    sharing = [full]
    for cache in others:
        is_dense = all(policy.prefills_densely for policy in cache.policies) and not cache.store_choice.codec
        if is_dense and cache.chunk_size == full.chunk_size:
            sharing.append(cache)
        else:
            prefill(model, ids, cache)

    for cache in sharing:
        cache.expect_prompt(len(ids))
    for chunk in torch.tensor([ids], device=model.device).split(full.chunk_size, dim=1):
        tape = Tape(full)
        model(chunk, tape, last_only=True)
        for cache in sharing[1:]:
            tape.play(model, cache)


def _feed(model: Model, ids: Sequence[Sequence[int]], caches: Sequence[Cache]) -> Tensor:
    """One row of ids for each cache -> (caches, vocab_size) logits."""
    batch = Batch([Span(cache, len(ids[row]), row) for row, cache in enumerate(caches)])
    return model(torch.tensor(ids, device=model.device), batch, last_only=True)[:, -1]


def _score_text(model: Model, ids: list[int], caches: Sequence[Cache]) -> list[Trial]:
    trials: list[Trial] = []
    for token, target in pairwise(ids):
        log_probs = _feed(model, [[token]] * len(caches), caches).cpu().double().log_softmax(dim=1)
        trials = trials or [Trial(cache.nbytes, cache.tokens_read) for cache in caches]
        divergences = (log_probs[0].exp() * (log_probs[0] - log_probs)).sum(dim=1).clamp(min=0)
        for trial, loss, divergence in zip(trials, -log_probs[:, target], divergences, strict=True):
            trial.losses.append(loss.item())
            trial.divergences.append(divergence.item())
    return trials


def _answer(model: Model, tokenizer: Tokenizer, sample: Sample, token: int, caches: Sequence[Cache]) -> list[Trial]:
    """Decode greedily. An answer that already has full marks stops early."""
    trials: list[Trial] = []
    tokens = [[token] for _ in caches]
    running = list(range(len(caches)))
    for _ in range(sample.answer_tokens):
        logits = _feed(model, [tokens[index][-1:] for index in running], [caches[index] for index in running])
        trials = trials or [Trial(cache.nbytes, cache.tokens_read) for cache in caches]
        for index, likeliest in zip(list(running), logits[:, : tokenizer.vocab_size].argmax(1).tolist(), strict=True):
            tokens[index].append(likeliest)
            trials[index].answer = tokenizer.decode_continuation(tokens[index][1:])
            if likeliest in model.config.eos_token_ids or sample.score(trials[index].answer) == 1:
                running.remove(index)
        if not running:
            break
    return trials
