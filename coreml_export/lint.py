"""Check an export against the rules and the known risks of Apple's Neural Engine (ANE).

Others report these rules, and we have not confirmed them on a device:

- Tensors are float16, with static shapes and the layout (1, channels, 1, tokens). Projections are 1×1 convolutions, the
  mask is finite, and the last axis gets padded to 64 bytes (Apple's ml-ane-transformers and coreai-models).
- A tensor has at most 4 axes (FluidAudio; Apple allows 5).
- No axis is longer than 16,384, the limit on older chips (ANEForge).
- The width of each state is a multiple of 32 (coremltools' issue tracker).
- A package is smaller than about 1 GB on iOS, or 2 GB on macOS (ANEMLL).
- There is no `gather`, or any other operation that the ANE can't run (hollance/neural-engine).
- No matrix product exceeds about 32,752, above which the ANE gives infinity
  (https://github.com/sbryngelson/ANEForge/issues/115).
- A part with state is not in 4 bits. Such a model from coremltools 9.0 crashed after 100 to 200 calls
  (https://github.com/apple/coremltools/issues/2716).

We also check that each part's output is finite, that every state is written to, and that tracing has not turned the
position of that write into a constant. The embedding is not checked, because it is a lookup that may run on the CPU.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from minigpt.checkpoint.tokenizer_files import read_tokenizer
from minigpt.coreml_export import float16
from minigpt.coreml_export.convert import weight_bytes
from minigpt.coreml_export.evaluator import Evaluator, type_of
from minigpt.coreml_export.inputs import Array, body_inputs, embedding_inputs, sample_ids
from minigpt.coreml_export.manifest import ALIGNMENT, LARGEST_PACKAGE_MB, LARGEST_PRODUCT, LONGEST_AXIS, Manifest, Part

Level = Literal["error", "warning", "note"]
LEAVE_THE_ANE = ("gather", "scatter", "non_zero", "topk", "while_loop", "cond")


@dataclass(frozen=True)
class Finding:
    level: Level
    part: str
    rule: str
    detail: str


def lint(folder: Path) -> list[Finding]:
    """The size of a part's numbers can't be read from its program, so one chunk of text goes through the parts."""
    manifest = Manifest.read(folder)
    ids = sample_ids(read_tokenizer(folder), manifest.chunk)
    prefill = f"length_{manifest.chunk}"
    hidden = Evaluator(folder / manifest.embedding.path).predict(prefill, embedding_inputs(manifest, ids, 0))["output"]
    findings: list[Finding] = []
    for part in (*manifest.bodies, manifest.head):
        package = Evaluator(folder / part.path)
        if part is manifest.head:
            outputs = package.predict("length_1", {"hidden": hidden[..., -1:]})
        else:
            outputs = package.predict(prefill, {"hidden": hidden, **body_inputs(manifest, manifest.chunk, 0)})
            hidden = outputs["output"]
        broken = [*_lint_package(folder, part, package), *_lint_numbers(package, outputs.values())]
        findings += [Finding(level, part.path, rule, detail) for level, rule, detail in broken]
        findings += _first_of_each_rule(part, package)
    return findings


def _lint_package(folder: Path, part: Part, package: Evaluator) -> Iterator[tuple[Level, str, str]]:
    megabytes = weight_bytes(folder / part.path) / 1e6
    if megabytes > LARGEST_PACKAGE_MB:
        level: Level = "error" if megabytes > 2 * LARGEST_PACKAGE_MB else "warning"
        yield level, "size", f"{megabytes:,.0f} MB; the limit is about 1 GB on iOS and 2 GB on macOS"
    if part.bits == 4 and package.state:
        risk = "reported to crash the Neural Engine after 100 to 200 calls (coremltools 2716)"
        yield "warning", "4 bits with state", f"{risk}; if it does, export with --body-bits 6"


def _lint_numbers(package: Evaluator, outputs: Iterable[Array]) -> Iterator[tuple[Level, str, str]]:
    if not all(np.isfinite(output).all() for output in outputs):
        yield "error", "overflow", f"its output is not finite. {float16.CAUSE}"
        return
    detail = (
        f"a matmul reaches {package.largest_product:,.0f} on a sample of text; the Neural Engine is reported to give "
        f"infinity above about {LARGEST_PRODUCT:,}"
    )
    if package.largest_product > LARGEST_PRODUCT:
        yield "warning", "large products", f"{detail}, so run it with --compute-units CPU_AND_GPU"
    else:
        yield "note", "large products", detail


def _first_of_each_rule(part: Part, package: Evaluator) -> Iterator[Finding]:
    """One finding for each rule that a function breaks, which names the first place where it does."""
    for name, function in package.functions.items():
        first: dict[str, Finding] = {}
        for level, rule, detail in lint_function(function):
            first.setdefault(rule, Finding(level, f"{part.path}:{name}", rule, detail))
        yield from first.values()


def lint_function(function: Any) -> Iterator[tuple[Level, str, str]]:
    operations = [operation for operation in function.operations if not operation.op_type.startswith("const")]
    results = [out for operation in operations for out in operation.outputs]
    for variable in (*function.inputs.values(), *results):
        yield from _lint_tensor(variable)
    for operation in operations:
        yield from _lint_operation(operation)

    for variable in (function.inputs.get("hidden"), *function.outputs):
        if variable is not None and (variable.rank != 4 or variable.shape[2] != 1):
            yield "error", "layout", f"{variable.name} is {variable.shape}, not (1, C, 1, T)"
        elif variable is not None and variable.shape[3] != 1 and variable.shape[3] % ALIGNMENT:
            yield "warning", "alignment", f"a last axis of {variable.shape[3]} gets padded; use a chunk of 32 or 64"

    written = {operation.state.name for operation in operations if operation.op_type == "coreml_update_state"}
    for state in {operation.input for operation in operations if operation.op_type == "read_state"}:
        if state.shape[-1] % ALIGNMENT:
            yield "error", "state width", f"{state.name} is {state.shape[-1]} wide, not a multiple of {ALIGNMENT}"
        if state.name not in written:
            yield "error", "state written", f"{state.name} is read and never written"
    transposes = sum(operation.op_type == "transpose" for operation in operations)
    yield "note", "transposes", f"{transposes} of {len(operations)} operations"


def _lint_tensor(variable: Any) -> Iterator[tuple[Level, str, str]]:
    described = f"{variable.name} has shape {variable.shape}"
    if not all(isinstance(length, int | np.integer) for length in variable.shape):
        yield "error", "static shapes", described
    elif max(variable.shape, default=0) > LONGEST_AXIS:
        yield "error", "axis length", f"{described}, with an axis longer than {LONGEST_AXIS:,}"
    if variable.rank > 4:
        yield "error", "rank", f"{described}, with more than 4 axes"
    if type_of(variable) == np.float32:
        yield "error", "float16", f"{variable.name} is float32"


def _lint_operation(operation: Any) -> Iterator[tuple[Level, str, str]]:
    kind = operation.op_type
    if kind.startswith(LEAVE_THE_ANE):
        yield "error", "placement", f"{operation.name} is a {kind}, which the Neural Engine can't run"
    if kind == "linear" or (kind == "conv" and tuple(operation.weight.shape[2:]) != (1, 1)):
        yield "warning", "convolutions", f"{operation.name} is a projection but not a 1×1 convolution"
    if kind == "slice_update" and operation.begin.val is not None:
        yield "error", "frozen position", f"{operation.name} always writes at {operation.begin.val.tolist()}"
    if kind in ("add", "select"):
        constants = [variable.val for variable in operation.inputs.values() if variable.val is not None]
        if not all(np.isfinite(constant).all() for constant in constants):
            yield "error", "finite mask", f"{operation.name} takes an infinite constant"
