"""What this machine has: a device, and a folder for files that can be made again."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from minigpt.errors import InputError, RunError, require, require_choice

DTYPES = {name: getattr(torch, name) for name in ("float32", "float64", "bfloat16", "float16")}


def pick_device(name: str | torch.device = "auto") -> torch.device:
    """auto means the device that MINIGPT_DEVICE names, or else the best one that is here."""
    if name == "auto":
        name = os.environ.get("MINIGPT_DEVICE") or "auto"
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    present = [kind for kind, count in counts.items() if count]
    if name == "auto":
        return torch.device(present[0])
    with suppress(RuntimeError):
        device = torch.device(name)
        if (device.index or 0) < counts.get(device.type, 0):
            return device
    raise InputError(f"This machine has no device '{name}'; use auto or {' or '.join(present)}.")


def pick_dtype(dtype: str | torch.dtype) -> torch.dtype:
    name = dtype_name(dtype)
    require_choice("dtype", name, DTYPES)
    return DTYPES[name]


def require_dtype(device: torch.device, dtype: torch.dtype) -> None:
    # PyTorch would raise "Cannot convert a MPS Tensor to float64 dtype", because Metal has no such type.
    is_missing = device.type == "mps" and dtype == torch.float64
    require(not is_missing, "Apple's GPU (mps) has no float64; use --dtype float32, or --device cpu.")


def dtype_name(dtype: str | torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def cpu_name() -> str:
    """For a benchmark's report. On Linux, `platform` knows only the architecture."""
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", info.read_text()) if info.is_file() else None
    return named[1] if named else platform.processor() or platform.machine()


def synchronize(device: torch.device) -> None:
    """Wait for queued work, so that a clock measures it."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@contextmanager
def cache_folder(name: str) -> Iterator[Path]:
    """A folder to write in. The user did not name it, so a failure says where it is and how to move it."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "minigpt"
    folder = Path(os.environ.get("MINIGPT_CACHE") or default) / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
    except OSError as error:
        way_out = "set MINIGPT_CACHE to a folder that you can write to, on a disk that has room"
        raise RunError(f"Could not write to {folder} ({error.strerror or error}); {way_out}.") from None
