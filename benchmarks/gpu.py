"""`minigpt bench gpu`: every check and timing that needs an NVIDIA GPU, on random weights, beside its target.

Each part runs in a process of its own. So it starts with all of the GPU's memory, and if it crashes, the next one runs.
A missed target or a lack of memory is reported, and is not a failure. The models' weights are in bfloat16, or in
float16 on cards before sm_80. The targets are for an H100:

checks   `make test-device` passes. It runs only from the repository's root.
kernels  At 4,096 tokens, the forward pass reaches 0.9× the speed of SDPA's flash backend. At 32,768, the decode kernel
         reaches 70% of the memory bandwidth, for grouped attention and for MLA.
decode   One sequence at 128 tokens, with --fast, reaches 60% of the bandwidth in the shape of Llama-3.2-1B, and 75% in
         that of Llama-3-8B.
methods  In both shapes, for 32 requests of 8,192 tokens and a budget of 2,048, each of METHODS is 2.5× as fast as the
         full cache.
criti    In the 8B shape, in chunks of 16,384, CritiPrefill is 2.5× as fast as dense SDPA at 131,072 tokens. It is also
         timed at 32,768.
train    This has no target. It times AdamW steps at GPT-2's size, plain and under `torch.compile`.
"""

import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from minigpt.benchmarks.inference import Decoder, criti_race, weight_bytes
from minigpt.benchmarks.kernel_cases import cases
from minigpt.benchmarks.kernel_timing import ceilings, gpu_clock, measure
from minigpt.benchmarks.methods import bench_methods
from minigpt.benchmarks.timing import bandwidth, race, seconds
from minigpt.checkpoint.weights import empty_model
from minigpt.config import Config
from minigpt.errors import InputError, format_bytes, total_memory
from minigpt.lab.tasks import Sample
from minigpt.model import INIT_STD, Model
from minigpt.report.terminal import one_line
from minigpt.serving.generation import prefill
from minigpt.system.files import write_json, write_text
from minigpt.system.machine import pick_dtype

LLAMA: dict[str, Any] = {"vocab_size": 128_256, "attention": "gqa", "n_heads": 32, "n_kv_heads": 8, "rope_base": 5e5}
LLAMA_1B = Config(**LLAMA, d_model=2048, d_ff=8192, n_layers=16, max_seq_len=131_072, tie_embeddings=True)
LLAMA_8B = Config(**LLAMA, d_model=4096, d_ff=14_336, n_layers=32, max_seq_len=131_072)
GPT2 = Config(
    vocab_size=50_304,  # GPT-2's 50,257, rounded up to a multiple of 64
    d_model=768,
    n_heads=12,
    n_layers=12,
    max_seq_len=1024,
    position="learned",
    style="gpt",
    tie_embeddings=True,
)
KERNEL_TOKENS = 4096  # of a prefill
KERNEL_CONTEXT = 32_768  # of a decoding step
CHECKS = Path("tests/device/device_report.py")  # in a checkout; the wheel has no tests
METHODS = ("streaming", "snapkv,allocation=adaptive", "keynorm,every=32")


@dataclass(frozen=True)
class Sizes:
    """The targets are for these sizes, on an H100."""

    small: Config = LLAMA_1B
    large: Config = LLAMA_8B
    trained: Config = GPT2
    decode_length: int = 128
    requests: int = 32
    request_length: int = 8192
    tokens: int = 64
    criti_lengths: tuple[int, int] = (32_768, 131_072)
    criti_budget: int = 2048
    batch_size: int = 16
    repeats: int = 3


class Finding(NamedTuple):
    name: str
    verdict: str  # met, missed, measured (it has no target), passed, failed, out of memory or skipped
    value: float | None = None
    unit: str = ""
    target: float | None = None
    detail: str = ""


class Part(NamedTuple):
    group: str  # what --parts calls it
    name: str
    run: Callable[[], list[Finding]]


