"""A corpus of conversations, for fine-tuning a chat model.

Each row of a batch is one conversation in the model's chat template. Only the assistant's tokens are scored, which
means that they count towards the loss. The model thus learns to answer, and not to write the questions.

    tokens   <user> Hi <end> <assistant> Hello <end> <padding>
    scored   no     no no    no          yes   yes   no

A prompt with its completion is the same thing without a template: only the completion is scored. Its two texts
are joined as they are, with no space.

A conversation is learnt whole, unless the context or --seq-len cuts off its end. A start or end token that a message
already holds occurs only once. If the template ends an answer with a token that is not the model's end token, the saved
model stops at both. `minigpt eval perplexity` uses the template too, but scores every token.
"""

import hashlib
import itertools
import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from minigpt.data.chat import Completion, Conversation
from minigpt.data.corpus import IGNORED, TRAIN_SHARE, Batch, Corpus
from minigpt.data.tokenizer import Tokenizer
from minigpt.errors import require

log = logging.getLogger(__name__)

FEWEST_TO_SPLIT = 20  # in a smaller file every conversation matters, so none is held out for validation
ENCODE_BATCH = 1024  # conversations tokenised at a time


class Example(NamedTuple):
    ids: np.ndarray[Any, Any]
    is_scored: np.ndarray[Any, Any]


class ChatCorpus(Corpus):
    def __init__(
        self,
        conversations: Iterable[Conversation],
        tokenizer: Tokenizer,
        held_out: Iterable[Conversation] | None = None,
    ) -> None:
        # The text is hashed, and not the ids, because some templates write today's date.
        digest = hashlib.sha256(f"{tokenizer.chat_template} {tokenizer.backend.to_str()}".encode())
        self.question = ""  # the first thing that a user says, for the sample at the end of a run
        self.is_chat = False  # whether any conversation goes through the template
        examples = self._encode(conversations, tokenizer, digest)
        if held_out is None:
            self.is_split = len(examples) >= FEWEST_TO_SPLIT
            boundary = int(len(examples) * TRAIN_SHARE)
        else:
            self.is_split = True
            boundary = len(examples)
            examples += self._encode(held_out, tokenizer, digest)
        self.train_examples = examples[:boundary] if self.is_split else examples
        self.validation_examples = examples[boundary:] if self.is_split else examples
        self._usable: dict[int, list[Example]] = {}  # for each seq_len, the training examples with a scored token

        train = np.concatenate([example.ids for example in self.train_examples])
        answers = np.concatenate([example.ids[example.is_scored] for example in self.validation_examples])
        answer_bytes = len(tokenizer.decode(answers.tolist()).encode())
        super().__init__(tokenizer, train, answers, answer_bytes, fingerprint=digest.hexdigest()[:32])

    def _encode(
        self, conversations: Iterable[Conversation], tokenizer: Tokenizer, digest: "hashlib._Hash"
    ) -> list[Example]:
        examples = []
        for group in groups(conversations, ENCODE_BATCH):
            content = [each if each.variables else each.messages for each in group]
            digest.update(json.dumps(content, sort_keys=True).encode())
            questions = (turn["content"] for each in group for turn in each.messages if turn["role"] == "user")
            self.question = self.question or next(questions, "")
            self.is_chat = self.is_chat or not all(isinstance(each, Completion) for each in group)
            for ids, is_assistant in tokenizer.encode_conversations(group):
                is_scored = np.array(is_assistant, bool)
                is_scored[:1] = False  # nothing comes before the first token, so it is never a target
                examples.append(Example(np.array(ids, np.int32), is_scored))
        return _with_answers(examples)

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
        examples = self.train_examples + self.validation_examples if self.is_split else self.train_examples
        lengths = [len(example.ids) - 1 for example in examples]
        way_out = f"raise --seq-len, up to {max(lengths)} for the longest, or shorten them"
        for split, members in (("training", self.train_examples), ("validation", self.validation_examples)):
            require(
                _answered_within(members, seq_len),
                f"No {split} conversation reaches an assistant's turn within {seq_len} tokens; {way_out}.",
            )
        n_cut = sum(length > seq_len for length in lengths)
        if n_cut:
            log.warning("%d of %d conversations are cut off at %d tokens; %s.", n_cut, len(lengths), seq_len, way_out)

    def batch(self, rng: np.random.Generator, size: int, seq_len: int) -> Batch:
        """`size` random conversations. Each has a scored token, so that no batch's mean loss is 0 / 0."""
        if seq_len not in self._usable:
            self._usable[seq_len] = _answered_within(self.train_examples, seq_len)
        examples = self._usable[seq_len]
        different = rng.choice(len(examples), min(size, len(examples)), replace=False)
        chosen = np.resize(different, size)  # repeats them if there are too few
        return _padded([examples[index] for index in chosen], seq_len)

    def validation_batches(self, size: int, seq_len: int, max_batches: int | None = None) -> Iterator[Batch]:
        examples = _answered_within(self.validation_examples, seq_len)
        stride = max(1, len(examples) // (max_batches * size)) if max_batches else 1
        for group in itertools.islice(groups(examples[::stride], size), max_batches):
            yield _padded(group, seq_len)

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


def _answered_within(examples: list[Example], seq_len: int) -> list[Example]:
    return [example for example in examples if example.is_scored[: seq_len + 1].any()]


def _with_answers(examples: list[Example]) -> list[Example]:
    answered = [example for example in examples if example.is_scored.any()]
    require(answered, 'No conversation has a message whose "role" is "assistant"; add the answers to learn.')
    if len(answered) < len(examples):
        log.warning("Skipping %d conversations that have no assistant's turn to score.", len(examples) - len(answered))
    return answered
