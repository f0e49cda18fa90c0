"""Project 1: a whole Llama in plain PyTorch, with a KV cache, GQA and MLA. See project_1_llama.md.

    minigpt course grade my_llama.py
    python my_llama.py "Why is the sky blue?"

Shapes: B sequences, T new tokens, S tokens so far, C model width, H query heads, G KV heads, D head width.
"""

from torch import Tensor

from minigpt import Config
from minigpt.course.weights import Layer, Weights, load_weights  # noqa: F401 (`main` will need it)

PROJECT = "llama"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """(..., C) -> (..., C)."""
    raise NotImplementedError


def mlp(x: Tensor, layer: Layer) -> Tensor:
    """SwiGLU: (B, T, C) -> (B, T, C)."""
    raise NotImplementedError


def rope(x: Tensor, positions: Tensor, base: float) -> Tensor:
    """Rotate (..., T, D) queries or keys to their (T,) positions."""
    raise NotImplementedError


def attend(query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Causal attention of the last T of S tokens: (B, H, T, D), (B, G, S, D) and (B, G, S, Dv) -> (B, H, T, Dv)."""
    raise NotImplementedError


class KVCache:
    """What one layer remembers. `length` is the number of tokens so far, and there is room for `capacity`."""

    def __init__(self, capacity: int) -> None:
        raise NotImplementedError

    def append(self, *new: Tensor) -> list[Tensor]:
        """Store some (..., T, width) tensors, such as keys and values. Returns each one's (..., S, width) so far."""
        raise NotImplementedError


def grouped_attention(x: Tensor, layer: Layer, config: Config, cache: KVCache) -> Tensor:
    """MHA, GQA or MQA for the tokens that follow those in the cache: (B, T, C) -> (B, T, C)."""
    raise NotImplementedError


def latent_attention(x: Tensor, layer: Layer, config: Config, cache: KVCache, absorbed: bool) -> Tensor:
    """MLA, in its absorbed or its expanded form: (B, T, C) -> (B, T, C)."""
    raise NotImplementedError


def forward(model: Weights, ids: Tensor, caches: list[KVCache]) -> Tensor:
    """(B, T) new token ids -> (B, T, vocab_size) logits. There is one cache for each layer."""
    raise NotImplementedError


def sample(logits: Tensor, temperature: float, top_p: float) -> Tensor:
    """Draw one token for each row: (B, vocab_size) logits -> (B,) ids."""
    raise NotImplementedError


def generate(
    model: Weights, prompt: list[int], max_new_tokens: int, temperature: float, top_p: float, chunk_size: int
) -> list[int]:
    """The tokens that follow the prompt, without the one that ends the text."""
    raise NotImplementedError


def reply(model: Weights, text: str, max_new_tokens: int, temperature: float, top_p: float) -> str:
    """A chat model's answer to the text, or any other model's continuation of it."""
    raise NotImplementedError


def main(arguments: list[str] | None = None) -> None:
    """Print the reply that the command line asks for. Hand `arguments` to argparse's `parse_args`."""
    raise NotImplementedError


if __name__ == "__main__":
    main()
