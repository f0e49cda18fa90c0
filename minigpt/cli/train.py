"""`minigpt train`: the flags that it shares with train.py, and the command itself."""

import argparse
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

from minigpt.cli.parsing import flags_in, parse, refuse_unused
from minigpt.config import Backend, Shape
from minigpt.errors import require, require_choice, require_integer
from minigpt.own_attention import resolved
from minigpt.training.recipe import PRESETS, Recipe, read_settings

if TYPE_CHECKING:
    from minigpt.training.run import Run


@dataclass(frozen=True)
class TrainOptions:
    """Train a model on your own text, or fine-tune a pretrained one.

    Examples:
      minigpt train --data my_book.txt --out runs/book
      minigpt train --data my_book.txt --attention mla --steps 500 --out runs/mla
      minigpt train --out runs/book --resume

    Common flags:
      --data PATH ...    The text, JSON, CSV, Parquet or .bin files, or the folders, to train on.
      --out FOLDER       Where the model and its checkpoints are saved.
      --attention KIND   mha (multi-head), gqa (grouped-query), mqa (multi-query), mla (multi-head latent), or
                         your own as file.py:Class.
      --steps N          How many optimiser steps to take.
      --preset NAME      A set of defaults for all other flags. Add --help to see them.
      --resume           Continue the run in --out.
    """

    out: str = "runs/default"
    """The folder for the run's checkpoint and logs. Default: runs/ followed by the preset's name."""
    preset: str = "default"
    """A named set of defaults for the other flags: default, small, nanogpt-cpu, gpt2, speedrun, zoo, passkey or
    finetune. --init selects finetune."""
    resume: bool = False
    """Continue the run in --out from its last checkpoint, with its saved settings."""
    overwrite: bool = False
    """Replace the run in --out."""
    stop_after: int | None = None
    """Save and stop after this many steps; --resume continues later. Default: train to the end."""
    device: str = "auto"
    """The device to train on: auto, cpu, cuda or mps."""
    backend: Backend = "sdpa"
    """The implementation of attention to use."""
    compile: bool = False
    """Compile the model with torch.compile. The first step is then slow, and a CPU needs a C++ compiler."""
    tensorboard: bool = False
    """Also log the losses and the speed for TensorBoard, in the folder `tensorboard` inside --out."""
    json: bool = False
    """Print the result as one JSON object, instead of text."""
    shape: Shape = field(default_factory=Shape)
    recipe: Recipe = field(default_factory=Recipe)

    def open_run(self) -> "AbstractContextManager[Run]":
        from minigpt.training.run import open_run

        return open_run(
            self.out,
            self.shape,
            self.recipe,
            resume=self.resume,
            overwrite=self.overwrite,
            device=self.device,
            backend=self.backend,
            compile=self.compile,
            tensorboard=self.tensorboard,
        )


def parse_options(args: Sequence[str], prog: str | None = None) -> TrainOptions:
    # The preset, or the run being resumed, supplies the defaults, so these flags are read before the rest.
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    early.add_argument("--preset", nargs="?")
    early.add_argument("--out", nargs="?")
    early.add_argument("--resume", nargs="?", const="")
    early.add_argument("--data", nargs="*", action="extend")
    early.add_argument("--val-data", nargs="*", action="extend")
    first, rest = early.parse_known_args(args)
    preset = first.preset or ("finetune" if "init" in flags_in(rest) else "default")
    require_choice("preset", preset, PRESETS)
    require(first.data != [], "--data has no value; give files, folders or `shakespeare`.")
    require(first.val_data != [], "--val-data has no value; give files or folders.")
    require(first.out != "", "--out is empty; name a folder.")
    out = first.out or first.resume or f"runs/{preset}"
    resume = first.resume is not None

    shape, recipe = PRESETS[preset]
    if resume:
        saved_shape, recipe, _ = read_settings(Path(out).expanduser())
        if not first.preset:  # a preset that is named keeps its shape, which is later checked against the run's
            shape = saved_shape
    if first.data:
        recipe = replace(recipe, data=tuple(_absolute(name) for name in first.data))
    if first.val_data:
        recipe = replace(recipe, val_data=tuple(_absolute(name) for name in first.val_data))
    defaults = TrainOptions(out, preset, resume, shape=shape, recipe=recipe)
    options = parse(TrainOptions, rest, prog, defaults)

    if options.shape.has_own_attention and (resume or not options.recipe.init):
        # A resumed run supplies the options, but only the flag may import the class.
        named = options.shape.attention if "attention" in flags_in(rest) else shape.attention
        attention = resolved(named, recorded=shape.attention if resume else None)
        options = replace(options, shape=replace(options.shape, attention=attention))
    require_integer("stop_after", options.stop_after)
    require(preset != "finetune" or options.recipe.init, "Fine-tuning needs a model to start from; give --init.")
    refuse_unused(rest, unused_flags(options.shape, options.recipe))
    return options


def unused_flags(shape: Shape, recipe: Recipe) -> dict[str, str]:
    """The flags that a run with these settings would ignore, each with the reason."""
    unused = {}
    if shape.position == "learned":
        unused["rope_base"] = "a model with learned positions does not use RoPE"
    if shape.layer_pattern and "local" not in " ".join(shape.layer_pattern):
        unused["sliding_window"] = "it applies to local layers, and --layer-pattern has none"
    if recipe.tokenizer != "bpe":
        unused["vocab_size"] = f"it applies to --tokenizer bpe, and not to --tokenizer {recipe.tokenizer}"
    if recipe.optimizer == "adamw":
        unused |= dict.fromkeys(["embedding_rate", "head_rate"], "--optimizer adamw uses only --learning-rate")
    if not recipe.init:
        unused["revision"] = "it pins the model that --init names"
    else:
        names = ["zero_init", "tokenizer", "vocab_size", *(field.name for field in fields(Shape))]
        unused |= dict.fromkeys(names, "the model in --init keeps its own shape and tokenizer")
        if shape.has_own_attention:  # that model loads only if its class is named
            del unused["attention"]
    return unused


def _absolute(name: str) -> str:
    """Make a data path absolute, so that the run can be resumed from any working directory."""
    if name in ("", "shakespeare", "passkey"):
        return name
    return str(Path(name).expanduser().absolute())


def main(args: Sequence[str], prog: str) -> None:
    options = parse_options(args, prog)
    from minigpt.report.training import TrainingProgress, report_run

    with options.open_run() as run:
        with TrainingProgress(run) as progress:
            for record in run.steps(options.stop_after):
                progress.show(record)
        report_run(run, options.json)
