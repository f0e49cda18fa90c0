"""generation_config.json, in which a model's makers say how to sample from it.

`--model-sampling` applies its temperature, top-k, top-p, min-p and repetition penalty. Without `do_sample`, decoding is
greedy. An export keeps the settings that we don't implement too, and transformers applies them all.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from minigpt.errors import require
from minigpt.system.files import read_json

GENERATION = "generation_config.json"

# The settings that our sampler has, with the value that transformers uses when a file leaves one out.
IMPLEMENTED = {"temperature": 1.0, "top_k": 50, "top_p": None, "min_p": None, "repetition_penalty": None}
# The settings that we only pass on to checkpoints and exports, with the value that turns each off.
PASSED_ON = {"no_repeat_ngram_size": 0, "typical_p": 1, "num_beams": 1}


def read_sampling(folder: Path) -> dict[str, Any]:
    """The file's sampling settings, under its own keys. Empty if there is no file, or it has none."""
    path = folder / GENERATION
    content = read_json(path) if path.exists() else {}
    settings = {name: content[name] for name in IMPLEMENTED if content.get(name) is not None}
    if settings or content.get("do_sample"):
        settings["do_sample"] = bool(content.get("do_sample")) and settings.get("temperature") != 0
    settings |= {name: content[name] for name, off in PASSED_ON.items() if content.get(name) not in (None, off)}
    for name, value in settings.items():
        require(isinstance(value, int | float), f"{name} in {path} is {value!r}; make it a number.")
    return settings


def sampler_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments with which our sampler does what transformers does with these settings."""
    ours = {name: settings.get(name, default) for name, default in IMPLEMENTED.items()}
    if not settings.get("do_sample"):
        return ours | {"temperature": 0.0, "top_k": None, "top_p": None, "min_p": None}
    if ours["top_k"] <= 0:  # their way to turn it off
        ours["top_k"] = None
    return ours
