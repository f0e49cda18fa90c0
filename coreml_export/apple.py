"""Run a package on Core ML itself. This needs macOS 15, and has never been run there: see docs/hardware.md."""

import platform
import shutil
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from minigpt.coreml_export.inputs import Array
from minigpt.coreml_export.manifest import COMPILED
from minigpt.coreml_export.settings import ComputeUnits
from minigpt.coreml_export.tools import coremltools
from minigpt.errors import InputError, RunError

# Core ML lets go of an input array some time after `predict` returns, on a thread that doesn't hold Python's lock.
# If that frees the array, the process can crash (apple/coremltools#2827). So every input buffer is also kept here,
# until the process ends.
_INPUT_BUFFERS: list[Array] = []


def has_core_ml() -> bool:
    """Models with state, and packages with several functions, both need macOS 15."""
    return sys.platform == "darwin" and int(platform.mac_ver()[0].partition(".")[0] or 0) >= 15


def compiled(package: Path) -> Path:
    """The compiled model (.mlmodelc) next to a package. It is compiled first if it is missing or out of date.

    Its path stays the same between runs, so that macOS can reuse its own slow compilation for the Neural Engine.
    """
    if package.suffix == COMPILED:
        return package
    path = package.with_suffix(COMPILED)
    # Compare ctime and not mtime, because a package that was copied into place may keep an older mtime.
    changed = max(file.stat().st_ctime for file in (package, *package.rglob("*")))
    if not path.exists() or path.stat().st_ctime < changed:
        with coremltools() as ct, _explained(f"compile {package}", "Export it again."):
            fresh = ct.utils.compile_model(str(package))
        partial = path.with_name(f".{path.name}")
        shutil.rmtree(partial, ignore_errors=True)
        shutil.move(fresh, partial)
        shutil.rmtree(path, ignore_errors=True)
        partial.rename(path)
    return path


class CoreMLPackage:
    """One package, run by Core ML. It has the same `reset` and `predict` methods as `Evaluator`."""

    def __init__(self, package: Path, is_stateful: bool, compute_units: ComputeUnits = "CPU_AND_NE") -> None:
        self.path = compiled(package)
        self.is_stateful = is_stateful
        self.compute_units = compute_units
        self.functions: dict[str, Any] = {}
        self.buffers: dict[tuple[str, tuple[int, ...]], Array] = {}  # by the input's name and shape
        self.state = None

    def reset(self) -> None:
        self.state = None

    def predict(self, function_name: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
        buffers = {name: self._in_buffer(name, array) for name, array in inputs.items()}
        with _explained(f"run {function_name} of {self.path} on {self.compute_units}", _try_other(self.compute_units)):
            function = self._function(function_name)
            if self.is_stateful and self.state is None:
                self.state = function.make_state()  # all functions of the package share this state
            return function.predict(buffers, self.state)

    def _function(self, name: str) -> Any:
        if name not in self.functions:
            with coremltools() as ct:
                units = ct.ComputeUnit[self.compute_units]
                self.functions[name] = ct.models.CompiledMLModel(str(self.path), units, name)
        return self.functions[name]

    def _in_buffer(self, name: str, array: Array) -> Array:
        """Copy an input into a buffer that is never freed."""
        key = (name, array.shape)
        if key not in self.buffers:
            # coremltools would replace a float16 array with a float32 copy, which we could not keep alive.
            dtype = np.float32 if array.dtype == np.float16 else array.dtype
            self.buffers[key] = np.empty(array.shape, dtype)
            _INPUT_BUFFERS.append(self.buffers[key])
        np.copyto(self.buffers[key], array)
        return self.buffers[key]


def placement(package: Path) -> dict[str, int]:
    """How many of the default function's operations Core ML plans to run on each device."""
    path = compiled(package)
    counts = Counter[str]()
    way_out = "See whether it runs elsewhere, with `minigpt coreml verify --compute-units CPU_AND_GPU`."
    with coremltools() as ct, _explained(f"plan {path} for the Neural Engine", way_out):
        plan = ct.models.compute_plan.MLComputePlan.load_from_path(str(path), ct.ComputeUnit.CPU_AND_NE)
    for function in plan.model_structure.program.functions.values():
        for operation in function.block.operations:
            if usage := plan.get_compute_device_usage_for_mlprogram_operation(operation):
                counts[type(usage.preferred_compute_device).__name__] += 1
    return dict(counts)


def _try_other(compute_units: ComputeUnits) -> str:
    # Some models with state fail on the Neural Engine, and run on the GPU (apple/coremltools#2325 and #2553).
    other = "CPU_ONLY" if compute_units == "CPU_AND_GPU" else "CPU_AND_GPU"
    return f"Try `minigpt coreml run` or `verify` with --compute-units {other}, and check the parts' paths."


@contextmanager
def _explained(action: str, way_out: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # coremltools raises plain Exceptions, as well as RuntimeErrors
        reason = " ".join(str(error).split())
        raise RunError(f"Core ML could not {action} ({reason}). {way_out}") from error
