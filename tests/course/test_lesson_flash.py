from __future__ import annotations

import os
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F

from minigpt.course.checks import flash as check
from minigpt.course.solutions import flash as solutions
from minigpt.course.solutions.attention import join_heads, split_heads
from minigpt.course.solutions.kv_cache import append, attend_chunk, cached_forward
from minigpt.course.solutions.rope import rope
from minigpt.course.weights import load_weights
from wrong_answers import assert_checks_teach, edited

if find_spec("triton"):
    import triton.language as tl

needs_interpreter = pytest.mark.skipif(
    not find_spec("triton") or os.environ.get("TRITON_INTERPRET") != "1", reason="needs Triton's interpreter"
)


def softmax_less(shift):
    def softmax(scores):
        weights = (scores - shift(scores)).exp()
        return weights / weights.sum(dim=-1, keepdim=True)

    return softmax


def tiles_with(mistake):
    def attend(query, keys, values, tile):
        first = 0 if mistake == "offset" else len(keys) - len(query)
        positions = first + torch.arange(len(query))[:, None]
        largest, mass, mixed = torch.tensor(-torch.inf), 0, 0
        for columns in torch.arange(len(keys)).split(tile):
            scores = (query @ keys[columns].T / query.size(1) ** 0.5).masked_fill(columns > positions, -torch.inf)
            new_largest = torch.maximum(largest, scores.amax(dim=1, keepdim=True))
            shrink = 1 if mistake == "shrink" else (largest - new_largest).exp()
            weights = (scores - new_largest).exp()
            mass = shrink * mass + weights.sum(dim=1, keepdim=True)
            mixed = shrink * mixed + weights @ values[columns]
            largest = new_largest
        return mixed / mass

    return attend


def with_edits(function, *edits):
    return [(edited(function, old, new), words) for old, new, words in edits]


