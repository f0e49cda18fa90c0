"""The methods that rank tokens, and Quest: each against its slow form, and what its budget promises."""

import json
from dataclasses import dataclass

import pytest
import torch

import minigpt
from helpers import ATTENTIONS, ROOT, allocated_bytes, assert_same, feed, tiny_model, tokens
from minigpt.cache import allocation
from minigpt.cache.policies.h2o import H2O
from minigpt.lab.inspector.page import trace_of
from minigpt.lab.slow_cache import SlowCache

SCORED = ["snapkv", "h2o", "tova", "keynorm", "keydiff", "rkv", "expected", "kvzip", "random"]
SHAPES = [*((kind, None) for kind in ATTENTIONS), ("gqa", "decoupled"), ("gqa", "learned")]
QUICK_SHAPES = [("gqa", None), ("mla", None)]
SETTINGS = [
    *((name, {}) for name in SCORED[1:]),
    ("snapkv", {"allocation": "adaptive", "evict": "turns"}),
    ("snapkv", {"allocation": "pyramid", "evict": "always", "observation_window": 2}),
    ("h2o", {"allocation": "adaptive", "sinks": 1, "recent": 2, "store": "fixed"}),
    ("h2o", {"allocation": "adaptive", "kv_codec": "kivi", "kv_tail": 2}),
    ("keynorm", {"allocation": "adaptive", "sinks": 2}),
    ("keydiff", {"allocation": "adaptive"}),
    ("rkv", {"allocation": "adaptive", "every": 3, "observation_window": 2, "kernel_size": 3}),
    ("tova", {"allocation": "pyramid", "evict": "once"}),
    ("expected", {"allocation": "uniform", "kv_codec": "turbo", "kv_bits": 2}),
    ("expected", {"allocation": "adaptive", "evict": "always"}),
    ("kvzip", {"evict": "turns", "kv_bits": 8}),
    ("kvzip", {"allocation": "adaptive", "evict": "turns"}),
    ("kvzip", {"allocation": "pyramid"}),
    *((name, {"every": 2}) for name in SCORED),
    ("snapkv", {"every": 3, "allocation": "adaptive"}),
    ("quest", {}),
    ("quest", {"dense_chunks": True}),
    ("quest", {"page_size": 3, "dense_layers": 1, "kv_codec": "kivi", "kv_bits": 2}),
]


def logits_of(model, cache, prompt=37, chunks=(16, 20, 1, 1, 1, 1, 4, 1, 1)):
    if isinstance(cache, SlowCache):
        cache.prompt_length = prompt
    else:
        cache.expect_prompt(prompt)
    return feed(model, tokens(sum(chunks)), cache, list(chunks))


@pytest.mark.parametrize(("name", "options"), SETTINGS, ids=str)
@pytest.mark.parametrize(
    ("attention", "position"),
    [each if each in QUICK_SHAPES else pytest.param(*each, marks=pytest.mark.slow) for each in SHAPES],
)
def test_a_method_equals_its_slow_form(attention, position, name, options):
    model = tiny_model(attention, position, n_layers=3)
    fast = logits_of(model, model.new_cache(name, budget=16, **options))
    assert_same(
        fast,
        logits_of(model, SlowCache(model.new_cache(name, budget=16, **options))),
        2e-5 if "kv_codec" in options else 1e-9,
    )
    assert (fast - model(tokens(46))).abs().max() > 1e-3  # it really lost something


def test_kvzip_replays_a_long_prompt_in_pieces_inside_the_context():
    model = tiny_model(position="learned", max_seq_len=100)
    fast, slow = model.new_cache("kvzip", budget=16), SlowCache(model.new_cache("kvzip", budget=16))
    assert_same(logits_of(model, fast, 90, (90, 1, 1)), logits_of(model, slow, 90, (90, 1, 1)))


@pytest.mark.parametrize("name", [*SCORED, "quest"])
def test_within_its_budget_a_method_is_the_full_cache_and_says_so(name, caplog):
    model, ids = tiny_model(), tokens(30)
    steps = list(minigpt.generate(model, ids[0].tolist(), 5, temperature=0, cache=model.new_cache(name, budget=40)))
    whole = torch.tensor([ids[0].tolist() + [step.token for step in steps[:-1]]])
    assert_same(steps[-1].logits, model(whole)[0, -1])
    assert "nothing was dropped" in caplog.text


