"""An attention from outside the package: in a model, a checkpoint, the engine and every command."""

import json
import subprocess
import sys

import pytest
import torch

import minigpt
from helpers import ROOT, TINY_RUN, assert_same, manuals_classes, record_logits, tiny_model, tokens
from minigpt.lab.conformance import CacheCheckError


class Sharper(minigpt.Attention):
    """It has no weights of its own, so only its name tells its checkpoint from one of plain MHA."""

    sharpness: float = 3
    seed: int = 0  # the name of another flag

    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.scale *= self.sharpness


class Latent(minigpt.Attention):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        del self.qkv_proj
        self.down = torch.nn.Linear(config.d_model, config.d_model + 6 + config.rope_dim)
        self.up = torch.nn.Linear(6, config.n_heads * (config.key_dim + config.value_dim))

    def forward(self, x, rope, cache):
        query, latent, rope_key = self.down(x).split([x.size(2), 6, self.config.rope_dim], dim=2)
        query = query.unflatten(2, (self.n_heads, -1)).transpose(1, 2)
        out = cache.attend(query, minigpt.KV(latent[:, None], None, rope_key[:, None]), rope, self.scale, self.expand)
        return self.o_proj(out.transpose(1, 2).flatten(2))

    def expand(self, stored):
        heads = self.up(stored.key[:, 0]).unflatten(2, (self.n_heads, -1)).transpose(1, 2)
        return minigpt.KV(*heads.split([self.config.key_dim, self.config.value_dim], dim=3), stored.rope_key)


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(manuals_classes())
    return f"{tmp_path}/mine.py:Differential"


def test_the_manuals_attention_is_the_papers(mine):
    model = tiny_model(f"{mine},lambda_init=0.3", "learned", n_layers=1)
    module, seen = model.layers[0].self_attn, []
    module.register_forward_hook(lambda _, inputs, out: seen.extend([inputs[0][0], out[0]]))
    model(tokens(9))
    query, key, value = module.qkv_proj(seen[0])
    future = torch.full((9, 9), -torch.inf).triu(1)
    maps = [(q @ k.T / 8**0.5 + future).softmax(dim=1) for q, k in zip(query.chunk(4, 1), key.chunk(4, 1), strict=True)]
    weight = 0.3 + module.lambda_change
    heads = [(maps[pair] - weight * maps[pair + 2]) @ v for pair, v in enumerate(value.chunk(2, dim=1))]
    heads = [0.7 * head / (head.square().mean(dim=1, keepdim=True) + 1e-5).sqrt() for head in heads]
    assert_same(seen[1], module.o_proj(torch.cat(heads, dim=1)))


@pytest.mark.slow
def test_sound_attentions_pass_the_check(mine):
    assert "cache quest" in minigpt.check_attention(mine, lambda_init=0.5, n_kv_heads=2)
    assert "cache kvzip" in minigpt.check_attention(Latent, position="decoupled")


@pytest.mark.parametrize("own", ["manual", "latent"])
def test_its_size_is_measured_and_an_engine_serves_it(mine, own):
    model = tiny_model(mine) if own == "manual" else tiny_model(Latent, "decoupled")
    model(tokens(10), cache := model.new_cache())
    assert model.config.values_per_token == cache.values_per_token == {"manual": 2 * 96, "latent": 2 * 10}[own]

    engine = minigpt.Engine(model, pages=32, page_size=4, tokens_per_step=16, cache="h2o", budget=12)
    prompts, logits = [tokens(length, seed=length)[0].tolist() for length in (20, 9, 30)], []
    for prompt in prompts:
        engine.add(prompt, 5, temperature=0)
        logits.append(record_logits(engine.waiting[-1]))
    engine.run()
    for prompt, got in zip(prompts, logits, strict=True):
        alone = minigpt.generate(model, prompt, 5, temperature=0, cache=model.new_cache("h2o", budget=12))
        assert_same(torch.stack(got), torch.stack([step.logits for step in alone]))


