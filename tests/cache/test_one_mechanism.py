"""Whatever route a request takes through the one store, pass and loop, it gets the logits that it gets alone."""

import random
from dataclasses import dataclass, replace

import pytest
import torch

import minigpt
from helpers import (
    DESIGNS,
    VARIANTS,
    allocated_bytes,
    assert_counts_equal_tables,
    assert_same,
    record_logits,
    tiny_model,
    tokens,
)
from minigpt.cache.policies import POLICIES
from minigpt.decoding import Sampler

NEW_TOKENS = 9
SCORED = ["snapkv", "h2o", "tova", "keynorm", "keydiff", "rkv", "expected", "kvzip", "random"]
SHAPES = [{}, {}, {}, {"sliding_window": 20}, {"landmark_block": 4}, *DESIGNS.values()]


@dataclass
class Request:
    ids: list
    options: dict


def random_request(rng, model, codec):
    """The first policy, of a random few, that this model can take."""
    while True:
        name = rng.choice(list(POLICIES))
        options = {"policy": name, "chunk_size": rng.choice([5, 16, 512]), **codec}
        if name != "full":
            options["budget"] = rng.choice([12, 16])
        if name in SCORED:
            options["allocation"] = rng.choice(["uniform", "pyramid", "adaptive", *["global"] * (name == "kvzip")])
            options["evict"] = rng.choice(["once", "turns", *["always"] * (name != "kvzip")])
            if rng.random() < 0.3 and name != "kvzip":  # which would refuse a draft
                options |= {"every": 3, "evict": "always"}
        try:
            model.new_cache(**options)
        except ValueError:
            continue
        # Repeated tokens would tie in the first layer, and then rounding would decide which of them stays.
        return Request(rng.sample(range(50), rng.randint(1, 40)), options)


