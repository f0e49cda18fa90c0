"""The training settings and their presets. Nothing here imports torch, so that --help stays fast."""

import math
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from minigpt.config import Shape
from minigpt.errors import InputError, require, require_integer, require_number, require_seed
from minigpt.system.files import SETTINGS, current_folder, read_json, require_format

SETTINGS_VERSION = 1
NEW_TOKENIZERS = ("bpe", "char")  # these are made from the data


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The data and the optimisation. Each field is also a flag of train.py."""

    init: str | None = None
    """Fine-tune this model (a folder or a Hugging Face Hub id), keeping its shape and tokenizer. Default: train a new
    model."""
    revision: str | None = field(default=None, repr=False)  # in the repr, it would rename `minigpt compare`'s folders
    """With a Hub id: the branch, tag or commit to load. Default: main."""
    data: tuple[str, ...] = ()
    """The text to train on: text files, folders, JSON Lines, JSON, CSV or Parquet files, .bin files of token ids,
    `shakespeare` or `passkey`. Records may hold `messages`, or a `prompt` and a `completion`. Default: the reference
    text that ships with Python."""
    val_data: tuple[str, ...] = field(default=(), repr=False)  # the data's fingerprint reflects it
    """The data on which the validation loss is measured, of the same kind as --data. Default: the last 10% of that."""
    text_field: str = "text"
    """In a JSON Lines, JSON, CSV or Parquet file, the field or column that holds each document's text."""
    # `minigpt compare` names its folders by the repr, and the data's fingerprint already reflects this field.
    plain_text: bool = field(default=False, repr=False)
    """Read .json, .csv and .tsv files (but not .jsonl) as they are, and skip the .gz files in folders."""
    encoding: str | None = None
    """The encoding of files that have no byte order mark, such as cp1252. Default: UTF-8."""
    tokenizer: str = "bpe"
    """bpe learns pieces of words (byte-pair encoding); char uses one token per character. A model's folder or Hugging
    Face Hub id takes that model's tokenizer."""
    vocab_size: int = 1024
    """The maximum number of tokens in the vocabulary that bpe learns."""

    steps: int = 200
    """The number of training steps. Each step updates the weights once."""
    batch_size: int = 8
    """The number of sequences in one forward pass. Under torchrun, they are divided among the processes."""
    accumulation: int = 1
    """The number of batches whose gradients are averaged in each step."""
    seq_len: int | None = None
    """The number of tokens in a training sequence. Default: --max-seq-len. With --init, it is at most 256, or the
    length of the longest conversation."""
    seed: int = 0
    """The random seed for the initial weights, the batches and dropout."""

    optimizer: Literal["muon", "adamw"] = "muon"
    """muon uses Muon for the matrices in the blocks and AdamW for the rest; adamw uses AdamW for everything."""
    learning_rate: float | None = None
    """The peak learning rate. Default: 0.02 for Muon and 0.003 for AdamW."""
    embedding_rate: float = 0.1
    """With --optimizer muon, the peak learning rate of the embedding."""
    head_rate: float = 0.01
    """With --optimizer muon, the peak learning rate of the output head, the norms and the biases."""
    betas: tuple[float, float] = (0.8, 0.95)
    """AdamW's decay rates for its running averages of the gradient and of its square."""
    weight_decay: float = 0.0
    """The weight decay. It applies to matrices, and not to norms or biases."""
    clip: float = 1.0
    """Scale the gradient down whenever its norm exceeds this value. 0 turns clipping off."""
    zero_init: bool = True
    """Initialise the output projections and the head to zero. When off, GPT-2's initialisation is used."""
    warmup_steps: int = 0
    """The number of steps at the start over which the learning rate rises to its peak."""
    decay: Literal["linear", "cosine"] = "linear"
    """The curve along which the learning rate falls at the end of the run."""
    decay_share: float = 0.6
    """The learning rate falls over this final fraction of the steps that follow the warm-up."""
    final_rate: float = 0.0
    """The learning rate at the end of the run, as a fraction of the peak."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The precision of the forward pass. auto uses 16 bits on CUDA and float32 elsewhere."""

    eval_every: int = 100
    """The number of steps between estimates of the validation loss."""
    save_every: int = 100
    """The number of steps between checkpoints."""

    def check(self) -> None:
        for each in fields(self):
            if each.type in (int, int | None) and each.name != "seed":
                lowest = 0 if each.name == "warmup_steps" else 1
                require_integer(each.name, getattr(self, each.name), low=lowest)
        require_seed(self.seed)
        require_integer("vocab_size", self.vocab_size, 257, 1 << 20)
        for name in ("learning_rate", "embedding_rate", "head_rate"):
            require_number(name, getattr(self, name), high=1e9, ends="()")
        require_number("decay_share", self.decay_share, high=1, ends="(]")
        require_number("weight_decay", self.weight_decay)
        require_number("clip", self.clip)
        require_number("final_rate", self.final_rate, high=1, ends="[]")
        for beta in self.betas:
            require_number("betas", beta, high=1)
        require(all(self.data), "One of the names in --data is empty; name a file or a folder.")
        require(all(self.val_data), "One of the names in --val-data is empty; name a file or a folder.")

    @property
    def peak_rate(self) -> float:
        return self.learning_rate or {"muon": 0.02, "adamw": 0.003}[self.optimizer]

    def tokens_per_sequence(self, context: int) -> int:
        if self.seq_len:
            return self.seq_len
        return min(context, 256) if self.init else context

    def rate_scale(self, step: int) -> float:
        """The learning rate at a step, as a fraction of the peak. Steps count from 0."""
        if step < self.warmup_steps:
            return (step + 1) / (self.warmup_steps + 1)
        decay_steps = self.decay_share * max(1, self.steps - self.warmup_steps)
        height = min(1.0, (self.steps - step) / decay_steps)  # 1 until the decay begins, then falling to 0
        if self.decay == "cosine":
            height = math.sin(height * math.pi / 2) ** 2
        return self.final_rate + (1 - self.final_rate) * height


