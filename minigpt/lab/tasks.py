"""The samples of a sweep. Each is a context to compress, and something to ask of the cache afterwards.

The needle tasks follow RULER (Hsieh et al., 2024). A *needle* is a sentence that ties a key of two words to a value
of seven digits, and it is hidden in a passage of running text.

The wording is our own. A chat model gets a question in its chat template, with the opening words of the answer already
written. If the question comes after compression, its tokens come on top of the budget, unless the method goes on
evicting. Its last token is fed alone, so that the method decodes every token of the answer.

Passages come from the first four million characters of the text. `decode` feeds a whole passage token by token after a
prompt of 16, so it is the slowest task. Its budgets are shares of the whole passage, and every scored method runs with
`every` at an eighth of its budget, unless `evict` or `every` is set. Bytes are measured at the first scored step, or at
their peak under `decode` or `every`.

A record of a file may have a single "answer", LongBench's "input" for its question, and its own "max_new_tokens" and
"metric". It is never cut to --length, but loses its middle if it exceeds the model's context.
"""

import logging
import random
import re
import string
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from minigpt.data import chat
from minigpt.data.json_records import read_objects
from minigpt.data.spelling import spellable_text
from minigpt.data.tokenizer import Tokenizer
from minigpt.errors import InputError, require, require_choice, require_integer

log = logging.getLogger(__name__)

NEEDLE_TASKS = {"needle": (1, 1), "multikey": (4, 1), "multivalue": (1, 4)}  # keys, and values for each key
TEXT_TASKS = ("perplexity", "kl", "decode")

SCORED_TOKENS = 32  # after each context of a text task
DECODE_PROMPT = 16  # tokens; the task decode feeds all the others one at a time
TOKENS_PER_VALUE = 12  # that an answer may take
ANSWER_TOKENS = 32  # for a question from a file
METRICS = ("contains", "f1")
RECORD = '{"context": "...", "question": "...", "answers": ["..."]}'
CHARACTERS_PER_TOKEN = 16  # a generous estimate

NEEDLE = " One of the secret numbers for {key} is {value}."
ONE_VALUE = ("What is the secret number for {key}?", "The secret number for {key} is")
ALL_VALUES = ("What are all the secret numbers for {key}?", "The secret numbers for {key} are")
ADJECTIVES = ("amber", "brave", "calm", "dusty", "eager", "frozen", "gentle", "hollow", "lucky", "narrow", "proud")
NOUNS = ("anchor", "badger", "candle", "drum", "falcon", "garden", "hammer", "island", "kettle", "ladder", "meadow")


@dataclass(frozen=True)
class Sample:
    context: list[int]
    following: list[int]  # the question and the answer's opening words; in a text task, the text that is scored
    references: tuple[str, ...] = ()  # what the answer should contain; none in a text task
    needs_all: bool = True  # if False, any one reference is a right answer
    answer_tokens: int = 0
    metric: str = "contains"

    @property
    def is_mostly_decoded(self) -> bool:
        return not self.references and len(self.following) > len(self.context)

    def score(self, answer: str) -> float:
        """The share of the references that occur in the answer, ignoring case; or else the best token F1."""
        if self.metric == "f1":
            return max(token_f1(answer, reference) for reference in self.references)
        found = [_comparable(reference) in _comparable(answer) for reference in self.references]
        return sum(found) / len(found) if self.needs_all else float(any(found))


def token_f1(answer: str, reference: str) -> float:
    """The harmonic mean of precision and recall over words, as SQuAD and LongBench score their questions."""
    given = Counter(_words(answer))
    wanted = Counter(_words(reference))
    shared = (given & wanted).total()
    return 2 * shared / (given.total() + wanted.total()) if shared else 0.0


def _words(text: str) -> list[str]:
    """Punctuation and articles don't count. Chinese and Japanese have no spaces, so each character is a word."""
    kept = [
        each for each in _comparable(text) if each not in string.punctuation and unicodedata.category(each)[0] != "P"
    ]
    words = re.findall(r"[\u3040-\u9fff]|[^\s\u3040-\u9fff]+", "".join(kept))
    return [word for word in words if word not in ("a", "an", "the")]


def _comparable(text: str) -> str:
    """A file may hold an accent as a character of its own, or a no-break space, where a model writes neither."""
    return unicodedata.normalize("NFKC", text).casefold()


