"""`minigpt.Attention`: the base of an attention that a user writes, outside the package."""

from pathlib import Path
from typing import Any

import torch

from minigpt import own_attention
from minigpt.attention.grouped import GroupedAttention
from minigpt.attention.rope import rotations_by_layer
from minigpt.cache.interface import Expand, Rope
from minigpt.cache.plain import PlainLayerCache
from minigpt.cache.store import values_per_token
from minigpt.config import Config, LayerConfig
from minigpt.errors import InputError, require
from minigpt.kernels.backends import SDPA
from minigpt.kernels.inputs import KV
from minigpt.user_code import line_of

INHERITED = ("qkv_proj", "q_norm", "k_norm", "o_proj", "gate_proj")
TOKENS = 4  # of the pass that measures it


class Attention(GroupedAttention, own_attention.Attention):
    """Subclass this, and override `forward`. It starts as grouped.py, whose projections you may use or replace.

    You inherit `qkv_proj`, which gives the queries, keys and values as (B, T, heads × D) each, and `o_proj`, `n_heads`,
    `n_kv_heads`, `scale`, `config` and `layer`. Replace or `del` any of them in `__init__`, and add ordinary modules.
    The model initialises every matrix itself, and leaves other parameters as you made them.

    Keys and values may have any widths, and the same number of heads, which divides `n_heads`. The cache's size is
    measured on a few tokens, so it needs no formula. To store a latent as mla.py does, leave `value` out of the `KV`,
    and pass `expand=`, a function from what is stored to keys and values. Quest and Radar then need an absorbed form
    for when `cache.decoding` is true.

    In Python, give the class or its address as `Config(attention=...)`. An option named like one of a command's own
    flags becomes `--attention-NAME`. `--fast` runs the class as ordinary PyTorch between the fast products.
    """

    def __init__(self, config: Config, layer: LayerConfig) -> None:
        super().__init__(config, layer)
        assert isinstance(config.attention, own_attention.OwnAttention)
        vars(self).update(config.attention.options)

    @classmethod
    @torch.inference_mode(False)
    def measure(cls, config: Config) -> tuple[int, int]:
        """Run one layer on a few tokens, and look at what it has stored. A mistake in the class shows here first."""
        layer = next((each for each in config.layers if each.stores_tokens), config.layers[0])
        cache = _NotingCache(window=None, landmark_block=0)
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            rope = rotations_by_layer(config, torch.arange(TOKENS)[None], torch.float32, SDPA)[layer.index]
            try:
                module = cls(config, layer).float()
                for weight in module.parameters():
                    torch.nn.init.uniform_(weight, 0, 0.1)
                out = module(torch.rand(1, TOKENS, config.d_model, dtype=torch.float32), rope, cache)
                shape = tuple(out.shape)
                out.sum().backward()
            except Exception as error:  # the user's class can raise anything
                line = line_of(error, Path(cls.forward.__code__.co_filename))
                raise InputError(f"{cls.__name__} failed on {TOKENS} tokens{line}: {error!r}. Mend it.") from None
        _check(module, shape, cache)
        assert cache.kv is not None
        return values_per_token(cache.kv), min(field.size(1) for field in cache.kv.fields)


class _NotingCache(PlainLayerCache):
    query_heads: tuple[int, ...] = ()  # in each call

    def attend(self, query: Any, new: KV | None, rope: Rope, scale: float, expand: Expand | None = None) -> Any:
        self.query_heads += (query.size(1),)
        return super().attend(query, new, rope, scale, expand)


def _check(module: Attention, shape: tuple[int, ...], cache: _NotingCache) -> None:
    name = type(module).__name__
    config = module.config
    require(
        cache.query_heads == (config.n_heads,),
        f"{name}.forward must call cache.attend once, with queries of {config.n_heads} heads (n_heads). To take "
        "several attentions, give them as different heads.",
    )
    require(shape == (1, TOKENS, config.d_model), f"{name}.forward must give (B, T, d_model), and gave {shape}.")
    tensors = [value for each in module.modules() for value in vars(each).values() if torch.is_tensor(value)]
    require(
        not tensors and not list(module.buffers()),
        f"{name} holds a tensor that a checkpoint would lose; make it an nn.Parameter, or compute it in forward.",
    )
    for path, weight in module.named_parameters():
        part = path.split(".")[0]
        require(
            weight.grad is not None or not weight.requires_grad or part not in INHERITED,
            f"{name} never uses its {part}; use it, leave out the flag that adds it, or `del self.{part}` in __init__.",
        )
