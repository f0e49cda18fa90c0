"""Decoding and prefill, beside transformers in float32 and llama.cpp.

In `bench decode`, the fast path is timed in 16 bits and in each of --weight-bits, and llama.cpp has as many threads as
we do. Our paths share one prefill for each length. The last row, `reading the weights`, is the limit for 16 bits: it
reads as many bytes as those weights have, on every core, and computes nothing.
"""

import copy
import inspect
import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from minigpt.benchmarks.llama_cpp import Ask, llama_cpp_process
from minigpt.benchmarks.timing import Reader, bandwidth, matmul_rate, race, seconds
from minigpt.cache.cache import Cache
from minigpt.checkpoint.gguf_export import TYPES, export_gguf
from minigpt.checkpoint.hub import Location
from minigpt.checkpoint.load import load
from minigpt.checkpoint.native import CONFIG
from minigpt.config import Backend
from minigpt.data.sources import python_reference
from minigpt.data.tokenizer import Tokenizer
from minigpt.errors import InputError, require
from minigpt.lab.trials import prefill_all
from minigpt.model import Model
from minigpt.serving.generation import generate, prefill
from minigpt.serving.request import require_request
from minigpt.serving.steps import GenerationStep
from minigpt.system.files import read_json

log = logging.getLogger(__name__)

NewCache = Callable[[Model], Cache]
READING = "reading the weights"


