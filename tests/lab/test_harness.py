"""lm-evaluation-harness on our model and caches, against its own `hf` model. Every task is a local file."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import minigpt
import minigpt.lab
from helpers import tiny_model
from minigpt.data.sources import python_reference

pytestmark = pytest.mark.slow
BYTES = minigpt.Tokenizer.train_bpe([], 257)
CONTEXT = "The whale swam north, and the ship followed it for three days and nights."


@pytest.fixture
def write_task(tmp_path, monkeypatch):
    pytest.importorskip("lm_eval")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)  # or it reports even a local file's loading

    def write(name, records, **settings):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
        data = {"data_files": {"test": str(tmp_path / f"{name}.jsonl")}, "cache_dir": str(tmp_path / "datasets")}
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test", **settings}
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"doc_to_text": "text", "doc_to_target": "target", **task}))
        return str(tmp_path / f"{name}.yaml")

    return write


def request(*args):
    return SimpleNamespace(args=args)


def close_to(value):
    return value if isinstance(value, str) else pytest.approx(value, rel=1e-4)


def test_the_full_cache_scores_as_the_harnesss_own_model_does(write_task):
    from lm_eval.models.huggingface import HFLM

    model, tokenizer = minigpt.load("distilbert/distilgpt2")
    long = " ".join(python_reference().split()[:900])
    assert len(tokenizer.encode(long)) > model.config.max_seq_len
    texts = ["The United States of", "", "One, two, three,  ", "Caf\xe9 au lait\n", long]
    records = [{"text": text, "target": " America"} for text in texts]
    questions = [{"text": text, "target": 0, "choices": ["America", "four and five"]} for text in texts[:4]]
    how = {"until": ["\n\n", " the"], "max_gen_toks": 8, "repetition_penalty": 1.3}
    tasks = [
        write_task("likelihood", records, output_type="loglikelihood"),
        write_task("choice", questions, output_type="multiple_choice", doc_to_choice="choices"),
        write_task("writing", records[:1] + records[2:], output_type="generate_until", generation_kwargs=how),
    ]
    lms = minigpt.lab.LM(model, tokenizer), HFLM("distilbert/distilgpt2", device="cpu", dtype="float32")
    assert 0 < same_results(lms, tasks)["likelihood"]["acc,none"] < 1

    lms[0].max_length = lms[1]._max_length = 64  # whole windows of 1,024 tokens take too long
    documents = [{"text": text} for text in (texts[2], long[:800])]
    same_results(lms, [write_task("rolling", documents, output_type="loglikelihood_rolling", doc_to_target="text")])


def same_results(lms, tasks):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_defaults=False)
    ours, theirs = (simple_evaluate(lm, tasks=tasks, task_manager=manager, bootstrap_iters=0) for lm in lms)
    for task, samples in theirs["samples"].items():
        for own, other in zip(ours["samples"][task], samples, strict=True):
            for response, expected in zip(own["filtered_resps"], other["filtered_resps"], strict=True):
                assert response == close_to(expected), task
        assert ours["results"][task] == {name: close_to(value) for name, value in theirs["results"][task].items()}
    return ours["results"]


@pytest.mark.parametrize("options", [{"policy": "snapkv"}, {"policy": "h2o", "kv_bits": 4}, {"policy": "quest"}])
def test_every_scored_and_generated_token_comes_from_the_compressed_cache(options):
    pytest.importorskip("lm_eval")
    model = tiny_model(vocab_size=257)
    lm = minigpt.lab.LM(model, BYTES, model.new_cache(**options, budget=32))
    context = BYTES.encode(CONTEXT)

    def compressed():
        cache = model.new_cache(**options, budget=32)
        minigpt.prefill(model, context[:-1], cache)
        return cache

    choices = ["!", " Then it dived."]
    requests = [request(CONTEXT, choice) for choice in choices]
    of_full = minigpt.lab.LM(model, BYTES).loglikelihood(requests)
    for choice, (score, _), (full_score, _) in zip(choices, lm.loglikelihood(requests), of_full, strict=True):
        cache, ids = compressed(), context[-1:] + BYTES.encode(choice)
        log_probs = [model(torch.tensor([[token]]), cache)[0, 0].log_softmax(dim=0) for token in ids[:-1]]
        assert score == pytest.approx(sum(each[token].item() for each, token in zip(log_probs, ids[1:], strict=True)))
        assert score != pytest.approx(full_score)

    steps = minigpt.generate(model, context[-1:], 9, temperature=0, cache=compressed())
    expected = BYTES.decode([step.token for step in steps], skip_special_tokens=True)
    assert lm.generate_until([request(CONTEXT, {"max_gen_toks": 9})]) == [expected]


def test_a_rolling_task_is_scored_under_a_cache_that_goes_on_evicting(caplog):
    pytest.importorskip("lm_eval")
    model = tiny_model(vocab_size=257)
    lm = minigpt.lab.LM(model, BYTES, "snapkv", budget=16, every=4)
    ids = [lm.eot_token_id, *BYTES.encode(CONTEXT)]
    alone = minigpt.perplexity(model, ids, model.new_cache("snapkv", budget=16, every=4), prompt_tokens=1)
    assert lm.loglikelihood_rolling([request(CONTEXT)]) == pytest.approx([-sum(alone.losses)])
    assert "--every" not in caplog.text
    minigpt.lab.LM(model, BYTES, "snapkv", budget=16).loglikelihood_rolling([request(CONTEXT)])
    assert "--every" in caplog.text


def test_the_command_prints_scores_and_refuses_bad_tasks(cli, write_task, tmp_path):
    task = write_task("mine", [{"text": CONTEXT, "target": "A"}] * 3, output_type="loglikelihood")
    flags = ["eval", "harness", "--model", "gqa", "--tasks"]
    full = cli(*flags, task, "--limit", 2, "--json").json["results"]["mine"]
    table = cli(*flags, task, "--cache", "snapkv", "--budget", 8, "--observation-window", 2).out
    assert "perplexity" in table
    assert f"{full['perplexity,none']:.4f}" not in table
    assert cli(*flags, task, "--num-fewshot", 9).refused("harness stopped", "--num-fewshot")
    assert cli(*flags, "nope.yaml").refused("nope.yaml", "neither")
    (tmp_path / "mine.jsonl").unlink()
    assert cli(*flags, task).refused("mine.jsonl", "did not load")


def test_the_lab_imports_without_the_extra_and_the_command_names_it():
    code = "import sys; sys.modules['lm_eval'] = None; import minigpt.lab; from minigpt.cli.main import main; main()"
    outcome = subprocess.run([sys.executable, "-c", code, "eval", "harness", "--tasks", "x"], capture_output=True)
    assert outcome.returncode == 2
    assert outcome.stderr.decode().strip().endswith("run: pip install lm_eval")