def parts_for(device: torch.device, out: Path, sizes: Sizes | None = None) -> list[Part]:
    sizes = sizes or Sizes()
    shorter, longer = sizes.criti_lengths
    return [
        Part("checks", "make test-device", partial(_checks, device, out)),
        Part("kernels", "Triton kernels", partial(_kernels, device)),
        Part("decode", "Decoding, Llama-3.2-1B", partial(_decode, sizes.small, device, sizes, 0.6)),
        Part("decode", "Decoding, Llama-3-8B", partial(_decode, sizes.large, device, sizes, 0.75)),
        Part("methods", "Methods, Llama-3.2-1B", partial(_methods, sizes.small, device, sizes)),
        Part("methods", "Methods, Llama-3-8B", partial(_methods, sizes.large, device, sizes)),
        Part("criti", f"CritiPrefill at {shorter:,}, Llama-3-8B", partial(_criti, shorter, device, sizes, None)),
        Part("criti", f"CritiPrefill at {longer:,}, Llama-3-8B", partial(_criti, longer, device, sizes, 2.5)),
        Part("train", "Training GPT-2, plain", partial(_train, device, sizes, is_compiled=False)),
        Part("train", "Training GPT-2, compiled", partial(_train, device, sizes, is_compiled=True)),
    ]


def bench_gpu(parts: Sequence[Part], device: torch.device, out: Path) -> list[str]:
    """Run the parts and write the report. Gives the names of those that failed, which a missed target does not."""
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    machine = {"device": card, "memory_bytes": total_memory(device), "torch": str(torch.__version__)}
    out.mkdir(parents=True, exist_ok=True)
    print(f"Running {len(parts)} parts on {card}.", flush=True)
    rows = []
    for part in parts:
        for finding in _findings_of(part, device):
            rows.append({"part": part.name, **finding._asdict()})
            print(" | ".join(filter(None, _cells(rows[-1]))), flush=True)
        write_json(out / "gpu.json", machine | {"rows": rows})  # now, in case of an interrupt
        write_text(out / "gpu.md", _report(machine, rows))
    return list(dict.fromkeys(row["part"] for row in rows if row["verdict"] == "failed"))


def _findings_of(part: Part, device: torch.device) -> list[Finding]:
    try:
        return in_own_process(part.run, device)
    except Exception as error:
        # minigpt refuses a size that it knows won't fit, and PyTorch finds out about the others.
        is_too_large = isinstance(error, InputError) and "of memory" in str(error)
        if is_too_large or isinstance(error, torch.OutOfMemoryError | MemoryError):
            return [Finding("", "out of memory", detail=str(error))]
        return [Finding("", "failed", detail="".join(traceback.format_exception(error)))]


def in_own_process(run: Callable[[], list[Finding]], device: torch.device) -> list[Finding]:
    choose_gpu = partial(torch.cuda.set_device, device.index or 0) if device.type == "cuda" else None
    with ProcessPoolExecutor(1, get_context("spawn"), initializer=choose_gpu) as process:
        return process.submit(run).result()


# The parts.


def _checks(device: torch.device, out: Path) -> list[Finding]:
    if not CHECKS.is_file():
        return [Finding("", "skipped", detail="The checks are in the repository; run this command from its root.")]
    report = out / "device-report.md"
    status = subprocess.call([sys.executable, CHECKS, "--device", str(device), "--out", report])
    return [Finding("", "failed" if status else "passed", detail=f"See {report}.")]


def _kernels(device: torch.device) -> list[Finding]:
    findings = []
    report = bench_kernels(device, "float16")
    for row, case in zip(report["kernels"], cases(KERNEL_TOKENS, KERNEL_CONTEXT, report["batch"]), strict=True):
        figure, target = case.target or ("speedup", None)
        unit = f"× {row['baseline']}" if figure == "speedup" else "of the bandwidth"
        finding = _judged(row["case"], row[figure], unit, target)
        if not row["correct"]:
            finding = finding._replace(verdict="failed", detail=f"It differs from float64 by {row['error']:.1e}.")
        findings.append(finding)
    return findings


def _decode(config: Config, device: torch.device, sizes: Sizes, target: float) -> list[Finding]:
    model = _random_model(config, device)
    ids = torch.randint(config.vocab_size, (sizes.decode_length,)).tolist()
    cache = model.new_cache()
    prefill(model, ids[:-1], cache)
    (row,) = race({"fast": Decoder(model, ids, cache, sizes.tokens, fast=True)}, sizes.repeats)
    share = row["median"] * (weight_bytes(model, config.tie_embeddings) + cache.nbytes) / bandwidth(device)
    return [
        _judged("one sequence", row["median"], "tokens/s"),
        _judged("one sequence", share, "of the bandwidth", target),
    ]


