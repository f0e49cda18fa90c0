"""--fast on a CPU, against the default path."""

import os
import runpy
from collections.abc import Sequence
from dataclasses import dataclass

import pytest
import torch

import minigpt
from helpers import ATTENTIONS, ROOT, VARIANTS, ByLayer, assert_same, fast_logits, start_script, tiny_model, tokens
from minigpt.cache.policies import POLICIES
from minigpt.cache.policies.streaming import Streaming
from minigpt.cache.policy import Full
from minigpt.checkpoint.weights import named_weights
from minigpt.cli.infer import parse_options
from minigpt.serving import fused
from minigpt.serving.fast_cpu import CPUDecoder


def assert_fast_is_default(model, tolerance=2e-4, count=40, **options):
    runs = []
    for is_fast in (True, False):
        cache = model.new_cache(**options)
        steps = list(minigpt.generate(model, tokens(20)[0].tolist(), count, seed=0, cache=cache, fast=is_fast))
        runs.append(([step.figures() for step in steps], cache.peak_nbytes, torch.stack([s.logits for s in steps])))
    assert runs[0][:2] == runs[1][:2]
    assert_same(runs[0][2], runs[1][2], tolerance)
    assert model.backend == "sdpa" and model.layers[0].mlp.down_proj.kernels is model.kernels


@pytest.fixture
def fused_steps(monkeypatch):
    """One item for each pass that ran all its blocks in one compiled call, not counting the warm-up's."""
    calls, run, start = [], fused.FusedBlocks.__call__, CPUDecoder.__init__
    monkeypatch.setattr(fused.FusedBlocks, "__call__", lambda *args: calls.append(1) or run(*args))
    monkeypatch.setattr(CPUDecoder, "__init__", lambda *args: start(*args) or calls.clear())
    return calls


@pytest.mark.parametrize(("attention", "position"), VARIANTS)
def test_every_attention_and_position(attention, position):
    assert_fast_is_default(tiny_model(attention, position, torch.float32), count=9)


IN_ONE_CALL = [
    {"policy": "full"},
    {"policy": "window", "budget": 12, "store": "fixed"},
    {"policy": "streaming", "budget": 24},
    {"policy": "snapkv", "budget": 12, "allocation": "adaptive", "every": 5},
    {"policy": "expected", "budget": 12, "store": "paged"},
    {"policy": "kvzip", "budget": 12},
    {"policy": "h2o", "budget": 12},
    {"policy": "h2o", "budget": 12, "allocation": "adaptive", "every": 3},
    {"policy": "tova", "budget": 12, "store": "paged", "page_size": 4},
    {"policy": "tova", "budget": 12, "allocation": "pyramid"},
    {"policy": "keynorm", "budget": 12, "every": 7},
    {"policy": "keydiff", "budget": 12},
    {"policy": "quest", "budget": 26, "page_size": 3, "dense_layers": 1},
    {"policy": "quest", "budget": 8, "store": "paged"},
]


@pytest.mark.parametrize("options", IN_ONE_CALL, ids=str)
def test_a_step_is_one_compiled_call(options, fused_steps):
    assert_fast_is_default(tiny_model(dtype=torch.float32), count=24, **options)
    assert len(fused_steps) == 23


@pytest.mark.parametrize("chosen", [IN_ONE_CALL[:-2], IN_ONE_CALL[6:7] * 4, IN_ONE_CALL[-2:-1] * 4], ids=len)
def test_an_engines_step_is_one_compiled_call(chosen, fused_steps):
    model = tiny_model(dtype=torch.float32)
    policies = [{name: each[name] for name in each if name != "store"} for each in chosen]
    policies = [
        {name: each[name] for name in each if name != "page_size" or "dense_layers" in each} for each in policies
    ]
    prompts = [tokens(50)[0, number : 20 + 3 * number].tolist() for number in range(len(policies))]
    engine = minigpt.Engine(model, page_size=4, fast=True)
    for prompt, options in zip(prompts, policies, strict=True):
        engine.add(prompt, 12, seed=0, cache=model.new_cache(**options))
    answers = engine.run()
    assert len(fused_steps) == 11
    for prompt, options, answer in zip(prompts, policies, answers.values(), strict=True):
        alone = minigpt.generate(model, prompt, 12, seed=0, cache=model.new_cache(**options))
        assert answer == [step.token for step in alone]


