import json
import re
import shutil

import pytest
import torch
from scipy import stats

import minigpt
from helpers import ROOT, tiny_model
from minigpt.cache.policies.snapkv import SnapKV
from minigpt.data.sources import python_reference
from minigpt.lab import intervals, sweep
from minigpt.lab.tasks import NEEDLE_TASKS, SampleMaker
from minigpt.lab.trials import run_trials

pytestmark = pytest.mark.slow

BYTES = minigpt.Tokenizer.train_bpe([], 257)
SMALL = ["eval", "sweep", "--model", "gqa", "--length", 48, "--samples", 2, "--budgets", 16, "--tasks", "kl"]
SCORER = """
import minigpt

class Mine(minigpt.Scored):
    def score(self, step):
        return {}step.positions
"""


def maker(length=600):
    return SampleMaker(BYTES, python_reference()[:50_000], length, seed=0)


@pytest.mark.parametrize("task", NEEDLE_TASKS)
def test_a_solver_gets_full_marks_silence_none_and_every_sample_fits(task):
    samples = [maker().with_needles(task, number) for number in range(5)]
    for sample in samples:
        key = re.search(r"for (\w+ \w+)\?", BYTES.decode(sample.following))[1]
        found = re.findall(rf"for {key} is (\d{{7}})\.", BYTES.decode(sample.context))
        assert (sample.score(" ".join(found)), sample.score("")) == (1, 0)
        assert sample.score(found[0]) == 1 / NEEDLE_TASKS[task][1]
        assert len(sample.context + sample.following) + sample.answer_tokens == 600
    assert len({tuple(sample.context[:40]) for sample in samples}) == 5


@pytest.mark.parametrize("attention", ["gqa", "mla"])
def test_caches_that_run_together_score_what_they_score_alone(attention):
    model, sample = tiny_model(attention, vocab_size=257), maker(100).of_text(0)
    settings = [{}, {"kv_bits": 2}, *({"policy": name, "budget": 16} for name in ("h2o", "kvzip", "quest", "window"))]
    trials = run_trials(model, BYTES, sample, [model.new_cache(**each) for each in settings], sees_question=False)
    for options, trial in zip(settings, trials, strict=True):
        ids, cache = sample.context + sample.following, model.new_cache(**options)
        alone = minigpt.perplexity(model, ids, cache, prompt_tokens=len(sample.context))
        assert trial.losses == pytest.approx(alone.losses[1:], abs=1e-9)
        assert (max(trial.divergences) > 1e-3) == bool(options)


@pytest.mark.parametrize(("sees_question", "is_question_on_top"), [(True, False), (False, True)])
def test_the_question_comes_before_or_after_compression(sees_question, is_question_on_top):
    model, sample = tiny_model(vocab_size=257, max_seq_len=300), maker(300).with_needles("needle", 0)
    caches = [model.new_cache(), model.new_cache("snapkv", budget=32)]
    trial = run_trials(model, BYTES, sample, caches, sees_question)[1]
    assert trial.tokens_read == 32 + (len(sample.following) if is_question_on_top else 1)

    cache, prompt = model.new_cache("snapkv", budget=32), sample.context + sample.following * sees_question
    if not sees_question:
        minigpt.prefill(model, prompt, cache)
    rest = prompt if sees_question else sample.following
    steps = minigpt.generate(model, rest, sample.answer_tokens, temperature=0, cache=cache)
    assert trial.answer == BYTES.decode_continuation([step.token for step in steps])


def test_passkey_has_the_same_choice(cli):
    flags = ["eval", "passkey", "--preset", "default", "--keys", 1]
    flags += ["--length", 200, "--cache", "snapkv", "--budget", 32, "--json"]
    before, after = (cli(*flags, *each).json["trials"][0]["tokens_stored"] for each in (["--question", "before"], []))
    assert (before, after) == (32 + 5, 32 + len("\nWhat is the pass key? The pass key is ") + 5)


def test_perplexity_shows_the_full_cache_on_the_same_tokens(cli):
    result = cli("eval", "perplexity", "--length", 64, "--cache", "snapkv", "--budget", 8, "--json").json
    full = cli("eval", "perplexity", "--length", 64, "--prompt-tokens", 48, "--json").json
    assert result["full_perplexity"] == full["perplexity"] != result["perplexity"]