def read_settings(folder: Path) -> tuple[Shape, Recipe, str]:
    """A run's saved shape and recipe, and the fingerprint (a hash) of its text and tokenizer."""
    path = current_folder(folder) / SETTINGS
    require(path.is_file(), f"{folder} holds no run to resume; check --out, or remove --resume.")
    saved = read_json(path)
    require_format(saved.get("format_version"), SETTINGS_VERSION, path)
    try:
        recipe = _with_tuples(saved["recipe"])
        if "plain_text" not in recipe:  # settings without it are those of a run that read JSON and CSV as plain text
            recipe["plain_text"] = any(_may_hold_tables(Path(name)) for name in recipe.get("data", ()))
        if "val_data" not in recipe:  # and settings without this, of one that skipped the Parquet files in folders
            recipe["data"] = _without_parquet(Recipe(**recipe))
        return Shape.from_json(_with_tuples(saved["shape"])), Recipe(**recipe), saved["fingerprint"]
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged ({error}); restore it from a copy.") from None


def _with_tuples(settings: dict[str, Any]) -> dict[str, Any]:
    """JSON stores a tuple as a list."""
    return {name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()}


def _without_parquet(recipe: Recipe) -> tuple[str, ...]:
    parquet = [file for name in recipe.data for file in Path(name).glob("**/*.parquet")]
    if not parquet:
        return recipe.data
    from minigpt.data.sources import Source

    reading: dict[str, Any] = {name: getattr(recipe, name) for name in ("encoding", "text_field", "plain_text")}
    return tuple(map(str, Source(recipe.data, leave_out=parquet, **reading).files))


def _may_hold_tables(path: Path) -> bool:
    return path.suffix.lower() in (".json", ".csv", ".tsv") or (path.is_absolute() and path.is_dir())


# nanoGPT's published recipe for a CPU.
NANOGPT = Recipe(
    tokenizer="char",
    steps=2000,
    batch_size=12,
    optimizer="adamw",
    learning_rate=1e-3,
    betas=(0.9, 0.99),
    weight_decay=0.1,
    zero_init=False,
    warmup_steps=100,
    decay="cosine",
    decay_share=1.0,
    final_rate=0.1,
    eval_every=250,
    save_every=250,
)

PRESETS: dict[str, tuple[Shape, Recipe]] = {
    "default": (Shape(), Recipe()),
    "small": (Shape(d_model=512, n_heads=16, n_layers=8, max_seq_len=1024), Recipe(vocab_size=10_000, steps=2000)),
    "nanogpt-cpu": (Shape(max_seq_len=64, position="learned", style="gpt", bias=False, tie_embeddings=True), NANOGPT),
    # GPT-2 with 124 million parameters, and nanoGPT's recipe for it: a step is 480 sequences, or half a million tokens.
    # Unlike nanoGPT, it keeps GPT-2's biases and does not pad the vocabulary. Its 40 batches of 12 suit one device.
    "gpt2": (
        Shape(
            d_model=768,
            n_heads=12,
            n_layers=12,
            max_seq_len=1024,
            position="learned",
            style="gpt",
            activation="gelu_tanh",
            tie_embeddings=True,
        ),
        replace(
            NANOGPT,
            tokenizer="openai-community/gpt2",
            vocab_size=50_257,
            steps=600_000,
            accumulation=40,
            learning_rate=6e-4,
            betas=(0.9, 0.95),
            warmup_steps=2000,
            eval_every=2000,
            save_every=2000,
        ),
    ),
    # Reaches the loss of nanogpt-cpu, with the same tokenizer and context, much sooner.
    # A smaller model does better in such a short run.
    "speedrun": (
        Shape(d_model=64, n_layers=2, max_seq_len=64),
        Recipe(tokenizer="char", steps=400, batch_size=16, learning_rate=0.03, eval_every=200, save_every=200),
    ),
    "zoo": (Shape(n_heads=8), Recipe(data=("shakespeare",), tokenizer="char", steps=800, eval_every=200)),
    # A landmark model that learns to retrieve a key. Add --landmark-block 0 for the same model without landmarks.
    "passkey": (
        Shape(d_model=64, n_layers=2, max_seq_len=64, landmark_block=8),
        Recipe(data=("passkey",), tokenizer="char", steps=1000, batch_size=32, eval_every=250),
    ),
    # The defaults for --init: a low learning rate, and few enough steps for a laptop.
    "finetune": (
        Shape(),
        replace(NANOGPT, tokenizer="bpe", steps=50, batch_size=2, learning_rate=1e-4, warmup_steps=5, weight_decay=0),
    ),
}
