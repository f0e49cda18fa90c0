"""The inputs that Python computes for each call to a package: positions, the mask, and RoPE's cos and sin.

A model with both local and global layers takes a second mask, `local_mask`. Gemma 3 also takes `local_cos` and
`local_sin`.
"""

from typing import Any

import numpy as np
import torch

from minigpt.attention.rope import Rotary
from minigpt.config import Config
from minigpt.coreml_export.manifest import HIDDEN, Manifest
from minigpt.data.sources import python_reference
from minigpt.data.tokenizer import Tokenizer
from minigpt.layer_config import RopeConfig

Array = np.ndarray[Any, Any]


def sample_ids(tokenizer: Tokenizer, length: int) -> list[int]:
    """So many tokens of real text, on which an export is checked."""
    text = tokenizer.spellable(python_reference()[: 16 * length])
    filler = [index % tokenizer.vocab_size for index in range(length)]  # in case the text is too short
    return (tokenizer.encode(text) + filler)[:length]


def embedding_inputs(manifest: Manifest, ids: list[int], start: int) -> dict[str, Array]:
    inputs = {"ids": np.array([ids], np.int32)}
    if manifest.config.position == "learned":
        positions = np.arange(start, start + len(ids), dtype=np.int32)[None]
        inputs["positions"] = positions.clip(max=manifest.context - 1)  # padding may run past the position table
    return inputs


def body_inputs(manifest: Manifest, tokens: int, start: int) -> dict[str, Array]:
    """All of a body's inputs except `hidden`.

    Padding needs no mask of its own. It comes last, so the causal mask hides it until later tokens overwrite it.
    """
    config = manifest.config
    positions = np.arange(start, start + tokens)
    distance = positions[:, None] - np.arange(manifest.slots)

    def mask(window: int | None) -> Array:
        sees = (distance >= 0) & (distance < (window or manifest.slots))
        return np.where(sees, 0, HIDDEN).astype(np.float16)[None, None]

    inputs: dict[str, Array] = {"position": np.array([start], np.int32)}
    inputs |= {name: mask(window) for window, name in mask_names(config).items()}
    for settings, prefix in rope_prefixes(config).items():  # inside the body, these would move it off the Neural Engine
        rope = Rotary.of(settings, torch.from_numpy(positions)[None], torch.float16)
        inputs |= {f"{prefix}cos": rope.cos.numpy(), f"{prefix}sin": rope.sin.numpy()}
    return inputs


def body_input_names(config: Config) -> list[str]:
    """In the order of `body_inputs`."""
    tables = [prefix + name for prefix in rope_prefixes(config).values() for name in ("cos", "sin")]
    return ["position", *mask_names(config).values(), *tables]


def mask_names(config: Config) -> dict[int | None, str]:
    """By window. A model with both local and global layers needs a mask for each."""
    windows = sorted({layer.window for layer in config.layers}, key=bool)
    return dict(zip(windows, ("mask", "local_mask"), strict=False))


def rope_prefixes(config: Config) -> dict[RopeConfig, str]:
    """How the names of each RoPE's tables begin. Only Gemma's local layers have a second RoPE."""
    ropes = sorted({layer.rope for layer in config.layers if layer.rope.rope_dim}, key=lambda rope: rope != config.rope)
    return dict(zip(ropes, ("", "local_"), strict=False))
