"""Local, NoPE, shared and DeltaNet layers, and experts, against plain loops and against their defining properties."""

import pytest
import torch
import torch.nn.functional as F

import minigpt
from helpers import DESIGNS, assert_same, feed, tiny_model, tokens
from minigpt.attention.deltanet import chunked_delta_rule, delta_rule
from minigpt.cache.formula import cache_bytes
from minigpt.experts import Routes, balancing_loss
from oracles import plain_forward

CHUNKS = [11, 3, 1, 1, 1, 7, 1]


@pytest.mark.parametrize("design", DESIGNS)
@pytest.mark.parametrize("attention", ["gqa", "mla"])
def test_cached_logits_equal_plain_loops_and_bytes_equal_the_formula(design, attention):
    model, ids = tiny_model(attention, **DESIGNS[design]), tokens(25)
    expected = plain_forward(model, ids[0].tolist())[None]
    assert_same(model(ids), expected)
    for store in ("growing", "fixed", "paged"):
        cache = model.new_cache(store=store)
        for part, theirs in zip(ids.split(CHUNKS, dim=1), expected.split(CHUNKS, dim=1), strict=True):
            assert_same(model(part, cache), theirs)
            assert cache.nbytes == cache_bytes(model.config, cache.seen, 8) == sum(cache.nbytes_by_kind.values())


def test_the_bytes_of_each_kind_worked_out_by_hand():
    model = tiny_model(dtype=torch.bfloat16, **DESIGNS["everything"])
    model(tokens(20), cache := model.new_cache())
    token = 2 * 2 * 8 * 2  # keys and values, of 2 heads, 8 wide, in 2 bytes
    state = 4 * 8 * 8 * 4 + 3 * (16 + 16 + 32) * 2  # the matrices are in float32
    assert cache.nbytes_by_kind == {"deltanet": 2 * state, "local": 4 * token, "nope": 20 * token, "global": 20 * token}
    assert cache.nbytes == cache_bytes(model.config, 20, 2)


@pytest.mark.parametrize("shape", [DESIGNS["constant"], {"sliding_window": 5}, {"layer_pattern": "deltanet"}], ids=str)
def test_without_a_global_layer_the_bytes_are_constant(shape):
    steps = list(minigpt.generate(tiny_model(**shape), tokens(6)[0].tolist(), 60, seed=0))
    assert len(steps) == 60 and len({step.cache_bytes for step in steps}) == 1


@pytest.mark.parametrize("window", [1, 2])
def test_the_narrowest_windows(window):
    model, ids = tiny_model(sliding_window=window), tokens(25)
    assert_same(feed(model, ids, model.new_cache(), CHUNKS)[0], plain_forward(model, ids[0].tolist()))


def test_one_nope_layer_cannot_tell_the_order_of_earlier_tokens():
    ids = tokens(12)
    shuffled = torch.cat([ids[:, :-1].flip(1), ids[:, -1:]], dim=1)
    nope, rope = (tiny_model(n_layers=1, layer_pattern=kind) for kind in ("nope", "global"))
    assert_same(nope(shuffled)[:, -1], nope(ids)[:, -1])
    assert (rope(shuffled)[:, -1] - rope(ids)[:, -1]).abs().max() > 0.1


def test_readers_add_nothing_to_the_cache_so_a_prompt_could_skip_them():
    model, ids = tiny_model(**DESIGNS["shared"]), tokens(12)
    whole = model(ids)[:, -1]
    muted = [block.register_forward_hook(lambda _, __, out: 0 * out) for block in model.layers[1:]]
    model(ids[:, :-1], cache := model.new_cache())
    for hook in muted:
        hook.remove()
    assert_same(model(ids[:, -1:], cache)[:, -1], whole)


@pytest.mark.parametrize("length", [1, 64, 150])
@pytest.mark.parametrize("forgetting", [0.05, 80])
def test_the_chunked_delta_rule_is_the_recurrence_and_so_are_its_gradients(length, forgetting):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 3, length, 6, dtype=torch.float64)
    log_alpha, beta = torch.rand(2, 2, 3, length, 1, dtype=torch.float64)
    inputs = [q, F.normalize(k, dim=3), v, -forgetting * log_alpha, beta, torch.randn(2, 3, 6, 6).double()]
    inputs = [each.clone().requires_grad_() for each in inputs]
    results = []
    for rule in (delta_rule, chunked_delta_rule):
        out, state = rule(*inputs)
        results.append((out, state, torch.autograd.grad(out.square().sum() + state.sum(), inputs)))
    assert_same(*results)


@pytest.mark.parametrize("rule", [delta_rule, chunked_delta_rule])
def test_a_state_returns_each_value_and_a_repeated_key_overwrites(rule):
    basis = torch.linalg.qr(torch.randn(4, 4, dtype=torch.float64)).Q
    keys, values = basis[None, None, [0, 1, 2, 3, 1]], torch.randn(1, 1, 5, 3, dtype=torch.float64)
    ones = torch.ones(1, 1, 5, 1, dtype=torch.float64)
    out, state = rule(keys, keys, values, 0 * ones, ones, torch.zeros(1, 1, 4, 3, dtype=torch.float64))
    assert_same(out, values)
    assert_same(basis @ state[0, 0], values[0, 0, [0, 4, 2, 3]])


def test_identical_experts_are_one_mlp():
    mixture, x = tiny_model(n_experts=5).layers[0].mlp, torch.randn(2, 7, 32, dtype=torch.float64)
    for expert in mixture.experts[1:]:
        expert.load_state_dict(mixture.experts[0].state_dict())
    assert_same(mixture(x), mixture.experts[0](x))


def test_the_balancing_loss_is_one_when_even_and_the_number_of_experts_when_one_takes_all():
    even = Routes(torch.full((8, 4), 0.25), torch.arange(8)[:, None] % 4, torch.ones(8, 1))
    lopsided = Routes(torch.eye(4)[[0] * 8], torch.zeros(8, 1, dtype=torch.long), torch.ones(8, 1))
    assert (balancing_loss(even), balancing_loss(lopsided)) == (1, 4)


def test_a_pattern_may_be_written_with_commas_and_local_layers_get_a_window():
    config = minigpt.Config(vocab_size=5, layer_pattern="local, global", n_layers=3)
    assert [layer.window for layer in config.layers] == [64, None, 64]
    assert config == minigpt.Config(vocab_size=5, layer_pattern=["local", "global"], n_layers=3)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"layer_pattern": ("lokal",)}, "lokal"),
        ({"layer_pattern": 3}, "list of kinds"),
        ({"layer_pattern": ("local",) * 5}, "names 5 layers"),
        ({"share_kv": 4}, "share_kv"),
        ({"share_kv": 1, "layer_pattern": "local,local,local,global"}, "no earlier global layer"),
        ({"share_kv": 1, "layer_pattern": "global,deltanet"}, "DeltaNet layers"),
        ({"landmark_block": 4, "layer_pattern": "nope"}, "Landmarks"),
        ({"experts_per_token": 2}, "n_experts"),
        ({"n_experts": 2, "experts_per_token": 3}, "experts_per_token"),
        ({"n_experts": -1}, "n_experts"),
    ],
    ids=str,
)
def test_a_shape_that_makes_no_sense_is_refused(changes, words):
    with pytest.raises(ValueError, match=words):
        minigpt.Config(vocab_size=5, **changes)