def greedy(model, ids, cache, count=NEW_TOKENS, **options):
    steps = list(minigpt.generate(model, ids, count, temperature=0, cache=cache, **options))
    return [step.token for step in steps], torch.stack([step.logits for step in steps])


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 150))])
def test_a_request_gets_the_same_logits_by_every_route(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    variant, shape = rng.choice(VARIANTS), rng.choice(SHAPES)
    model = tiny_model(*(("gqa", "rope") if "landmark_block" in shape else variant), **shape)
    codec = rng.choice([{}, {}, {}, *({"kv_codec": name} for name in ("token", "kivi", "turbo"))])
    request, *others = (random_request(rng, model, codec) for _ in range(4))
    store = rng.choice(["growing", "fixed", "paged"])

    def new_cache():
        return model.new_cache(**request.options, store=store)

    answer, expected = greedy(model, request.ids, new_cache())

    draft = tiny_model(*variant, n_layers=1)
    for each in (model, draft):  # one is nearly always right, and the other nearly always wrong
        assert_same(greedy(model, request.ids, new_cache(), draft=each)[1], expected)

    cache = new_cache()
    greedy(model, request.ids, cache, 3)
    cache.save(tmp_path / "cache.safetensors")
    fork, astray = cache.fork(), cache.fork()
    greedy(model, [answer[2] ^ 1], astray)
    for each in rng.sample([cache, fork, model.load_cache(tmp_path / "cache.safetensors")], 3):
        assert_same(greedy(model, answer[2:3], each, NEW_TOKENS - 3)[1], expected[3:])

    engine = minigpt.Engine(model, pages=16, page_size=4, tokens_per_step=24, **codec)
    everyone = rng.sample([request, *others], 4)
    logits = []
    for each in everyone:
        policy = {name: value for name, value in each.options.items() if name != "kv_codec"}
        engine.add(each.ids, NEW_TOKENS, temperature=0, cache=model.new_cache(**policy))
        logits.append(record_logits(engine.waiting[-1]))
    while engine.running or engine.waiting:
        engine.step()
        assert_counts_equal_tables([engine.pages.default_cache, *(each.cache for each in engine.running)])
    for each, own in zip(everyone, logits, strict=True):
        assert_same(torch.stack(own), greedy(model, each.ids, model.new_cache(**each.options))[1])

    by_sampler, sample = {}, Sampler.__call__
    monkeypatch.setattr(
        Sampler, "__call__", lambda s, x, *text: by_sampler.setdefault(s, []).append(x) or sample(s, x, *text)
    )
    prompts = [each.ids for each in everyone]
    answers = minigpt.generate_batch(model, prompts, NEW_TOKENS, temperature=0, cache=new_cache())
    assert answers[everyone.index(request)] == answer
    assert min((torch.stack(each) - expected).abs().max() for each in by_sampler.values()) < 1e-9


@pytest.mark.parametrize("seed", range(6))
def test_any_family_of_forks_that_write_rewind_and_evict_stay_apart(seed):
    rng, model = random.Random(seed), tiny_model(n_layers=1, max_seq_len=2048)
    options = {"policy": "streaming", "budget": 40} if seed % 2 else {}
    family = [(model.new_cache(store=["growing", "fixed", "paged"][seed % 3], **options), [])]
    for turn in range(60):
        cache, text = rng.choice(family)
        action = rng.choice(["feed", "feed", "fork", "rewind", "drop"])
        if action == "fork":
            family.append((cache.fork(), list(text)))
        elif action == "drop" and len(family) > 1:
            family = [each for each in family if each[0] is not cache]
        elif action == "rewind" and not options:
            del text[rng.randint(len(text) // 2, len(text)) :]
            cache.rewind(cache.seen - len(text))
        else:
            new = tokens(rng.choice([1, 1, 3, 20]), seed=turn)
            text += new[0].tolist()
            assert_same(model(new, cache)[0, -1], minigpt.prefill(model, text, model.new_cache(**options)))


@pytest.mark.parametrize("store", ["growing", "paged"])
def test_a_parent_that_rewinds_and_writes_again_leaves_its_fork_alone(store):
    model, ids = tiny_model(), tokens(21)
    cache = model.new_cache(store=store)
    model(ids[:, :20], cache)
    fork = cache.fork()
    cache.rewind(6)
    model(tokens(3, seed=1), cache)
    assert_same(model(ids[:, 20:], fork), model(ids)[:, 20:])


def test_a_fork_costs_a_table_and_a_page():
    model = tiny_model(dtype=torch.float32, max_seq_len=5000)
    cache = model.new_cache()
    minigpt.prefill(model, tokens(4096)[0].tolist(), cache)
    memory = cache.stores[0].pool.buffers
    before = allocated_bytes(cache)
    fork = cache.fork()
    for each in (fork, cache):
        model(tokens(1), each)
    assert allocated_bytes(cache, fork) == before
    assert fork.stores[0].pool.buffers is memory  # and it was not copied on the way


@pytest.mark.parametrize("store", ["growing", "paged"])
@pytest.mark.parametrize("allocation", ["uniform", "adaptive"])
def test_a_large_eviction_gives_the_memory_back(store, allocation):
    model = tiny_model(max_seq_len=1024)
    cache = model.new_cache("snapkv", budget=64, store=store, allocation=allocation)
    cache.expect_prompt(1000)
    model(tokens(999), cache)
    before = allocated_bytes(cache)
    model(tokens(1), cache)
    assert allocated_bytes(cache) < before / 5


@pytest.mark.parametrize(
    "options", [{}, {"budget": 8, "policy": "h2o"}, {"budget": 8, "policy": "kvzip", "kv_codec": "kivi"}], ids=str
)
def test_a_cache_and_an_engine_mean_the_same_by_their_peak(options):
    model, ids = tiny_model(), tokens(37)[0].tolist()
    cache = model.new_cache(**options)
    greedy(model, ids, cache)
    engine = minigpt.Engine(model, kv_codec=options.get("kv_codec"))
    engine.add(ids, NEW_TOKENS, temperature=0, cache=model.new_cache(**options))
    engine.run()
    assert engine.peak_cache_bytes == cache.peak_nbytes >= 37 * model.config.values_per_token * 8


def test_requests_with_different_policies_share_one_attention_call():
    model, batch_sizes = tiny_model(n_layers=1), []
    attend = model.kernels.attend
    engine = minigpt.Engine(model)
    for options in ({}, {"policy": "snapkv", "allocation": "adaptive"}, {"policy": "h2o"}, {"policy": "window"}):
        engine.add(tokens(30)[0].tolist(), 3, cache=model.new_cache(**options, budget=12 if options else None))
    engine.step()
    model.kernels = replace(model.kernels, attend=lambda q, *rest: batch_sizes.append(len(q)) or attend(q, *rest))
    engine.run()
    assert batch_sizes == [4, 4]


def test_a_requests_own_cache_is_empty_and_has_the_engines_codec():
    model = tiny_model()
    used = model.new_cache()
    model(tokens(3), used)
    for cache, words in ((used, "empty"), (model.new_cache(kv_bits=8), "codec"), ("h2o", "new_cache")):
        with pytest.raises(ValueError, match=words):
            minigpt.Engine(model).add([1], cache=cache)


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 40))])
def test_a_fast_engine_gives_each_request_the_logits_of_the_default_path(seed):
    """Requests with one policy are evicted from together, although their lengths and their turns to evict differ."""
    rng = random.Random(seed)
    shape = rng.choice([{}, {}, {"sliding_window": 20}, DESIGNS["local"]])
    model = tiny_model(rng.choice(["mha", "gqa", "mqa"]), dtype=torch.float32, **shape)
    options = random_request(rng, model, {}).options
    if seed % 2:
        options = {"policy": rng.choice(["h2o", "tova", "keynorm"]), "budget": 12, "every": rng.choice([None, 3, 4])}
    of_engine = {"cache" if name == "policy" else name: value for name, value in options.items()}
    engine = minigpt.Engine(model, pages=32, page_size=4, tokens_per_step=24, fast=True, **of_engine)
    prompts = [rng.sample(range(50), rng.randint(6, 22)) for _ in range(5)]
    logits = []
    for ids in prompts:
        engine.add(ids, 16, temperature=0)
        logits.append(record_logits(engine.waiting[-1]))
    while engine.running or engine.waiting:
        engine.step()
        assert_counts_equal_tables([engine.pages.default_cache, *(each.cache for each in engine.running)])
    for ids, own in zip(prompts, logits, strict=True):
        assert_same(torch.stack(own), greedy(model, ids, model.new_cache(**options), 16)[1], 5e-4)


def test_layers_that_keep_unequal_shares_lend_each_other_pages():
    model = tiny_model()
    options = {"budget": 16, "allocation": "pyramid", "recent": 1, "evict": "once"}
    engine = minigpt.Engine(model, pages=24, page_size=8, cache="tova", **options)
    prompts = [tokens(40, seed=number)[0].tolist() for number in range(7)]
    for ids in prompts:
        engine.add(ids, 3, temperature=0)
    engine.tokens_per_step = 40
    parked = []
    while engine.waiting:  # each is prefilled, and then keeps its pages
        engine.step()
        parked.append(engine.running.pop())
    assert sum(each.cache.stores[0].length for each in parked) > 24 * 8  # more than the first layer's own share
    engine.running.extend(parked)
    alone = [greedy(model, ids, model.new_cache("tova", **options), 3)[0] for ids in prompts]
    assert (list(engine.run().values()), engine.preemptions) == (alone, 0)
