"""--compile, --tensorboard and the gpt2 preset."""

import json
import sys
from dataclasses import asdict
from functools import partial

import pytest
import torch

import minigpt
from helpers import DESIGNS, TINY_RUN, tiny_model, tokens
from minigpt.kernels.sdpa_gpu import attend_on_cuda
from minigpt.model import count_parameters
from minigpt.training.recipe import PRESETS


@pytest.fixture
def train(cli, corpus, tmp_path):
    torch.compiler.reset()
    return lambda out, *flags: cli("train", "--data", corpus, "--out", tmp_path / out, *TINY_RUN, *flags, "--json")


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def losses(folder):
    return [record["loss"] for record in metrics(folder)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "design",
    [
        {"attention": "mla"},
        {"attention": "mha", "position": "learned", "style": "gpt", "tie_embeddings": True, "dropout": 0.1},
        DESIGNS["everything"] | {"n_experts": 0},
    ],
)
def test_a_loaded_model_trains_as_one_graph(tmp_path, design):
    minigpt.save(tiny_model(**design), minigpt.Tokenizer.of_characters("ab"), tmp_path)
    model, _ = minigpt.load(tmp_path)
    torch.compiler.reset()
    torch.compile(model.train(), fullgraph=True, backend="eager")(tokens(12, batch=2)).sum().backward()


@pytest.mark.slow
def test_the_attention_that_cuda_runs_is_one_graph():
    query, key, value = torch.randn(3, 2, 4, 8, 16, generator=torch.Generator().manual_seed(0))
    inputs = (query, key[:, :2], value[:, :2], None, True, 0.25, True)
    compiled = torch.compile(attend_on_cuda, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(*inputs), attend_on_cuda(*inputs))


@pytest.mark.slow
def test_compiled_steps_give_the_plain_losses_and_resume_either_way(train, tmp_path, monkeypatch):
    calls = []
    compile_whole = partial(torch.compile, fullgraph=True)  # a graph break is then an error
    monkeypatch.setattr(torch, "compile", lambda model: calls.append(model) or compile_whole(model))
    flags = ["--n-layers", 1, "--no-zero-init", "--accumulation", 2]
    plain = train("plain", *flags).json
    train("mixed", *flags, "--compile", "--stop-after", 3)
    train("mixed", *flags, "--resume", "--stop-after", 3)
    mixed = train("mixed", *flags, "--resume", "--compile").json
    assert len(calls) == 2
    assert losses(tmp_path / "mixed") == pytest.approx(losses(tmp_path / "plain"), abs=1e-4)
    assert mixed["val_loss"] == pytest.approx(plain["val_loss"], abs=1e-4)


@pytest.mark.slow
def test_compiled_experts_still_get_their_balancing_loss(train, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    flags = ["--n-layers", 1, "--n-experts", 3, "--no-zero-init"]
    train("plain", *flags)
    train("compiled", *flags, "--compile")
    assert losses(tmp_path / "compiled") == pytest.approx(losses(tmp_path / "plain"), abs=1e-5)


@pytest.mark.slow
def test_tensorboard_shows_the_metrics_of_the_run_that_the_folder_holds(train, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train("run", "--tensorboard", "--steps", 12, "--seed", 1)
    train("run", "--tensorboard", "--overwrite", "--eval-every", 5, "--stop-after", 4)
    train("run", "--tensorboard", "--resume")
    board = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    for name in ("loss", "val_loss", "tokens_per_second"):
        expected = [(each["step"], pytest.approx(each[name])) for each in metrics(tmp_path / "run") if name in each]
        assert [(event.step, event.value) for event in board.Scalars(name)] == expected


def test_a_missing_tool_is_named_before_anything_is_saved(train, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    assert train("run", "--tensorboard").refused("pip install tensorboard")
    assert train("run", "--compile").refused("C++ compiler")
    assert not (tmp_path / "run/training.json").exists()


def test_the_gpt2_preset_has_the_parameters_of_gpt2_and_the_step_of_nanogpt():
    shape, recipe = PRESETS["gpt2"]
    assert count_parameters(minigpt.Config(**asdict(shape), vocab_size=recipe.vocab_size)) == 124_439_808
    assert recipe.batch_size * recipe.accumulation * shape.max_seq_len == 491_520
