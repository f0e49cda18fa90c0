"""A cache that evicts nothing and saves nothing. It gives each policy's slow form the whole history to mask."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from minigpt.attention.rope import frequencies
from minigpt.cache.access import Write
from minigpt.cache.cache import Cache
from minigpt.cache.codecs import centred, kivi
from minigpt.cache.history import History, Recording
from minigpt.cache.interface import AttentionCache, CachedModel, Expand, Rope, Update
from minigpt.cache.policy import Policy
from minigpt.kernels.inputs import KV

CPU = torch.device("cpu")


class SlowCache:
    """Stands in for `like` in a forward pass on one sequence, with the same settings and none of its code."""

    def __init__(self, like: Cache) -> None:
        self.like = like
        self.seen = 0
        self.prompt_length = like.prompt_length
        self.decoding = False
        self.recordings: dict[int, Recording] = {}  # of the call in progress, by layer
        self.shared: dict[Any, Any] = {}
        self.afterwards: dict[Any, Any] = {}
        self.ids: list[int] = []
        self.is_copy = False
        self.layers = [SlowLayer(self, index, policy) for index, policy in enumerate(like.policies)]

    def begin(self, model: CachedModel, ids: Tensor) -> tuple[Tensor, Sequence[AttentionCache]]:
        start = self.seen
        self.model = model
        self.ids = ids[0].tolist()
        self.decoding = 0 < self.prompt_length <= start and not self.is_copy
        self.seen += ids.size(1)
        self.prompt_length = self.prompt_length or self.seen
        positions = torch.arange(start, self.seen, device=ids.device)[None]
        if model.config.position == "learned":  # only a copy can run past their table
            positions = positions.clamp(max=model.config.max_seq_len - 1)
        return positions, self.layers

    def commit(self) -> None:
        for function in self.afterwards.values():
            function(self._continue_a_copy)
        for layer in self.layers:
            for write in self.recordings.get(layer.layer.owner, Recording()).writes:
                layer.follow(write)
        self.shared = {}
        self.afterwards = {}

    def _continue_a_copy(self, ids: list[int]) -> list[Any]:
        """Feed `ids`, as a prompt is fed, to a copy that evicts no more. Gives each attention layer's history."""
        twin = SlowCache(self.like)
        twin.seen = self.seen
        twin.is_copy = True
        for ours, theirs in zip(self.layers, twin.layers, strict=True):
            theirs.policy = Policy()
            theirs.exact = list(ours.exact)
            theirs.given = list(ours.given)
            theirs.rounded = list(ours.rounded)
            theirs.sample = ours.sample
            theirs.inputs = list(ours.inputs)
            theirs.state = copy.copy(ours.state)
        self.model(torch.tensor([ids], device=self.model.device), twin, last_only=True)
        return [layer.history for layer in twin.layers]