def test_a_sweep_writes_its_results_beside_the_baselines(cli, tmp_path):
    flags = ["--caches", "h2o,snapkv,allocation=adaptive", "turbo,kv_bits=2,kv_tail=0", "--out", tmp_path / "out"]
    rows = cli(*SMALL, "perplexity", *flags, "--json").json["rows"]
    names = ["full", "random", "h2o", "snapkv,allocation=adaptive", "turbo,kv_bits=2,kv_tail=0"]
    assert [(row["task"], row["cache"]) for row in rows] == [(t, name) for t in ("kl", "perplexity") for name in names]
    assert rows[0]["score"] == 0
    assert all(0 <= row["low"] < row["score"] < row["high"] for row in rows[1:])
    assert all(row["cache_bytes"] < rows[0]["cache_bytes"] for row in rows[1:5])
    assert json.loads((tmp_path / "out/results.json").read_text())["rows"] == rows
    assert len(list(tmp_path.glob("out/*.png"))) == 2
    assert "snapkv,allocation=adaptive" in (tmp_path / "out/table.txt").read_text()


def test_a_sweep_resumes_but_runs_an_edited_policy_again(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sweep.SweepResult, "save", lambda *_: None)  # plots take most of the time
    mine, journal = tmp_path / "mine.py", tmp_path / "out/trials.jsonl"
    mine.write_text(SCORER.format(""))
    flags = [*SMALL, "--caches", f"{mine}:Mine", "--out", tmp_path / "out", "--json"]
    first = cli(*flags).json["rows"]
    journal.write_bytes(journal.read_bytes()[:-20])  # as a kill leaves it
    resumed = cli(*flags)
    assert "Took 5 finished trials" in resumed.err
    assert resumed.json["rows"][2]["score"] == pytest.approx(first[2]["score"], abs=1e-6)

    mine.write_text(SCORER.format("-"))
    edited = cli(*flags)
    assert "Took 4 finished trials" in edited.err
    assert edited.json["rows"][2]["score"] > 2 * first[2]["score"]


def test_a_format_1_sweep_resumes(cli, tmp_path):
    out = shutil.copytree(ROOT / "tests/fixtures/sweep-format-1", tmp_path / "out")
    flags = ["--model", ROOT / "tests/fixtures/format-1/run", "--data", ROOT / "tests/fixtures/format-1/text.txt"]
    outcome = cli(*SMALL, *flags, "--length", 16, "--budgets", 6, "--caches", "h2o", "--out", out, "--json")
    assert "Took 6 finished trials" in outcome.err


def test_a_trial_is_not_reused_for_a_method_whose_defaults_have_changed(cli, tmp_path):
    out = shutil.copytree(ROOT / "tests/fixtures/sweep-with-old-defaults", tmp_path / "out")
    flags = ["--model", ROOT / "tests/fixtures/format-1/run", "--data", ROOT / "tests/fixtures/format-1/text.txt"]
    caches = ["--caches", "token", "h2o,kv_bits=2", "expected"]
    outcome = cli(*SMALL, *flags, "--length", 16, "--budgets", 6, *caches, "--out", out)
    assert "Took 6 finished trials" in outcome.err  # two each of full, random and token


def test_differences_and_ties_follow_from_the_journals_samples(cli, tmp_path):
    flags = ["--samples", 8, "--budgets", 8, 16, "--caches", "tova", "--baseline", "h2o", "--out", tmp_path]
    rows = cli(*SMALL, "perplexity", *flags, "--json").json["rows"]
    kl = {}
    for record in map(json.loads, (tmp_path / "trials.jsonl").read_text().splitlines()[1:]):
        of_method = kl.setdefault((record["cache"], record["budget"]), torch.zeros(8, dtype=torch.float64))
        of_method[record["sample"]] = torch.tensor(record["trial"]["divergences"]).mean()
    scores = {(row["task"], row["cache"], row["budget"]): row["score"] for row in rows}
    for row in rows:
        baseline = ("h2o", row["budget"] or 16)
        assert row["difference"] == pytest.approx(row["score"] - scores[row["task"], *baseline])
        if row["cache"] != "h2o" and row["task"] == "kl":
            low, high = stats.ttest_rel(kl[row["cache"], row["budget"]], kl[baseline]).confidence_interval()
            assert row["difference_low"] == pytest.approx(low, rel=0.02) or row["difference_high"] == pytest.approx(
                high, rel=0.02
            )  # the other end is widened for skewness
        if row["cache"] != "h2o":
            assert (list(baseline) in row["tied_with"]) == (row["difference_low"] <= 0 <= row["difference_high"])
    assert "minus that of h2o" in (tmp_path / "table.txt").read_text()


