"""The one generation loop, under `generate`, `generate_batch`, a conversation, speculation and the engine."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from minigpt.cache.passes import Forward, advance
from minigpt.model import Model
from minigpt.serving.request import Request
from minigpt.serving.speculation import speculate

Work = Sequence[tuple[Request, int]]  # who takes part in a step, and with how many tokens


class Sampled(NamedTuple):
    request: Request
    token: int
    logits: Tensor  # (vocab_size,)
    of_draft: dict[str, Any]  # whether it was a guess, and which guesses were rejected in its favour


def run(model: Model, requests: Sequence[Request], forward: Forward) -> Iterator[Sampled]:
    """Run these requests together, until each has stopped."""
    while not all(request.stop for request in requests):
        work = [(request, request.next_span()) for request in requests if not request.stop]
        yield from step(model, work, forward)


def step(model: Model, work: Work, forward: Forward) -> Iterator[Sampled]:
    """Compute the next few tokens of each request. One that has none left to compute then samples a new one."""
    first, _ = work[0]
    if first.drafter and first.is_past_prompt:  # a request with a drafter runs alone
        for token, logits, of_draft in speculate(model, first, first.drafter, forward):
            first.add(token)
            yield Sampled(first, token, logits, of_draft)
            if first.stop:
                break
        return

    for part in _passes(model, work):
        spans = [(each.cache, each.tokens[each.computed : each.computed + count]) for each, count in part]
        for (request, _), logits in zip(part, advance(model, spans, forward), strict=True):
            if request.computed == len(request.tokens):
                token = request.sampler(logits, request.tokens)
                request.add(token)
                yield Sampled(request, token, logits, {})


def _passes(model: Model, work: Work) -> list[Work]:
    """MLA decodes in its absorbed form and prefills in its expanded one, and one pass can take only one form.

    An attention of the user's own may do the same.
    """
    if model.config.attention in ("mha", "gqa", "mqa") or len(work) == 1:
        return [work]
    decoding = [each for each in work if each[0].is_past_prompt]
    prefilling = [each for each in work if not each[0].is_past_prompt]
    return [part for part in (decoding, prefilling) if part]