def _methods(config: Config, device: torch.device, sizes: Sizes) -> list[Finding]:
    model = _random_model(config, device)
    prompts = torch.randint(config.vocab_size, (sizes.requests, sizes.request_length)).tolist()
    samples = [Sample(ids, []) for ids in prompts]  # random weights find no needles
    budget = sizes.request_length // 4
    full, *rows = bench_methods(model, samples, METHODS, budget, sizes.tokens, repeats=1, fast=True)["rows"]
    ratios = [_judged(row["name"], row["ratio"], "× the full cache", 2.5) for row in rows]
    return [_judged("full", full["median"], "tokens/s"), *ratios]


def _criti(length: int, device: torch.device, sizes: Sizes, target: float | None) -> list[Finding]:
    model = _random_model(sizes.large, device)
    # Long chunks keep a GPU busy. The whole prompt in one would take more memory than the weights do.
    dense, sparse = criti_race(model, length, sizes.criti_budget, repeats=1, chunk_size=8 * sizes.criti_budget)
    return [_judged("dense", dense["median"], "tokens/s"), _judged("criti", sparse["ratio"], "× dense SDPA", target)]


def _train(device: torch.device, sizes: Sizes, is_compiled: bool) -> list[Finding]:
    config = sizes.trained
    model = Model(config).to(device)
    forward = torch.compile(model) if is_compiled else model
    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    ids = torch.randint(config.vocab_size, (sizes.batch_size, config.max_seq_len + 1), device=device)
    inputs = ids[:, :-1]
    targets = ids[:, 1:]
    steps = 10

    def train() -> None:
        for _ in range(steps):
            with torch.autocast(device.type, _dtype_for(device), enabled=device.type == "cuda"):
                logits = forward(inputs)
            F.cross_entropy(logits.float().flatten(0, 1), targets.flatten()).backward()
            optimiser.step()
            optimiser.zero_grad()

    (row,) = race({"training": lambda: steps * targets.numel() / seconds(train, device)}, sizes.repeats)
    return [_judged("AdamW", row["median"], "tokens/s")]


def bench_kernels(device: torch.device, dtype_name: str) -> dict[str, Any]:
    dtype = pick_dtype(dtype_name)
    with torch.cuda.device(device):  # in here, "cuda" means this GPU
        rows_that_fit = total_memory(torch.device("cuda")) // (4 * KERNEL_CONTEXT * 2048 * dtype.itemsize)
        batch = max(1, min(64, rows_that_fit))
        limits = ceilings(dtype, "cuda", gpu_clock)
        rows = list(measure(dtype, "cuda", gpu_clock, limits, timed=(KERNEL_TOKENS, KERNEL_CONTEXT, batch)))
        return {"device": torch.cuda.get_device_name(), "dtype": dtype_name, "batch": batch, **limits, "kernels": rows}


def _random_model(config: Config, device: torch.device) -> Model:
    """It is made on the device, since the host may have less memory than the GPU."""
    dtype = _dtype_for(device)
    model = empty_model(config, device, dtype, dtype)
    for weight in model.parameters():
        if weight.ndim == 2:
            torch.nn.init.normal_(weight, std=INIT_STD)
        else:
            torch.nn.init.ones_(weight)
    return model


def _dtype_for(device: torch.device) -> torch.dtype:
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16


# The report.


def _judged(name: str, value: float, unit: str, target: float | None = None) -> Finding:
    if target is None:
        return Finding(name, "measured", value, unit)
    return Finding(name, "met" if value >= target else "missed", value, unit, target)


def _cells(row: dict[str, Any]) -> list[str]:
    value = "" if row["value"] is None else f"{row['value']:,.2f} {row['unit']}"
    target = "" if row["target"] is None else f"at least {row['target']:.2f}"
    return [row["part"], row["name"], value, target, row["verdict"]]


def _report(machine: dict[str, Any], rows: list[dict[str, Any]]) -> str:
    lines = [f"# minigpt on {one_line(machine['device'])}", ""]
    lines.append(f"It has {format_bytes(machine['memory_bytes'])} of memory, and ran PyTorch {machine['torch']}.")
    lines += ["The weights are random, and the targets are for an H100.", ""]
    lines += ["| Part | Case | Measured | Target | Result |", "|---|---|---|---|---|"]
    lines += [f"| {' | '.join(_cells(row))} |" for row in rows]
    for row in rows:
        if row["detail"]:
            lines += ["", f"## {row['part']} {row['name']}".strip(), "", "````", row["detail"].strip(), "````"]
    return "\n".join(lines) + "\n"
