"""Measuring what a cache method costs and loses: the checks, the sweep, the inspector, and conversion to MLA."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from minigpt.lab.harness import LM as LM


def __getattr__(name: str) -> Any:
    """`LM` loads on first use, because lm_eval is an extra, and is slow to import."""
    if name != "LM":
        raise AttributeError(f"module 'minigpt.lab' has no attribute {name!r}")
    return import_module("minigpt.lab.harness").LM
