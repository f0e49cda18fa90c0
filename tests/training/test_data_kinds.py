"""Parquet, files of token ids, completions, --val-data and another model's tokenizer."""

import gzip
import json
import shlex
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F

import minigpt
from helpers import TINY_RUN, assert_same, start_script, tiny_model
from minigpt.data.chat import Conversation
from minigpt.data.sources import Source, python_reference
from minigpt.data.tokenizer import Tokenizer
from minigpt.errors import InputError
from minigpt.training.recipe import Recipe
from minigpt.training.start import corpus_for

TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
PAIRS = [{"prompt": f"{number}+{number} = ", "completion": str(2 * number)} for number in range(30)]
IDS = np.random.default_rng(0).integers(300, size=1000)


def write(path, records, **options):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path, **options)
    else:
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def write_ids(path, ids, dtype=np.uint16, magic=None):
    header = np.array([magic, 1, len(ids)] + [0] * 253 if magic else [], np.int32)
    path.write_bytes(header.tobytes() + np.asarray(ids, dtype).tobytes())
    return str(path)


def loss_of(folder, ids):
    model, _ = minigpt.load(folder)
    ids = torch.tensor(ids)
    logits = torch.cat([model(window[None])[0] for window in ids[:-1].split(32)])
    return F.cross_entropy(logits, ids[1:]).item()


@pytest.fixture(scope="module")
def donor(tmp_path_factory):
    """A model whose tokenizer has 301 tokens, a chat template, and an end token with another name than ours."""
    backend = Tokenizer.train_bpe([python_reference()[:5000]], 300).backend
    backend.add_special_tokens(["</s>"])
    folder = tmp_path_factory.mktemp("donor")
    tokenizer = Tokenizer(backend, TEMPLATE, {"eos_token": "</s>"}, {"top_k": 3})
    minigpt.save(tiny_model(vocab_size=301, dtype=torch.float32), tokenizer, folder)
    return str(folder)


@pytest.fixture
def train(cli, tmp_path):
    return lambda *flags: cli("train", "--out", tmp_path / "run", *TINY_RUN, *flags)


def test_a_folder_of_parquet_gives_the_corpus_of_the_same_records_in_json(tmp_path):
    records = [{"id": index, "body": line} for index, line in enumerate(python_reference().split("\n")[:700])]
    (folder := tmp_path / "shards").mkdir()
    write(folder / "0.parquet", records[:600], row_group_size=77, compression="zstd")
    write(tmp_path / "1.parquet", [*records[600:], {"id": 0, "body": None}])
    (folder / "1.parquet.gz").write_bytes(gzip.compress((tmp_path / "1.parquet").read_bytes()))
    write(folder / "labels.parquet", [{"id": 1}])
    write_ids(folder / "weights.bin", IDS)
    expected = Source([write(tmp_path / "all.jsonl", records)], text_field="body")
    assert list(Source([str(folder)], text_field="body")) == list(expected)


def test_parquet_holds_conversations_with_their_other_fields(tmp_path):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    path = write(tmp_path / "chats.parquet", [{"messages": turns, "system": "Be brief.", "prompt": "Hi"}])
    assert list(Source([path]).conversations()) == [Conversation([{"role": "system", "content": "Be brief."}, *turns])]


def test_bad_parquet_is_refused(train, tmp_path, monkeypatch):
    write(path := tmp_path / "a.parquet", [{"body": "Hello", "id": 1}])
    assert train("--data", path).refused("--text-field", "'body', 'id'")
    assert train("--data", path, "--text-field", "id").refused("row 1", "not text")
    path.write_bytes(path.read_bytes()[:-20])
    assert train("--data", path).refused("a.parquet is damaged")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert train("--data", path).refused("pip install pyarrow")


