"""Each bad command line gets one message and exit status 2, under a cap on memory and time."""

import json
import shlex
import shutil
import subprocess
import sys
from dataclasses import fields

import pytest
import torch

import minigpt
from conftest import Outcome
from helpers import ROOT, tiny_model
from minigpt import zoo
from minigpt.cli.options import SamplingOptions
from minigpt.config import Shape
from minigpt.training.recipe import Recipe

HUGE = 10**12
REFUSALS = {
    "nonsense": "not a command",
    "infer --model gpt --cache streaming": "--no-shift",
    "train --out notes --overwrite": "belongs to no run",
    "infer --cache nonsense": "snapkv",
    "infer --prompt ''": "empty",
    "infer --prompt-file empty.txt": "empty",
    "infer --prompt-file absent.txt": "does not exist",
    "infer --prompt-file .": "not a regular file",
    "infer --prompt-file long.txt": "shorten",
    "infer --prompt ñ": "'ñ'",
    "infer --model ./absent": "not a folder",
    "infer --model .": "config.json",
    "infer --model wide": "memory",
    "infer --model deep": "at most 1,024",
    "train --n-layers 1024 --n-experts 1024 --d-model 8": "1,048,576 experts",
    "infer --model gqa --attention mla": "--preset",
    "infer --device cuda:99": "no device",
    "infer --device nonsense": "no device",
    "infer --max-new-tokens 0": "at least 1",
    "infer --cache streaming --budget 0": "at least 1",
    "infer --budget 8": "not an option",
    "infer --cache quest --sinks 2": "not an option",
    "infer --prefill-budget 8": "not an option",
    "infer --mla-decode expanded": "option of MLA",
    "infer --chat --prompt Hello": "no chat template",
    "infer --system Hello": "--chat",
    "infer --preset default --weight-bits 8": "give --model",
    "export gguf --model mla --out a.gguf": "mla",
    "export gguf --model gqa --out a.gguf": "--tokenizer bpe",
    "infer --versus full": "--html",
    "infer --html a.html --versus landmark": "no landmarks",
    "infer --html empty.txt": "not a page",
    f"infer --store fixed --capacity {HUGE}": "memory",
    f"infer --cache radar --projection-dim {HUGE}": "at most",
    "train --data empty.txt": "empty",
    "train --data absent.txt": "does not exist",
    "train --encoding nonsense --data empty.txt": "cp1252",
    "train --out empty.txt": "is a file",
    "train --resume": "no run to resume",
    "train --attention nonsense": "file.py:Class",
    "train --preset nonsense": "choose one of",
    "train --attention mla --position rope": "absorbed",
    "train --n-kv-heads 2": "use gqa",
    "train --tokenizer char --vocab-size 300": "no effect",
    "train --preset finetune": "--init",
    "train --text-field body": ".jsonl",
    "train --position learned --rope-base 100": "no effect",
    "eval passkey": "can't spell a key",
    "eval perplexity --cache streaming --length 400 --kl": "KL needs the full cache",
    "train --steps 0": "at least 1",
    "train --d-model 1000000": "memory",
    "train --n-layers 1000000": "at most",
    f"train --batch-size {HUGE}": "memory",
    f"train --accumulation {HUGE}": "memory",
    f"train --max-seq-len {HUGE}": "memory",
    f"train --vocab-size {HUGE}": "at most",
    "train --device cuda:99": "no device",
    "eval perplexity --length 1": "at least 2",
    f"eval perplexity --length {HUGE}": "at most",
    "eval perplexity --window-length 1000": "context",
    "eval passkey --model passkey --keys 0": "at least 1",
    "eval passkey --model passkey --length 1000": "context",
    "compare --seeds 0": "at least 1",
    "compare --variants nonsense": "choose one of",
    "compare --attention mla": "no effect",
    "compare --d-model 1000000": "memory",
    "compare --bits 8": "--sizes",
    "compare --sizes --steps 5": "no effect",
    "compare --sizes --context 0": "at least 1",
    "compare --sizes empty.txt": "damaged",
    "zoo --retrain nonsense": "choose one of",
    "zoo --out models": "--retrain",
    "export hf --model gqa --out wide": "already exists",
    "coreml run absent": "absent",
    "bench decode --repeats 0": "at least 1",
}
for command, options in (("train", Shape), ("train", Recipe), ("infer", SamplingOptions)):
    for field in fields(options):
        bad = ["-1"] * (field.type in (int, int | None)) + ["-1", "nan", "inf"] * (field.type in (float, float | None))
        REFUSALS |= {f"{command} --{field.name}={value}": field.name for value in bad}