def copies_the_keys(query, keys, values, span):
    copies = [each.repeat_interleave(len(query) // len(keys), dim=0) for each in (keys, values)]
    return solutions.decode_in_spans(query, *copies, span)


def groups_in_turn(query, keys, values, span):
    copies = [each.repeat(len(query) // len(keys), 1, 1) for each in (keys, values)]
    return solutions.decode_in_spans(query, *copies, span)


def unfinished(q, k, v, out, T, S, D, TILE):
    raise NotImplementedError


def misspelt(q, k, v, out, T, S, D, TILE):
    tl.amax(q)


def padded_with(number):
    def attend(query, keys, values, tile):
        padding = (0, 0, 0, -len(keys) % tile)
        return solutions.in_tiles(F.pad(keys, padding, value=number) @ query / 2, F.pad(values, padding), tile)

    return attend


@needs_interpreter
def test_the_checks_name_each_mistake():
    wrong_answers = {
        "stable_softmax": [
            (lambda scores: scores.softmax(dim=-1), "yourself"),
            (softmax_less(lambda scores: 0), "near 1,000 don't"),
            (softmax_less(torch.max), "its own largest"),
            (softmax_less(lambda scores: scores.mean(dim=-1, keepdim=True)), "at most 0"),
        ],
        "merge": [
            (lambda a, x, b, y: (a + b) / 2, "plain average"),
            (lambda a, x, b, y: (x * a + y * b) / (x + y), "logarithms"),
            (lambda a, x, b, y: solutions.merge(a, y, b, x), "swapped"),
            (lambda a, x, b, y: (x.exp() * a + y.exp() * b) / (x.exp() + y.exp()), "1,000 and 1,001"),
            (lambda a, x, b, y: (a + (y - x).exp() * b) / (1 + (y - x).exp()), "of 0 and 1,000"),
            (lambda a, x, b, y: ((x - y).exp() * a + b) / (1 + (x - y).exp()), "of 1,000 and 0"),
        ],
        "attend_in_tiles": [
            (lambda q, k, v, tile: F.scaled_dot_product_attention(q, k, v), "yourself"),
            (lambda q, k, v, tile: (q @ k.T / 2).softmax(dim=-1) @ v, "causal mask"),
            (lambda q, k, v, tile: attend_chunk(q, k, v), "one tile at a time"),
            (tiles_with("shrink"), "two don't"),
            (tiles_with("offset"), "S − T + i"),
        ],
        "flash_kernel": [
            *with_edits(
                solutions.flash_kernel,
                ("row_offsets, mask=rows[:, None] < T, other=0.0", "row_offsets", "reads past the end of the queries"),
                ("key_ptr + offsets, mask=columns[:, None] < S, other=0.0", "key_ptr + offsets", "end of the keys"),
                ("value_ptr + offsets, mask=columns[:, None] < S, other=0.0", "value_ptr + offsets", "of the values"),
                (
                    "value_ptr + offsets, mask=columns[:, None] < S, other=0.0",
                    "value_ptr + offsets, columns[:, None] < S",
                    "other=0.0",
                ),
                ("mass, mask=rows[:, None] < T", "mass", "writes past the end of the output"),
                ("columns[None, :] <= S - T + rows[:, None]", "columns[None, :] < S", "causal mask"),
            ),
            (unfinished, "NotImplementedError"),
            (misspelt, "tl.amax(q)"),
        ],
        "decode_in_spans": [
            (groups_in_turn, "G apart"),
            (edited(solutions.decode_in_spans, "stack(lses)", "stack(lses).mul(0)"), "plain average"),
            (lambda q, k, v, span: solutions.decode_in_spans(q, k, v, k.size(1)), "one span at a time"),
            (copies_the_keys, "copied the keys"),
        ],
        "decode_kernel": with_edits(
            solutions.decode_kernel,
            ("channels, mask=is_head, other=0.0", "channels", "reads past the end of the queries"),
            ("key_ptr + offsets, mask=slots[:, None] < S, other=0.0", "key_ptr + offsets", "end of the keys"),
            ("mass, mask=is_head", "mass", "writes past the end of the parts"),
            ("(kv_head * S + slots[:, None])", "slots[:, None]", "each head's keys"),
            ("largest + tl.log(mass)", "tl.log(mass)", "largest + log(mass)"),
            ("span * SPAN + start", "start", "which slots each span reads"),
            ("slots[None, :] < S", "slots[None, :] >= 0", "slots past S get weight"),
        ),
        "attend_padded": [
            (padded_with(0.0), "too small"),
            (padded_with(-torch.inf), "NaN"),
            (edited(solutions.attend_padded, "-S % tile", "0"), "Keep the padding"),
        ],
    }
    assert_checks_teach("flash", wrong_answers)


@pytest.mark.parametrize("name", ["flash_kernel", "decode_kernel"])
def test_without_triton_a_kernels_check_says_so(name, monkeypatch):
    monkeypatch.setattr(check, "find_spec", lambda name: None)
    result = getattr(check, name).judge(getattr(solutions, name))
    assert not result and "without Triton" in result.message


@pytest.mark.parametrize("through", ["pytorch", pytest.param("triton", marks=[needs_interpreter, pytest.mark.slow])])
def test_the_model_in_tiles_matches_the_package(through):
    def attend(*head):
        if through == "triton":
            return check._launch(solutions.flash_kernel, *head, 16)
        return solutions.attend_in_tiles(*head, 16)

    def attention(x, layer, config, positions, cache):
        query = rope(split_heads(x @ layer["q_proj"].T, config.n_heads), positions, config.rope_base)
        key = rope(split_heads(x @ layer["k_proj"].T, config.n_kv_heads), positions, config.rope_base)
        value = split_heads(x @ layer["v_proj"].T, config.n_kv_heads)
        keys = append(cache, "key", key).repeat_interleave(len(query) // len(key), dim=0)
        values = append(cache, "value", value).repeat_interleave(len(query) // len(key), dim=0)
        heads = [attend(*head) for head in zip(query, keys, values, strict=True)]
        return join_heads(torch.stack(heads)) @ layer["o_proj"].T

    model = load_weights("gqa")
    ids = torch.arange(19)
    caches = [{} for _ in model.layers]
    logits = torch.cat([cached_forward(model, part, caches, attention) for part in ids.split(18)])
    torch.testing.assert_close(logits, model.package(ids[None])[0], atol=1e-4, rtol=0)