@pytest.mark.parametrize(("dtype", "magic"), [(np.uint16, None), (np.uint16, 20240520), (np.uint32, 20240801)])
@pytest.mark.parametrize("shards", [1, 3])
def test_token_files_give_their_ids_and_never_their_header(donor, tmp_path, dtype, magic, shards):
    parts = np.array_split(IDS, shards)
    paths = [write_ids(tmp_path / f"{index}.bin", part, dtype, magic) for index, part in enumerate(parts)]
    corpus = corpus_for(Recipe(data=tuple(paths), tokenizer=donor))
    assert (corpus.train.tolist(), corpus.validation.tolist()) == (IDS[:900].tolist(), IDS[900:].tolist())


def test_token_files_that_would_be_misread_are_refused(train, donor, corpus, tmp_path):
    path = tmp_path / "a.bin"
    flags = ["--tokenizer", donor, "--data", path]
    assert train("--data", write_ids(path, IDS)).refused("--tokenizer")
    assert train(*flags, corpus).refused("mixes")
    write_ids(path, [*IDS, 301])
    assert train(*flags).refused("the id 301")
    write_ids(path, IDS, np.int64)
    assert train(*flags).refused("uint16")
    write_ids(path, IDS, magic=20240520)
    path.write_bytes(path.read_bytes()[:-2])
    assert train(*flags).refused("truncated")


@pytest.mark.slow
def test_a_run_on_token_files_is_validated_on_val_data_and_notices_a_change(train, donor, tmp_path):
    _, tokenizer = minigpt.load(donor)
    text = python_reference()[:400]
    validation = write_ids(tmp_path / "val.bin", tokenizer.encode(text))
    data = ["--data", write_ids(tmp_path / "train.bin", IDS), "--val-data", validation]
    result = train(*data, "--tokenizer", donor, "--stop-after", 2, "--json").json
    assert result["val_loss"] == pytest.approx(loss_of(tmp_path / "run", tokenizer.encode(text)), abs=1e-5)
    bits = result["val_loss"] / np.log(2) * len(tokenizer.encode(text))
    assert result["val_bits_per_byte"] == pytest.approx(bits / len(text.encode()))
    write_ids(tmp_path / "val.bin", IDS)
    assert train("--resume").refused("differs")


@pytest.mark.parametrize("tokenizer", ["char", "bpe"])
def test_val_data_is_the_whole_validation_split_even_inside_the_data_folder(tmp_path, tokenizer):
    (tmp_path / "train.txt").write_text("one two three " * 20)
    (tmp_path / "val.txt").write_text("zebra " * 20)
    recipe = Recipe(data=(str(tmp_path),), val_data=(str(tmp_path / "val.txt"),), tokenizer=tokenizer)
    corpus = corpus_for(recipe)
    assert corpus.tokenizer.decode(corpus.train.tolist()) == "one two three " * 20
    assert corpus.tokenizer.decode(corpus.validation.tolist()) == "zebra " * 20
    assert corpus.validation_bytes == 120
    assert "zebra" not in corpus.tokenizer.backend.get_vocab()
    (tmp_path / "val.txt").write_text("zebra " * 21)
    assert corpus_for(recipe).fingerprint != corpus.fingerprint
    with pytest.raises(InputError, match="Every file"):
        corpus_for(Recipe(data=recipe.val_data, val_data=recipe.val_data))


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_only_a_completion_and_the_end_token_are_scored(donor, tmp_path, suffix):
    path = tmp_path / f"pairs.{suffix}"
    if suffix == "csv":
        path.write_text("Prompt,Completion\n" + "".join(f"{each['prompt']},{each['completion']}\n" for each in PAIRS))
    else:
        write(path, PAIRS)
    held_out = write(tmp_path / "val.jsonl", [{"prompt": "a", "completion": "b</s>"}])
    corpus = corpus_for(Recipe(data=(str(path),), val_data=(held_out,), tokenizer=donor))
    decode = corpus.tokenizer.decode
    examples = [*corpus.train_examples, *corpus.validation_examples]
    texts = [(decode(ids[~is_scored].tolist()), decode(ids[is_scored].tolist())) for ids, is_scored in examples]
    assert texts == [(each["prompt"], each["completion"] + "</s>") for each in PAIRS] + [("a", "b</s>")]
    assert len(corpus.validation_examples) == 1
    assert corpus.validation_bytes == len("b")


