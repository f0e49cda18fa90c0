"""`minigpt.check_cache`: tests what every cache must get right, whichever tokens it chooses to evict.

Its byte count is true, two runs agree, no token sees the future, and each row of a batch gets what it gets alone. Its
logits equal the uncached pass while nothing has been dropped, and later tokens read what a policy wrote. If the policy
sets `chunk_invariant`, the chunk size changes nothing.

`minigpt.check_attention` also tests that every weight gets a gradient, that the weights alone restore the model, and
that every cache method equals its slow form.
"""

import copy
import logging
from collections.abc import Iterator, Sequence
from dataclasses import fields
from itertools import accumulate
from typing import Any, get_args

import torch
from torch import Tensor

from minigpt.cache.cache import Cache
from minigpt.cache.eviction import what_is_wrong_with
from minigpt.cache.policies import POLICIES
from minigpt.cache.policy import Policy
from minigpt.cache.step import Step
from minigpt.check import tolerance
from minigpt.checkpoint.weights import empty_model
from minigpt.config import Attention, Config
from minigpt.errors import InputError, require
from minigpt.lab.checker import Checker
from minigpt.model import Model
from minigpt.own_attention import resolved, with_options
from minigpt.serving.generation import generate

log = logging.getLogger(__name__)

EVERYTHING = 10**9
HOOKS = ("keep", "attend", "rotate", "for_layer")


class CacheCheckError(AssertionError):
    """Says which property failed, on which attention, and at which step."""


def check_cache(policy: str | Policy = "full", model: Model | None = None, **options: Any) -> list[str]:
    """Check `model.new_cache(policy, **options)`, on `model`, or on a tiny model of each attention.

    Gives the names of the properties that hold, or raises CacheCheckError. A small budget keeps it quick.
    """
    budget = options.get("budget") or getattr(policy, "budget", None) or 16
    length = max(48, min(2 * budget + 16, 1024))
    block = 4 if policy == "landmark" else 0
    # With decoupled RoPE, GQA has several KV heads that must all keep the same tokens.
    shapes: list[tuple[Any, Any]] = [*((kind, None) for kind in get_args(Attention)), ("gqa", "decoupled")]
    models = [model] if model else [sharp_model(kind, length, position=at, landmark_block=block) for kind, at in shapes]
    for each in models:
        with torch.no_grad():
            passed = _Trial(each, policy, options, min(length, each.config.max_seq_len)).run()
    if isinstance(policy, Policy) and all(getattr(type(policy), name) is getattr(Policy, name) for name in HOOKS):
        log.warning("%s overrides none of %s, so it is the full cache.", type(policy).__name__, ", ".join(HOOKS))
    return passed


def check_attention(attention: type | str, **settings: Any) -> list[str]:
    """Check a subclass of `minigpt.Attention` in a tiny model. `settings` are its options, or those of a `Config`.

    Gives the names of the properties that hold, or raises CacheCheckError.
    """
    own: Any = resolved(attention)
    of_config = {
        each.name: settings.pop(each.name) for each in fields(Config) if each.name in settings.keys() - own.options
    }
    model = sharp_model(with_options(own.cls, own.options | settings), 48, **of_config)
    trial = _Trial(model, "full", {}, 48)
    trial.check_weights()
    with torch.no_grad():
        in_chunks = trial.feed(trial.ids, trial.chunks)
        rule = "cached logits differ from the uncached pass; let tokens see each other only through cache.attend"
        trial.compare("caching", in_chunks, model(trial.ids), rule)
        passed = ["gradients", "reloading", "caching", *trial.run()]
        for policy in [name for name in POLICIES if name not in ("full", "landmark")]:
            try:
                _Trial(model, policy, {"budget": 16}, 48).check_slow_pass(f"cache {policy}")
                passed.append(f"cache {policy}")
            except InputError as refusal:
                log.warning("The cache %s refuses this attention: %s", policy, refusal)
        _Trial(model, "full", {"kv_bits": 8, "kv_tail": 2}, 48).check_slow_pass("8 bits")
    return [*passed, "8 bits"]


def sharp_model(attention: str, length: int, **options: Any) -> Model:
    """Its weights are so large that a wrong position or mask shows in the logits. float64 rules out rounding."""
    sizes: dict[str, Any] = {"vocab_size": 64, "d_model": 32, "n_layers": 3, "max_seq_len": length}
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = Model(Config(attention=attention, **sizes | options))
        for weight in model.parameters():
            if weight.ndim == 2:
                weight.normal_(std=1.5 * weight.size(1) ** -0.5)
    return model.double().eval()


