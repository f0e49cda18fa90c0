"""The checks of lesson 1: attention and the causal mask."""

from collections.abc import Callable
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from minigpt.config import Config
from minigpt.course.exercises import Exercise
from minigpt.course.hints import Forbid, expect, expect_close, is_close
from minigpt.course.weights import Layer, rotate

Answer = Callable[..., Tensor]

BY_HAND = "this uses PyTorch's own attention. Build it from the functions that you wrote above."
SWAPPED = "your rows are keys and your columns are queries. Put the queries on the left of the product."
UNSCALED = "the scores are not scaled. Divide the dot products by √D."
LEADING = "it works for single matrices, but not with leading dimensions. Count dimensions from the end: -2 and -1."


@Exercise
def attention_scores(answer: Answer) -> None:
    query, key = torch.randn(3, 8), torch.randn(5, 8)
    dots = _dot_products(query, key)
    mistakes = {
        SWAPPED: dots.T / 8**0.5,
        f"{SWAPPED} Then divide by √D.": dots.T,
        UNSCALED: dots,
        "you divided by D. Divide by its square root.": dots / 8,
        "you multiplied by √D. Divide by it.": dots * 8**0.5,
        "you divided by the root of the number of queries. D is the last dimension.": dots / 3**0.5,
        "you divided by the root of the number of keys. D is the last dimension.": dots / 5**0.5,
        "these are weights already. Return the scores, before any softmax.": (dots / 8**0.5).softmax(-1),
    }
    otherwise = "row i, column j should be the dot product of query i and key j, divided by √D."
    expect_close(answer(query, key), dots / 8**0.5, otherwise, mistakes)

    query, key = torch.randn(2, 4, 3, 6), torch.randn(2, 4, 5, 6)
    expect_close(answer(query, key), _dot_products(query, key) / 6**0.5, f"{LEADING} Read D from the tensor.")


@Exercise
def causal_mask(answer: Answer) -> None:
    for length in (5, 1, 8):
        mask = answer(length)
        visible = _visible(length)
        mistakes = {
            "your mask is True where a key is hidden. It should be True where a key is visible.": ~visible,
            "your mask lets a token see later tokens and hides earlier ones. Rows are queries.": visible.T,
            "your mask hides the diagonal, but a token may see itself.": visible.tril(-1),
            "your mask lets each token see the next one, which it has to predict.": torch.ones_like(visible).tril(1),
        }
        expect_close(mask, visible, "row i should be True in columns 0 to i, and False after them.", mistakes)
        expect(mask.dtype == torch.bool, f"the pattern is right, but its dtype is {mask.dtype}. Make it torch.bool.")


@Exercise
def attend(answer: Answer) -> None:
    query, key, value = torch.randn(3, 5, 8)
    scores = _dot_products(query, key) / 8**0.5
    hidden = ~_visible(5)
    masked = scores.masked_fill(hidden, -torch.inf)
    wrong_weights = {
        "every token sees the whole text. Apply the mask, and keep what masked_fill returns.": scores.softmax(-1),
        "you hid the visible keys. masked_fill fills where its mask is True, so invert the mask with ~.": (
            scores.masked_fill(~hidden, -torch.inf).softmax(-1)
        ),
        "hidden scores are 0, but exp(0) is 1, so they still get weight. Use -torch.inf.": (
            scores.masked_fill(hidden, 0).softmax(-1)
        ),
        "you masked after the softmax, so the rows no longer sum to 1. Mask the scores first.": (
            scores.softmax(-1).masked_fill(hidden, 0)
        ),
        "your softmax runs down the columns. Each row should sum to 1, so use dim=-1.": masked.softmax(-2),
        "your scores are key @ query.T. Pass the queries first.": _weights(key, query),
        UNSCALED: _weights(query * 8**0.5, key),
        "the scores are divided by √D twice. attention_scores has done it already.": _weights(query / 8**0.5, key),
    }
    weights = _weights(query, key)
    mistakes = {hint: wrong @ value for hint, wrong in wrong_weights.items()}
    mistakes["these are the weights. Multiply them by the values."] = weights
    mistakes["you mixed the keys. The weights should mix the values."] = weights @ key
    with Forbid("attention", BY_HAND):
        out = answer(query, key, value)
    expect_close(out, weights @ value, "the steps are scores, mask, softmax, and a product with the values.", mistakes)

    query, key, value = torch.randn(3, 2, 4, 7, 6)
    expect_close(answer(query, key, value), _weights(query, key) @ value, LEADING)


@Exercise
def self_attention(answer: Answer) -> None:
    config, layer = _random_layer()
    x = torch.randn(5, config.d_model)
    joined = _joined_heads(x, layer, config)
    out = layer["o_proj"].T
    transposed = {name: weight.t() for name, weight in layer.items()}
    mistakes = {
        "the heads are right. Now multiply the joined heads by o_proj.": joined,
        "o_proj is not transposed. A matrix is (outputs, inputs), so multiply by its .T.": joined @ out.T,
        "the matrices are not transposed. Each is (outputs, inputs), so multiply by its .T.": (
            _joined_heads(x, transposed, config) @ out.T
        ),
        "nothing is rotated. Rotate the queries and the keys.": _joined_heads(x, layer, config, "") @ out,
        "only the queries are rotated. Rotate the keys too.": _joined_heads(x, layer, config, "q") @ out,
        "only the keys are rotated. Rotate the queries too.": _joined_heads(x, layer, config, "k") @ out,
        "the values are rotated too. Leave them as they are.": _joined_heads(x, layer, config, "qkv") @ out,
    }
    with Forbid("attention", BY_HAND):
        result = answer(x, layer, config)
    expect_close(result, joined @ out, "compare your code with the five steps above, in their order.", mistakes)

    batch = torch.randn(2, 7, config.d_model)
    expect_close(answer(batch, layer, config), _joined_heads(batch, layer, config) @ out, LEADING)