@pytest.mark.parametrize("method", ["snapkv", SnapKV(observation_window=8)])
def test_the_decode_task_scores_a_text_that_is_evicted_from_as_it_arrives(method):
    model, text = tiny_model(vocab_size=257), python_reference()[:50_000]
    caches = [method, "snapkv,evict=once"]
    full, _, evicting, once = minigpt.sweep(model, BYTES, text, caches, [0.25], ["decode"], length=64, samples=1).rows
    sample = maker(64).of_text(0, is_mostly_decoded=True)
    cache = model.new_cache("snapkv", budget=16, every=2)
    alone = minigpt.perplexity(model, sample.context + sample.following, cache, prompt_tokens=16, kl=True)
    assert evicting.score * 47 == pytest.approx(alone.kl_from_full * 48)  # the prefill's token is not scored
    assert evicting.score > 1e-3 > once.score
    assert evicting.tokens_read == 18 < once.tokens_read == full.tokens_read


@pytest.mark.parametrize("is_in_records", [True, False])
def test_a_longbench_file_is_scored_by_token_f1(tmp_path, is_in_records):
    model, tokenizer = minigpt.load("gqa")
    context = "To be, or not to be. " * 3
    steps = minigpt.generate(model, tokenizer.encode(f"{context}\n\nWho?\nAnswer:"), 20, temperature=0)
    answer = "".join(step.text for step in steps)
    settings = {"metric": "f1", "max_new_tokens": 20}
    record = {"input": "Who?", "context": context, "answers": ["zq", f"{answer} {answer}"], "length": 3, "_id": "x"}
    (tmp_path / "qa.jsonl").write_text(json.dumps(record | settings if is_in_records else record))
    keywords = {} if is_in_records else settings
    result = minigpt.sweep(model, tokenizer, caches=["full"], tasks=[tmp_path / "qa.jsonl"], **keywords)
    assert result.rows[0].score == pytest.approx(2 / 3)  # precision 1, and recall 1/2
    assert "token F1" in repr(result)


def test_a_record_that_is_too_long_loses_its_middle(tmp_path, caplog):
    (tmp_path / "qa.jsonl").write_text(json.dumps({"context": "<" + "x" * 500 + ">", "input": "", "answers": ["a"]}))
    (sample,) = maker().from_file(tmp_path / "qa.jsonl", None, 100, {"metric": "f1", "max_new_tokens": 9})
    assert re.fullmatch("<x+>", BYTES.decode(sample.context))
    assert len(sample.context + sample.following) == 100 - 9
    assert "lose their middle" in caplog.text


def test_questions_come_from_a_file(tmp_path):
    model, tokenizer = minigpt.load("gqa")
    records = [{"context": "To be, or not to be. " * 3, "question": "Who?", "answers": each} for each in (["e"], "zq")]
    (tmp_path / "qa.jsonl").write_text("\n\n".join(map(json.dumps, records)))
    result = minigpt.sweep(model, tokenizer, caches=["tova"], budgets=[0.5], tasks=[tmp_path / "qa.jsonl"])
    assert [(row.budget, row.score, row.samples) for row in result.rows] == [(None, 0.5, 2), (31, 0.5, 2), (31, 0.5, 2)]
    assert "qa.jsonl (question after compression)" in repr(result)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--caches", "nope"], ["nope", "choose one of"]),
        (["--caches", "h2o,sinks=99"], ["h2o,sinks=99", "no choice"]),
        (["--baseline", "nope"], ["nope", "choose one of"]),
        (["--tasks", "qa.jsonl", "--max-new-tokens", 9999], ["line 1", "fill the model's context"]),
        (["--budgets", "1.5"], ["1.5", "share"]),
        (["--tasks", "needel"], ["needel", "multikey"]),
        (["--tasks", "needle"], ["can't spell"]),
        (["--length", 9999], ["lower --length"]),
        (["--tasks", "qa.jsonl"], ["qa.jsonl, line 2", "question"]),
        (["--out", "."], ["not a sweep's"]),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(cli, tmp_path, monkeypatch, flags, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "qa.jsonl").write_text('{"context": "a", "question": "b", "answer": 3}\n{"context": "a"}')
    assert cli(*SMALL, *flags).refused(*words)
    assert [each.name for each in tmp_path.iterdir()] == ["qa.jsonl"]


def test_intervals_match_known_values():
    assert intervals.of_shares([1] * 20) == pytest.approx((1, 0.839, 1), abs=1e-3)
    assert intervals.of_shares([1, 0] * 10) == pytest.approx((0.5, 0.299, 0.701), abs=1e-3)
    assert intervals.of_passages([[2, 4], [5, 5]] * 3) == pytest.approx((4, 2.85, 5.15), abs=0.01)
