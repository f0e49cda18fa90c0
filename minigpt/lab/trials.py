"""One sample on several caches at once.

Two things make this much quicker than running each cache alone, and neither changes a result. Caches that read the
prompt in full share one prefill, which is recorded and replayed. And all of them decode in the same forward passes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from minigpt.cache.cache import Cache
from minigpt.cache.passes import Pass, Span, advance
from minigpt.data.tokenizer import Tokenizer
from minigpt.decoding import Sampler, require_finite
from minigpt.lab.tasks import Sample
from minigpt.model import Model
from minigpt.report.terminal import with_progress
from minigpt.serving.generation import prefill
from minigpt.serving.loop import run
from minigpt.serving.request import Request
from minigpt.serving.stopping import StopWatcher


@dataclass
class Trial:
    """How one cache did on one sample. The sizes are those of the first step that is scored, or decoded."""

    cache_bytes: int
    tokens_read: float
    answer: str = ""
    losses: list[float] = field(default_factory=list)  # of each scored token
    divergences: list[float] = field(default_factory=list)  # KL(full cache ‖ this one) at each scored token

    def note_sizes(self, cache: Cache, is_first_step: bool) -> None:
        """Under `every`, the first step follows an eviction and would flatter the method, so the largest counts."""
        if is_first_step:  # a prefill reads everything, under any method
            self.cache_bytes = cache.nbytes
            self.tokens_read = cache.tokens_read
        elif getattr(cache.policy.unwrapped, "every", None):
            self.cache_bytes = max(self.cache_bytes, cache.nbytes)
            self.tokens_read = max(self.tokens_read, cache.tokens_read)


def perplexity_of(loss: float) -> float:
    return math.exp(min(loss, 700))  # any higher would overflow


@torch.inference_mode()
def run_trials(
    model: Model, tokenizer: Tokenizer, sample: Sample, caches: Sequence[Cache], sees_question: bool
) -> list[Trial]:
    """`caches` are empty, and the first is the full cache."""
    if not sample.references:
        logits = prefill_all(model, sample.context, caches)
        trials = score_text(model, sample.following, logits, caches)
        for trial, cache in zip(trials, caches, strict=True):
            del trial.losses[0]  # the first token was predicted by the prefill, before any method had evicted
            del trial.divergences[0]
            if sample.is_mostly_decoded:  # at the first step, every cache held just the short prompt
                trial.cache_bytes = cache.peak_nbytes
                trial.tokens_read = max(trial.tokens_read, cache.tokens_read)
        return trials

    if sees_question:
        logits = prefill_all(model, sample.context + sample.following, caches)
    else:
        # The question's last token comes alone, so that a method which reads chunks in full gets no free token.
        prefill_all(model, sample.context, caches)
        advance(model, [(cache, sample.following[:-1]) for cache in caches])
        logits = advance(model, [(cache, sample.following[-1:]) for cache in caches])
    return _answer(model, tokenizer, sample, logits, caches)


def prefill_all(model: Model, ids: list[int], caches: Sequence[Cache]) -> Tensor:
    """Gives (caches, vocab_size) logits."""
    own_logits = {}
    full, *others = caches
    sharing = [full]
    for cache in others:
        is_dense = all(policy.prefills_densely for policy in cache.policies) and not cache.store_choice.codec
        if is_dense and cache.chunk_size == full.chunk_size:
            sharing.append(cache)
        else:
            own_logits[cache] = prefill(model, ids, cache)

    for cache in sharing:
        cache.expect_prompt(len(ids))
    for chunk in torch.tensor([ids], device=model.device).split(full.chunk_size, dim=1):
        recorded = Pass([Span(full, full.open(model, chunk))], is_recorded=True)
        shared_logits = model(chunk, recorded, last_only=True)[0, -1]
        for cache in sharing[1:]:
            recorded.replay(model, cache, chunk)
    return torch.stack([own_logits.get(cache, shared_logits) for cache in caches])


def score_text(
    model: Model,
    ids: Sequence[int],
    logits: Tensor,
    caches: Sequence[Cache],
    chunk_size: int | None = None,
    progress: bool = False,
) -> list[Trial]:
    """Score all of `ids`, the first by the prefill's (caches, vocab_size) logits. Divergences are from caches[0].

    By default the caches decode together. With a `chunk_size`, each reads the text alone, in chunks of that size. Its
    rounding then doesn't depend on the other caches, which could be enough to change a quantised key.
    """
    size = chunk_size or 1
    trials = [Trial(cache.nbytes, cache.tokens_read) for cache in caches]
    _add_scores(trials, logits[:, None], ids[:1])
    for start in with_progress(range(0, len(ids) - 1, size), "Scoring", progress):
        targets = ids[start + 1 : start + 1 + size]
        chunk = list(ids[start : start + len(targets)])
        if chunk_size is None:
            logits = advance(model, [(cache, chunk) for cache in caches])[:, None]
        else:
            logits = torch.cat([model(torch.tensor([chunk], device=model.device), cache) for cache in caches])
        for trial, cache in zip(trials, caches, strict=True):
            trial.note_sizes(cache, is_first_step=start == 0)
        _add_scores(trials, logits, targets)
    return trials


def _add_scores(trials: Sequence[Trial], logits: Tensor, targets: Sequence[int]) -> None:
    """`logits` are (caches, targets, vocab_size)."""
    require_finite(logits[0])  # if only another cache has gone wrong, its own scores show that
    log_probs = logits.cpu().double().log_softmax(dim=2)
    for trial, own in zip(trials, log_probs, strict=True):
        trial.losses += F.nll_loss(own, torch.tensor(targets), reduction="none").tolist()
    trials[0].divergences += [0.0] * len(targets)
    for trial, own in zip(trials[1:], log_probs[1:], strict=True):
        divergences = F.kl_div(own, log_probs[0], reduction="none", log_target=True).sum(dim=1)
        trial.divergences += divergences.clamp(min=0).tolist()


def _answer(model: Model, tokenizer: Tokenizer, sample: Sample, logits: Tensor, caches: Sequence[Cache]) -> list[Trial]:
    """Decode greedily from the (caches, vocab_size) logits. An answer stops once it contains all that it should."""
    greedy = Sampler(temperature=0, tokenizer_size=tokenizer.vocab_size)
    trials: dict[Request, Trial] = {}

    def read_answer(request: Request) -> None:
        text = request.answer[:-1] if request.stop == "eos" else request.answer
        trials[request].answer = tokenizer.decode_continuation(text)
        if sample.metric == "contains" and sample.score(trials[request].answer) == 1:
            request.stop = "stop"

    for cache, own_logits in zip(caches, logits, strict=True):
        request = Request([], cache, greedy, StopWatcher(model.config, sample.answer_tokens), skipped=cache.seen)
        trials[request] = Trial(cache.nbytes, cache.tokens_read)
        request.add(greedy(own_logits))
        read_answer(request)
    for request, *_ in run(model, list(trials), model):
        read_answer(request)
        trials[request].note_sizes(request.cache, is_first_step=request.cache.seen == request.cache.prompt_length + 1)
    return list(trials.values())