@pytest.mark.parametrize("options", [{"policy": "tova", "budget": 12}, {"policy": "quest", "budget": 8}], ids=str)
def test_a_fork_and_a_saved_cache_go_on_as_if_no_step_had_been_fast(options, tmp_path):
    model = tiny_model(dtype=torch.float32)
    prompt, *later = tokens(30).split([20, *[1] * 10], dim=1)
    default, fast = model.new_cache(**options), model.new_cache(**options)
    for ids in [prompt, *later[:4]]:
        model(ids, default)
        fast_logits(model, ids, fast)
    fast.save(tmp_path / "cache")
    others = [fast.fork(), model.load_cache(tmp_path / "cache")]
    expected = [model(ids, default) for ids in later[4:]]
    for cache in [fast, *others]:
        assert_same(torch.cat([fast_logits(model, ids, cache) for ids in later[4:]]), torch.cat(expected), 2e-4)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"qk_norm": True, "attention_bias": "qkv"}, {}),
        ({"bias": True, "tie_embeddings": True, "head_dim": 10}, {}),
        ({"sliding_window": 7}, {}),
        ({"sliding_window": 14}, {"policy": "snapkv", "budget": 12}),
        ({"sliding_window": 14}, {"policy": "window", "budget": 12}),
        ({"rope_scaling": {"kind": "yarn", "factor": 2, "gain": 1.3}}, {"policy": "streaming", "budget": 8}),
        ({}, {"policy": "streaming", "budget": 8, "shift": False}),
        ({}, {"policy": ByLayer((Streaming(8), Full()))}),
        ({"style": "gpt"}, {}),
        ({"landmark_block": 4}, {}),
        ({"attention": "mla", "mla_decode": "expanded"}, {}),
        ({"dtype": torch.float64}, {"kv_bits": 4}),
    ],
    ids=str,
)
def test_nothing_is_refused(shape, options):
    assert_fast_is_default(tiny_model(**{"dtype": torch.float32} | shape), count=12, **options)


@dataclass(frozen=True)
class UnlikeTheNewest(minigpt.Scored):
    factors: Sequence[float] = (1.0,)
    scores_row_by_row = True

    def score(self, step):
        newest = step.store.read(step.positions.argmax(dim=2, keepdim=True)).key
        return -self.factors[0] * (step.store.read(slice(None)).key * newest).sum(dim=3)


@pytest.mark.parametrize("factors", [(2.0,), [2.0]], ids=["hashable", "unhashable"])
def test_a_users_scorer_that_promises_to_go_row_by_row(factors):
    assert_fast_is_default(tiny_model(dtype=torch.float32), count=12, policy=UnlikeTheNewest(12, factors))


def test_a_false_promise_and_contradictory_options_are_refused():
    class ByDepth(minigpt.Scored):
        scores_row_by_row = True

        def score(self, step):
            return step.positions.float() * step.layer

    model = tiny_model()
    with pytest.raises(ValueError, match="must not set scores_row_by_row"):
        model(tokens(20), model.new_cache(ByDepth(8)))
    with pytest.raises(ValueError, match="leave out every or evict"):
        model.new_cache("h2o", budget=8, every=4, evict="once")
    with pytest.raises(ValueError, match="can't check a draft"):
        minigpt.generate(model, [1, 2], 5, cache=model.new_cache("kvzip", budget=8, every=4), draft="lookup")


def test_a_subclass_and_a_changed_block_run_their_own_code(fused_steps):
    class KeepsEverything(Streaming):
        def keep(self, step):
            return None

    model = tiny_model(dtype=torch.float32)
    model.layers[0].mlp.register_forward_hook(lambda module, inputs, out: 2 * out)
    assert_fast_is_default(model, count=5, policy=KeepsEverything(budget=64))
    assert not fused_steps


@pytest.mark.parametrize("attention", ["gqa", "mla"])
def test_a_few_tokens_at_once(attention):
    model = tiny_model(attention, dtype=torch.float32)
    cache = model.new_cache()
    logits = torch.cat(
        [fast_logits(model, part, cache) for part in tokens(80).split([3, 5, 1, 7, 60, 4], dim=1)], dim=1
    )
    assert_same(logits, model(tokens(80)), 2e-4)


