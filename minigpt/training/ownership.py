"""Tell the files that minigpt wrote from a user's files of the same names, by what they hold."""

import re
from pathlib import Path

from minigpt.checkpoint import native
from minigpt.checkpoint.generation_config import GENERATION
from minigpt.checkpoint.tokenizer_files import TEMPLATE, TOKENIZER_FILES
from minigpt.errors import InputError
from minigpt.system.files import SETTINGS, WEIGHTS, has_run_settings, json_or_none
from minigpt.system.tensor_files import open_tensors
from minigpt.training.recipe import NEW_TOKENIZERS

METRICS = "metrics.jsonl"
PLOT = "loss.png"
LOCK = ".lock"
OPTIMISER = "optimizer-{}.safetensors"
RUN_FILES = (SETTINGS, native.CONFIG, WEIGHTS, *TOKENIZER_FILES, METRICS, PLOT)  # and one OPTIMISER


def own_files(folder: Path) -> list[str]:
    """The names of the files in `folder` that a run or `minigpt.save` wrote."""
    saved_step = _saved_step(folder)
    is_run = has_run_settings(folder) or saved_step is not None
    is_model = native.has_own_config(folder)

    names = set()
    if is_run or is_model:
        names |= {WEIGHTS, *TOKENIZER_FILES}
    if is_run:
        names |= {METRICS, PLOT, OPTIMISER.format(saved_step)}
        names |= {path.name for path in optimiser_files(folder).values() if _holds_optimiser_state(path)}
    # A file that can't be parsed says nothing about itself. In a run, it is taken to be ours, and damaged.
    for name, is_recognised in ((SETTINGS, has_run_settings(folder)), (native.CONFIG, is_model)):
        if is_recognised or (is_run and json_or_none(folder / name) is None):
            names.add(name)
    if _made_its_own_tokenizer(folder):  # only a pretrained model's tokenizer brings these two
        names -= {TEMPLATE, GENERATION}
    return sorted(name for name in names if (folder / name).is_file())


def files_that_are_not_data(folder: Path) -> list[Path]:
    """Our own files in `folder`, with the run's lock and the copies that overwriting kept."""
    copies = [path for name in (TEMPLATE, GENERATION) for path in folder.glob(f"{name}.old-*")]
    return [folder / name for name in (*own_files(folder), LOCK)] + copies


def optimiser_files(folder: Path) -> dict[int, Path]:
    """The files that are named like an optimiser's state, by step."""
    files = {}
    for path in folder.glob(OPTIMISER.format("*")):
        match = re.fullmatch(r"optimizer-([1-9][0-9]*)\.safetensors", path.name)
        if match:
            files[int(match[1])] = path
    return files


def _saved_step(folder: Path) -> str | None:
    try:
        with open_tensors(folder / WEIGHTS) as file:
            metadata = file.metadata() or {}
    except InputError:
        return None
    return metadata.get("step") if "train_seconds" in metadata else None


def _holds_optimiser_state(path: Path) -> bool:
    try:
        with open_tensors(path) as file:
            return "loss_scale" in list(file.keys()) or "train_seconds" in (file.metadata() or {})
    except InputError:
        return False


def _made_its_own_tokenizer(folder: Path) -> bool:
    if not has_run_settings(folder):
        return False
    recipe = json_or_none(folder / SETTINGS)["recipe"]
    return not recipe.get("init") and recipe.get("tokenizer", "bpe") in NEW_TOKENIZERS
