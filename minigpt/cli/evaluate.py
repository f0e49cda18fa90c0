"""`minigpt eval perplexity`, `minigpt eval passkey` and `minigpt eval harness`."""

import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from statistics import mean
from typing import TYPE_CHECKING, Any, Literal

from minigpt.cli.cache_options import CacheOptions, parse_with_cache
from minigpt.cli.options import LONGEST_TEXT, ModelOptions
from minigpt.errors import format_bytes, require, require_integer
from minigpt.report.terminal import print_json, print_table

if TYPE_CHECKING:
    from minigpt.data.sources import Source
    from minigpt.data.tokenizer import Tokenizer
    from minigpt.model import Model

log = logging.getLogger(__name__)

LONGEST = 1 << 22  # tokens
CHARACTERS_PER_TOKEN = 16  # a generous estimate, so that only the start of a large file is read
BINS = 8


@dataclass(frozen=True)
class DataOptions:
    data: str | None = None
    """The text: a file, a folder or `shakespeare`, as for training. Default: Python's built-in reference text."""
    encoding: str | None = None
    """The file's encoding, if it is not UTF-8 and has no byte order mark."""
    text_field: str = "text"
    """The field that holds the text in a JSON Lines, JSON, CSV or Parquet file."""
    plain_text: bool = False
    """Read .json, .csv and .tsv files (but not .jsonl) as they are, and skip the .gz files in folders."""

    def open_data(self) -> "Source":
        from minigpt.data.sources import Source
        from minigpt.training.ownership import files_that_are_not_data

        require(self.data != "", "--data is empty; name a file, a folder or `shakespeare`.")
        data = (self.data,) if self.data else ()
        of_a_run = files_that_are_not_data(Path(self.data).expanduser()) if self.data else []
        return Source(
            data, encoding=self.encoding, text_field=self.text_field, plain_text=self.plain_text, leave_out=of_a_run
        )

    def text(self, characters: int) -> str:
        return _opening_text(self.open_data(), characters)

    def spelt(self, text: str, tokenizer: "Tokenizer") -> str:
        """The text without what a character model lacks. If we chose the text, that is not worth a message."""
        from minigpt.data.spelling import spellable_text

        return spellable_text(text, tokenizer) if self.data else tokenizer.spellable(text)


@dataclass(frozen=True)
class EvalOptions(DataOptions):
    plot: Path | None = None
    """Draw the result in this .png, .svg or .pdf file."""
    json: bool = False
    """Print the result as one JSON object, instead of text."""
    source: ModelOptions = field(default_factory=ModelOptions)
    cache: CacheOptions = field(default_factory=CacheOptions)

    def check_plot(self) -> None:
        is_image = self.plot is None or self.plot.suffix in (".png", ".svg", ".pdf")
        require(is_image, f"--plot is {self.plot}; name a .png, .svg or .pdf file.")


def _opening_text(data: "Source", characters: int) -> str:
    """The start of the data. Of conversations, it is the messages' text, with a line break after each."""
    text = _opening_messages(data, characters) if data.holds_conversations() else data.start(characters)
    require(text, f"There is no text in {', '.join(map(str, data.files[:3]))}; give other --data.")
    return text


def _opening_messages(data: "Source", characters: int) -> str:
    text = ""
    for conversation in data.conversations():
        text += "".join(f"{message['content']}\n" for message in conversation.messages)
        if len(text) >= characters:
            break
    return text[:characters]


def _opening_chat_ids(data: "Source", tokenizer: "Tokenizer", length: int) -> list[int]:
    """At least `length` ids, if the data has them, of its conversations in the model's chat template."""
    from minigpt.data.conversations import groups

    ids: list[int] = []
    for group in groups(data.conversations(), 64):
        for conversation_ids, _ in tokenizer.encode_conversations(group):
            ids += conversation_ids
        if len(ids) >= length:
            break
    return ids


@dataclass(frozen=True)
class PerplexityOptions(EvalOptions):
    """Measure how well a model predicts a text through a cache (lower perplexity is better).

    Examples:
      minigpt eval perplexity --model mla --data my_book.txt
      minigpt eval perplexity --model mla --cache streaming --budget 64 --kl

    Common flags:
      --model NAME    A model from `minigpt zoo`, the folder of a training run, or a Hugging Face id.
      --data PATH     The text to score. Choose one that the model was not trained on.
      --length N      Read only so many of its tokens, and not the whole text.
      --cache NAME    Which tokens the cache keeps and reads: full, streaming, snapkv, ..., or file.py:Class.
      --budget N      How many tokens that is.
      --kl            Also measure how far the predictions are from those of the full cache.
    """

    length: int | None = None
    """How many tokens to read. Default: all of --data, or 1,024 of the built-in text."""
    window_length: int | None = None
    """How many tokens go through one cache. Default: --length, or else 1,024; or the context, if that is shorter."""
    prompt_tokens: int | None = None
    """How many tokens of a window are its prompt, and are not scored there. Default: 1, or 3/4 if the method needs
    a prompt."""
    kl: bool = False
    """Also run the full cache, and give the KL divergence from it."""