class _Trial:
    def __init__(self, model: Model, policy: str | Policy, options: dict[str, Any], length: int) -> None:
        require(length >= 24, f"The check needs a context of 24 tokens, and the model has {length}.")
        self.model = model
        self.policy = policy
        self.options = options
        generator = torch.Generator().manual_seed(0)
        self.ids = torch.randint(model.config.vocab_size, (2, length), generator=generator).to(model.device)
        self.has_written = False  # whether the policy has called `store.write`
        # The prompt comes in uneven chunks, the last of one token. Single steps and one more chunk follow.
        self.prompt = length - 12
        self.chunks = [7, self.prompt - 8, 1, *[1] * 6, 4, 1, 1]

    def run(self) -> list[str]:
        cache = self.new_cache()
        logits = self.feed(self.ids[:1], self.chunks, cache)
        again = self.feed(self.ids[:1], self.chunks)
        self.compare("repeatability", again, logits, "a second cache gave other logits; keep state in step.state")
        self.check_causality(logits, cache)
        if cache.chunk_invariant:
            for chunks in ([1] * self.ids.size(1), [self.prompt, 12]):
                self.compare("chunking", self.feed(self.ids[:1], chunks), logits, "other chunks gave other logits")
        self.check_padding(logits)
        writes = ["writes"] if self.has_written else []
        if writes:
            self.check_slow_pass("writes")
        self.check_full_budget()
        chunking = ["chunking"] if cache.chunk_invariant else []
        return ["bytes", "repeatability", "causality", *chunking, "padding", *writes, "full budget"]

    def check_causality(self, logits: Tensor, cache: Cache) -> None:
        for step in (3, self.prompt // 2, self.prompt - 2, self.prompt + 8):
            if step < self.prompt:
                step -= step % cache.policy.prefill_segment()  # the queries of a segment may choose together
            changed = torch.cat([self.ids[:1, :step], self.ids[1:, step:]], dim=1)
            other = self.feed(changed, self.chunks)
            self.compare("causality", other[:, :step], logits[:, :step], f"changing the tokens from {step} moved it")

    def check_padding(self, logits: Tensor) -> None:
        """Each row of a batch must get the logits that it gets alone, whether or not the rows are equally long."""
        for padding in (0, 9, self.prompt - 3):
            both = self.feed(self.ids, self.chunks, self.new_cache(padding=(0, padding)))
            edges = [max(0, edge - padding) for edge in accumulate(self.chunks)]
            chunks = [stop - start for start, stop in zip([0, *edges], edges, strict=False) if stop > start]
            solo = self.feed(self.ids[1:, padding:], chunks, self.new_cache(self.prompt - padding))
            what = f"the second row of a batch, after {padding} pads, differs from its solo run; treat each row apart"
            self.compare("padding", both[1:, padding:], solo, what)
            self.compare("padding", both[:1], logits, "the first row of a batch differs from its solo run")

    def check_weights(self) -> None:
        """Training must reach every weight, and the weights alone must make the same model again."""
        model = self.model
        logits = model(self.ids)
        logits.sum().backward()
        for name, weight in model.named_parameters():
            is_sound = weight.grad is not None and weight.grad.isfinite().all()
            if weight.requires_grad and ".self_attn." in name and not is_sound:
                self.fail("gradients", 0, f"{name} gets no finite gradient; use it in forward, or remove it")
        twin = empty_model(model.config, model.device, model.dtype, model.dtype)
        twin.load_state_dict(model.state_dict())
        self.compare("reloading", twin(self.ids), logits, "a model with the same weights gave other logits")

    def check_slow_pass(self, name: str) -> None:
        """As `--check` does. That pass also follows what a policy has written."""
        cache = self.new_cache()
        prompt = self.ids[0, : self.prompt].tolist()
        checker = Checker(self.model, prompt, cache)
        for step in generate(self.model, prompt, 12, cache=cache, seed=0):
            difference = checker(step)["max_diff"] or 0
            if not difference <= checker.tolerance:
                self.fail(name, step.position, f"the slow pass differs by {difference:.2g}")

    def check_full_budget(self) -> None:
        """A cache must equal the uncached pass for as long as it reads every token, and has changed none."""
        expected = self.model(self.ids[:1])
        endless = self.new_cache(endless=True)
        if getattr(endless.policy.unwrapped, "budget", None) == EVERYTHING:
            self.has_written = False
            logits = self.feed(self.ids[:1], self.chunks, endless)
            if not self.has_written:
                self.compare("full budget", logits, expected, "with room for all, it differs from the uncached pass")
        self.has_written = False
        cache = self.new_cache(1, endless=True, same_policy=True)
        for step in range(self.ids.size(1)):
            logits = self.model(self.ids[:1, step : step + 1], cache)
            if self.has_written or cache.tokens_read < self.model.config.slots_between(0, step) + 1:
                break
            what = "it read every token, yet differs from the uncached pass"
            self.compare("full budget", logits, expected[:, step : step + 1], what, first=step)

    def new_cache(
        self, prompt: int = 0, padding: Sequence[int] = (), endless: bool = False, same_policy: bool = False
    ) -> Cache:
        policy, options = self.policy, dict(self.options)
        if endless:
            options |= {"kv_tail": EVERYTHING} if options.get("kv_bits") or options.get("kv_codec") else {}
            options |= {"prefill_threshold": EVERYTHING} if options.get("prefill") == "criti" else {}
        if endless and not same_policy:
            without_prefill = {name: value for name, value in options.items() if not name.startswith("prefill")}
            policy = copy.copy(self.model.new_cache(policy, **without_prefill).policy)
            options = {name: value for name, value in options.items() if not hasattr(policy, name)}
            if getattr(policy, "budget", None):
                object.__setattr__(policy, "budget", EVERYTHING)
        if options.get("store") == "fixed":
            options.setdefault("capacity", 2 * self.ids.size(1))
        cache = self.model.new_cache(policy, **options)
        cache.expect_prompt(prompt or self.prompt, padding)
        cache.observers.append(self.check_survivors)
        return cache

    def feed(self, ids: Tensor, chunks: Sequence[int], cache: Cache | None = None) -> Tensor:
        is_audited = cache is not None
        cache = cache or self.new_cache()
        before = held_bytes(cache.policies)
        parts = []
        for part in ids.split(list(chunks), dim=1):
            parts.append(self.model(part, cache))
            if is_audited:
                self.check_bytes(cache, before)
        return torch.cat(parts, dim=1)

    def check_survivors(self, step: Step, slots: Tensor | None) -> None:
        self.has_written |= bool(step.store.writes)
        problem = (
            None if slots is None else what_is_wrong_with(slots, step.store.lengths, step.policy.has_unequal_heads)
        )
        if problem:
            self.fail("keep", step.call.stop - 1, problem)

    def check_bytes(self, cache: Cache, policy_bytes: int) -> None:
        """Find every tensor that the cache can reach, without asking it."""
        if held_bytes(cache.policies) != policy_bytes:
            self.fail("bytes", cache.seen - 1, "the policy object holds tensors uncounted; keep them in step.state")
        held = 0
        for sequence in cache.sequences:
            held += held_bytes([sequence.states, [layer.policy_state for layer in sequence.layers.values()]])
            held += sum(map(_bytes_in_use, sequence.stores.values()))
        if held != cache.nbytes:
            self.fail("bytes", cache.seen - 1, f"it reports {cache.nbytes:,} bytes and holds {held:,}; clone any view")

    def compare(self, name: str, actual: Tensor, expected: Tensor, what: str, first: int = 0) -> None:
        if not actual.numel():
            return
        difference = (actual - expected).abs().amax(dim=(0, 2))
        for step in (~(difference <= tolerance(expected))).nonzero()[:1].flatten().tolist():
            self.fail(name, first + step, f"{what} (a logit is off by {difference[step]:.2g})")

    def fail(self, name: str, step: int, what: str) -> None:
        config = self.model.config
        raise CacheCheckError(f"{name} failed at step {step} with {config.attention}, {config.position}: {what}.")


def _bytes_in_use(store: Any) -> int:
    in_pool = sum(field[:, :, : store.lengths.sum()].nbytes for field in store.pool.buffers.kv.fields)
    return in_pool + held_bytes([getattr(store, name, None) for name in ("exact", "profile", "grids")])


def held_bytes(root: object) -> int:
    """The memory behind every tensor that `root` refers to. A view holds on to the whole of its tensor."""
    storages = [tensor.untyped_storage() for tensor in _tensors(root, set())]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _tensors(root: object, visited: set[int]) -> Iterator[Tensor]:
    if id(root) in visited:
        return
    visited.add(id(root))
    if isinstance(root, Tensor):
        yield root
        return
    children = root.values() if isinstance(root, dict) else root if isinstance(root, list | tuple | set) else None
    for child in getattr(root, "__dict__", {}).values() if children is None else children:
        yield from _tensors(child, visited)