@pytest.mark.slow
def test_bad_input_gets_one_line_and_changes_nothing(tmp_path):
    (tmp_path / "empty.txt").touch()
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/config.json").touch()
    (tmp_path / "long.txt").write_text("a" * 10**7)
    for name, change in (("wide", {"d_ff": 10**9}), ("deep", {"n_layers": 10**9})):
        config = shutil.copytree(zoo.MODELS / "gqa", tmp_path / name) / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | change))
    commands = json.dumps([shlex.split(line) for line in REFUSALS])
    runner = [sys.executable, ROOT / "tests/capped.py"]
    done = subprocess.run(runner, input=commands, cwd=tmp_path, capture_output=True, text=True, check=True)

    failures = {}
    for (line, word), result in zip(REFUSALS.items(), json.loads(done.stdout), strict=True):
        try:
            Outcome(*result).refused(word)
        except AssertionError:
            failures[line] = result
    assert not failures, "\n".join(map(str, failures.items()))
    assert not list(tmp_path.rglob("training.json"))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("infer --nonsense", ["--nonsense"]),
        ("infer --modle mla", ["--modle", "--model"]),
        ("infer --top-k many", ["--top-k", "many"]),
        ("infer --top-k", ["--top-k"]),
        ("infer --cache snapkv --pooling sum", ["--pooling", "sum", "average"]),
        ("train --position nonsense", ["--position", "rope"]),
        ("export hf --model gqa", ["--out"]),
    ],
)
def test_a_flag_that_cannot_be_parsed_is_named(cli, line, words):
    outcome = cli(*line.split())
    assert (outcome.status, outcome.out) == (2, "")
    assert all(word in outcome.err for word in words), outcome.err


class KeepsAList(minigpt.Policy):
    def keep(self, step):
        return [0]


@pytest.mark.parametrize(
    ("call", "hint"),
    [
        (lambda model, _: minigpt.generate(model, "text"), "tokenizer.encode"),
        (lambda model, _: minigpt.generate(model, torch.tensor([[1, 2]])), "flat list"),
        (lambda model, _: minigpt.perplexity(model, [[1, 2]]), "flat list"),
        (lambda model, _: minigpt.generate_batch(model, [1, 2]), "for each"),
        (lambda model, _: minigpt.generate(model, [1], cache="window"), "new_cache"),
        (lambda model, tokenizer: minigpt.inspect(model, tokenizer, "a", "window"), "new_cache"),
        (lambda model, _: model(torch.tensor([[1]]), minigpt.load("landmark")[0].new_cache()), "new_cache"),
        (lambda model, _: model([1, 2]), "torch.tensor"),
        (lambda model, _: model(torch.tensor([[1]]), model.new_cache(KeepsAList())), "keep must give"),
        (lambda *_: minigpt.generate(tiny_model(dropout=0.1).train(), [1]), "eval"),
        (lambda _, tokenizer: tokenizer.decode([999]), "outside"),
        (lambda _, tokenizer: minigpt.save(tiny_model(vocab_size=9), tokenizer, "new"), "its own"),
        (lambda *loaded: [minigpt.save(*loaded, "twice") for _ in range(2)], "overwrite=True"),
    ],
)
def test_a_slip_in_python_gets_a_value_error_with_the_way_out(call, hint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=hint):
        call(*minigpt.load("gqa"))


@pytest.mark.parametrize("script", ["train.py", "-m minigpt compare", "-m minigpt export coreml"])
def test_help_without_cache_flags_never_waits_for_torch(script):
    command = [sys.executable, "-X", "importtime", *script.split(), "--help"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert "--help" in done.stdout
    assert "torch" not in done.stderr