@dataclass(frozen=True)
class PasskeyOptions(EvalOptions):
    """Hide five digits in a long text, and test whether the model can repeat them at its end.

    Examples:
      minigpt eval passkey --model passkey --length 128 256 --cache landmark
      minigpt eval passkey --model HuggingFaceTB/SmolLM2-135M-Instruct --length 512 --cache snapkv --budget 96

    Common flags:
      --model NAME     The zoo's `passkey`, or a pretrained model.
      --length N ...   One or more prompt lengths, in tokens.
      --keys N         How many keys to try at each length.
      --cache NAME     Which tokens the cache keeps and reads: full, streaming, snapkv, ..., or file.py:Class.
      --budget N       How many tokens that is.
    """

    length: tuple[int, ...] = ()
    """One or more prompt lengths, in tokens. Default: 1,024, or what the context allows."""
    keys: int = 10
    """How many keys to try at each length. They are hidden at evenly spaced depths."""
    seed: int = 0
    """Chooses the keys, and the passages around them."""
    question: Literal["after", "before"] = "after"
    """Whether the question comes after the text is compressed, or before, so that a method can look at it."""


@dataclass(frozen=True)
class HarnessOptions:
    """Run tasks of lm-evaluation-harness through a cache. It needs the lm_eval package.

    Examples:
      minigpt eval harness --model distilbert/distilgpt2 --tasks my_task.yaml
      minigpt eval harness --model distilbert/distilgpt2 --tasks my_task.yaml --cache snapkv --budget 64 --limit 100

    Common flags:
      --model NAME      A model from `minigpt zoo`, the folder of a training run, or a Hugging Face id.
      --tasks NAME ...  The harness's tasks, which download their data, or YAML files of your own.
      --cache NAME      Which tokens the cache keeps and reads: full, streaming, snapkv, ..., or file.py:Class.
      --budget N        How many tokens that is.
      --limit N         Use only the first N documents of each task.
    """

    tasks: tuple[str, ...] = ()
    """Names of the harness's tasks, or YAML files that define tasks."""
    limit: int | None = None
    """Use only so many documents of each task. Default: all."""
    num_fewshot: int | None = None
    """How many solved examples come before each question. Default: what the task says."""
    json: bool = False
    """Print the result as one JSON object, instead of text."""
    source: ModelOptions = field(default_factory=ModelOptions)
    cache: CacheOptions = field(default_factory=CacheOptions)


def split_at_commas(tasks: Sequence[str]) -> list[str]:
    """A file's name may hold a comma."""
    return [task for each in tasks for task in ([each] if Path(each).is_file() else each.split(","))]


def _default_length(model: "Model", reserved: int = 0) -> int:
    return min(1024, model.config.max_seq_len - reserved)