@pytest.mark.parametrize("name", SCORED)
@pytest.mark.parametrize("how", ["adaptive", "pyramid"])
def test_an_allocation_stores_what_uniform_does_and_frees_the_rest(name, how):
    model = tiny_model("mha", n_layers=3, max_seq_len=256)
    uniform, other = (model.new_cache(name, budget=40, allocation=each) for each in ("uniform", how))
    full = model.new_cache()
    for cache in (uniform, other, full):
        minigpt.prefill(model, tokens(200)[0].tolist(), cache)
    assert other.nbytes == pytest.approx(uniform.nbytes, rel=0.05)
    assert other.tokens_stored == pytest.approx(40)

    assert allocated_bytes(other) < 3 * other.nbytes < allocated_bytes(full)  # with room to spare, and last pages
    lengths = {length for store in other.stores.values() for length in store.lengths[0]}
    assert len(lengths) > 1 or (name, how) == ("tova", "adaptive")  # its heads all agree


def test_a_pyramid_slopes_the_part_of_the_budget_that_is_scored():
    model = tiny_model(n_layers=3, max_seq_len=400)
    model(tokens(300), cache := model.new_cache("snapkv", budget=112, observation_window=32, allocation="pyramid"))
    assert [store.length - 32 for store in cache.stores.values()] == [2 * 80 - 80 // 20, 80, 80 // 20]


def test_an_adaptive_head_keeps_a_fifth_of_the_scored_part_beside_its_protected_tokens():
    class FirstHeadWins(minigpt.Scored):
        def score(self, step):
            return step.positions + 1000 * (torch.arange(step.kv_heads) == 0)[:, None]

    model = tiny_model(n_layers=1)
    model(tokens(100), cache := model.new_cache(FirstHeadWins(budget=40, recent=20, allocation="adaptive")))
    assert cache.stores[0].lengths.tolist() == [[56, 20 + 20 // 5]]


def test_adaptive_heads_keep_at_least_the_score_of_equal_ones():
    scores, positions = torch.rand(1, 4, 50) ** torch.arange(1, 5)[:, None], torch.arange(50).expand(1, 4, -1)
    (adaptive,) = allocation.best_of_all_heads([scores], [positions], budget=10, guaranteed=2)
    assert scores[adaptive].sum() > scores[allocation.best_of_each_head(scores, positions, 10)].sum()
    assert (adaptive.sum(), adaptive.sum(dim=2).min() >= 2) == (40, True)


@pytest.mark.parametrize("how", ["uniform", pytest.param("adaptive", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_h2o_holds_the_same_bytes_for_2000_tokens(how):
    model = tiny_model(n_layers=1, max_seq_len=2100, dtype=torch.float32)
    cache = model.new_cache("h2o", budget=32, allocation=how)
    sizes = [step.cache_bytes for step in minigpt.generate(model, tokens(40)[0].tolist(), 2000, seed=0, cache=cache)]
    assert len(sizes) == 2000
    assert max(sizes) <= min(sizes) * (1 if how == "uniform" else 1.05)


@pytest.mark.parametrize("name", SCORED)
def test_later_turns_are_compressed_on_request(name):
    model, stored = tiny_model(), {}
    for evict in ("once", "turns"):
        cache = model.new_cache(name, budget=16, evict=evict)
        list(minigpt.generate(model, tokens(30)[0].tolist(), 4, cache=cache))
        minigpt.prefill(model, tokens(20)[0].tolist(), cache)
        stored[evict] = cache.tokens_stored
    assert stored == {"once": 16 + 3 + 20, "turns": 16}


@dataclass(frozen=True)
class RemembersItsPosition(minigpt.Scored):
    def score(self, step):
        born = step.slot_state("position")
        is_new = step.positions >= step.call.start
        born += step.positions * is_new
        assert born.equal(step.positions.clamp(min=0).to(born).expand_as(born))
        return step.store.read().values.sum(dim=3)


@pytest.mark.parametrize("options", [{}, {"allocation": "adaptive"}, {"store": "fixed"}, {"kv_bits": 4}], ids=str)
def test_slot_state_moves_with_its_token(options):
    assert "padding" in minigpt.check_cache(RemembersItsPosition(budget=9), tiny_model(), **options)


def test_a_subclass_with_another_score_is_not_held_to_the_old_slow_form():
    class Backwards(H2O):
        def score(self, step):
            return -super().score(step)

    assert H2O().has_slow_form
    assert not Backwards().has_slow_form


@pytest.mark.parametrize(
    ("score", "words"),
    [(lambda step: step.positions[0], "shape"), (lambda step: None, "NoneType"), (lambda s: s.positions / 0, "NaN")],
)
def test_a_bad_score_is_named(score, words):
    model = tiny_model()
    policy = type("Mine", (minigpt.Scored,), {"score": lambda self, step: score(step)})(budget=8)
    with pytest.raises(ValueError, match=f"Mine.score.*{words}"):
        model(tokens(20), model.new_cache(policy))


def test_a_default_that_would_be_ignored_is_refused():
    with pytest.raises(ValueError, match="give its evict a type annotation"):
        type("Mine", (H2O,), {"evict": "once"})()


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("h2o", {"allocation": "global"}, "choose one of uniform, pyramid, adaptive"),
        ("kvzip", {"evict": "always"}, "once or turns"),
        ("expected", {"budget": 4}, "no choice"),
        ("quest", {"budget": 8, "page_size": 8}, "no page"),
        ("streaming", {"allocation": "pyramid"}, "not an option"),
    ],
)
def test_what_cannot_work_is_refused(name, options, words):
    with pytest.raises(ValueError, match=words):
        tiny_model().new_cache(name, **options)


def test_quests_bound_is_never_below_a_logit_and_pages_of_one_token_are_exact():
    model, checked = tiny_model(), []
    for size in (1, 4):
        cache = model.new_cache("quest", budget=12, page_size=size)

        def compare(step, _, quest=cache.policy, size=size):
            if step.call.decoding:
                highest = step.logits(step.query)[:, :, 0, :40].unflatten(2, (-1, size)).amax(dim=3) / step.scale
                slack = quest.bounds(step, step.query, 40 // size) - highest
                checked.append(slack.min() > -1e-9 and (size > 1 or slack.max() < 1e-9))

        cache.observers.append(compare)
        feed(model, tokens(41), cache, [40, 1])
    assert checked == [True] * 4


def test_quest_reads_within_its_budget():
    model = tiny_model()
    steps = list(minigpt.generate(model, tokens(60)[0].tolist(), 9, cache=model.new_cache("quest", budget=16)))
    assert {step.tokens_read for step in steps[1:]} == {13, 14, 15, 16}
    assert steps[-1].tokens_stored == 68


@pytest.mark.parametrize("name", ["snapkv", "tova", "keynorm", "expected"])
def test_scores_and_kept_sets_agree_with_kvpress(name):
    recorded = json.loads((ROOT / "tests/fixtures/kvpress/recorded.json").read_text())
    model, _ = minigpt.load(ROOT / "tests/fixtures/kvpress/model")
    options = {
        "snapkv": {"observation_window": 8, "kernel_size": 5, "pooling": "average"},
        "expected": {"allocation": "uniform", "epsilon": 0, "recent": 0},
    }.get(name, {})
    cache = model.new_cache(name, budget=recorded["budget"], **options)
    model(torch.tensor([recorded["ids"]]), cache)
    kept = [layer.store.positions[0].sort().values.tolist() for layer in cache.layers.values()]
    assert kept == recorded["kept"][name]


@pytest.mark.parametrize("name", [*SCORED[1:], "quest"])
def test_the_check_and_the_inspector_work(cli, tmp_path, name):
    prompt = "To be, or not to be, that is the question: whether 'tis nobler"
    flags = ["--prompt", prompt, "--max-new-tokens", 3, "--cache", name, "--budget", 16, "--html", tmp_path / "a.html"]
    steps = cli("infer", *flags, "--check", "--json").json["steps"]
    assert max(step["max_diff"] for step in steps) < 1e-3 < steps[-1]["drift"]

    model, tokenizer = minigpt.load("gqa")
    trace = trace_of(model, tokenizer, tokenizer.encode(prompt), model.new_cache(name, budget=16), max_new_tokens=2)
    assert (trace.evicted_at == 1).sum(axis=1).mean() == (0 if name == "quest" else len(prompt) - 16)


def test_every_evicts_once_in_so_many_tokens_and_shows_the_scorer_their_queries():
    queries = []

    class Noting(minigpt.Scored):
        def score(self, step):
            queries.append(step.query)
            return step.attention_received()

    model = tiny_model(n_layers=1)
    cache, whole = model.new_cache(Noting(budget=8, every=3)), model.new_cache(Noting(budget=99))
    stored = []
    for ids in tokens(27).split([20, *[1] * 7], dim=1):
        model(ids, cache)
        stored.append(cache.tokens_stored)
    assert stored == [8, 9, 10, 8, 9, 10, 8, 9]
    model(tokens(27), whole)
    assert [each.size(2) for each in queries] == [20, 3, 3, 27]
    assert_same(torch.cat(queries[:3], dim=2), queries[3][:, :, :26])
