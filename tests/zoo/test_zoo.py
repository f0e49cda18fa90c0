import json
import os
from dataclasses import asdict, replace

import pytest

import minigpt
from helpers import assert_same, start_script, tiny_model, tokens
from minigpt import zoo
from minigpt.cli.retrain import settings, validation_loss
from minigpt.training.recipe import PRESETS


def card(name):
    return json.loads((zoo.MODELS / name / zoo.CARD).read_text())


@pytest.mark.parametrize(
    "name", [name if name == "passkey" else pytest.param(name, marks=pytest.mark.slow) for name in zoo.NAMES]
)
def test_the_shipped_weights_give_the_recorded_loss(name, data_file):
    if name != "passkey":
        data_file("tinyshakespeare.txt")
    assert validation_loss(name, zoo.MODELS / name) == pytest.approx(card(name)["val_loss"], abs=1e-4)


@pytest.mark.parametrize("name", zoo.NAMES)
def test_each_model_was_made_by_todays_recipe(name):
    (shape, recipe), config = settings(name), minigpt.load(name)[0].config
    added_since = {"plain_text": False, "revision": None, "val_data": []}
    assert added_since | card(name)["recipe"] == json.loads(json.dumps(asdict(recipe)))
    assert config == minigpt.Config(**asdict(shape), vocab_size=config.vocab_size)


def test_the_list_has_near_equal_models_and_measured_bytes(cli):
    models = {row["name"]: row for row in cli("zoo", "--json").json["models"]}
    sizes = [models[name]["parameters"] for name in zoo.NAMES[:-1]]
    assert max(sizes) < 1.02 * min(sizes)
    assert all(models[name]["val_loss"] <= 1.60 for name in ("mha", "gqa", "mqa", "mla"))
    assert [int(models[name]["cache_bytes_per_token"]) for name in zoo.NAMES[:-1]] == [
        4096,
        4096,
        1024,
        512,
        640,
        4352,
        445,
        512,
        379,
    ]
    assert all(
        abs(models[name]["val_loss"] - models["gqa"]["val_loss"]) < 0.05 for name in ("local", "shared", "hybrid")
    )
    assert "4,096" in cli("zoo").out


@pytest.mark.slow
def test_infer_runs_with_no_arguments_and_no_network():
    process = start_script("infer.py", env=os.environ | {"HF_HUB_OFFLINE": "1"}, text=True)
    out, errors = process.communicate()
    assert (process.returncode, errors) == (0, "")
    assert "25.0% of a full MHA cache" in out


def test_a_run_of_the_same_name_comes_before_the_zoo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mla").mkdir()
    assert minigpt.load("mla")[0].config.d_model == 128
    minigpt.save(model := tiny_model(), minigpt.Tokenizer.of_characters("ab"), "mla")
    assert_same(minigpt.load("mla", dtype="float64")[0](tokens(3)), model(tokens(3)))


def test_one_command_retrains(cli, tmp_path, monkeypatch):
    shape, recipe = PRESETS["passkey"]
    monkeypatch.setitem(PRESETS, "passkey", (shape, replace(recipe, steps=2, batch_size=2)))
    (row,) = cli("zoo", "--retrain", "passkey", "--out", tmp_path, "--json").json["models"]
    assert row["val_loss"] == validation_loss("passkey", tmp_path / "passkey") > 1


def test_landmarks_retrieve_keys_at_four_times_the_trained_length(cli):
    flags = ["--model", "passkey", "--length", 256, "--cache", "landmark", "--json"]
    result = cli("eval", "passkey", *flags).json
    assert result["found"] >= 9
    assert max(trial["tokens_read"] for trial in result["trials"]) <= 32