def perplexity(args: Sequence[str], prog: str) -> None:
    options = parse_with_cache(PerplexityOptions, args, prog)
    options.check_plot()
    require_integer("length", options.length, 2, LONGEST)
    from minigpt.lab.perplexity import perplexity
    from minigpt.report.plots import position_plot, save_plot

    data = options.open_data()
    length = options.length or (None if options.data else 1024)
    characters = CHARACTERS_PER_TOKEN * length if length else LONGEST_TEXT
    text = _opening_text(data, characters)
    if length is None and len(text) >= characters:
        log.warning("Reading only the first %s characters; give --length to read more.", f"{characters:,}")
    model, tokenizer = options.source.load()
    if tokenizer.chat_template is not None and data.holds_conversations():
        ids = _opening_chat_ids(data, tokenizer, length or LONGEST)[:length]
    else:
        ids = tokenizer.encode(options.spelt(text, tokenizer))[:length]
    require(len(ids) >= (options.length or 0), f"The text has {len(ids)} tokens; give a longer one, or lower --length.")
    cache = options.cache.new_cache(model)
    window = options.window_length
    if window is None and options.length is None:
        window = _default_length(model)
    result = perplexity(
        model, ids, cache, prompt_tokens=options.prompt_tokens, kl=options.kl, progress=True, window_length=window
    )

    of_full = None
    if result.prompt_tokens > 1 and options.cache.cache != "full" and result.window_length <= model.config.max_seq_len:
        # On its own, the full cache would be scored on other tokens, and could then seem to be the worse.
        of_full = perplexity(
            model, ids, prompt_tokens=result.prompt_tokens, window_length=result.window_length
        ).perplexity

    scored = result.window_length - result.prompt_tokens  # in each window
    by_position = [mean(result.losses[offset::scored]) for offset in range(scored)]
    width = math.ceil(scored / BINS)
    bins = {result.prompt_tokens + i: mean(by_position[i : i + width]) for i in range(0, scored, width)}
    if options.plot:
        save_plot(position_plot(list(bins), list(bins.values()), f"Perplexity {result.perplexity:.2f}"), options.plot)
    if options.json:
        print_json({"length": len(ids), **asdict(result), "full_perplexity": of_full})
        return
    print_table(["from position", "loss"], [(position, f"{loss:.3f}") for position, loss in bins.items()])
    windows = f", in windows of {result.window_length:,}" if result.window_length < len(ids) else ""
    print(f"\nPerplexity {result.perplexity:.3f} over tokens {result.prompt_tokens:,} to {len(ids) - 1:,}{windows}.")
    if of_full is not None:
        print(f"The full cache has a perplexity of {of_full:.3f} over the same tokens.")
    if options.cache.chunk_size and not cache.chunk_invariant:
        print("Scored tokens went in one at a time, as when decoding; --chunk-size applies only to --prompt-tokens.")
    if result.kl_from_full is not None:
        print(f"KL divergence from the full cache: {result.kl_from_full:.4f} nats per token.")
    stored = f"{format_bytes(result.cache_bytes)} and {result.tokens_stored:,.0f} tokens stored"
    print(f"At the end{' of a window' if windows else ''}: {stored}, {result.tokens_read:,.0f} tokens read per step.")


def passkey(args: Sequence[str], prog: str) -> None:
    options = parse_with_cache(PasskeyOptions, args, prog)
    options.check_plot()
    for length in options.length:
        require_integer("length", length, high=LONGEST)
    from minigpt.lab.passkey import ANSWER_TOKENS, passkey
    from minigpt.report.plots import passkey_plot, save_plot

    text = options.text(max([1 << 20, *(CHARACTERS_PER_TOKEN * length for length in options.length)]))
    model, tokenizer = options.source.load()
    lengths = sorted(set(options.length)) or [_default_length(model, ANSWER_TOKENS)]
    new_cache = partial(options.cache.new_cache, model)
    settings: dict[str, Any] = {"keys": options.keys, "seed": options.seed, "question": options.question}
    trials = passkey(model, tokenizer, text, lengths, new_cache, **settings, progress=True)

    rows = [[trial for trial in trials if trial.length == length] for length in lengths]
    if options.plot:
        hits = [[trial.found for trial in row] for row in rows]
        save_plot(passkey_plot(hits, lengths, [trial.depth for trial in rows[0]]), options.plot)
    if options.json:
        found = sum(trial.found for trial in trials)
        print_json({"found": found, "total": len(trials), "trials": [asdict(trial) for trial in trials]})
        return
    print_table(
        ["length", "key at start ... end (#: found)", "found", "cache", "tokens read"],
        [
            (
                row[0].length,
                " ".join("#" if trial.found else "." for trial in row),
                f"{sum(trial.found for trial in row)} of {len(row)}",
                format_bytes(mean(trial.cache_bytes for trial in row)),
                f"{mean(trial.tokens_read for trial in row):,.0f}",
            )
            for row in rows
        ],
    )


def harness(args: Sequence[str], prog: str) -> None:
    options = parse_with_cache(HarnessOptions, args, prog)
    require(options.tasks, "Give --tasks: names of the harness's tasks, or YAML files that define tasks.")
    require_integer("limit", options.limit)
    require_integer("num_fewshot", options.num_fewshot, low=0)
    from minigpt.lab.harness import LM, run_tasks

    model, tokenizer = options.source.load()
    lm = LM(model, tokenizer, options.cache.new_cache(model))
    results = run_tasks(lm, split_at_commas(options.tasks), options.limit, options.num_fewshot)
    if options.json:
        print_json({"model": model.name, "cache": lm.empty.policy.label(), "results": results})
        return
    rows = []
    for task, scores in results.items():
        for key, score in scores.items():
            metric, comma, answer_filter = key.partition(",")  # such as "acc,none", beside "acc_stderr,none"
            if comma and not metric.endswith("_stderr"):
                error = scores.get(f"{metric}_stderr,{answer_filter}", "N/A")
                rows.append([task, key.removesuffix(",none"), _rounded(score), _rounded(error)])
    print_table(["task", "metric", "score", "standard error"], rows)


def _rounded(score: object) -> object:
    return f"{score:.4f}" if isinstance(score, float) else score