class SlowLayer:
    def __init__(self, cache: SlowCache, index: int, policy: Policy) -> None:
        self.cache = cache
        self.index = index
        self.layer = cache.like.config.layer(index)
        self.history: History | None = None  # of the latest call
        self.error = 0.0  # of the fast run's output in that call, as a multiple of what rounding explains
        self.inputs: list[Tensor] = []  # of a recurrent layer, one for each call
        self.survivors_before_call: Tensor | None = None
        self.policy = policy
        self.new = KV(torch.empty(0))  # the latest call's keys and values, for the layers that read them
        self.exact: list[KV] = []  # each call's keys and values
        self.given: list[KV] = []  # the same as the codec gets them, with the fast run's last digits
        self.rounded: list[KV] = []  # and as it gives them back, if it rounds each token on its own
        self.sample: KV | None = None  # `given`, as it was when the default codec learned its means
        self.state: dict[str, Any] = {}

    @property
    def decoding(self) -> bool:
        return self.cache.decoding

    def recur(self, update: Update, inputs: Tensor) -> Tensor:
        """No state is carried over: the whole text runs again."""
        recording = self.cache.recordings.get(self.index, Recording())
        self.inputs.append(inputs if recording.inputs is None else recording.inputs)
        out, _ = update(torch.cat(self.inputs, dim=1), {})
        out = out[:, -inputs.size(1) :]
        if recording.output is not None:  # the state has 32 bits, so only the output is rounded
            noise = torch.finfo(out.dtype).eps * out.float().norm(dim=2)
            self.error = _largest_ratio((recording.output - out).float().norm(dim=2), noise)
        return out

    def attend(self, query: Tensor, new: KV | None, rope: Rope, scale: float, expand: Expand | None = None) -> Tensor:
        recording = self.cache.recordings.get(self.index, Recording())
        if recording.inputs is not None:  # so that no rounding error of an earlier layer is in the comparison
            query, new = recording.inputs
        kv = self.new = self.cache.layers[self.layer.owner].new if new is None else new
        if self.layer.reads_from is not None:  # a reader sees what its owner saw
            self.state["survivors"] = self.cache.layers[self.layer.reads_from].survivors_before_call
        self.survivors_before_call = self.state.get("survivors")
        if self.policy.stores_rotated_keys:
            stored = self._remember(rope.keys(kv), recording)
        else:
            stored = self._remember(kv, recording)
            stored = rope.at(torch.arange(stored.key.size(2), device=query.device)[None]).keys(stored)
        unexpanded = stored
        stored = expand(stored) if expand else stored

        def for_each_head(x: Tensor) -> Tensor:
            return x[0].cpu().double().repeat_interleave(query.size(1) // x.size(1), dim=0)

        def keys_of(fields: KV) -> Tensor:
            return torch.cat([for_each_head(x) for x in (fields.key, fields.rope_key) if x is not None], dim=2)

        config = self.cache.like.config
        self.history = History(
            config=config,
            layer=self.index,
            queries=for_each_head(rope.queries(query)),
            ids=self.cache.ids,
            keys=keys_of(stored),
            values=for_each_head(stored.values),
            stored_keys=keys_of(unexpanded),
            kv_heads=stored.key.size(1),
            stored_heads=unexpanded.key.size(1),
            sets=min(field.size(1) for field in kv.fields),
            scale=scale,
            frequencies=frequencies(self.layer.rope, CPU),
            prompt_length=self.cache.prompt_length,
            decoding=self.decoding,
            state=self.state,
            shared=self.cache.shared,
            afterwards=self.cache.afterwards,
            recording=recording,
        )
        weights = self.policy.slow_weights(self.history)  # (H, T, S)
        out = (weights @ self.history.values)[None].to(query.dtype).to(query.device)
        if recording.earlier_outputs is not None:
            out[:, :, :-1] = recording.earlier_outputs
        if recording.output is not None:
            self.error = _attention_error(recording.output - out, weights, self.history)
        return out

    def follow(self, write: Write) -> None:
        """Do to the history what the policy has asked of the store."""
        codec = self.cache.like.store_choice.codec
        self.exact = [_written(_join(self.exact), write)]
        if codec is not None and self.given:
            given = _written(_join(self.given), write, fills_groups=isinstance(codec, kivi.KiviCodec))
            self.given = [given]
            self.rounded = [given.map(lambda x: codec.slow_round(x).to(x.dtype))]

    def _remember(self, new: KV, recording: Recording) -> KV:
        """All tokens so far, as the store would give them back."""
        choice = self.cache.like.store_choice
        self.exact.append(new)
        exact = _join(self.exact)
        codec = choice.codec
        if codec is None or self.layer.owner not in self.cache.like.config.compressible_layers:
            return exact

        def as_in_the_fast_run(ours: Tensor, theirs: Tensor) -> Tensor:
            return theirs.where((ours - theirs).abs() <= recording.slack, ours)

        if recording.stored is not None:
            new = new.map(as_in_the_fast_run, recording.stored)
        self.given.append(new)
        self.rounded.append(new.map(lambda x: codec.slow_round(x).to(x.dtype)))
        rounded = _join(self.rounded)
        earlier = exact.key.size(2) - new.key.size(2)
        first_exact = max(0, earlier - choice.kv_tail)
        if isinstance(codec, kivi.KiviCodec):
            rounded = _join(self.given).map(codec.slow_round_keys)._replace(value=rounded.value)
            first_exact = min(first_exact, earlier - earlier % kivi.GROUP)
        if isinstance(codec, centred.CentredCodec):
            rounded = self._centred_and_rounded(codec)
            first_exact = first_exact if earlier >= centred.SAMPLE else 0
        return _join([rounded.slots(0, first_exact), exact.slots(first_exact, None)])

    def _centred_and_rounded(self, codec: centred.CentredCodec) -> KV:
        given = _join(self.given)
        if self.sample is None or self.sample.key.size(2) < centred.SAMPLE:
            self.sample = given
        rotated_field = given.key if given.rope_key is None else given.rope_key

        def rounded(x: Tensor, sample: Tensor) -> Tensor:
            is_rotated = x is rotated_field and self.policy.stores_rotated_keys
            rotation = frequencies(self.layer.rope, CPU) if is_rotated else torch.empty(0)
            return codec.slow_round_sequence(x, sample, rotation)

        return given.map(rounded, self.sample)


def _written(history: KV, write: Write, fills_groups: bool = False) -> KV:
    """The (1, G, positions, D) fields after a write. KIVI makes a written group's grids from its stored tokens."""
    history = history.map(Tensor.clone)
    complete = history.key.size(2) // kivi.GROUP * kivi.GROUP if fills_groups else 0
    for field, new in zip(history.fields, write.kv.fields, strict=True):
        for head in range(field.size(1)):
            own_set = head % write.positions.size(1)
            positions = write.positions[0, own_set]
            slots = write.is_changed[0, own_set].nonzero().flatten()
            for slot in slots[positions[slots] < complete].tolist():  # a stored token stands in for the evicted ones
                first = int(positions[slot]) // kivi.GROUP * kivi.GROUP
                field[0, head, first : first + kivi.GROUP] = new[0, head, slot]
            field[0, head, positions[slots]] = new[0, head, slots]
    return history


def _attention_error(error: Tensor, weights: Tensor, history: History) -> float:
    """The largest error of any head and query, as a multiple of what rounding q, k and v once would cause."""
    # Each term of q·k is off by its own size times eps, and independent errors add up as squares.
    logit_noise = (history.queries.square() @ history.keys.square().mT).sqrt() * history.scale  # (H, T, S)
    weight_noise = weights * (1 - weights) * logit_noise  # w(1 − w) is the softmax's slope
    value_norms = history.values.norm(dim=2, keepdim=True)  # (H, S, 1)
    noise = torch.finfo(error.dtype).eps * ((weights + weight_noise) @ value_norms)  # (H, T, 1)
    return _largest_ratio(error[0].cpu().double().norm(dim=2, keepdim=True), noise)


def _largest_ratio(error: Tensor, noise: Tensor) -> float:
    return (error / noise.clamp(min=1e-6)).nan_to_num(torch.inf).max().item()


def _join(parts: list[KV]) -> KV:
    return parts[0].map(lambda *fields: torch.cat(fields, dim=2), *parts[1:])
