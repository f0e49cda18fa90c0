import pytest
import transformers

from helpers import TINY_RUN
from minigpt.data.corpus import Corpus


@pytest.fixture
def compare(cli, corpus, tmp_path):
    flags = ["--data", corpus, "--out", tmp_path, *TINY_RUN, "--variants", "mha", "mqa", "--seeds", 2]
    return lambda *more: cli("compare", *flags, *more)


def test_variants_see_the_same_batches_and_finished_runs_are_reused(compare, monkeypatch, tmp_path):
    batches, draw = [], Corpus.batch
    monkeypatch.setattr(Corpus, "batch", lambda *args: batches.append(draw(*args)) or batches[-1])
    mha, mqa = first = compare("--json").json["variants"]
    seen = [inputs.tolist() for inputs, _ in batches]
    assert seen[:20] == seen[20:]
    assert seen[:10] != seen[10:20]
    assert (mha["cache_bytes_per_token"], mqa["cache_bytes_per_token"]) == (512, 64)
    assert mqa["parameters"] == pytest.approx(mha["parameters"], rel=0.03)
    assert len(set(mha["val_losses"])) == 2
    assert (tmp_path / "compare.png").read_bytes().startswith(b"\x89PNG")

    assert compare("--json").json["variants"] == first
    assert len(batches) == 40
    worst, best = (row["variant"] for row in sorted(first, key=lambda row: -row["val_loss"]))
    table = compare("--variants", worst, best).out
    assert f"{min(mqa['val_losses']):.3f} to" in table
    assert table.index(best) < table.index(worst)
    compare("--learning-rate", 0.01, "--seeds", 1)
    assert len(batches) == 60


def test_sizes_need_only_a_config(cli, tmp_path):
    known = {row["name"]: row for row in cli("compare", "--sizes", "--json").json["models"]}
    assert known["Llama 3.2 1B"]["cache_bytes_per_token"] == 32 * 1024
    assert known["DeepSeek-V3"]["cache_bytes_per_token"] == 61 * (512 + 64) * 2

    llama = transformers.LlamaConfig(num_hidden_layers=16, num_key_value_heads=8, hidden_size=2048)
    llama.save_pretrained(tmp_path)
    transformers.DeepseekV3Config().to_json_file(tmp_path / "experts.json")
    out = cli("compare", "--sizes", tmp_path, tmp_path / "experts.json", "--context", 131_072).out
    assert all(size in out for size in ("32.0 KiB", "4.0 GiB", "68.6 KiB"))
