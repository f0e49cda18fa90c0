"""What train.py shows: a progress bar while it runs, and the result when it ends."""

import os
import shlex
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from minigpt.config import Config
from minigpt.data.conversations import FEWEST_TO_SPLIT, ChatCorpus
from minigpt.data.corpus import Corpus
from minigpt.data.passkey_task import PasskeyTask
from minigpt.own_attention import OwnAttention
from minigpt.report.plots import loss_plot, save_plot
from minigpt.report.terminal import console, print_json, printable
from minigpt.serving.generation import generate
from minigpt.training.ownership import METRICS, PLOT
from minigpt.training.run import Run
from minigpt.training.trainer import Trainer, TrainStep

SAMPLE_TOKENS = 100
# A validation loss this many nats above the training loss means that the model has memorised its text. The default
# run, on the default text, stays well below it.
MEMORISED = 3.0


class TrainingProgress:
    def __init__(self, run: Run) -> None:
        trainer = run.trainer
        self.trainer = trainer
        self.total = trainer.recipe.steps
        self.console = console(stderr=True)
        self.console.quiet = not trainer.distributed.is_main

        model = trainer.model
        self.console.print(
            f"Training {model.n_parameters:,} parameters ({_design(model.config)}) on "
            f"{_describe(trainer.corpus)}. Device: {model.device}."
        )
        if isinstance(trainer.corpus, ChatCorpus) and not trainer.corpus.is_split:
            self.console.print(
                f"With fewer than {FEWEST_TO_SPLIT} records, none is held out, so the validation loss is "
                "measured on the training data."
            )
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
        self.bar = Progress(*columns, console=self.console, disable=not self.console.is_terminal, transient=True)
        self.task = self.bar.add_task("", total=self.total, completed=trainer.step)

    def __enter__(self) -> Self:
        self.bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def show(self, step: TrainStep) -> None:
        status = f"loss {step.loss:.3f}, {step.tokens_per_second:,.0f} tokens/s"
        self.bar.update(self.task, completed=step.step, description=status)
        # Outside a terminal there is no bar, so about ten lines show the progress instead.
        is_milestone = step.step == 1 or step.step % max(1, self.total // 10) == 0
        if (self.bar.disable and is_milestone) or step.val_loss is not None:
            seconds_left = self.trainer.seconds / step.step * (self.total - step.step)
            validation = "" if step.val_loss is None else f", validation loss {step.val_loss:.3f}"
            self.console.print(f"step {step.step}/{self.total}: {status}, {seconds_left:.0f} s left{validation}")


def _design(config: Config) -> str:
    parts: list[str] = [config.attention, config.position]
    if config.layer_pattern:
        parts.append(f"layers {' '.join(config.layer_pattern)}")
    if config.sliding_window:
        parts.append(f"window {config.sliding_window}")
    if config.share_kv:
        parts.append(f"the last {config.share_kv} of {config.n_layers} layers shared")
    if config.n_experts:
        parts.append(f"{config.experts_per_token} of {config.n_experts} experts")
    return ", ".join(parts)


def _describe(corpus: Corpus) -> str:
    if isinstance(corpus, PasskeyTask):
        return "generated passkeys"
    if isinstance(corpus, ChatCorpus):
        count = len(corpus.train_examples)
        plural = "" if count == 1 else "s"
        if corpus.is_chat:
            return f"the assistant's turns in {count:,} conversation{plural}"
        return f"{count:,} completion{plural}"
    return f"{len(corpus.train):,} tokens"


def report_run(run: Run, as_json: bool) -> None:
    """Measure the final validation loss, plot the losses, and print the result with a sample of the model's text."""
    trainer = run.trainer
    folder = run.folder.path
    result = run.finish()  # every process takes part in the validation
    if not trainer.distributed.is_main:
        return
    metrics = run.folder.metrics()
    save_plot(loss_plot(metrics), folder / PLOT)
    if as_json:
        print_json(asdict(result))
        return

    prompt = trainer.corpus.sample_prompt(trainer.seq_len)
    is_chat = isinstance(trainer.corpus, ChatCorpus) and trainer.corpus.is_chat
    print(printable(_sample(trainer, prompt, is_chat)))
    print(
        f"\n{result.steps} steps in {result.train_seconds:.1f} s. Validation loss: {result.val_loss:.3f} nats per "
        f"token, or {result.val_bits_per_byte:.3f} bits per byte."
    )
    if metrics and result.val_loss > metrics[-1]["loss"] + MEMORISED:
        print("That is far above the training loss, so the model has memorised its text.")
        print("Train on more text, or for fewer --steps.")
    attention = trainer.model.config.attention
    own = attention.as_a_flag() if isinstance(attention, OwnAttention) else []
    if result.steps < trainer.recipe.steps:
        resume = printable(shlex.join(["--resume", *own]))
        print(f"Stopped at step {result.steps} of {trainer.recipe.steps}. Use {resume} to continue.")
    print(printable(f"Saved to {folder}, with {METRICS} and {PLOT}. To generate text and watch the KV cache, run:"))
    print(printable(f"  {_infer_command(folder, own, prompt, is_chat)}"))


def _sample(trainer: Trainer, prompt: str, is_chat: bool) -> str:
    tokenizer = trainer.corpus.tokenizer
    ids = tokenizer.encode_chat(prompt) if is_chat else tokenizer.encode(prompt)
    ids = ids[: trainer.seq_len]
    steps = generate(trainer.model.eval(), ids, SAMPLE_TOKENS, temperature=0.8, seed=trainer.recipe.seed)
    new_ids = [step.token for step in steps if step.stop != "eos"]
    if is_chat:
        return f"{prompt}\n{tokenizer.decode(new_ids)}"
    return tokenizer.decode(ids + new_ids)


def _infer_command(folder: Path, attention: list[str], prompt: str, is_chat: bool) -> str:
    """The command that runs the trained model, quoted for this system's shell."""
    program = ["python", "infer.py"] if Path(sys.argv[0]).name == "train.py" else ["minigpt", "infer"]
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    chat = ["--chat"] if is_chat else []
    return join([*program, "--model", str(folder), *attention, *chat, "--prompt", prompt])
