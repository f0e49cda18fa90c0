"""`make test-device`: check minigpt on this machine's GPU or Mac, and write one report.

Each step is a process of its own, so that a crash on the device can't take the report with it. A step that is
still running after seven minutes in all is stopped, and reported as unfinished. The report has each step's result and
output, and a list of what was skipped.
"""

import argparse
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch

from minigpt.cli.parsing import command
from minigpt.coreml_export.apple import has_core_ml
from minigpt.errors import RunError
from minigpt.system.machine import pick_device

ROOT = Path(__file__).resolve().parents[2]
TIME_LIMIT = 420  # seconds for all steps together, which leaves one minute of the eight to start and to stop
PYTEST = ["-m", "pytest", "-v", "-rs", "--tb=short", "--color=no", "-m", "not slow"]
MINIGPT = ["-m", "minigpt"]


@dataclass(frozen=True)
class Step:
    name: str
    arguments: list  # Python's
    why_skipped: str | None = None


@dataclass(frozen=True)
class Result:
    name: str
    verdict: str  # passed, failed, unfinished or skipped
    detail: str = ""
    seconds: float = 0
    output: str = ""


def plan(device, scratch):
    """The steps, with the longest last."""
    no_triton = None
    if device.type == "mps" or not find_spec("triton"):
        no_triton = "Triton is not installed, or doesn't run on this device"
    no_gpu = None if device.type == "cuda" else "it needs an NVIDIA GPU"
    no_coremltools = None if find_spec("coremltools") else "coremltools is not installed"
    no_mac = None if has_core_ml() else "it needs macOS 15 or later"
    no_core_ml = no_mac or no_coremltools
    # Without the hardware, Triton's interpreter and the NumPy evaluator stand in. A GPU's time is better spent.
    no_core_ml_tests = no_core_ml if device.type == "cuda" else no_coremltools
    triton_engine = "in the interpreter" if no_gpu else "on the GPU"
    core_ml_engine = "on the NumPy evaluator" if no_mac else "on Core ML"

    checks = "tests/device/device_checks.py"
    export = scratch / "coreml"
    steps = [
        Step("Every attention and cache, with --check", [*PYTEST, checks, "-k", "test_cache"]),
        Step("A few training steps", [*PYTEST, f"{checks}::test_training"]),
        Step("--fast", [*PYTEST, checks, "-k", "test_fast"]),
        Step("CUDA graphs", [*PYTEST, "-m", "", "tests/serving/test_fast_gpu.py"], no_gpu or no_triton),  # slow too
        Step("Triton benchmark", [*MINIGPT, "bench", "kernels", "--out", scratch], no_gpu or no_triton),
        Step("Core ML export", [*MINIGPT, "export", "coreml", "--model", "gqa", "--out", export], no_core_ml),
        Step("Core ML compute plan", [*MINIGPT, "coreml", "lint", export], no_core_ml),
    ]
    for units in ("CPU_AND_NE", "CPU_AND_GPU"):
        arguments = [*MINIGPT, "coreml", "run", export, "--compute-units", units]
        steps.append(Step(f"Core ML benchmark on {units}", arguments, no_core_ml))
    steps.append(Step(f"Core ML tests, {core_ml_engine}", [*PYTEST, "tests/coreml_export"], no_core_ml_tests))
    steps.append(Step(f"Triton tests, {triton_engine}", [*PYTEST, "tests/kernels/test_triton.py"], no_triton))
    return steps


def run(step, device, seconds_left):
    if step.why_skipped:
        return Result(step.name, "skipped", step.why_skipped)
    if seconds_left <= 0:
        return Result(step.name, "unfinished", "no time was left to start it")

    environment = os.environ | {"MINIGPT_DEVICE": str(device), "PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"}
    arguments = [sys.executable, *map(str, step.arguments)]
    started = time.monotonic()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(arguments, cwd=ROOT, env=environment, stdout=log, stderr=log)
        try:
            verdict = "failed" if process.wait(seconds_left) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "unfinished"
            stop(process)
        log.seek(0)
        output = log.read().decode("utf-8", errors="replace")

    totals = re.search(r"^=+ (\d+ \w+.*) in [\d.]+s", output, re.MULTILINE)  # pytest's last line
    detail = totals[1] if totals else f"exit status {process.returncode}"
    if verdict == "unfinished":
        detail = "stopped at the time limit"
    if verdict == "passed" and totals and "passed" not in detail:
        verdict = "skipped"
    return Result(step.name, verdict, detail, time.monotonic() - started, output)


def stop(process):
    """End a step, and the compilers that it started."""
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.wait()
    for child in children:
        if child.is_running():
            child.kill()


def describe(device):
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    packages = [f"{package} {version(package)}" for package in ("torch", "triton", "coremltools") if find_spec(package)]
    software = [platform.platform(), f"Python {platform.python_version()}", *packages]
    return f"Device: {device} ({name}). {', '.join(software)}."


def report(machine, results):
    lines = ["# minigpt device report", "", machine, "", "| Step | Result | Detail | Seconds |", "|---|---|---|---|"]
    lines += [f"| {each.name} | {each.verdict} | {each.detail} | {each.seconds:.0f} |" for each in results]
    lines += ["", "## Skipped", ""]
    for each in results:
        if each.verdict == "skipped":
            lines.append(f"- {each.name}: {each.detail}")
        for reason in re.findall(r"^SKIPPED \[\d+\] \S+ (.*)", each.output, re.MULTILINE):
            lines.append(f"- Part of {each.name}: {reason}")
    for each in results:
        if each.output:
            lines += ["", f"## {each.name}", "", "````", each.output.strip(), "````"]
    return "\n".join(lines) + "\n"


def main(args=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:1 or mps. Default: auto.")
    parser.add_argument("--out", type=Path, default=Path("runs/device-report.md"), help="Default: %(default)s.")
    options = parser.parse_args(args)
    deadline = time.monotonic() + TIME_LIMIT
    device = pick_device(options.device)
    machine = describe(device)
    print(machine, flush=True)
    options.out.parent.mkdir(parents=True, exist_ok=True)

    results = []
    with tempfile.TemporaryDirectory() as scratch:
        for step in plan(device, Path(scratch)):
            print(f"{step.name}: ", end="", flush=True)
            result = run(step, device, deadline - time.monotonic())
            print(f"{result.verdict} ({result.detail})", flush=True)
            results.append(result)
            options.out.write_text(report(machine, results), encoding="utf-8")  # now, in case of an interrupt

    print(f"Wrote {options.out}, after {sum(result.seconds for result in results):.0f} seconds.")
    bad = [result.name for result in results if result.verdict in ("failed", "unfinished")]
    if bad:
        raise RunError(f"These steps failed or did not finish: {'; '.join(bad)}. Their output is in {options.out}.")


if __name__ == "__main__":
    with command():
        main()
