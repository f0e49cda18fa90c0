import torch

import minigpt
from minigpt.course.solutions import snapkv
from minigpt.course.solutions.attention import split_heads
from minigpt.course.solutions.rope import llama_attention, rope
from minigpt.course.solutions.streaming import forward_at, grouped_weights
from minigpt.course.weights import load_weights
from wrong_answers import assert_checks_teach


def pool_last(votes, kv_heads, width):
    return snapkv.pool_votes(snapkv.pool_votes(votes, kv_heads, 1), kv_heads, width)


def ties_to_the_latest(scores, voter_count, budget):
    return snapkv.choose_slots(scores + 1e-6 * torch.arange(scores.size(1)), voter_count, budget)


def round_down(x, bits):
    _, low, step = snapkv.quantise(x, bits)
    return ((x - low) / step).to(torch.uint8), low, step


def too_many_steps(x, bits):
    codes, low, step = snapkv.quantise(x, bits)
    return codes, low, step * (2**bits - 1) / 2**bits


def test_the_checks_name_typical_mistakes():
    wrong_answers = {
        "count_votes": [
            (lambda voters, keys: grouped_weights(voters, keys).sum(dim=1), "not candidates"),
            (lambda voters, keys: snapkv.count_votes(voters, keys) / voters.size(1), "averaged"),
        ],
        "pool_votes": [
            (lambda votes, kv_heads, width: snapkv.pool_votes(votes, kv_heads, 1), "not pooled"),
            (pool_last, "before pooling"),
        ],
        "choose_slots": [
            (lambda scores, count, budget: snapkv.choose_slots(scores, count, budget + count), "count towards"),
            (lambda scores, count, budget: snapkv.choose_slots(scores, 0, budget), "voters must stay"),
            (lambda scores, count, budget: snapkv.choose_slots(-scores, count, budget), "highest scores"),
            (ties_to_the_latest, "stable sort"),
        ],
        "quantise": [(round_down, "rounded down"), (too_many_steps, "steps between them")],
        "round_in_groups": [
            (lambda x, bits, size: snapkv.round_in_groups(x, bits, x.size(-1) // size), "comes back unchanged"),
            (lambda x, bits, size: snapkv.round_in_groups(x, bits, x.size(-1)), "share one grid"),
        ],
    }
    assert_checks_teach("snapkv", wrong_answers)


def test_the_students_snapkv_matches_the_packages():
    model = load_weights("gqa", torch.float64)
    ids = torch.randint(model.config.vocab_size, (70,), generator=torch.Generator().manual_seed(0))

    def attend_and_evict(x, layer, config, positions, cache):
        out = llama_attention(x, layer, config, positions, cache)
        query = rope(split_heads(x @ layer["q_proj"].T, config.n_heads), positions, config.rope_base)
        scores = snapkv.pool_votes(snapkv.count_votes(query[:, -5:], cache["key"]), config.n_kv_heads, 7)
        slots = snapkv.choose_slots(scores, 5, 20)
        cache.update({name: stored.take_along_dim(slots[:, :, None], dim=1) for name, stored in cache.items()})
        return out

    caches = [{} for _ in model.layers]
    forward_at(model, ids[:60], torch.arange(60), caches, attend_and_evict)
    logits = forward_at(model, ids[60:], torch.arange(60, 70), caches, llama_attention)

    cache = model.package.new_cache("snapkv", budget=20, observation_window=5)
    minigpt.prefill(model.package, ids[:60].tolist(), cache)
    with torch.no_grad():
        torch.testing.assert_close(logits, model.package(ids[None, 60:], cache)[0])