def sample_ids(tokenizer: Tokenizer, length: int) -> list[int]:
    ids = tokenizer.encode(tokenizer.spellable(python_reference()[: 8 * length])) or [0]
    return (ids * (length // len(ids) + 1))[:length]


class Decoder:
    """Each call decodes greedily from a copy of a cache that holds all of `ids` but the last. Gives tokens per second.

    Speed doesn't depend on the stored numbers, so a model with rounded weights may start from the exact one's cache.
    """

    def __init__(
        self,
        model: Model,
        ids: list[int],
        filled: Cache,
        tokens: int,
        fast: bool,
        new_cache: NewCache = Model.new_cache,
    ) -> None:
        self.model = model
        self.last = ids[-1:]
        self.filled = filled
        self.count = tokens
        self.fast = fast
        self.new_cache = new_cache
        self.tokens: list[int] = []

    def __call__(self) -> float:
        cache = self.new_cache(self.model)
        cache.load(self.filled.fork().state())  # a fork alone would be read through a table, unlike a lone sequence
        steps: list[GenerationStep] = []
        while len(steps) <= self.count:  # an end token doesn't end a benchmark
            prompt = [steps[-1].token] if steps else self.last
            left = self.count + 1 - len(steps)
            steps += generate(self.model, prompt, left, temperature=0, cache=cache, fast=self.fast)
        self.tokens = [step.token for step in steps]
        return self.count / sum(step.seconds for step in steps[1:])


class TheirDecoder:
    """The same with transformers: a bare loop on its own cache, without the overhead of its `generate`."""

    def __init__(self, model: Any, ids: list[int], tokens: int) -> None:
        self.model = model
        self.count = tokens
        self.keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        with torch.inference_mode():
            self.prefilled = model(torch.tensor([ids], device=model.device), logits_to_keep=1)
        self.tokens: list[int] = []

    @torch.inference_mode()
    def __call__(self) -> float:
        cache = copy.deepcopy(self.prefilled.past_key_values)
        self.tokens = [int(self.prefilled.logits.argmax())]

        def decode() -> None:
            for _ in range(self.count):
                ids = torch.tensor([self.tokens[-1:]], device=self.model.device)
                self.tokens.append(int(self.model(ids, **{self.keyword: cache}).logits.argmax()))

        return self.count / seconds(decode, self.model.device)


class LlamaCppDecoder:
    """The same with llama.cpp, in its own process."""

    def __init__(self, ask: Ask, ids: list[int], tokens: int) -> None:
        self.ask = ask
        self.ids = ids
        self.count = tokens
        self.tokens: list[int] = []

    def __call__(self) -> float:
        self.tokens, took = self.ask("decode", self.ids, self.count)
        return self.count / took


def their_model(source: str, device: torch.device) -> Any:
    """transformers is no dependency of ours, so without it the default path is the baseline."""
    folder = Location(source).folder
    if not find_spec("transformers") or "model_type" not in read_json(folder / CONFIG):
        log.warning("A baseline needs transformers installed, and a model that it opens. Timing ours alone.")
        return None
    return import_module("transformers").AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device)


def gguf_files(source: str, device: torch.device, folder: Path, bits: Collection[int]) -> dict[int, Path]:
    """A file for each number of bits, or none if llama.cpp can't take part."""
    if device.type != "cpu" or not find_spec("llama_cpp"):
        return {}
    model, tokenizer = load(source)
    files = {each: folder / f"{TYPES[each]}.gguf" for each in bits}
    try:
        for each, path in files.items():
            export_gguf(model, tokenizer, path, each)
    except InputError as error:
        log.warning("Leaving out llama.cpp. %s", error)
        return {}
    return files


def bench_decode(
    source: str,
    device: torch.device,
    lengths: list[int],
    tokens: int,
    repeats: int,
    weight_bits: Sequence[int],
    caches: Sequence[NewCache],
    against: Collection[str],
) -> list[dict[str, Any]]:
    """One row for each length and contender. Each of our paths runs on the full cache, and on each of `caches`.

    A row's peer is the same path on the full cache; and that one's peer is llama.cpp at the same bits.
    """
    exact, tokenizer = load(source, device=device, compact=True)
    caches = [Model.new_cache, *caches]
    for new_cache in caches:
        require_request(exact, [[0] * (max(lengths) + tokens)], new_cache(exact))
        require_whole_periods(new_cache(exact), tokens)
    paths = {"default": load(source, device=device)[0]} if "default" in against else {}
    paths[_fast_name(16)] = exact
    paths |= {_fast_name(bits): load(source, device=device, weight_bits=bits)[0] for bits in weight_bits}
    theirs = their_model(source, device) if "transformers" in against else None
    ceiling = bandwidth(device)

    def at_length(length: int, files: dict[int, Path], processes: ExitStack) -> list[dict[str, Any]]:
        ids = sample_ids(tokenizer, length)
        filled = [new_cache(exact) for new_cache in caches]
        full, *others = filled
        prefill_all(exact, ids[:-1], filled)
        decoders: dict[str, Any] = {}
        traffic = {}  # the bytes that a step reads, where that is known
        peers = {}
        if theirs:
            decoders["transformers"] = TheirDecoder(theirs, ids, tokens)
            traffic["transformers"] = weight_bytes(theirs, exact.config.tie_embeddings) + full.nbytes
        for path, model in paths.items():
            decoders[path] = Decoder(model, ids, full, tokens, path != "default")
            traffic[path] = weight_bytes(model, exact.config.tie_embeddings) + full.nbytes
            for cache, new_cache in zip(others, caches[1:], strict=True):
                name = f"{path}, {cache_name(cache)}"
                decoders[name] = Decoder(model, ids, cache, tokens, path != "default", new_cache)
                peers[name] = path
        for bits, file in files.items():
            name = f"llama.cpp {file.stem}"
            process = llama_cpp_process(str(file), torch.get_num_threads(), 1, length + tokens)
            decoders[name] = LlamaCppDecoder(processes.enter_context(process), ids, tokens)
            traffic[name] = file.stat().st_size + full.nbytes // 2  # its cache is float16
            peers[_fast_name(bits)] = name

        floor = Reader(weight_bytes(exact, exact.config.tie_embeddings), device, tokens)
        *rows, reading = race(decoders | {READING: floor}, repeats, peers=peers)
        for row in rows:
            row["same_tokens"] = decoders[row["name"]].tokens == decoders[rows[0]["name"]].tokens
            if row["name"] in traffic:
                row["share"] = row["median"] * traffic[row["name"]] / ceiling
            if row["name"] == _fast_name(16):
                row["of_reading"] = row["median"] / reading["median"]
        return [{"length": length, **row} for row in (*rows, reading)]

    rows = []
    with TemporaryDirectory() as folder:
        files = gguf_files(source, device, Path(folder), [16, *weight_bits]) if "llama.cpp" in against else {}
        for length in lengths:
            with ExitStack() as processes:
                rows += at_length(length, files, processes)
    return rows


def _fast_name(bits: int) -> str:
    return "fast" if bits == 16 else f"fast, {bits} bits"


def cache_name(cache: Cache) -> str:
    """For a cache other than the plain full one, from which it may differ only in its store."""
    choice = cache.store_choice
    parts = [cache.policy.label()]
    if choice.codec:
        parts.append(type(choice.codec).__name__)
    if choice.as_options()["store"] != "growing":
        parts.append(choice.as_options()["store"])
    return ", ".join(parts)


def weight_bytes(model: torch.nn.Module, is_tied: bool) -> int:
    """The bytes of weights that a step reads. It looks up just one row of an embedding, unless that is the head too."""
    weights = [weight for name, weight in model.named_parameters() if is_tied or "embed" not in name]
    return sum({weight.data_ptr(): weight.nbytes for weight in weights}.values())  # a tied head shares its memory


def require_whole_periods(cache: Cache, tokens: int) -> None:
    """Otherwise a method that evicts once in many steps would be timed with too few evictions, or too many."""
    policy = cache.policy.unwrapped
    every = getattr(policy, "every", None) or 1
    require(
        tokens % every == 0,
        f"--tokens is {tokens}, and {policy.label()} evicts once in {every} tokens; give a multiple of {every}.",
    )


def prefill_rate(model: Model, ids: list[int], **cache_options: Any) -> float:
    cache = model.new_cache(**cache_options)
    return len(ids) / seconds(partial(prefill, model, ids, cache), model.device)


def criti_race(model: Model, length: int, budget: int, repeats: int, chunk_size: int = 512) -> list[dict[str, Any]]:
    """CritiPrefill beside dense prefill on SDPA. On an NVIDIA GPU, CritiPrefill runs on our Triton kernel."""
    ids = torch.randint(model.config.vocab_size, (length,)).tolist()

    def rate(backend: Backend, **cache_options: Any) -> float:
        return prefill_rate(model.use_backend(backend), ids, chunk_size=chunk_size, **cache_options)

    is_cuda = model.device.type == "cuda"
    sparse = partial(rate, "triton" if is_cuda else "sdpa", prefill="criti", prefill_budget=budget)
    return race({"dense": partial(rate, "sdpa"), "criti": sparse}, repeats, warm_up=is_cuda)  # Triton compiles first


def bench_prefill(source: str, device: torch.device, lengths: list[int], repeats: int) -> list[dict[str, Any]]:
    model, tokenizer = load(source, device=device)
    theirs = their_model(source, device)
    config = model.config
    ceiling = matmul_rate(device)
    rows = []

    def their_rate(ids: list[int]) -> float:
        return len(ids) / seconds(partial(TheirDecoder, theirs, ids, 0), device)

    for length in lengths:
        ids = sample_ids(tokenizer, length)
        require_request(model, [ids], model.new_cache())
        contenders = {"transformers": partial(their_rate, ids)} if theirs else {}
        flops = 2 * sum(weight.numel() for weight in model.layers.parameters()) + length * config.mha_values_per_token
        for row in race(contenders | {"default": partial(prefill_rate, model, ids)}, repeats):
            rows.append({"length": length, **row, "share": row["median"] * flops / ceiling})
    return rows
