import shutil
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import minigpt
from helpers import TINY_RUN, tiny_model, tokens
from minigpt.lab.tasks import Sample, token_f1


@pytest.mark.parametrize("prompt", [None, 40])
@pytest.mark.parametrize("store", ["growing", "fixed"])
def test_perplexity_scores_each_token_after_the_prompt(prompt, store):
    model, ids = tiny_model(max_seq_len=300), tokens(200)
    expected = F.cross_entropy(model(ids)[0, :-1], ids[0, 1:], reduction="none")[(prompt or 1) - 1 :]
    result = minigpt.perplexity(model, ids[0].tolist(), model.new_cache(store=store), prompt_tokens=prompt, kl=True)
    assert result.losses == pytest.approx(expected.tolist())
    assert result.perplexity == pytest.approx(expected.mean().exp().item())
    assert (result.tokens_read, result.kl_from_full) == (199, pytest.approx(0, abs=1e-12))


@pytest.mark.parametrize(("length", "prompt"), [(50, 1), (46, 1), (47, 1), (37, 12)])
def test_windows_score_every_token_once_after_the_context_that_its_window_holds(length, prompt):
    model, ids = tiny_model(max_seq_len=16), tokens(length)[0]
    expected = []
    for position in range(prompt, length):
        start = (position - prompt) // (16 - prompt) * (16 - prompt)
        expected.append(F.cross_entropy(model(ids[None, start:position])[0, -1], ids[position]).item())
    result = minigpt.perplexity(model, ids.tolist(), prompt_tokens=prompt)
    assert result.losses == pytest.approx(expected)
    assert (result.window_length, result.tokens_stored) == (16, 15)


def test_every_window_opens_with_the_start_token():
    model, ids = tiny_model(max_seq_len=16), [7, *tokens(30)[0].tolist()]
    model.tokenizer = SimpleNamespace(start_ids=[7])
    second = minigpt.perplexity(model, [7, *ids[16:]])
    assert minigpt.perplexity(model, ids).losses[15:] == pytest.approx(second.losses)


@pytest.mark.slow
def test_the_command_scores_a_whole_file(cli, tmp_path):
    text = "To be, or not to be, that is the question. " * 20
    (tmp_path / "book.txt").write_text(text)
    flags = ["eval", "perplexity", "--model", "gqa", "--data", tmp_path / "book.txt", "--window-length", 64]
    assert len(cli(*flags, "--json").json["losses"]) == len(text) - 1
    assert "tokens 48 to 859, in windows of 64" in cli(*flags, "--cache", "snapkv", "--budget", 16, "--kl").out


@pytest.mark.parametrize(
    ("answer", "reference", "f1"),
    [
        ("The Pequod.", "pequod", 1),
        ("a white white whale", "the white whale\u2019s jaw", 1 / 3),
        ("", "Ahab", 0),
        ("\u767d\u9cb8\u3002", "\u9cb8", 2 / 3),
    ],
)
def test_token_f1_counts_shared_words(answer, reference, f1):
    assert token_f1(answer, reference) == pytest.approx(f1)


def test_passkey_prompts_have_the_length_depth_and_seed_asked_for():
    model, tokenizer, prompts = tiny_model(vocab_size=257, max_seq_len=300), minigpt.Tokenizer.train_bpe([], 257), []
    model.register_forward_pre_hook(lambda _, args: prompts.append(args[0][0].tolist()))
    trials = minigpt.passkey(model, tokenizer, "x" * 999, [150, 200], keys=3, question="before")
    texts = [tokenizer.decode(ids) for ids in prompts if len(ids) > 1]
    assert [len(text) for text in texts] == [150] * 3 + [200] * 3
    assert [text.index(f"\nThe pass key is {t.key}") for text, t in zip(texts, trials, strict=True)][3:] == [0, 50, 101]
    assert trials == minigpt.passkey(model, tokenizer, "x" * 999, [150, 200], keys=3, question="before")
    assert not any(trial.found for trial in trials)


@pytest.mark.parametrize(("command", "key"), [("perplexity", "losses"), ("passkey", "trials")])
def test_the_commands_print_plot_and_refuse(cli, corpus, tmp_path, command, key):
    torch.manual_seed(0)
    flags = ["eval", command, "--preset", "default", "--data", corpus]
    assert cli(*flags, "--length", 120, "--json").json[key]
    assert "tokens read" in cli(*flags, "--length", 120, "--plot", tmp_path / "plot.png").out
    assert (tmp_path / "plot.png").stat().st_size > 1000
    too_long = "--window-length" if command == "perplexity" else "--length"
    assert cli(*flags, too_long, 300).refused(300, 256)


def test_a_runs_own_files_are_not_scored_with_the_text_beside_them(cli, corpus, tmp_path):
    shutil.copy(corpus, tmp_path / "text.txt")
    assert cli("train", "--data", tmp_path, "--out", tmp_path, *TINY_RUN, "--json").status == 0
    flags = ["eval", "perplexity", "--model", tmp_path, "--length", 100, "--json", "--data"]
    assert cli(*flags, tmp_path).json == cli(*flags, corpus).json


@pytest.mark.parametrize("command", ["perplexity", "passkey", "sweep"])
def test_data_with_no_text_is_named_as_the_cause(cli, tmp_path, command):
    (tmp_path / "header.csv").write_text("id,text\n")
    assert cli("eval", command, "--model", "gqa", "--data", tmp_path / "header.csv").refused("header.csv", "no text")


@pytest.mark.parametrize(("reference", "answer"), [("cafe\u0301", "A Café."), ("New\xa0York", "in new york")])
def test_an_answer_counts_however_its_accents_and_spaces_were_saved(reference, answer):
    assert Sample([], [], (reference,)).score(answer) == Sample([], [], (answer,)).score(answer) == 1
    assert Sample([], [], (reference,)).score("A cafe in York.") == 0
