"""A corpus of conversations, for fine-tuning a chat model.

Each row of a batch is one conversation in the model's chat template. Only the assistant's tokens are scored, which
means that they count towards the loss. The model thus learns to answer, and not to write the questions.

    tokens   <user> Hi <end> <assistant> Hello <end> <padding>
    scored   no     no no    no          yes   yes   no

A prompt with its completion is the same thing without a template: only the completion is scored. Its two texts
are joined as they are, with no space.

A conversation is learnt whole, unless the context or --seq-len cuts off its end. A start or end token that a message
already holds is not added again. If the template ends an answer with a token that is not the model's end token, the
saved model stops at both. `minigpt eval perplexity` uses the template too, but scores every token.
"""

import hashlib
import itertools
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from minigpt.data.chat import Completion, Conversation
from minigpt.data.corpus import IGNORED, TRAIN_SHARE, Batch, Corpus
from minigpt.data.examples import Example, Examples, memory_mapped
from minigpt.data.tokenizer import Tokenizer
from minigpt.errors import require

log = logging.getLogger(__name__)

FEWEST_TO_SPLIT = 20  # in a smaller file every conversation matters, so none is held out for validation
ENCODE_BATCH = 1024  # conversations tokenised at a time
DECODE_BATCH = 1 << 18  # ids decoded at a time


