"""Fine-tuning on records of `messages`."""

import json
import shlex

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import minigpt
from helpers import TINY_RUN, assert_same, start_script, tiny_model
from minigpt.data.chat import Conversation
from minigpt.data.conversations import ChatCorpus
from minigpt.data.corpus import IGNORED
from minigpt.data.tokenizer import Tokenizer
from minigpt.training.recipe import Recipe
from minigpt.training.trainer import Trainer

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)


def chat(*texts):
    return Conversation(
        [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    )


CHATS = [chat("Hi", "A"), chat("Who?", "A much longer answer."), chat("One", "1", "Two", "22"), chat("Why?", "Because")]


def write(path, conversations):
    path.write_text("".join(json.dumps({"messages": each.messages}) + "\n" for each in conversations))
    return path


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(Tokenizer.train_bpe(["a"], 257).backend, TEMPLATE)


@pytest.fixture(scope="module")
def chats(tokenizer):
    return ChatCorpus(CHATS, tokenizer)


@pytest.fixture
def chat_model(tokenizer, tmp_path):
    minigpt.save(tiny_model(dtype=torch.float32, vocab_size=257), tokenizer, tmp_path / "base")
    return tmp_path / "base"


def test_only_the_assistants_turns_are_scored(chats, tokenizer):
    inputs, targets = chats.batch(np.random.default_rng(0), 4, 100)
    answers = {tokenizer.decode(row[row != IGNORED].tolist()).replace("<|endoftext|>", "|") for row in targets}
    assert answers == {"A|", "A much longer answer.|", "1|22|", "Because|"}
    assert ((targets[:, :-1] == inputs[:, 1:]) | (targets[:, :-1] == IGNORED)).all()


@pytest.mark.parametrize("accumulation", [1, 2, 4])
def test_every_scored_token_counts_equally_under_accumulation(chats, accumulation):
    model = tiny_model(vocab_size=257)
    total = 0
    for example in chats.train_examples:  # one at a time, with no padding
        ids = torch.from_numpy(example.ids).long()
        total += F.cross_entropy(model(ids[None, :-1])[0], ids[1:], reduction="none")[example.is_scored[1:]].sum()
    loss = total / sum(example.is_scored.sum() for example in chats.train_examples)
    expected = torch.autograd.grad(loss, list(model.parameters()))

    trainer = Trainer(model, chats, Recipe(batch_size=4 // accumulation, accumulation=accumulation, optimizer="adamw"))
    assert trainer.validation_loss() == pytest.approx(loss.item())
    for inputs, targets in trainer.batches(0):
        trainer.backward(F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten()))
    assert_same([weight.grad for weight in model.parameters()], list(expected), 1e-9)
    assert trainer.update().loss == pytest.approx(loss.item())


def test_a_conversation_that_is_cut_before_its_answer_is_never_a_batch(tokenizer, caplog):
    corpus = ChatCorpus([chat("long " * 20, "A"), chat("Hi", "B"), chat("Unanswered")], tokenizer)
    corpus.require_length(32)
    assert "1 of 2 conversations are cut off" in caplog.text
    assert "Skipping 1 of the 3 records" in caplog.text
    assert (corpus.batch(np.random.default_rng(0), 8, 32)[1] != IGNORED).any(1).all()
    with pytest.raises(ValueError, match="--seq-len"):
        corpus.require_length(4)


def test_a_larger_file_holds_out_its_last_tenth(tokenizer):
    corpus = ChatCorpus([chat("Which?", str(index)) for index in range(20)], tokenizer)
    assert len(corpus.train_examples) == 18
    assert tokenizer.decode(corpus.validation.tolist()) == "18<|endoftext|>19<|endoftext|>"


@pytest.mark.parametrize("seq_len", [18, 19, 25, 100])
def test_batches_hold_each_conversation_that_reaches_its_answer(tokenizer, seq_len):
    conversations = [chat("?" * (index % 3), str(index)) for index in range(30)]

    def slow_targets(some):
        rows = []
        for ids, is_scored in tokenizer.encode_conversations(some):
            rows.append([ids[place] for place in range(1, min(len(ids), seq_len + 1)) if is_scored[place]])
        return sorted(row for row in rows if row)

    def scored(*batches):
        return sorted(row[row != IGNORED].tolist() for _, targets in batches for row in targets)

    corpus = ChatCorpus(conversations, tokenizer)
    expected = slow_targets(conversations[:27])
    assert scored(corpus.batch(np.random.default_rng(0), len(expected), seq_len)) == expected
    assert scored(*corpus.validation_batches(2, seq_len)) == slow_targets(conversations[27:])


def test_a_small_file_trains_resumes_and_prints_a_chat_command(cli, chat_model, tmp_path):
    flags = ["train", "--init", chat_model, "--data", write(tmp_path / "a.jsonl", CHATS), "--steps", 4]
    command = shlex.split(cli(*flags, "--out", tmp_path / "whole").out.splitlines()[-1])
    assert command[-3:] == ["--chat", "--prompt", "Hi"]
    cli(*flags, "--out", tmp_path / "halves", "--stop-after", 2, "--json")
    assert cli("train", "--out", tmp_path / "halves", "--resume", "--json").json["steps"] == 4
    assert_same(*(minigpt.load(tmp_path / name)[0].state_dict() for name in ("whole", "halves")), 0)


def test_messages_need_a_chat_model_and_no_plain_text(cli, chat_model, corpus, tmp_path):
    flags = ["train", "--out", tmp_path / "run", "--data", write(tmp_path / "a.jsonl", CHATS)]
    assert cli(*flags, *TINY_RUN).refused("--init", "chat template")
    assert cli(*flags, corpus, "--init", chat_model).refused("mixes", corpus)


def test_evaluation_reads_messages_through_the_template(cli, chat_model, tmp_path):
    (tmp_path / "a.txt").write_text("user:\nHi<|endoftext|>assistant:\nA<|endoftext|>")
    flags = ["eval", "perplexity", "--model", chat_model, "--json", "--data"]
    from_messages = cli(*flags, write(tmp_path / "a.jsonl", CHATS[:1])).json
    assert from_messages["losses"] == cli(*flags, tmp_path / "a.txt").json["losses"]


@pytest.mark.slow
def test_a_few_steps_teach_smollm2_a_made_up_fact(cli, tmp_path):
    smol = "HuggingFaceTB/SmolLM2-135M-Instruct"
    questions = ["What is the capital of Zorbland?", "Name Zorbland's capital.", "Where is Zorbland governed from?"]
    data = write(tmp_path / "a.jsonl", [chat(each, "The capital of Zorbland is Quillhaven.") for each in questions])
    flags = ["--init", smol, "--data", data, "--steps", 6, "--warmup-steps", 0, "--out", tmp_path / "run", "--json"]
    assert cli("train", *flags).json["val_loss"] < 0.5
    flags = ["--model", tmp_path / "run", "--chat", "--prompt", "Which city is the capital of Zorbland?", "--json"]
    output = start_script("infer.py", *flags, "--max-new-tokens", 20, "--temperature", 0).communicate()[0]
    assert "Quillhaven" in json.loads(output)["text"]
