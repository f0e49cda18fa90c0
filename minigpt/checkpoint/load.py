"""`minigpt.load`: load our own checkpoints and pretrained Hugging Face models into the same `Model` class."""

from dataclasses import replace
from pathlib import Path

import torch

from minigpt.checkpoint import native
from minigpt.checkpoint.generation_config import GENERATION
from minigpt.checkpoint.hf_config import eos_ids, read_hf_config, with_defaults
from minigpt.checkpoint.hf_tensors import fill_from_hf
from minigpt.checkpoint.hub import Location, weight_files
from minigpt.checkpoint.tokenizer_files import named_end_ids, read_tokenizer
from minigpt.checkpoint.weights import empty_model, empty_quantised_model, fill_weights, narrow_dtype, read_tensors
from minigpt.config import Config, MLADecode
from minigpt.data.tokenizer import Tokenizer
from minigpt.errors import format_bytes, require, require_memory
from minigpt.model import Model, count_parameters
from minigpt.system.files import SETTINGS, WEIGHTS, read_json
from minigpt.system.machine import dtype_name, pick_device, pick_dtype, require_dtype


def load(
    source: str | Path,
    *,
    revision: str | None = None,
    device: str | torch.device = "cpu",
    dtype: str | torch.dtype = torch.float32,
    mla_decode: MLADecode | None = None,
    attention: str | type | None = None,
    compact: bool = False,
    weight_bits: int | None = None,
) -> tuple[Model, Tokenizer]:
    """Load a model, in eval mode, and its tokenizer. `source` is a zoo name, a folder or a Hugging Face Hub id.

    `revision` pins a model on the Hub to a branch, a tag or a commit's hash.

    `dtype="auto"` takes the 16-bit dtype that the weights are stored in, and otherwise float32.

    A model with an attention of the user's own loads only if `attention` names that class, or it is already imported.

    With `compact`, matrices that are stored in 16 bits stay in 16 bits, and are upcast to `dtype` when they are used.
    This loses no precision, and `generate(fast=True)` is fastest on such a model.

    With `weight_bits` of 8 or 4, the matrices are rounded to that many bits, one at a time as they are read.
    """
    require(weight_bits in (None, 8, 4), f"weight_bits is {weight_bits!r}; choose 8 or 4.")
    device = pick_device(device)
    is_auto = dtype == "auto"
    dtype = pick_dtype(torch.float32 if is_auto else dtype)
    require_dtype(device, dtype)
    location = Location(source, revision)
    folder = location.folder
    config = read_config(folder, attention)
    config = replace(config, mla_decode=mla_decode or config.mla_decode)
    bits = weight_bits or 16
    require_memory(
        bits / 8 * count_parameters(config), f"Even in {bits} bits, the model", "Choose a smaller one.", device
    )
    if not (is_auto or compact or weight_bits):
        _check_memory(config, dtype, device)  # before the download
    location.fetch_the_rest()

    content = read_json(folder / native.CONFIG)
    model_type = content.get("model_type")  # only Hugging Face's configs have this key
    tokenizer = read_tokenizer(folder, model_type)
    if model_type is None:
        _check_run_has_saved(folder)

    matrix_dtype = dtype
    if is_auto or (compact and dtype.itemsize > 2):
        matrix_dtype = narrow_dtype(folder / name for name in weight_files(folder)) or dtype
    dtype = matrix_dtype if is_auto else dtype
    if weight_bits:
        model = empty_quantised_model(config, device, dtype, weight_bits)
    else:
        _check_memory(config, matrix_dtype, device)
        model = empty_model(config, device, dtype, matrix_dtype)

    eos_token_ids = config.eos_token_ids
    if model_type is not None:
        fill_from_hf(model, with_defaults(content), folder)
        # A model's files often disagree on which token ends an answer, so we stop on any that they name.
        if (folder / GENERATION).exists():
            eos_token_ids += eos_ids(read_json(folder / GENERATION))
        eos_token_ids += named_end_ids(folder, tokenizer)
        eos_token_ids = tuple(dict.fromkeys(eos_token_ids))  # without duplicates, in order
    else:
        fill_weights(model, read_tensors([folder / WEIGHTS]), folder)

    # Some models pad their embedding with rows that no token uses. Sampling must never pick those.
    tokenizer_size = tokenizer.vocab_size if tokenizer.vocab_size < config.vocab_size else None
    model.config = replace(model.config, eos_token_ids=eos_token_ids, tokenizer_size=tokenizer_size)
    path = Path(source).expanduser()
    model.name = path.resolve().name if path.is_dir() else str(source)  # a shared page should not give away a path
    model.tokenizer = tokenizer
    if weight_bits and device.type == "cpu":  # compile its product now, and not while someone times a prefill
        with torch.no_grad():
            model(torch.zeros(1, 1, dtype=torch.long))
    return model, tokenizer


def read_config(folder: Path, attention: str | type | None = None) -> Config:
    content = read_json(folder / native.CONFIG)
    if "model_type" in content:
        require(attention is None, "A pretrained model already has its attention; leave that out, or train a model.")
        return read_hf_config(content)
    return native.read_config(content, folder / native.CONFIG, attention)


def _check_memory(config: Config, dtype: torch.dtype, device: torch.device) -> None:
    parameters = count_parameters(config)
    way_out = (
        f"In 16 bits it needs {format_bytes(2 * parameters)}: run it with --dtype bfloat16, "
        "or with --dtype auto if it is stored in 16 bits."
    )
    require_memory(parameters * dtype.itemsize, f"In {dtype_name(dtype)}, the model", way_out, device)


def _check_run_has_saved(folder: Path) -> None:
    is_unsaved_run = (folder / SETTINGS).exists() and not (folder / WEIGHTS).exists()
    require(not is_unsaved_run, f"The run in {folder} has not saved any weights yet; continue it with train --resume.")
