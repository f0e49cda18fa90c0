"""`minigpt eval sweep`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from minigpt.cli.evaluate import DataOptions, split_at_commas
from minigpt.cli.options import ModelOptions
from minigpt.cli.parsing import parse
from minigpt.errors import InputError
from minigpt.report.terminal import print_json

log = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the zoo's models are too small to answer a question
CHARACTERS_READ = 1 << 22  # passages are drawn from this much of the text


@dataclass(frozen=True)
class SweepModel(ModelOptions):
    """The model."""

    model: str | None = None
    """A name from `minigpt zoo`, a training run's folder, a Hugging Face folder or a Hub id. Default:
    HuggingFaceTB/SmolLM2-135M-Instruct."""


@dataclass(frozen=True)
class SweepOptions(DataOptions):
    """Rank cache methods on the same samples, beside the full cache and random eviction.

    Examples:
      minigpt eval sweep --data my_book.txt
      minigpt eval sweep --caches kvzip snapkv,allocation=adaptive mine.py:Mine --tasks needle --question before
      minigpt eval sweep --model gqa --caches h2o kivi,kv_bits=2 --budgets 32 64 --tasks kl --samples 5

    Common flags:
      --model NAME       Default: HuggingFaceTB/SmolLM2-135M-Instruct, a download of 270 MB.
      --data PATH        Running prose, from which the passages are drawn.
      --caches NAME ...  Policies or codecs, each with any options after commas.
      --budgets N ...    Tokens, or shares of the context such as 0.25.
      --tasks NAME ...   needle, multikey, multivalue, perplexity, kl, decode, or a JSON Lines file.
      --baseline NAME    The method that the others are compared with, sample by sample. Default: full.
      --out FOLDER       Where the table, the JSON and the plots go. Run the command again to resume.
    """

    caches: tuple[str, ...] = ()
    """The methods: names, or your own policy or codec as file.py:Class, each with any options, as in
    snapkv,allocation=adaptive,kv_bits=4. Default: streaming, snapkv, h2o, expected, kvzip and quest."""
    budgets: tuple[str, ...] = ("0.125", "0.25")
    """How many tokens each method keeps or reads. A number below 1 is a share of the context."""
    tasks: tuple[str, ...] = ("needle", "perplexity", "kl")
    """Any of needle, multikey, multivalue, perplexity, kl and decode, or a JSON Lines file whose records have a
    context, a question (or input) and answers."""
    baseline: str = "full"
    """The method from which each row's paired difference is taken, at the same budget. Write it as in --caches."""
    length: int | None = None
    """The tokens in a sample, including its question and answer. Default: 384, or the model's context if less."""
    samples: int | None = None
    """How many samples each task has. Default: 20 for needles, 6 for perplexity, kl and decode, and all of a file."""
    question: Literal["after", "before"] = "after"
    """Whether the question comes after the context is compressed, or before, so that a method can look at it."""
    metric: Literal["contains", "f1"] = "contains"
    """How answers to a file's questions are scored: 1 if they contain a right answer (contains), or token F1 (f1)."""
    max_new_tokens: int = 32
    """How many tokens an answer to a file's question may have."""
    seed: int = 0
    """Chooses the passages and the needles."""
    out: Path = Path("runs/sweep")
    """The folder for the results. Trials that it already holds are not run again."""
    json: bool = False
    """Print the result as one JSON object, instead of text."""
    source: SweepModel = field(default_factory=SweepModel)


def main(args: Sequence[str], prog: str) -> None:
    options = parse(SweepOptions, args, prog)
    budgets = [_number(each) for each in listed_items(options.budgets)]
    from minigpt.lab.sweep import sweep

    text = options.text(CHARACTERS_READ) if options.data is not None else None
    source = options.source
    if source.model is None and source.preset is None and source.attention is None:
        source = replace(source, model=DEFAULT_MODEL)
    model, tokenizer = source.load()
    result = sweep(
        model,
        tokenizer,
        text,
        listed_items(options.caches) or None,
        budgets,
        split_at_commas(options.tasks),
        length=options.length,
        samples=options.samples,
        question=options.question,
        seed=options.seed,
        out=options.out,
        progress=True,
        baseline=options.baseline,
        metric=options.metric,
        max_new_tokens=options.max_new_tokens,
    )
    if options.json:
        print_json(result.as_json())
    else:
        print(result, end="")
    log.info("Wrote table.txt, results.json, bytes_stored.png and tokens_read.png in %s.", options.out)


def listed_items(words: Sequence[str]) -> list[str]:
    """Commas separate items too, except that name=value is an option of the item before it."""
    items: list[str] = []
    for word in words:
        for piece in filter(None, word.split(",")):
            if "=" in piece and items:
                items[-1] += f",{piece}"
            else:
                items.append(piece)
    return items


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise InputError(f"A budget is {text!r}; give a number of tokens, or a share such as 0.25.") from None