@pytest.mark.slow  # each dtype compiles the whole step again
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_in_16_bits_give_the_logits_of_float32(dtype, tmp_path):
    minigpt.save(tiny_model().to(dtype), minigpt.Tokenizer.of_characters("ab"), tmp_path)
    model, compact = (minigpt.load(tmp_path, compact=each)[0] for each in (False, True))
    assert compact.head_weight.dtype == dtype
    assert_same(fast_logits(compact, tokens(9), compact.new_cache()), model(tokens(9)), 2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("attention", ATTENTIONS)
@pytest.mark.parametrize("name", POLICIES)
def test_the_check_passes_for_every_attention_and_policy(cli, tmp_path, attention, name):
    model = tiny_model(attention, dtype=torch.float32, landmark_block=4 * (name == "landmark"))
    minigpt.save(model, minigpt.Tokenizer.of_characters(map(chr, range(48, 98))), tmp_path)
    flags = ["--model", tmp_path, "--prompt", "".join(chr(48 + token) for token in tokens(40)[0].tolist())]
    flags += ["--cache", name, *([] if name == "full" else ["--budget", 16])]
    flags += ["--max-new-tokens", 6, "--fast", "--check"]
    assert "Check passed" in cli("infer", *flags).out
    for allocation in getattr(type(model.new_cache(name).policy), "allocations", ()) if name != "radar" else ():
        assert "Check passed" in cli("infer", *flags, "--allocation", allocation, "--every", 2).out


@pytest.mark.parametrize("script", ["infer.py", "minigpt infer"])
def test_the_check_looks_at_the_fused_step(script, cli, fused_steps):
    flags = ["--fast", "--check", "--max-new-tokens", "12", "--cache", "streaming", "--budget", "8"]
    if script == "infer.py":
        runpy.run_path(ROOT / script)["main"](parse_options(flags))
    else:
        assert cli("infer", *flags).status == 0
    assert len(fused_steps) == 11


def test_the_check_fails_on_a_planted_bug(cli, monkeypatch):
    monkeypatch.setattr(fused, "_angles", lambda rope, width, at, of=fused._angles: of(rope, width, at + 1))
    flags = ["--fast", "--check", "--max-new-tokens", 12, "--cache", "streaming", "--budget", 8]
    assert cli("infer", *flags).refused("Check failed", status=1)


def test_the_inspector_sees_inside_a_fast_run(cli, tmp_path):
    out = cli("infer", "--fast", "--html", tmp_path / "a.html", "--max-new-tokens", 3, "--json").json
    assert out["token_ids"] == cli("infer", "--max-new-tokens", 3, "--json").json["token_ids"]


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_a_float16_weight_that_is_not_finite_spoils_the_same_logits(value, tmp_path):
    minigpt.save(tiny_model(n_layers=1).half(), minigpt.Tokenizer.of_characters("ab"), tmp_path)
    model, _ = minigpt.load(tmp_path, compact=True)
    ids = tokens(20)  # with fewer than 16 keys, PyTorch's own attention turns a NaN query into zeros
    for name, weight in named_weights(model).items():
        sound = weight.clone()
        weight.view(-1)[3] = value
        fast = fast_logits(model, ids, model.new_cache())
        assert fast[0, -1].isfinite().equal(model(ids)[0, -1].isfinite()), name
        weight.copy_(sound)


FORKS = """
import os, signal, torch, minigpt

def answers(_=None):
    prompt = list(range(30))
    return [[step.token for step in minigpt.generate(model, prompt, 5, temperature=0, fast=True)] for model in models]

torch.set_num_threads(2)
models = [minigpt.load("gqa", compact=True)[0], minigpt.load("gqa", weight_bits=8)[0]]
expected = answers()
if os.fork() == 0:
    signal.alarm(60)
    os._exit(answers() != expected)
assert os.wait()[1] == 0
workers = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=answers, multiprocessing_context="fork")
assert list(workers) == [expected] == [answers()]
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_forked_child_and_a_data_loaders_worker_give_the_parents_tokens():
    process = start_script("-c", FORKS)
    _, errors = process.communicate()
    assert process.returncode == 0, errors.decode()
