"""A training run: it starts or resumes in a folder, saves checkpoints as it trains, and stops cleanly.

A run that stopped before its first checkpoint starts again when it is resumed. A run does not remember --compile or
--tensorboard. No TensorBoard event file is ever deleted; TensorBoard hides the steps that are logged again.
"""

import logging
import math
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minigpt.config import Backend, Config, Shape
from minigpt.data.corpus import Batch
from minigpt.errors import RunError, require, require_integer
from minigpt.kernels.backends import require_backend
from minigpt.system.files import SETTINGS, holds_a_run
from minigpt.system.machine import DTYPES
from minigpt.training.distributed import process_group
from minigpt.training.folder import Description, RunFolder
from minigpt.training.ownership import own_files
from minigpt.training.recipe import Recipe
from minigpt.training.start import (
    new_model_and_corpus,
    require_same_settings,
    saved_model_and_corpus,
    with_whole_conversations,
    without_own_files,
)
from minigpt.training.trainer import Trainer, TrainStep, require_trainable

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Result:
    out: str
    steps: int
    parameters: int
    val_loss: float  # nats per token, over the whole validation split
    val_bits_per_byte: float
    train_seconds: float  # not counting validation and saving


class Run:
    """Made by `open_run`. Write your own loop, as train.py does, or iterate over `steps()`. Then call `finish()`."""

    def __init__(self, trainer: Trainer, folder: RunFolder, resumes_automatically: bool, board: Any = None) -> None:
        self.trainer = trainer
        self.folder = folder
        self.resumes_automatically = resumes_automatically
        self.saved_step = trainer.step
        self.board = board  # TensorBoard's SummaryWriter, or None

    def steps(self, stop_after: int | None = None) -> Iterator[TrainStep]:
        """Train with the same loop as train.py, and yield the record of each step."""
        for step in self.remaining_steps(stop_after):
            for inputs, targets in self.batches(step):
                with self.autocast():
                    logits = self.model(inputs)  # (B, T, vocab_size)
                loss = F.cross_entropy(logits.float().flatten(0, 1), targets.flatten())
                self.backward(loss)
            yield self.update()

    def remaining_steps(self, stop_after: int | None = None) -> Iterator[int]:
        """Yield the number of each step still to train, or of the next `stop_after` steps. Then save a checkpoint.

        Steps count from 0. After Ctrl-C or SIGTERM, the current step finishes, the run saves, and RunError is raised.
        """
        require_integer("stop_after", stop_after)
        trainer = self.trainer
        is_interrupted = False
        with _stop_requests() as stop_requested:
            for step in range(trainer.step, trainer.recipe.steps)[:stop_after]:
                yield step
                # If one process received the signal, all of them must stop at the same step.
                is_interrupted = trainer.distributed.sum(stop_requested.is_set()) > 0
                if is_interrupted:
                    break
            with self._errors_name_the_checkpoint():
                self.save()

        if is_interrupted and trainer.step < trainer.recipe.steps:
            command = "the same command" if self.resumes_automatically else "the same command with --resume"
            raise RunError(
                f"Interrupted at step {trainer.step} and saved to {self.folder.path}. Run {command} to continue."
            )

    @property
    def model(self) -> nn.Module:
        """The model to call in the loop. It is wrapped by torch.compile and DistributedDataParallel, if in use."""
        return self.trainer.wrapped_model

    def batches(self, step: int) -> Iterator[Batch]:
        """Clear the gradients, and yield the inputs and targets of each batch of the step."""
        return self.trainer.batches(step)

    def autocast(self) -> torch.autocast:
        """The context in which a forward pass runs in the recipe's precision."""
        return self.trainer.autocast()

    def backward(self, loss: Tensor) -> None:
        """Add one batch's gradients to those of the step."""
        self.trainer.backward(loss)

    def update(self) -> TrainStep:
        """Update the weights, log the step, and save a checkpoint if one is due."""
        with self._errors_name_the_checkpoint():
            record = self.trainer.update()
            if self.trainer.distributed.is_main:
                self._log(record)
            if record.step % self.trainer.recipe.save_every == 0:
                self.save()
        return record

    def save(self) -> None:
        trainer = self.trainer
        if trainer.step == self.saved_step:
            return
        trainer.check_not_diverged()  # diverged weights must never replace a good checkpoint
        if trainer.distributed.is_main:
            self.folder.save(trainer.model, trainer.optimiser.state(), trainer.step, trainer.seconds)
        self.saved_step = trainer.step

    def finish(self) -> Result:
        """Measure the loss over the whole validation split."""
        trainer = self.trainer
        loss = trainer.validation_loss()
        total_bits = loss / math.log(2) * len(trainer.corpus.validation)
        return Result(
            out=str(self.folder.path),
            steps=trainer.step,
            parameters=trainer.model.n_parameters,
            val_loss=loss,
            val_bits_per_byte=total_bits / trainer.corpus.validation_bytes,
            train_seconds=trainer.seconds,
        )

    def _log(self, record: TrainStep) -> None:
        metrics = {name: value for name, value in asdict(record).items() if value is not None}
        self.folder.log(metrics)
        if self.board:
            for name in metrics.keys() - {"step"}:
                self.board.add_scalar(name, metrics[name], record.step)

    @contextmanager
    def _errors_name_the_checkpoint(self) -> Iterator[None]:
        try:
            yield
        except RunError as error:
            if self.folder.holds_old_run:
                raise RunError(f"{error} The model that was in {self.folder.path} is kept.") from None
            if not self.saved_step:
                raise
            raise RunError(f"{error} The checkpoint of step {self.saved_step} is kept in {self.folder.path}.") from None