@Exercise
def block(answer: Answer) -> None:
    config, layer = _random_layer()
    x = torch.randn(2, 5, config.d_model)

    def norm(x: Tensor, name: str, eps: float = config.norm_eps) -> Tensor:
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * layer[name]

    def attention(x: Tensor) -> Tensor:
        return _joined_heads(x, layer, config) @ layer["o_proj"].T

    def mlp(x: Tensor) -> Tensor:
        gate = F.silu(F.linear(x, layer["gate_proj"]))
        return F.linear(gate * F.linear(x, layer["up_proj"]), layer["down_proj"])

    first, second = "input_layernorm", "post_attention_layernorm"
    attended = attention(norm(x, first))
    middle = x + attended
    from_mlp = mlp(norm(middle, second))
    unnormed = x + attention(x)
    overwritten = norm(norm(x, first) + attended, second)
    tiny_eps = x + attention(norm(x, first, 1e-5))
    mistakes = {
        "the norms' eps is a fixed number. Use config.norm_eps.": tiny_eps + mlp(norm(tiny_eps, second, 1e-5)),
        "each step replaces x. Add each step's output to x instead.": mlp(norm(attended, second)),
        "the attention's output replaces x. Add it to x.": attended + mlp(norm(attended, second)),
        "the MLP's output replaces x. Add it to x.": from_mlp,
        "the attention step is right, and the MLP step is missing.": middle,
        "the MLP reads the block's input. It should read x after attention is added.": middle + mlp(norm(x, second)),
        "the last sum starts from the block's input, and so loses the attention's output.": x + from_mlp,
        f"both norms use {first}. The second has its own weights.": middle + mlp(norm(middle, first)),
        "nothing is normalised. Each step should read rms_norm of x.": unnormed + mlp(unnormed),
        "you add to the normalised x. Normalise only the copy that a step reads.": overwritten + mlp(overwritten),
    }
    otherwise = "compare your code with the diagram: normalise, attend, add; then normalise, MLP, add."
    given = x.clone()
    expect_close(answer(given, layer, config), middle + from_mlp, otherwise, mistakes)
    expect(is_close(given, x), "the result is right, but you changed the caller's x. Write x = x + ..., not x += ....")


@Exercise
def attention_weights(answer: Answer) -> None:
    query, key = torch.randn(2, 3, 5, 8)
    scores = _dot_products(query, key) / 8**0.5
    hidden = ~_visible(5)
    mistakes = {
        "the triangle looks right, but changing the last key changes the first row. What does each row sum to?": (
            scores.softmax(-1).masked_fill(hidden, 0)
        ),
        "the rows sum to 1 now, but later keys get some weight. What does the softmax make of a score of 0?": (
            scores.masked_fill(hidden, 0).softmax(-1)
        ),
        "some weights are -inf, but a weight lies between 0 and 1.": scores.softmax(-1).masked_fill(hidden, -torch.inf),
        "nothing is masked now, so every token sees the whole text.": scores.softmax(-1),
    }
    otherwise = "each row should be the softmax of its visible scores, followed by zeros."
    expect_close(answer(query, key), _weights(query, key), otherwise, mistakes)


def _dot_products(query: Tensor, key: Tensor) -> Tensor:
    return torch.einsum("...td,...sd->...ts", query, key)


def _visible(length: int) -> Tensor:
    return torch.tensor([column <= row for row, column in product(range(length), repeat=2)]).view(length, length)


def _weights(query: Tensor, key: Tensor) -> Tensor:
    """Causal attention weights, straight from the equation."""
    exponentials = (_dot_products(query, key) / query.size(-1) ** 0.5).exp().tril()
    return exponentials / exponentials.sum(-1, keepdim=True)


def _joined_heads(x: Tensor, layer: Layer, config: Config, rotated: str = "qk") -> Tensor:
    """Attention before o_proj, one head at a time. `rotated` holds the initials of the parts to rotate."""
    heads = []
    for head in range(config.n_heads):
        parts = {name: F.linear(x, layer[f"{name}_proj"].chunk(config.n_heads)[head]) for name in "qkv"}
        for name in rotated:
            parts[name] = rotate(parts[name], torch.arange(x.size(-2)), config)
        heads.append(_weights(parts["q"], parts["k"]) @ parts["v"])
    return torch.cat(heads, dim=-1)


def _random_layer() -> tuple[Config, Layer]:
    config = Config(vocab_size=2, d_model=24, n_heads=3, d_ff=40, norm_eps=0.1)  # large enough to show
    shapes = {f"{name}_proj": (24, 24) for name in "qkvo"}
    shapes |= {"gate_proj": (40, 24), "up_proj": (40, 24), "down_proj": (24, 40)}
    layer = {name: torch.randn(rows, columns) / columns**0.5 for name, (rows, columns) in shapes.items()}
    layer["input_layernorm"] = torch.rand(24) + 0.5
    layer["post_attention_layernorm"] = torch.rand(24) + 0.5
    return config, layer
