"""Groups of flags that several commands share."""

import json
import logging
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from minigpt import zoo
from minigpt.config import Backend, Config, MLADecode, Position, require_attention
from minigpt.data.text import read_text
from minigpt.errors import InputError, require
from minigpt.training.recipe import PRESETS

if TYPE_CHECKING:
    from minigpt.data.tokenizer import Tokenizer
    from minigpt.decoding import Sampler
    from minigpt.model import Model

log = logging.getLogger(__name__)

LONGEST_TEXT = 1 << 23  # characters; tokenising more takes minutes and gigabytes


@dataclass(frozen=True)
class ModelOptions:
    """The model."""

    model: str | None = None
    """A name from `minigpt zoo`, a training run's folder, a Hugging Face folder or a Hub id. Default: gqa."""
    revision: str | None = None
    """With a Hub id: the branch, tag or commit to load. Default: main."""
    preset: str | None = None
    """Use an untrained model with the shape of this training preset, to see cache sizes without training."""
    attention: str | None = None
    """With --preset: that model's attention. On its own: use the zoo's model that has this attention (mha, gqa, mqa
    or mla). Your own, as file.py:Class: the class that --model was trained with, or else an untrained model."""
    position: Position | None = None
    """With --preset: how that model encodes positions."""
    mla_decode: MLADecode | None = None
    """Decode on MLA's latent directly (absorbed), or rebuild keys and values from it at every step (expanded)."""
    backend: Backend = "sdpa"
    """The kernels to use: plain PyTorch (reference), PyTorch's fused attention (sdpa), or our own (triton)."""
    device: str = "auto"
    """The device to run on: auto, cpu, cuda or mps."""
    dtype: Literal["float32", "bfloat16", "float16", "float64", "auto"] = "float32"
    """The precision of the weights, the activations and the cache. auto takes that of a 16-bit checkpoint."""
    weight_bits: Literal[8, 4] | None = None
    """Round the weights to this many bits as they are loaded. That saves memory and time, and costs some quality."""

    def load(self, compact: bool = False) -> "tuple[Model, Tokenizer]":
        from minigpt.checkpoint.load import load
        from minigpt.system.machine import pick_device

        require(self.model is not None or self.revision is None, "--revision pins a model on the Hub; give --model.")
        own_attention = self.attention if ":" in (self.attention or "") else None
        if self.attention is not None:
            require_attention(self.attention)
        preset = self.preset or ("default" if own_attention and self.model is None else None)
        if preset is None:
            require(
                self.position is None and (self.attention is None or self.model is None or own_attention),
                "A trained model already has its attention and position; give those flags only with --preset.",
            )
            # Only the CPU's fast product upcasts 16-bit weights as it reads them, and it sums in float32.
            compact = compact and self.dtype == "float32" and pick_device(self.device).type == "cpu"
            source = zoo.MODELS / (self.attention or zoo.DEFAULT) if self.model is None else self.model
            model, tokenizer = load(
                source,
                revision=self.revision,
                device=self.device,
                dtype=self.dtype,
                mla_decode=self.mla_decode,
                attention=own_attention,
                compact=compact,
                weight_bits=self.weight_bits,
            )
        else:
            require(self.model is None, "Give --preset or --model, not both.")
            require(self.weight_bits is None, "--weight-bits rounds a trained model's weights; give --model.")
            model, tokenizer = self._random_model(preset)
            model.name = f"{preset} (untrained)"
            model.tokenizer = tokenizer
            if self.preset is None:
                log.warning("This model is untrained. For one that you trained with this attention, add --model.")
        return model.use_backend(self.backend), tokenizer

    def _random_model(self, preset: str) -> "tuple[Model, Tokenizer]":
        import torch

        from minigpt.data.tokenizer import Tokenizer
        from minigpt.model import Model
        from minigpt.system.machine import pick_device, pick_dtype, require_dtype

        require(preset in PRESETS, f"preset is {preset!r}; choose one of {', '.join(PRESETS)}.")
        shape, recipe = PRESETS[preset]
        shape = replace(shape, **given(attention=self.attention, position=self.position, mla_decode=self.mla_decode))
        tokenizer = Tokenizer.train_bpe([], recipe.vocab_size)  # with no text to learn from, each byte is a token
        config = Config(**asdict(shape), vocab_size=recipe.vocab_size, tokenizer_size=tokenizer.vocab_size)
        torch.manual_seed(0)
        dtype = pick_dtype("float32" if self.dtype == "auto" else self.dtype)
        device = pick_device(self.device)
        require_dtype(device, dtype)
        return Model(config).to(device, dtype).eval(), tokenizer


