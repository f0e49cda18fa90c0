"""The parts of a training step: its batches, the backward pass and the update. The loop itself is in train.py.

With accumulation, every scored token of a step counts equally. Under --compile the forward pass is one graph, unless
the model has experts or landmarks, whose shapes are computed from tensors. Without dropout, its losses match the plain
ones to rounding.
"""

import itertools
import math
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minigpt.config import Config
from minigpt.data.corpus import IGNORED, Batch, Corpus
from minigpt.errors import RunError, require, require_memory
from minigpt.model import Model, count_parameters
from minigpt.system.machine import DTYPES, synchronize
from minigpt.training.balancing import Balancing
from minigpt.training.distributed import Distributed
from minigpt.training.optim import Optimiser
from minigpt.training.recipe import Recipe

ESTIMATE_BATCHES = 8  # validation batches for an estimate during a run; the final loss uses the whole split
# A run that passes either limit has diverged. For scale, a uniform guess among a million tokens has a loss of 14.
LARGEST_LOSS = 100.0
LARGEST_WEIGHT = 1e4


@dataclass(frozen=True)
class TrainStep:
    """The record of one finished step."""

    step: int  # the number of steps finished, including this one
    loss: float
    tokens_per_second: float
    val_loss: float | None  # estimated once every `eval_every` steps, and None otherwise


class Trainer:
    def __init__(
        self,
        model: Model,
        corpus: Corpus,
        recipe: Recipe,
        distributed: Distributed | None = None,
        compile: bool = False,
    ) -> None:
        self.model = model
        self.corpus = corpus
        self.recipe = recipe
        self.distributed = distributed or Distributed()
        # Only training calls the wrappers. They share the model's weights, so a checkpoint has no trace of them.
        self.wrapped_model = self.distributed.wrap(_compiled(model) if compile else model)
        self.seq_len = recipe.tokens_per_sequence(model.config.max_seq_len)
        self.autocast_dtype = _autocast_dtype(recipe, model.device)
        self.optimiser = Optimiser(model, recipe, scale_loss=self.autocast_dtype == torch.float16)
        self.balancing = Balancing(model)

        self.step = 0  # steps finished
        self.seconds = 0.0  # time spent in those steps
        self._step_started = 0.0
        self._step_loss = torch.zeros((), device=model.device)
        self._step_tokens = 0
        self._loss_divisor = 1.0  # for the batch that was yielded last

    def batches(self, step: int) -> Iterator[Batch]:
        """Begin a step, and yield this process's share of each of its batches, on the model's device."""
        self._step_started = time.perf_counter()
        self._step_loss.zero_()
        self.model.train()
        self.model.zero_grad()

        # Batches and dropout depend only on the seed and the step, so a checkpoint needs no random state.
        rng = np.random.default_rng([self.recipe.seed, step])
        n_batches = self.recipe.accumulation
        inputs, targets = self.corpus.batch(rng, n_batches * self.recipe.batch_size, self.seq_len)
        if self.model.config.dropout:
            torch.manual_seed(int(rng.integers(2**62)) + self.distributed.rank)

        self._step_tokens = inputs.numel()
        scored_per_process = _count_scored(targets) / self.distributed.world_size

        inputs = self.distributed.shard(inputs)
        targets = self.distributed.shard(targets)
        *earlier, last = zip(inputs.chunk(n_batches), targets.chunk(n_batches), strict=True)
        # DDP needs to average the gradients only once, in the last backward pass of the step.
        model = self.wrapped_model
        with self.balancing.listening():
            with model.no_sync() if isinstance(model, nn.parallel.DistributedDataParallel) else nullcontext():
                for batch in earlier:
                    yield self._begin_batch(batch, scored_per_process)
            yield self._begin_batch(last, scored_per_process)

    def _begin_batch(self, batch: Batch, scored_per_process: float) -> Batch:
        # A batch's loss is a mean over its own scored tokens, and conversations differ in how many they have. Weighting
        # each batch by its share makes every scored token of the step count equally. For plain text, the divisor is
        # simply the number of batches.
        inputs, targets = batch
        self._loss_divisor = scored_per_process / _count_scored(targets)
        return inputs.to(self.model.device), targets.to(self.model.device)

    def autocast(self) -> torch.autocast:
        """The context in which a forward pass runs in the recipe's precision."""
        is_narrow = self.autocast_dtype is not None
        # Inside another autocast, even a disabled one, cached casts would outlive the updates of their weights.
        return torch.autocast(self.model.device.type, self.autocast_dtype, enabled=is_narrow, cache_enabled=False)

    def backward(self, loss: Tensor) -> None:
        """Add one batch's gradients to those of the step."""
        objective = self.balancing.added_to(loss)  # without experts, this is the loss itself
        objective = objective / self._loss_divisor  # so that the gradients add up to the mean over the step's tokens
        self.optimiser.scaler.scale(objective).backward()
        self._step_loss += loss.detach() / self._loss_divisor

    def update(self) -> TrainStep:
        """End the step: update the weights from their gradients, and return the step's record."""
        loss = self.distributed.sum(self._step_loss.item() / self.distributed.world_size)
        _check_below(LARGEST_LOSS, "loss", loss, self.step + 1)
        self.optimiser.step(self.step)

        synchronize(self.model.device)
        seconds = time.perf_counter() - self._step_started
        self.step += 1
        self.seconds += seconds

        val_loss = None
        if self.step % self.recipe.eval_every == 0:
            val_loss = self.validation_loss(ESTIMATE_BATCHES)
        return TrainStep(self.step, loss, self._step_tokens / seconds, val_loss)

    @torch.no_grad()
    def validation_loss(self, max_batches: int | None = None) -> float:
        """The mean cross-entropy per token, in nats, over the validation split or `max_batches` batches of it."""
        self.model.eval()
        device = self.model.device
        distributed = self.distributed
        batch_size = self.recipe.batch_size // distributed.world_size
        batches = self.corpus.validation_batches(batch_size, self.seq_len, max_batches)

        total_loss = 0.0
        total_tokens = 0
        for inputs, targets in itertools.islice(batches, distributed.rank, None, distributed.world_size):
            with self.autocast():
                logits = self.model(inputs.to(device))
            loss = F.cross_entropy(logits.float().flatten(0, 1), targets.to(device).flatten())
            tokens = _count_scored(targets)
            total_loss += loss.item() * tokens
            total_tokens += tokens

        mean_loss = distributed.sum(total_loss) / distributed.sum(total_tokens)
        _check_below(LARGEST_LOSS, "validation loss", mean_loss, self.step)
        return mean_loss

    def restore(self, optimiser_state: dict[str, Tensor], step: int, seconds: float) -> None:
        """Continue from a checkpoint."""
        self.optimiser.load_state(optimiser_state)
        self.step = step
        self.seconds = seconds

    def unwrap_model(self) -> None:
        """Drop the DDP wrapper, which would keep the process group's threads alive after the run."""
        self.wrapped_model = self.model

    def check_not_diverged(self) -> None:
        # The loss alone is not enough. A norm layer that overflows outputs zeros, which score like a uniform guess.
        largest = torch.stack([weight.detach().abs().max() for weight in self.model.parameters()]).max()
        _check_below(LARGEST_WEIGHT, "largest weight", largest.item(), self.step)
        self.validation_loss(max_batches=1)