def test_a_checkpoint_keeps_the_class_and_its_options(tmp_path):
    model = tiny_model(f"{__name__}:Sharper,sharpness=5", dtype=torch.float32, vocab_size=300)
    minigpt.save(model, minigpt.Tokenizer.train_bpe([], 300), tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["attention"].startswith("test_own_attention.py:Sharper,")
    for named in (None, Sharper):
        assert_same(minigpt.load(tmp_path, attention=named)[0](tokens(9)), model(tokens(9)))
    with pytest.raises(ValueError, match="and not Latent"):
        minigpt.load(tmp_path, attention=Latent)
    with pytest.raises(ValueError, match="no class for your own attention"):
        minigpt.export_hf(model, minigpt.load(tmp_path)[1], tmp_path / "hf")


def test_no_file_makes_us_import_anything(cli, corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trap.py").write_text("open('was imported', 'w')")
    assert cli("train", "--data", corpus, *TINY_RUN, "--out", "run", "--stop-after", 1).status == 0
    for path in (tmp_path / "run/config.json", tmp_path / "run/training.json"):
        path.write_text(path.read_text().replace('"mha"', '"trap.py:Trap"'))
    for command in (["infer", "--model"], ["train", "--resume", "--out"], ["train", "--init"], ["compare", "--sizes"]):
        assert cli(*command, "run").refused("trap.py:Trap", "--attention")
    assert not (tmp_path / "was imported").exists()


def test_a_saved_cache_that_names_a_codecs_file_is_refused(tmp_path, monkeypatch):
    (tmp_path / "trap.py").write_text("raise SystemExit")
    model = tiny_model()
    model(tokens(4), cache := model.new_cache())
    with monkeypatch.context() as patch:
        options = cache.store_choice.as_options() | {"kv_codec": f"{tmp_path}/trap.py:Trap"}
        patch.setattr(type(cache.store_choice), "as_options", lambda _: options)
        cache.save(tmp_path / "saved")
    with pytest.raises(ValueError, match="not written by"):
        model.load_cache(tmp_path / "saved")


def test_options_become_flags_and_a_resumed_run_keeps_them(cli, corpus, tmp_path):
    own = ["--attention", f"{__name__}:Sharper", "--out", tmp_path]
    assert "--attention-seed" in cli("train", *own, "--help").out
    assert cli("train", *own, "--sharpness", "much").refused("sharpness", "float")
    first = cli("train", *own, "--sharpness", 2, "--attention-seed", 7, "--data", corpus, *TINY_RUN, "--stop-after", 2)
    assert f"--attention {__name__}:Sharper" in first.out.splitlines()[-1]
    assert "trained with" in cli("infer", *own[:2], "--model", tmp_path, "--sharpness", 2.5, "--max-new-tokens", 1).err
    assert first.status == cli("train", *own, "--resume", "--stop-after", 2).status == 0
    assert cli("train", *own, "--resume", "--sharpness", 4).refused("sharpness=2.0")
    assert minigpt.load(tmp_path)[0].config.attention.options == {"sharpness": 2.0, "seed": 7}


@pytest.mark.slow
def test_from_a_file_to_a_table(cli, corpus, mine, tmp_path):
    run = tmp_path / "run"
    assert cli("train", "--attention", mine, "--data", corpus, *TINY_RUN, "--out", run).status == 0
    infer = [sys.executable, ROOT / "infer.py", "--model", run, "--max-new-tokens", "20", "--check"]
    assert "--attention" in subprocess.run(infer, capture_output=True, text=True).stderr
    assert subprocess.run([*infer, "--attention", mine, "--cache", "rkv"], capture_output=True).returncode == 0
    assert cli("infer", "--attention", mine, "--fast", "--check", "--max-new-tokens", 3).status == 0
    assert cli("train", "--init", run, "--attention", mine, "--steps", 2, "--out", tmp_path / "tuned").status == 0

    compare = ["compare", "--variants", "mha", "--attention", mine, "--seeds", 1, "--data", corpus, *TINY_RUN]
    plain, own = cli(*compare, "--out", tmp_path, "--json").json["variants"]
    assert own["cache_bytes_per_token"] == 1.5 * plain["cache_bytes_per_token"]
    (tmp_path / "mine.py").write_text(manuals_classes().replace("first - (", "first + ("))
    assert cli(*compare, "--out", tmp_path, "--json").json["variants"][1]["val_loss"] != own["val_loss"]


def test_gated_attention_has_a_flag(cli, corpus, tmp_path):
    assert cli("train", "--attention-gate", "--data", corpus, *TINY_RUN, "--steps", 1, "--out", tmp_path).status == 0
    assert minigpt.load(tmp_path)[0].layers[0].self_attn.gate_proj is not None
    for kind in ("hf", "gguf"):
        assert cli("export", kind, "--model", tmp_path, "--out", tmp_path / kind).refused("attention_gate")


def with_forward(change):
    def forward(self, x, rope, cache):
        return change(self, x, lambda x: minigpt.Attention.forward(self, x, rope, cache))

    return type("Wrong", (minigpt.Attention,), {"forward": forward})


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda self, x, attend: attend(x) + attend(x), ValueError, "cache.attend once"),
        (lambda self, x, attend: attend(x)[:, 0], ValueError, r"\(B, T, d_model\)"),
        (lambda self, x, attend: attend(x.mT), ValueError, "failed on 4 tokens"),
        (lambda self, x, attend: vars(self).setdefault("last", attend(x)), ValueError, "would lose"),
        (lambda self, x, attend: attend(x).detach() * self.o_proj.weight[0], ValueError, "never uses its qkv_proj"),
        (lambda self, x, attend: attend(x + x.roll(1, dims=1)), CacheCheckError, "uncached pass"),
        (lambda self, x, attend: attend(x + torch.rand(())), CacheCheckError, "reloading"),
    ],
)
def test_a_mistake_is_named(change, error, words):
    with pytest.raises(error, match=words):
        minigpt.check_attention(with_forward(change))