class SampleMaker:
    """A sample depends only on the seed and its number, so asking for more samples leaves the first ones the same."""

    def __init__(self, tokenizer: Tokenizer, text: str, length: int, seed: int) -> None:
        self.tokenizer = tokenizer
        self.text = spellable_text(text, tokenizer)
        self.length = length  # of the context, the question and the answer together
        self.seed = seed
        self.opening = tokenizer.start_ids
        self.before_answer = "\n"
        if tokenizer.chat_template is not None:  # the context and the question together are one message
            message = [{"role": "user", "content": chat.MARK}]
            rendered = chat.render(tokenizer.chat_template, message, tokenizer.special_tokens)
            before, _, self.before_answer = rendered.partition(chat.MARK)
            (self.opening,) = tokenizer.encode_pieces([before])

    def of_text(self, number: int, is_mostly_decoded: bool = False) -> Sample:
        start = self.tokenizer.start_ids
        ids = start + self._passage(self.length - len(start), self._random("text", number))
        if is_mostly_decoded:
            prompt = min(DECODE_PROMPT, self.length // 4)
            return Sample(ids[:prompt], ids[prompt:])
        following = min(SCORED_TOKENS + 1, self.length // 2)  # the first of them is fed, and not scored
        return Sample(ids[:-following], ids[-following:])

    def with_needles(self, task: str, number: int) -> Sample:
        require(
            self.tokenizer.can_spell(NEEDLE.format(key="", value=string.digits) + "?"),
            f"This model's tokenizer can't spell the needles of the task {task}; use --tasks perplexity kl, or a "
            "pretrained model.",
        )
        rng = self._random(task, number)
        key_count, value_count = NEEDLE_TASKS[task]
        keys = [" ".join(words) for words in zip(rng.sample(ADJECTIVES, 4), rng.sample(NOUNS, 4), strict=True)]
        facts = [(key, str(rng.randrange(10**6, 10**7))) for key in keys[:key_count] for _ in range(value_count)]
        needles = self.tokenizer.encode_continuations([NEEDLE.format(key=key, value=value) for key, value in facts])
        question, answer_opening = (each.format(key=keys[0]) for each in (ALL_VALUES if value_count > 1 else ONE_VALUE))
        following = self._question(question, answer_opening)
        answer_tokens = TOKENS_PER_VALUE * value_count

        taken = len(self.opening) + sum(map(len, needles)) + len(following) + answer_tokens
        require(taken < self.length, f"The task {task} takes {taken} tokens without any text; raise --length.")
        passage = self._passage(self.length - taken, rng)
        sentence_ends = [at + 1 for at, token in enumerate(passage) if self.tokenizer.decode([token]).endswith(".")]
        places = [rng.choice(sentence_ends if len(sentence_ends) >= 4 else range(len(passage))) for _ in needles]
        for place, needle in sorted(zip(places, needles, strict=True), reverse=True):
            passage[place:place] = needle
        values = tuple(value for key, value in facts if key == keys[0])
        return Sample(self.opening + passage, following, values, answer_tokens=answer_tokens)

    def from_file(self, path: Path, count: int | None, context: int, defaults: dict[str, Any]) -> list[Sample]:
        """The file's first `count` records, for a model with this `context`. `defaults` fill the fields they lack."""
        samples = []
        for where, record in read_objects(path, RECORD):
            try:
                given = {name: value for name, value in record.items() if value is not None}
                samples.append(self._of_record(defaults | given, context))
                require(samples[-1].metric == samples[0].metric, "Its metric is not the first record's; use just one.")
            except InputError as error:
                raise InputError(f"{where}: {error}") from None
            if len(samples) == count:
                break
        require(samples, f"{path} has no records; write one on each line, such as {RECORD}.")
        return samples

    def _of_record(self, record: dict[str, Any], context: int) -> Sample:
        answers = record.get("answers", record.get("answer"))
        answers = answers if isinstance(answers, list) else [answers]
        answers = [str(each) if type(each) in (int, float) else each for each in answers]
        question: Any = record.get("question", record.get("input"))  # LongBench's may be empty
        has_texts = all(isinstance(each, str) and each.strip() for each in [record.get("context"), *answers])
        is_complete = answers and has_texts and isinstance(question, str)
        require(is_complete, f"A record needs a context, a question (or input) and an answer, as in {RECORD}.")
        answer_tokens = record["max_new_tokens"]
        require_integer("max_new_tokens", answer_tokens)
        require_choice("metric", record["metric"], METRICS)

        (ids,) = self.tokenizer.encode_continuations([record["context"]])
        following = self._question(question, "" if self.tokenizer.chat_template else "Answer:")
        room = context - len(self.opening + following) - answer_tokens
        require(room > 0, f"The question and its answer fill the model's context of {context}; shorten them.")
        if len(ids) > room:
            log.warning("Some records don't fit the model's context of %d, and lose their middle.", context)
            ids = ids[: room // 2] + ids[room // 2 - room :]  # as LongBench does
        references = tuple(each.strip() for each in answers)
        return Sample(self.opening + ids, following, references, False, answer_tokens, record["metric"])

    def _question(self, question: str, answer_opening: str) -> list[int]:
        return self.tokenizer.encode_continuations([f"\n\n{question}{self.before_answer}{answer_opening}"])[0]

    def _passage(self, tokens: int, rng: random.Random) -> list[int]:
        """So many tokens from a random place in the text, starting at a sentence if one starts near there."""
        too_short = f"The text is too short for {self.length} tokens; give a longer text, or lower --length."
        require(len(self.text) >= tokens, too_short)
        characters = CHARACTERS_PER_TOKEN * tokens
        start = rng.randrange(max(1, len(self.text) - characters))
        excerpt = self.text[start : start + 2 * characters]
        sentence_end = re.search(r"[.!?]\s+", excerpt[:tokens])
        (ids,) = self.tokenizer.encode_continuations([excerpt[sentence_end.end() if sentence_end else 0 :]])
        require(len(ids) >= tokens, too_short)
        skipped = rng.randrange(len(ids) - tokens + 1) if len(self.text) <= 2 * characters else 0
        return ids[skipped : skipped + tokens]  # in a short text, this is what makes the passages differ

    def _random(self, task: str, number: int) -> random.Random:
        return random.Random(f"{self.seed} {task} {number}")