class ChatCorpus(Corpus):
    def __init__(
        self,
        conversations: Iterable[Conversation],
        tokenizer: Tokenizer,
        held_out: Iterable[Conversation] | None = None,
    ) -> None:
        # Some templates write today's date, so the same data can give other ids tomorrow. The ids are therefore not
        # kept between runs, and the fingerprint is of the tokenizer and the text, which `_encode` adds as it reads.
        digest = hashlib.sha256(f"{tokenizer.chat_template} {tokenizer.backend.to_str()}".encode())
        self.question = ""  # the first thing that a user says, for the sample at the end of a run
        self.is_chat = False  # whether any conversation goes through the template
        train = Examples.of(_with_answers(self._encode(conversations, tokenizer, digest), "--data"))
        if held_out is not None:
            validation = Examples.of(_with_answers(self._encode(held_out, tokenizer, digest), "--val-data"))
        elif len(train) >= FEWEST_TO_SPLIT:
            train, validation = train.split(int(len(train) * TRAIN_SHARE))
        else:
            validation = train
        self.train_examples = train
        self.validation_examples = validation
        self.is_split = validation is not train
        self.lengths = np.concatenate([train.lengths, validation.lengths]) if self.is_split else train.lengths
        self._usable: dict[int, np.ndarray[Any, Any]] = {}  # for each seq_len, the training examples with an answer

        answers = memory_mapped((ids[is_scored] for ids, is_scored in validation), train.ids.dtype)
        blocks = np.split(answers, range(DECODE_BATCH, len(answers), DECODE_BATCH))
        # An end token is not text, so its spelling does not count towards the bytes.
        texts = (tokenizer.decode(block.tolist(), skip_special_tokens=True) for block in blocks)
        answer_bytes = max(1, sum(len(text.encode()) for text in texts))
        super().__init__(tokenizer, train.ids, answers, answer_bytes, fingerprint=digest.hexdigest()[:32])

    def _encode(
        self, conversations: Iterable[Conversation], tokenizer: Tokenizer, digest: "hashlib._Hash"
    ) -> Iterator[Example]:
        for group in groups(conversations, ENCODE_BATCH):
            # A conversation without template variables, such as tools, is hashed as its messages alone. Saved runs
            # record that hash, and would refuse to resume if it changed.
            content = [each if each.variables else each.messages for each in group]
            digest.update(json.dumps(content, sort_keys=True).encode())
            questions = (turn["content"] for each in group for turn in each.messages if turn["role"] == "user")
            self.question = self.question or next(questions, "")
            self.is_chat = self.is_chat or not all(isinstance(each, Completion) for each in group)
            for ids, is_assistant in tokenizer.encode_conversations(group):
                is_scored = np.array(is_assistant, bool)
                is_scored[:1] = False  # nothing comes before the first token, so it is never a target
                yield Example(np.array(ids, np.int32), is_scored)

    @property
    def answer_ends(self) -> tuple[int, ...]:
        """The special tokens with which the template ends answers. A call of a tool may have its own."""
        ends: set[int] = set()
        for ids, is_scored in self.train_examples:
            is_next_scored = np.append(is_scored[1:], False)
            ends.update(ids[is_scored & ~is_next_scored].tolist())
        added = self.tokenizer.backend.get_added_tokens_decoder()
        return tuple(sorted(token for token in ends if token in added and added[token].special))

    def require_length(self, seq_len: int) -> None:
        longest = self.lengths.max()
        way_out = f"raise --seq-len (or a new model's --max-seq-len) up to {longest} for the longest, or shorten them"
        for split, examples in (("training", self.train_examples), ("validation", self.validation_examples)):
            require(
                len(examples.answered_within(seq_len)),
                f"No {split} conversation reaches an assistant's turn within {seq_len} tokens; {way_out}.",
            )
        n_cut = (self.lengths > seq_len).sum()
        if n_cut:
            total = len(self.lengths)
            log.warning("%d of %d conversations are cut off at %d tokens; %s.", n_cut, total, seq_len, way_out)

    def batch(self, rng: np.random.Generator, size: int, seq_len: int) -> Batch:
        """`size` random conversations. Each has a scored token, so that no batch's mean loss is 0 / 0."""
        if seq_len not in self._usable:
            self._usable[seq_len] = self.train_examples.answered_within(seq_len)
        usable = self._usable[seq_len]
        different = rng.choice(usable, min(size, len(usable)), replace=False)
        chosen = np.resize(different, size)  # repeats them if there are too few
        return _padded([self.train_examples[index] for index in chosen], seq_len)

    def validation_batches(self, size: int, seq_len: int, max_batches: int | None = None) -> Iterator[Batch]:
        usable = self.validation_examples.answered_within(seq_len)
        stride = max(1, len(usable) // (max_batches * size)) if max_batches else 1
        for chosen in itertools.islice(groups(usable[::stride], size), max_batches):
            yield _padded([self.validation_examples[index] for index in chosen], seq_len)

    def sample_prompt(self, seq_len: int) -> str:
        if not self.is_chat:  # a prompt's last space or line break may be what the completion follows
            return self.question or super().sample_prompt(seq_len)
        return " ".join(self.question.split())[:200] or "Hello"


def groups(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, size)), [])


def _padded(examples: Sequence[Example], seq_len: int) -> Batch:
    """Pad on the right. A token attends only to earlier ones, so the padding needs no attention mask."""
    length = min(seq_len + 1, max(len(example.ids) for example in examples))
    rows = np.zeros((len(examples), length), np.int64)  # (B, T + 1)
    is_scored = np.zeros(rows.shape, bool)
    for row, example in enumerate(examples):
        rows[row, : len(example.ids)] = example.ids[:length]
        is_scored[row, : len(example.ids)] = example.is_scored[:length]
    targets = np.where(is_scored, rows, IGNORED)
    return torch.from_numpy(rows[:, :-1]), torch.from_numpy(targets[:, 1:])


def _with_answers(examples: Iterable[Example], flag: str) -> Iterator[Example]:
    n_answered = 0
    n_skipped = 0
    for example in examples:
        if example.is_scored.any():
            n_answered += 1
            yield example
        else:
            n_skipped += 1
    require(
        n_answered,
        f'{flag} has no answer to score; add a "completion", or a message whose "role" is "assistant" and whose '
        '"weight" is not 0.',
    )
    if n_skipped:
        log.warning(
            "Skipping %d of the %d records of %s for lack of an answer.", n_skipped, n_skipped + n_answered, flag
        )