def _compiled(model: Model) -> nn.Module:
    compilers = (os.environ.get("CXX", "g++"), "clang++", "cl")
    require(
        model.device.type != "cpu" or any(map(shutil.which, compilers)),
        "On a CPU, --compile needs a C++ compiler; install g++, or leave the flag out.",
    )
    return cast(nn.Module, torch.compile(model))


def _count_scored(targets: Tensor) -> int:
    """The number of targets that count towards the loss."""
    return int((targets != IGNORED).sum())


def _autocast_dtype(recipe: Recipe, device: torch.device) -> torch.dtype | None:
    """The 16-bit dtype of the forward pass, or None if it runs in float32."""
    if recipe.precision == "float32":
        return None
    if recipe.precision != "auto":
        return DTYPES[recipe.precision]
    if device.type != "cuda":
        return None
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def _check_below(limit: float, name: str, value: float, step: int) -> None:
    if math.isnan(value) or value >= limit:
        raise RunError(f"Training diverged at step {step}: the {name} is {value:.4g}. Lower --learning-rate.")


def require_trainable(config: Config, recipe: Recipe, device: torch.device, world_size: int = 1) -> None:
    """Refuse a run that does not fit the model's context, the number of processes or the memory."""
    seq_len = recipe.tokens_per_sequence(config.max_seq_len)
    require(
        seq_len <= config.max_seq_len,
        f"seq_len is {seq_len}, but the model's context is {config.max_seq_len} tokens; lower --seq-len, or raise a "
        "new model's --max-seq-len.",
    )
    require(
        recipe.batch_size % world_size == 0,
        f"{world_size} processes can't share a batch of {recipe.batch_size} evenly; change --batch-size.",
    )

    # Each parameter needs four float32 numbers: its weight, its gradient and AdamW's two moments.
    state_bytes = 16 * count_parameters(config)
    activations_per_layer = 12 * config.d_model + 4 * config.d_ff * (config.experts_per_token or 1)
    bytes_per_token = 4 * (config.n_layers * activations_per_layer + 3 * config.vocab_size)
    if config.landmark_block:  # landmark attention has no fused kernel, so it stores its attention weights
        bytes_per_token += 24 * config.n_layers * config.n_heads * seq_len
    bytes_per_token += 24 * recipe.accumulation  # the token ids of all the step's batches are drawn at once
    tokens = recipe.batch_size // world_size * seq_len
    needed = state_bytes + tokens * bytes_per_token
    require_memory(needed, "Training", "Lower --batch-size, --seq-len or the model's size.", device)
