"""minigpt's own checkpoint: a folder with config.json, model.safetensors and tokenizer.json.

config.json has the fields for layer patterns, sharing, experts and the details of some families only if they are used.
"""

import itertools
import logging
import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from minigpt.checkpoint.generation_config import GENERATION
from minigpt.checkpoint.tokenizer_files import TEMPLATE, TOKENIZER_FILES, write_tokenizer
from minigpt.checkpoint.weights import named_weights, require_standard_modules, unwrapped
from minigpt.config import Config
from minigpt.data.tokenizer import Tokenizer
from minigpt.errors import InputError, require
from minigpt.model import Model
from minigpt.own_attention import OwnAttention, resolved
from minigpt.system.files import (
    WEIGHTS,
    atomic_file,
    finish_replacement,
    json_or_none,
    replacing_files,
    require_format,
    write_json,
)
from minigpt.system.tensor_files import write_tensors

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
CONFIG = "config.json"
MODEL_FILES = (WEIGHTS, CONFIG, *TOKENIZER_FILES)


def save(model: Model, tokenizer: Tokenizer, folder: str | Path, *, overwrite: bool = False) -> None:
    """Write a checkpoint that `minigpt.load` can open. Existing files are replaced only with `overwrite`.

    If the process is killed, the folder loads as either the old model or the new one.
    """
    folder = Path(folder).expanduser()
    config = unwrapped(model).config
    require_standard_modules(model)
    finish_replacement(folder)
    _check_save(folder, overwrite)
    _check_tokenizer(unwrapped(model), tokenizer)

    with replacing_files(folder, MODEL_FILES) as staged:
        write_weights(model, staged)
        write_description(config, tokenizer, staged)
        keep_what_would_be_lost(folder, tokenizer)


def keep_what_would_be_lost(folder: Path, tokenizer: Tokenizer) -> None:
    """Copy the folder's chat template and sampling settings, unless `tokenizer` brings the same ones."""
    template = folder / TEMPLATE
    if template.is_file() and template.read_bytes() != (tokenizer.chat_template or "").encode():
        _keep_a_copy(template)
    generation = folder / GENERATION
    if generation.is_file() and json_or_none(generation) != dict(tokenizer.sampling):
        _keep_a_copy(generation)


def _keep_a_copy(old: Path) -> None:
    """The new model would load this file as its own, so it must go. But it may be the user's work."""
    candidates = (old.with_name(f"{old.name}.old-{number}") for number in itertools.count(1))
    copy = next(path for path in candidates if not os.path.lexists(path))
    with atomic_file(copy) as partial:
        partial.write_bytes(old.read_bytes())
    log.warning("The new model does not have this %s, so it is kept as %s.", old.name, copy)


def _check_save(folder: Path, overwrite: bool) -> None:
    for path in (folder, *folder.parents):
        require(path.is_dir() or not path.exists(), f"{path} is a file, and a model needs a folder; use another name.")
    existing = [name for name in MODEL_FILES if os.path.lexists(folder / name)]
    require(
        overwrite or not existing,
        f"{folder} already holds {', '.join(existing)}; give overwrite=True, or choose another folder.",
    )
    for name in existing:
        require(not (folder / name).is_dir(), f"{folder / name} is a folder; move it, or save somewhere else.")


def _check_tokenizer(model: Model, tokenizer: Tokenizer) -> None:
    """Catch another model's tokenizer. A few added tokens may lack a row of the embedding, as one of Gemma 3's does."""
    size = tokenizer.backend.get_vocab_size(with_added_tokens=False)
    require(
        size <= model.config.vocab_size or tokenizer is model.tokenizer,
        f"The tokenizer has {size} tokens, but the model has only {model.config.vocab_size}; "
        "save the model with its own tokenizer.",
    )


def has_own_config(folder: Path) -> bool:
    """Whether minigpt wrote the folder's config.json."""
    content = json_or_none(folder / CONFIG)
    return isinstance(content, dict) and {"format_version", "vocab_size", "d_model", "n_layers"} <= content.keys()


def write_weights(model: Model, folder: Path, metadata: Mapping[str, str] | None = None) -> None:
    write_tensors(folder / WEIGHTS, named_weights(model), metadata)


def write_description(config: Config, tokenizer: Tokenizer, folder: Path) -> None:
    write_tokenizer(tokenizer, folder)
    write_json(folder / CONFIG, {"format_version": FORMAT_VERSION, **config.as_json()})


def read_config(content: Mapping[str, Any], path: Path, attention: str | type | None = None) -> Config:
    """`attention` is the user's own class, if they have named it."""
    settings = dict(content)
    require_format(settings.pop("format_version", None), FORMAT_VERSION, path)
    unknown = sorted(settings.keys() - {field.name for field in fields(Config)})
    require(not unknown, f"{path} has settings that this version doesn't know: {unknown}; upgrade minigpt.")
    recorded = str(settings.get("attention"))
    if attention or ":" in recorded:
        settings["attention"] = resolved(attention or OwnAttention(recorded), recorded)
    try:
        return Config(**settings)
    except (InputError, TypeError) as error:
        raise InputError(f"{path} is not a valid config: {error}") from None
