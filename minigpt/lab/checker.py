"""`--check`: compare each step's logits with a slow pass, which runs on the reference backend.

An exact cache must match the uncached pass. A lossy one must match its own slow form. How far it is from the full
cache is its *drift*, which is the method's price and not a bug.

In 16 bits, the rounding of all layers together moves the logits as far as a bug in one layer does. So there each
layer of the slow pass is also given the fast run's own inputs to it, and must give the same output.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minigpt.cache.cache import CHUNK_SIZE, Cache
from minigpt.cache.history import Recording
from minigpt.cache.interface import CachedModel, Expand, Rope
from minigpt.cache.observers import by_position, kept_mask
from minigpt.cache.plain import PlainCache, PlainLayerCache
from minigpt.cache.step import Step
from minigpt.check import TOLERANCE, on_reference_kernels, tolerance, uncached_logits
from minigpt.kernels.inputs import KV
from minigpt.lab.slow_cache import SlowCache
from minigpt.model import Model
from minigpt.serving.generation import prefill
from minigpt.serving.steps import GenerationStep

LAYER_TOLERANCE = 8  # times the error that rounding a layer's inputs would cause; sound runs come to about 1

Recordings = dict[int, dict[int, Recording]]  # by the end of their call, and then by layer


class LayerError(NamedTuple):
    multiple: float  # of the error that rounding explains
    layer: int


class Drift:
    """Runs the full cache on the same tokens, for as long as they fit its context."""

    def __init__(self, model: Model, prompt: Sequence[int]) -> None:
        self.model = model
        self.full = model.new_cache()
        self.not_yet_fed = list(prompt)
        self.logits: Tensor | None = None  # the full cache's, for the latest step

    def __call__(self, step: GenerationStep) -> float | None:
        if step.position > self.model.config.max_seq_len:
            self.logits = None
            return None
        self.logits = prefill(self.model, self.not_yet_fed, self.full)
        self.not_yet_fed = [step.token]
        return (step.logits - self.logits).abs().max().item()


class Checker:
    """Make it before generating, and call it on each step."""

    def __init__(self, model: Model, prompt: Sequence[int], cache: Cache | PlainCache) -> None:
        self.model = model
        self.ids = list(prompt)
        self.tolerance = TOLERANCE[model.dtype]
        self.drift = Drift(model, prompt)
        self.policies = cache.policies if isinstance(cache, Cache) else []
        self.checks_the_choice = all(policy.has_slow_form for policy in self.policies)
        self.has_chosen = False  # whether a policy with no slow form has evicted or skipped any token
        self.recordings: Recordings = cache.recordings if isinstance(cache, RecordedPlainCache) else {}
        self.checks_layers = model.dtype.itemsize == 2
        self.worst_layer: LayerError | None = None

        self.slow: SlowCache | None = None
        self.reference = "an uncached pass in plain PyTorch"
        is_exact = all(policy.is_exact for policy in self.policies)
        self.is_lossy = isinstance(cache, Cache) and bool(cache.store_choice.codec or not is_exact)
        if self.is_lossy:
            self.reference = "the method's slow reference" if self.checks_the_choice else "a replay of its choices"
        elif self.checks_layers:
            self.reference = "a slow pass in plain PyTorch"
        if self.is_lossy or self.checks_layers:
            self.slow = SlowCache(cache if isinstance(cache, Cache) else model.new_cache())
            self.slow.prompt_length = len(prompt)
            if isinstance(cache, Cache):
                cache.observers.append(self._record)

    def continue_with(self, ids: Sequence[int], reused: int) -> None:
        """A new turn of a chat, of whose `ids` the cache holds the first `reused`."""
        self.ids = list(ids)
        self.drift = Drift(self.model, ids)
        if self.slow is not None and reused < self.slow.seen:  # a slow cache can't rewind, so both start again
            self.slow = SlowCache(self.slow.like)
            self.slow.prompt_length = len(ids)

    @torch.no_grad()
    def __call__(self, step: GenerationStep) -> dict[str, float | None]:
        self.tolerance = max(self.tolerance, tolerance(step.logits))
        if self.slow is None:
            expected = uncached_logits(self.model, self.ids)
        else:
            expected = self._slow_logits(self.slow, step.position)
        self.ids.append(step.token)

        difference = (step.logits - expected).abs().max().item()
        return {"max_diff": difference, "drift": self.drift(step)} if self.is_lossy else {"max_diff": difference}

    def _slow_logits(self, slow: SlowCache, position: int) -> Tensor:
        ids = torch.tensor([self.ids], device=self.model.device)
        with on_reference_kernels(self.model):
            for stop in sorted({*self.recordings, position}):  # the same calls as the fast run made
                slow.recordings = self.recordings.pop(stop, {})
                logits = self.model(ids[:, slow.seen : stop], slow, last_only=True)
                self._compare_layers(slow)
        return logits[0, -1]

    def _compare_layers(self, slow: SlowCache) -> None:
        for index, recording in slow.recordings.items():
            if recording.output is not None:
                error = LayerError(slow.layers[index].error, index)
                if self.worst_layer is None or error.multiple > self.worst_layer.multiple:
                    self.worst_layer = error

    def _record(self, step: Step, survivors: Tensor | None) -> None:
        assert self.slow is not None
        output = step.notes.get("output")
        picks = {name: note for name, note in step.notes.items() if note is not output}
        if survivors is not None:
            picks["kept"] = step.positions[0].where(kept_mask(step, survivors), -1)
        recording = Recording(picks, slack=self.tolerance, writes=step.store.writes)
        if self.checks_layers and output is not None:  # it is None if a fused kernel stood in for `attend`
            recording.inputs = (step.unrotated_query, step.unrotated_kv)
            recording.output = output
        if self.slow.like.store_choice.codec:
            recording.stored = step.new.map(Tensor.clone)
        if not self.policies[step.layer].has_slow_form:
            self.has_chosen |= survivors is not None or step.read_mask is not None
            if survivors is not None:
                recording.kept = by_position(kept_mask(step, survivors), step)
            if step.read_mask is not None and output is not None:
                recording.read = by_position(step.read_mask[0], step)
                recording.earlier_outputs = output[:, :, :-1]  # a read mask describes only the last query
        of_call = self.recordings.setdefault(step.call.stop, {})
        of_call[step.layer] = recording
        if self.checks_layers:
            for index, (inputs, output) in step.call.recurrences.items():
                of_call[index] = Recording(inputs=inputs, output=output)


class RecordedPlainCache(PlainCache):
    """The plain cache has no observers, so for a check in 16 bits this notes what passes through its layers."""

    def __init__(self) -> None:
        super().__init__()
        self.recordings: Recordings = {}

    def begin(self, model: CachedModel, ids: Tensor) -> tuple[Tensor, list[Any]]:
        positions, layers = super().begin(model, ids)
        return positions, [_RecordedLayer(self, index, layer) for index, layer in enumerate(layers)]


@dataclass
class _RecordedLayer:
    cache: RecordedPlainCache
    index: int
    layer: PlainLayerCache

    @property
    def decoding(self) -> bool:
        return self.layer.decoding

    def attend(self, query: Tensor, new: KV | None, rope: Rope, scale: float, expand: Expand | None = None) -> Tensor:
        output = self.layer.attend(query, new, rope, scale, expand)
        for start in range(0, query.size(2), CHUNK_SIZE):  # the slow pass holds all of a call's weights at once
            stop = min(start + CHUNK_SIZE, query.size(2))
            inputs = (query[:, :, start:stop], None if new is None else new.slots(start, stop))
            recording = Recording(inputs=inputs, output=output[:, :, start:stop])
            self.cache.recordings.setdefault(self.cache.seen + stop, {})[self.index] = recording
        return output
