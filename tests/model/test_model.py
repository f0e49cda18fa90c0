import pytest
import torch
import torch.nn.functional as F

import minigpt
from helpers import VARIANTS, assert_same, tiny_model, tokens
from minigpt.attention.rope import Rotary
from minigpt.kernels.linear import linear
from oracles import plain_forward, turn


@pytest.mark.parametrize(("attention", "position"), VARIANTS)
@pytest.mark.parametrize("style", ["llama", "gpt"])
def test_uncached_pass_equals_plain_loops(attention, position, style):
    model, ids = tiny_model(attention, position, style=style, tie_embeddings=style == "gpt"), tokens(9)
    expected = plain_forward(model, ids[0].tolist())
    for backend in ("reference", "sdpa"):
        assert_same(model.use_backend(backend)(ids)[0], expected)


@pytest.mark.parametrize("options", [{"q_latent_dim": 10}, {"latent_norm": False}, {"value_dim": 20}])
def test_mla_options_equal_plain_loops(options):
    model, ids = tiny_model("mla", **options), tokens(9)
    assert_same(model(ids)[0], plain_forward(model, ids[0].tolist()))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"attention": "mla", "position": "rope"}, "absorbed"),
        ({"attention": "gqa", "n_kv_heads": 3}, "does not divide"),
        ({"attention": "mqa", "n_kv_heads": 2}, "mqa has 1"),
        ({"d_model": 130}, "not a multiple"),
        ({"d_model": 12}, "even"),
        ({"kv_latent_dim": 8}, "option of MLA"),
        ({"rope_dim": 8, "position": "learned"}, "option of RoPE"),
        ({"rope_dim": 34}, "at most 32"),
        ({"n_layers": 0}, "at least 1"),
        ({"n_layers": 10**9}, "at most"),
        ({"dropout": float("nan")}, "finite"),
        ({"attention": "flash"}, "choose one of"),
    ],
)
def test_bad_configs_are_refused_with_the_reason(settings, words):
    with pytest.raises(ValueError, match=words):
        minigpt.Config(vocab_size=10, **settings)


@pytest.mark.parametrize("heads", [2, 4, 6, 9, 12, 16, 32])
def test_default_mla_stores_no_more_than_default_gqa(heads):
    gqa, mla = (minigpt.Config(vocab_size=9, d_model=32 * heads, n_heads=heads, attention=a) for a in ("gqa", "mla"))
    assert gqa.n_kv_heads >= max(2, heads // 4)
    assert mla.values_per_token <= gqa.values_per_token
    assert (gqa.position, mla.position) == ("rope", "decoupled")


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 2e-2)])
def test_rotary_angles_keep_their_precision_at_a_million(dtype, tolerance):
    model = tiny_model(dtype=dtype)
    rope = Rotary.of(model.config, torch.tensor([[1_000_003]]), model.dtype)
    turned = rope.queries(torch.ones(1, 1, 1, 8, dtype=dtype)).flatten().double()
    assert_same(turned, turn(torch.ones(8).double(), 1_000_003, 10_000), tolerance)


@pytest.mark.parametrize(("rows", "outputs"), [(1, 2048), (1, 2051), (3, 1024), (300, 100), (300, 700)])
def test_the_cpu_matmul_and_its_gradients_equal_torch(rows, outputs):
    x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((1, rows, 256), (outputs, 256), outputs))
    d_out = torch.randn(1, rows, outputs)
    outs = [function(x, weight, bias) for function in (linear, F.linear)]
    ours, theirs = ((out, *torch.autograd.grad(out, (x, weight, bias), d_out)) for out in outs)
    assert_same(ours, theirs, 1e-3)
