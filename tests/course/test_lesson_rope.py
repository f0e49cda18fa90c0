from dataclasses import replace

import pytest
import torch

from minigpt.course.checks import rope as check
from minigpt.course.solutions.gqa import grouped_attention
from minigpt.course.solutions.kv_cache import append, cached_forward, generate
from minigpt.course.solutions.rope import chat, llama_attention, rope, rope_angles, rotate_pair, to_halves
from minigpt.course.weights import load_weights
from wrong_answers import assert_checks_teach


def overwrites_a(a, b, angle):
    a = a * angle.cos() - b * angle.sin()
    return a, a * angle.sin() + b * angle.cos()


def rope_of_neighbours(x, positions, base):
    angles = rope_angles(positions, x.size(-1), base).to(x.dtype)
    return torch.stack(rotate_pair(x[..., 0::2], x[..., 1::2], angles), dim=-1).flatten(-2)


def fixed_base(x, layer, config, positions, cache):
    return llama_attention(x, layer, replace(config, rope_base=10_000.0), positions, cache)


def counts_from_zero(x, layer, config, positions, cache):
    return llama_attention(x, layer, config, torch.arange(len(x)), cache)


def rotates_on_reading(cache, key, positions, base):
    keys = append(cache, "key", key)
    return rope(keys, torch.arange(keys.size(-2)), base)


def rotates_again(cache, key, positions, base):
    cache["key"] = rotates_on_reading(cache, key, positions, base)
    return cache["key"]


def with_ends(model, eos_token_ids):
    return replace(model, config=replace(model.config, eos_token_ids=eos_token_ids))


def test_the_rope_checks_name_each_mistake():
    wrong_answers = {
        "rotate_pair": [
            (lambda a, b, angle: rotate_pair(a, b, -angle), "clockwise"),
            (lambda a, b, angle: rotate_pair(a, b, angle.deg2rad()), "degrees"),
            (overwrites_a, "old values"),
            (lambda a, b, angle: None, "two tensors"),
        ],
        "rope_angles": [
            (lambda at, width, base: at[:, None] * base ** (torch.arange(0, width, 2) / width), "negative"),
            (lambda at, width, base: at[:, None] * base ** (-torch.arange(width // 2) / width), "-i/D"),
            (lambda at, width, base: rope_angles(torch.arange(len(at)), width, base), "from 0"),
        ],
        "rope": [
            (rope_of_neighbours, "neighbouring"),
            (lambda x, at, base: rope(x, -at, base), "clockwise"),
            (lambda x, at, base: rope(x.double(), at, base), "float64"),
        ],
        "llama_attention": [(grouped_attention, "`rotate`"), (fixed_base, "10,000"), (counts_from_zero, "from 0")],
        "to_halves": [
            (lambda x: torch.stack(x.chunk(2, dim=-1), dim=-1).flatten(-2), "opposite"),
            (lambda x: torch.cat([x[..., 1::2], x[..., 0::2]], dim=-1), "odd channels come first"),
        ],
        "store_keys": [
            (rotates_again, "older keys have changed"),
            (lambda cache, key, at, base: append(cache, "key", rope(key, at - at[0], base)), "new key is not rotated"),
            (lambda cache, key, at, base: rope(key, at, base), "only the new keys"),
        ],
        "chat": [
            (lambda model, question, count: question + chat(model, question, count), "without the question"),
            (lambda model, *rest: chat(with_ends(model, model.config.eos_token_ids[:1]), *rest), "any of"),
            (lambda model, question, count: model.tokenizer.decode(model.tokenizer.encode(question)), "encode_chat"),
        ],
    }
    assert_checks_teach("rope", wrong_answers)


def test_the_rope_bug_may_also_be_mended_by_storing_unrotated_keys():
    assert check.store_keys.judge(rotates_on_reading)


def test_reordering_turns_the_rope_of_neighbours_into_that_of_halves():
    x = torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(0))
    positions = torch.arange(3, 8)
    torch.testing.assert_close(rope(to_halves(x), positions, 100), to_halves(rope_of_neighbours(x, positions, 100)))


def logits_through_the_students_cache(model, ids):
    caches = [{} for _ in model.layers]
    chunks = ids.split([len(ids) - 5, 1, 1, 3])
    return torch.cat([cached_forward(model, chunk, caches, llama_attention) for chunk in chunks])


@pytest.mark.parametrize("name", ["gqa", "mqa"])
@torch.no_grad()
def test_the_students_rope_model_matches_the_package(name):
    model = load_weights(name, torch.float64)
    ids = torch.tensor(model.tokenizer.encode("ROMEO:\nWho goes there, at this hour?"))
    torch.testing.assert_close(logits_through_the_students_cache(model, ids), model.package(ids[None])[0])


@pytest.mark.slow
@torch.no_grad()
def test_the_students_rope_model_runs_smollm2():
    model = load_weights("HuggingFaceTB/SmolLM2-135M-Instruct")
    prompt = model.tokenizer.encode_chat("What is the capital of France?")
    answer = generate(model, prompt, 7, llama_attention)
    assert "Paris" in model.tokenizer.decode(answer)
    ids = torch.tensor(prompt + answer)
    expected = model.package(ids[None])[0]
    torch.testing.assert_close(logits_through_the_students_cache(model, ids), expected, atol=1e-3, rtol=0)