@contextmanager
def open_run(
    out: str | Path,
    shape: Shape,
    recipe: Recipe,
    *,
    resume: bool | None = False,
    overwrite: bool = False,
    device: str = "auto",
    backend: Backend = "sdpa",
    compile: bool = False,
    tensorboard: bool = False,
) -> Iterator[Run]:
    """Start or resume a run in the folder `out`. With `resume=None`, resume if the folder holds a run.

    No file of an existing run is changed until every check has passed. With `overwrite`, the old model stays until the
    new run saves its first checkpoint.
    """
    folder = RunFolder(Path(out).expanduser())
    resumes_automatically = resume is None
    _check_request(folder, recipe, bool(resume), overwrite)
    if tensorboard:
        require(find_spec("tensorboard"), "--tensorboard needs the tensorboard package; run: pip install tensorboard")

    with process_group(device) as (distributed, own_device), ExitStack() as cleanup:
        require_backend(backend, own_device, DTYPES.get(recipe.precision, torch.float32))
        if not recipe.init:  # refuse a model that is far too large before spending time on the text
            require_trainable(Config(**asdict(shape), vocab_size=1), recipe, own_device, distributed.world_size)
        if distributed.is_main:
            cleanup.enter_context(folder.locked())
        distributed.sum(0)  # the others wait here while the main process finishes any save that was killed

        if resume is None:
            resume = not overwrite and SETTINGS in own_files(folder.path)
        step, seconds = _starting_point(folder, shape, recipe, resume, overwrite)
        data_recipe = without_own_files(recipe, folder.path)
        if step == 0:
            model, corpus = new_model_and_corpus(shape, data_recipe)
            recipe = with_whole_conversations(recipe, corpus, model.config.max_seq_len)
        else:
            model, corpus = saved_model_and_corpus(folder.path, data_recipe)
        require_trainable(model.config, recipe, own_device, distributed.world_size)
        corpus.require_length(recipe.tokens_per_sequence(model.config.max_seq_len))
        optimiser_state = folder.optimiser_state(model, recipe) if step else None
        # The data's paths may differ between machines, so its fingerprint is compared instead.
        distributed.require_agreement((step, corpus.fingerprint, model.config, replace(recipe, data=(), val_data=())))

        model = model.to(own_device).use_backend(backend)
        trainer = Trainer(model, corpus, recipe, distributed, compile)
        cleanup.callback(trainer.unwrap_model)
        if optimiser_state:
            trainer.restore(optimiser_state, step, seconds)

        if distributed.is_main:
            description = Description(model.config, corpus.tokenizer, shape, recipe, corpus.fingerprint)
            if step == 0:
                folder.start(description)
            else:
                folder.resume(description, step)
        board = cleanup.enter_context(_summary_writer(folder, step)) if tensorboard and distributed.is_main else None
        yield Run(trainer, folder, resumes_automatically, board)


def _summary_writer(folder: RunFolder, step: int) -> Any:
    from torch.utils.tensorboard import SummaryWriter

    # TensorBoard then hides what an earlier run logged for the steps that this one repeats.
    return SummaryWriter(folder.path / "tensorboard", purge_step=step + 1, flush_secs=10)


def _starting_point(
    folder: RunFolder, shape: Shape, recipe: Recipe, resume: bool, overwrite: bool
) -> tuple[int, float]:
    """The number of steps already trained, and the seconds that they took."""
    if not resume:
        folder.require_no_foreign_files(0, recipe.steps)
        require(
            overwrite or not holds_a_run(folder.path),
            f"{folder.path} already holds a run; add --resume or --overwrite, or choose another --out.",
        )
        return 0, 0.0
    require_same_settings(folder.path, shape, recipe)
    step, seconds = folder.progress()
    require(step <= recipe.steps, f"{folder.path} is already at step {step}; set --steps to {step} or more.")
    folder.require_no_foreign_files(step, recipe.steps)
    if step == 0:
        folder.require_never_saved()
        log.warning("The run in %s stopped before its first checkpoint, so it starts again.", folder.path)
    return step, seconds


def _check_request(folder: RunFolder, recipe: Recipe, resume: bool, overwrite: bool) -> None:
    recipe.check()
    require(not (resume and overwrite), "--resume continues a run and --overwrite replaces it; give only one of them.")
    if recipe.init:
        require(
            Path(recipe.init).expanduser().resolve() != folder.path.resolve(),
            f"Fine-tuning would replace its own source, {folder.path}; choose another --out.",
        )


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Make Ctrl-C and SIGTERM set a flag, so that neither interrupts an update halfway."""
    requested = threading.Event()
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other thread may set a signal handler
        for number in (signal.SIGINT, signal.SIGTERM):
            previous_handlers[number] = signal.signal(number, lambda *_: requested.set())
    try:
        yield requested
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
