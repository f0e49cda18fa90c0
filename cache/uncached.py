"""The simplest cache is none at all: the tokens of one call attend to each other. Training runs this way."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from minigpt.cache.interface import AttentionCache, CachedModel, Expand, Rope, Update, check_context, check_ids
from minigpt.kernels import landmark
from minigpt.kernels.backends import note_pytorch_only
from minigpt.kernels.inputs import KV, Visible


class NoCache:
    def begin(self, model: CachedModel, ids: Tensor) -> tuple[Tensor, Sequence[AttentionCache]]:
        config = model.config
        check_ids(ids, config.vocab_size)
        if config.position == "learned":  # rotary positions have no table to run out of
            check_context(ids.size(1), config.max_seq_len)
        positions = torch.arange(ids.size(1), device=ids.device)[None]
        if config.landmark_block:
            return positions, [UncachedLandmarkLayer(config.landmark_block)] * config.n_layers
        return positions, [UncachedLayer(layer.window) for layer in config.layers]

    def end(self) -> None:
        """Nothing is kept."""


@dataclass(frozen=True)
class UncachedLayer:
    window: int | None
    decoding = False

    def attend(self, query: Tensor, kv: KV, rope: Rope, scale: float, expand: Expand | None = None) -> Tensor:
        kv = expand(kv) if expand else kv
        return rope.kernels.attend(rope.queries(query), rope.keys(kv), scale, Visible(window=self.window))

    def recur(self, update: Update, inputs: Tensor) -> Tensor:
        return update(inputs, {})[0]


@dataclass(frozen=True)
class UncachedLandmarkLayer:
    block: int
    decoding = False

    def attend(self, query: Tensor, kv: KV, rope: Rope, scale: float, expand: Expand | None = None) -> Tensor:
        note_pytorch_only(rope.kernels, "the landmark softmax")
        kv = expand(kv) if expand else kv
        return landmark.attend(rope.queries(query), rope.keys(kv), scale, self.block)
