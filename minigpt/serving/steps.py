"""What is reported about each generated token: its logits, its time, the cache's size, and whether it is the last."""

import time
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from minigpt.cache.cache import Cache
from minigpt.cache.sizes import MeasuredPlain
from minigpt.serving.stopping import Stop
from minigpt.serving.transcript import Transcript


@dataclass(frozen=True)
class GenerationStep:
    """A new token, and the cache's state after the forward pass that produced it.

    `values_per_token` counts a local layer, although that soon drops the token. `tokens_stored` and `tokens_read` are
    means over the heads of the layers that store or read tokens, and count landmarks as tokens.
    """

    token: int
    position: int
    logits: Tensor  # (vocab_size,)
    seconds: float  # of the forward pass and sampling; for the first token, that pass is the prefill
    cache_bytes: int
    values_per_token: int
    tokens_stored: float
    tokens_read: float
    entries_read: float
    stop: Stop | None  # why this token is the last, if it is
    text: str = ""  # the characters that this token completes; none, if the model has no tokenizer
    passes: int = 0  # forward passes of the model since the prompt
    was_drafted: bool = False  # True for a drafter's guess that the model accepted
    rejected: tuple[int, ...] = ()  # the guesses that were thrown away in favour of this token

    def figures(self) -> dict[str, Any]:
        """What `--json` reports of a step."""
        left_out = ("logits", "seconds", "stop", "text", "passes", "was_drafted", "rejected")
        return {name: value for name, value in vars(self).items() if name not in left_out}


class StepMeter:
    """Describes each token as a `GenerationStep`. Its clock runs from its making, or from the last `restart`."""

    def __init__(self, cache: Cache | MeasuredPlain, transcript: Transcript | None) -> None:
        self.cache = cache
        self.transcript = transcript
        self.passes = -1  # the first is the prefill
        self.restart()

    def describe(
        self, token: int, logits: Tensor, stop: Stop | None, is_new_pass: bool = True, **of_draft: Any
    ) -> GenerationStep:
        seconds = time.perf_counter() - self.started
        self.passes += is_new_pass
        text = self.transcript.add(token, seconds, stop) if self.transcript else ""
        sizes = self.cache.sizes()
        return GenerationStep(token, self.cache.seen, logits, seconds, *sizes, stop, text, self.passes, **of_draft)

    def restart(self) -> None:
        self.started = time.perf_counter()