def test_a_prompt_of_messages_goes_through_the_template_and_its_answers_are_not_scored(donor, tmp_path):
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    path = write(tmp_path / "pairs.jsonl", [{"prompt": turns[:3], "completion": turns[3:]}])
    corpus = corpus_for(Recipe(data=(path,), tokenizer=donor))
    ((ids, is_scored),) = corpus.train_examples
    assert corpus.tokenizer.decode(ids.tolist()) == "user:a</s>assistant:b</s>user:c</s>assistant:d</s>"
    assert corpus.tokenizer.decode(ids[is_scored].tolist()).endswith("d</s>")
    assert "b" not in corpus.tokenizer.decode(ids[is_scored].tolist())


def test_val_data_without_an_answer_is_named(train, tmp_path):
    data = ["--data", write(tmp_path / "a.jsonl", PAIRS), "--val-data", write(tmp_path / "b.jsonl", [])]
    assert train(*data).refused("--val-data has no answer")


@pytest.mark.parametrize("records", [PAIRS, [{"text": "one two three " * 50}]])
def test_a_cache_folder_that_cannot_be_written_is_named(train, tmp_path, monkeypatch, records):
    (tmp_path / "blocked").touch()
    monkeypatch.setenv("MINIGPT_CACHE", str(tmp_path / "blocked"))
    outcome = train("--data", write(tmp_path / "a.jsonl", records))
    assert outcome.status == 1
    assert str(tmp_path / "blocked") in outcome.err
    assert "MINIGPT_CACHE" in outcome.err


def test_half_a_pair_is_refused(train, tmp_path):
    path = write(tmp_path / "a.jsonl", [*PAIRS, {"prompt": "1+1", "completion": 2}])
    assert train("--data", path).refused("line 31", "both as text")


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", ["char", "bpe"])
def test_a_new_model_learns_completions_and_prints_a_command_that_asks_for_one(train, cli, tmp_path, tokenizer):
    path = write(tmp_path / "pairs.jsonl", PAIRS[6:10])
    train("--data", path, "--tokenizer", tokenizer, "--steps", 60, "--stop-after", 30)
    command = shlex.split(cli("train", "--out", tmp_path / "run", "--resume").out.splitlines()[-1])
    assert command[-2:] == ["--prompt", "6+6 = "]
    assert cli(*command[1:], "--temperature", 0, "--max-new-tokens", 2, "--json").json["text"].startswith("12")


@pytest.mark.slow
def test_another_models_tokenizer_is_saved_resumed_and_overwritten(train, donor, corpus, tmp_path):
    flags = ["--data", corpus, corpus, "--tokenizer", donor]
    train(*flags)
    whole, tokenizer = minigpt.load(tmp_path / "run")
    assert tokenizer.backend.to_str() == minigpt.load(donor)[1].backend.to_str()
    assert (whole.config.eos_token_ids, tokenizer.chat_template, tokenizer.sampling) == ((300,), TEMPLATE, {})
    assert train(*flags, "--overwrite", "--stop-after", 5).status == 0
    assert train("--resume").status == 0
    assert_same(minigpt.load(tmp_path / "run")[0].state_dict(), whole.state_dict(), 0)


PEAK_MEMORY = """
import sys
import tracemalloc
import pyarrow.parquet
from minigpt.data.sources import Source

tracemalloc.start()
characters = sum(len(piece.text) for piece in Source(sys.argv[1:]))
print(characters, tracemalloc.get_traced_memory()[1] + pyarrow.default_memory_pool().max_memory())
"""


@pytest.mark.slow
def test_ten_times_the_parquet_in_one_row_group_needs_no_more_memory(tmp_path):
    rng = np.random.default_rng(0)
    peaks = []
    for rows in (4000, 40_000):
        path = write(tmp_path / f"{rows}.parquet", [{"text": rng.bytes(500).hex()} for _ in range(rows)])
        characters, peak = map(int, start_script("-c", PEAK_MEMORY, path).communicate()[0].split())
        assert characters == 1000 * rows
        peaks.append(peak)
    assert peaks[1] < 1.2 * peaks[0]
