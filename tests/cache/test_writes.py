"""Policies that change what is stored: `step.store.write`, on every store and codec."""

from dataclasses import dataclass

import pytest
import torch

import minigpt
from helpers import assert_same, fast_logits, feed, manuals_classes, record_logits, tiny_model, tokens
from minigpt.cache.store import Store
from minigpt.lab.checker import Checker
from minigpt.lab.conformance import CacheCheckError

MANUAL = {"__name__": __name__}
exec(manuals_classes(), MANUAL)
MERGING = MANUAL["Merging"](budget=20, threshold=0.0)
EVICTING = MANUAL["Fading"](budget=20)
STORES = [{}, {"store": "fixed"}, {"store": "paged", "page_size": 4}]
CODECS = [{"kv_codec": codec, "kv_bits": 8, "kv_tail": 3} for codec in ("token", "centred", "kivi", "turbo")]
CODECS[-1]["kv_bits"] = 4


@dataclass(frozen=True)
class Doing(minigpt.Policy):
    action: object

    def keep(self, step):
        self.action(step)


def logits_of(model, policy, **options):
    return feed(model, tokens(46), model.new_cache(policy, **options), [40, *[1] * 6])


@pytest.mark.parametrize("options", STORES + CODECS, ids=str)
@pytest.mark.parametrize(("attention", "position"), [("gqa", None), ("gqa", "decoupled"), ("mla", None)])
def test_what_is_written_is_read_back_and_no_fork_sees_it(attention, position, options):
    slots = torch.tensor([0, 5, 33, 69]).expand(2, 1, -1)  # the first token, two of KIVI's groups, and the exact tail

    def negate(step):
        if step.call.decoding:
            step.store.write(slots, step.store.read(slots).map(lambda field: 1 - 2 * field))

    model = tiny_model(attention, position, n_layers=1)
    cache, untouched = model.new_cache(Doing(negate), **options), model.new_cache(**options)
    model(tokens(70, batch=2), cache)
    fork = cache.fork()
    before = fork.stores[0].read().map(torch.clone)
    model(tokens(1, batch=2), cache)
    feed(model, torch.cat([tokens(70, batch=2), tokens(1, batch=2)], dim=1), untouched, [70, 1])

    tolerance = {8: 0.15, 4: 3}.get(options.get("kv_bits"), 1e-12)
    for written, expected in zip(cache.stores[0].read().fields, untouched.stores[0].read().fields, strict=True):
        expected[:, :, slots[0, 0]] = 1 - 2 * expected[:, :, slots[0, 0]]
        assert_same(written, expected, tolerance)
    for field, original in zip(fork.stores[0].read().fields, before.fields, strict=True):
        assert field.equal(original)
    with pytest.raises(ValueError, match="changed tokens"):
        cache.rewind(1)


def test_merging_gives_the_same_logits_alone_and_after_a_fork_on_every_store():
    model, ids = tiny_model(), tokens(46)
    alone = logits_of(model, MERGING)
    assert (alone - logits_of(model, EVICTING)).abs().max() > 0.1
    for options in STORES:
        cache = model.new_cache(MERGING, **options)
        model(ids[:, :40], cache)
        for each in (cache.fork(), cache.fork(), cache):
            assert_same(feed(model, ids[:, 40:], each, 1), alone[:, 40:])


@pytest.mark.slow
def test_merging_works_on_the_compiled_step():
    model, ids = tiny_model(dtype=torch.float32), tokens(46)
    model(ids[:, :40], cache := model.new_cache(MERGING))
    fast = torch.cat([fast_logits(model, column, cache) for column in ids[:, 40:].split(1, dim=1)], dim=1)
    assert_same(fast, logits_of(model, MERGING)[:, 40:], 1e-3)


def test_merging_in_an_engine_leaves_a_shared_prefix_alone():
    model, prefix = tiny_model(), tokens(36)[0].tolist()
    engine = minigpt.Engine(model, pages=64, page_size=4)
    requests = [([*prefix, index], policy) for index, policy in enumerate(["full", MERGING, "full", MERGING, "full"])]
    logits = []
    for prompt, policy in requests:
        engine.add(prompt, 6, temperature=0, cache=model.new_cache(policy))
        logits.append(record_logits(engine.waiting[-1]))
    engine.run()
    assert engine.prompt_tokens_computed == 3 * 37 + 2
    for (prompt, policy), got in zip(requests, logits, strict=True):
        alone = minigpt.generate(model, prompt, 6, temperature=0, cache=model.new_cache(policy))
        assert_same(torch.stack(got), torch.stack([step.logits for step in alone]))


@pytest.mark.parametrize("options", CODECS, ids=str)
def test_merging_changes_the_logits_under_a_codec(options):
    model = tiny_model()
    merged = logits_of(model, MERGING, **options)
    from_merging = (merged - logits_of(model, EVICTING, **options)).abs().mean()
    assert from_merging > 2 * (merged - logits_of(model, MERGING)).abs().mean() or options["kv_bits"] == 4
    assert from_merging > 0.01


SHAPES = [{}, {"attention": "mla"}, {"position": "decoupled"}, {"n_layers": 3, "share_kv": 1}, {"sliding_window": 30}]


@pytest.mark.parametrize(
    "options", [{}, {"allocation": "adaptive"}, *CODECS, {"kv_codec": "kivi", "kv_bits": 2}], ids=str
)
@pytest.mark.parametrize("shape", [SHAPES[0], *(pytest.param(each, marks=pytest.mark.slow) for each in SHAPES[1:])])
@pytest.mark.parametrize("prompt_length", [pytest.param(26, marks=pytest.mark.slow), 58])
def test_the_check_follows_writes(shape, options, prompt_length):
    model, prompt = tiny_model(**shape), tokens(prompt_length)[0].tolist()
    cache = model.new_cache(MERGING, **options)
    checker = Checker(model, prompt, cache)
    differences = [checker(step)["max_diff"] for step in minigpt.generate(model, prompt, 10, cache=cache, seed=0)]
    assert max(differences) < (2e-5 if "kv_codec" in options else 1e-9)


def test_check_cache_notices_a_store_that_loses_writes(monkeypatch):
    assert "writes" in minigpt.check_cache(MERGING, tiny_model())
    monkeypatch.setattr(Store, "rewrite", lambda *_: None)
    with pytest.raises(CacheCheckError, match="writes failed"):
        minigpt.check_cache(MERGING, tiny_model())


@pytest.mark.parametrize("options", [*STORES, CODECS[1]], ids=str)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_change_in_place_is_refused_everywhere(options, mode):
    with mode(), pytest.raises(ValueError, match=r"in place.*store\.write"):
        logits_of(tiny_model(), Doing(lambda step: step.store.read().values[:, :, 0].mul_(2)), **options)


FIRST = torch.zeros(1, 1, 1, dtype=torch.long)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (lambda read: ([0], read(FIRST)), "int64 tensor"),
        (lambda read: (FIRST + 40, read(FIRST)), "from 0 to 39"),
        (lambda read: (FIRST.expand(1, 1, 2), read(FIRST.expand(1, 1, 2))), "twice"),
        (lambda read: (FIRST, read()), "where read"),
        (lambda read: (FIRST, read(FIRST).key), "_replace"),
        (lambda read: (FIRST, read(FIRST).map(lambda field: field / 0)), "NaN"),
    ],
)
def test_a_bad_write_is_named(arguments, words):
    with pytest.raises(ValueError, match=words):
        logits_of(tiny_model(), Doing(lambda step: step.store.write(*arguments(step.store.read))))