@dataclass(frozen=True)
class PromptOptions:
    """The prompt."""

    prompt: str | None = None
    """The text to continue. Default: "The"."""
    prompt_file: Path | None = None
    """Read the prompt from this file."""
    encoding: str | None = None
    """That file's encoding, if it is not UTF-8 and has no byte order mark; for example cp1252."""
    chat: bool = False
    """Treat the prompt as a user's message, and wrap it in the model's chat template."""
    system: str | None = None
    """With --chat: the system message."""
    chat_variables: str | None = None
    """With --chat: variables for the template, as a JSON object. For Qwen3: '{"enable_thinking": false}'."""

    def text(self) -> str | None:
        require(self.prompt is None or self.prompt_file is None, "Give --prompt or --prompt-file, not both.")
        require(self.encoding is None or self.prompt_file, "--encoding is an option of --prompt-file; leave it out.")
        require(self.chat or self.system is None, "--system is an option of --chat; add --chat.")
        self.variables()
        text = read_text(self.prompt_file, self.encoding, LONGEST_TEXT + 1) if self.prompt_file else self.prompt
        require(text != "", "The prompt is empty; give some text to continue.")
        require(len(text or "") <= LONGEST_TEXT, f"The prompt is over {LONGEST_TEXT:,} characters; shorten it.")
        return text

    @property
    def wants_a_template(self) -> bool:
        return self.chat or self.system is not None or self.chat_variables is not None

    def encode(self, tokenizer: "Tokenizer") -> list[int]:
        text = self.text()
        if text is None:
            require(not self.chat, "--chat needs a question; give --prompt, or --interactive.")
            return tokenizer.encode("The" if tokenizer.can_spell("The") else tokenizer.decode([0]))
        return tokenizer.encode_chat(text, self.system, self.variables()) if self.chat else tokenizer.encode(text)

    def variables(self) -> dict[str, Any]:
        if self.chat_variables is None:
            return {}
        require(self.chat, "--chat-variables is an option of --chat; add --chat.")
        advice = """--chat-variables must be a JSON object, such as '{"enable_thinking": false}'."""
        try:
            variables = json.loads(self.chat_variables)
        except ValueError:
            raise InputError(advice) from None
        require(isinstance(variables, dict), advice)
        taken = sorted(variables.keys() & {"messages", "add_generation_prompt"})
        require(not taken, f"--chat-variables can't set {', '.join(taken)}, which minigpt sets itself; remove that.")
        return variables


@dataclass(frozen=True)
class SamplingOptions:
    """Sampling."""

    max_new_tokens: int = 240
    """How many tokens to generate at most."""
    temperature: float = 0.8
    """Higher values make the text more random. 0 always takes the likeliest token."""
    top_k: int | None = None
    """Sample only among this many of the likeliest tokens."""
    top_p: float | None = None
    """Sample only among the likeliest tokens whose probabilities add up to this."""
    min_p: float | None = None
    """Never sample a token whose probability is below this fraction of the likeliest token's."""
    repetition_penalty: float | None = None
    """Above 1, this makes tokens less likely if they are already in the prompt or the answer."""
    seed: int = 0
    """The same seed gives the same text."""

    def sampler(self, config: Config) -> "Sampler":
        from minigpt.decoding import SETTINGS, Sampler

        return Sampler.of(config, **{name: getattr(self, name) for name in SETTINGS})

    def keywords(self) -> dict[str, Any]:
        return asdict(self)


def require_page(path: Path | None) -> None:
    if path is not None:
        is_page = path.suffix.lower() in (".html", ".htm") or not path.exists()
        require(is_page and not path.is_dir(), f"{path} exists and is not a page; name a .html file.")


def given(**options: object) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
