"""Convert text to token ids and back, with Hugging Face's `tokenizers` library."""

import logging
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from minigpt.data import chat
from minigpt.errors import InputError, require, require_ids

log = logging.getLogger(__name__)

END_OF_TEXT = "<|endoftext|>"
LEAD_IN = "\U0010ffff"  # a code point that Unicode keeps out of text, so no vocabulary has a merge for it


@dataclass(frozen=True)
class Tokenizer:
    backend: tokenizers.Tokenizer
    chat_template: str | None = None
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # such as bos_token, which templates use
    sampling: Mapping[str, float] = field(default_factory=dict)  # from generation_config.json, such as top_k

    @classmethod
    def of_characters(cls, characters: Iterable[str]) -> "Tokenizer":
        """A tokenizer with one token for each character. It is stored as a BPE tokenizer with no merges."""
        vocabulary = {character: index for index, character in enumerate(sorted(set(characters)))}
        backend = tokenizers.Tokenizer(models.BPE(vocabulary, []))
        backend.decoder = decoders.Fuse()
        return cls(backend)

    @classmethod
    def train_bpe(cls, texts: Iterable[str], vocab_size: int) -> "Tokenizer":
        """Train byte-level BPE (byte-pair encoding), which can encode any text.

        A short corpus may give fewer than `vocab_size` tokens.
        """
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            max_token_length=64,
            show_progress=False,
        )
        backend.train_from_iterator(texts, trainer)
        return cls(backend)

    @cached_property
    def vocab_size(self) -> int:
        return max(self.backend.get_vocab().values(), default=-1) + 1

    @property
    def end_of_text(self) -> int | None:
        """The id of the token that ends a document. A character tokenizer has none."""
        return self.backend.token_to_id(self.special_tokens.get("eos_token", END_OF_TEXT))

    def encode(self, text: str) -> list[int]:
        """The ids of `text`. They begin with one start token, if the model was trained with one."""
        return self.with_start(self.encode_pieces([text])[0])

    def encode_chat(
        self, prompt: str | chat.Messages, system: str | None = None, variables: Mapping[str, object] | None = None
    ) -> list[int]:
        """The ids of a chat in the model's template, up to where the next answer starts.

        `prompt` is a user's message, or a list of {"role": ..., "content": ...}. `variables` are passed to the
        template, such as Qwen3's {"enable_thinking": False}.
        """
        if self.chat_template is None:
            raise InputError("This model has no chat template; remove --chat, or use an instruction-tuned model.")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        _check_messages(messages)
        if system is not None:
            messages = [{"role": "system", "content": system}, *messages]
        _warn_of_unused(variables or {}, self.chat_template)
        text = chat.render(self.chat_template, messages, {**self.special_tokens, **(variables or {})})
        return self.encode_pieces([text])[0]

    def encode_conversations(self, conversations: Sequence[chat.Conversation]) -> list[tuple[list[int], list[bool]]]:
        """For each conversation, its ids in the chat template, and whether the assistant writes each of them.

        The assistant writes the text of its turns, and the token that ends each turn.
        """
        chats = [each for each in conversations if not isinstance(each, chat.Completion)]
        encoded = iter(self._encode_chats(chats) if chats else [])
        return [
            self._encode_completion(each) if isinstance(each, chat.Completion) else next(encoded)
            for each in conversations
        ]

    def _encode_completion(self, pair: chat.Completion) -> tuple[list[int], list[bool]]:
        """The prompt is tokenised alone, as it will be when the model is asked to complete it."""
        prompt, completion = (message["content"] for message in pair.messages)
        prompt_ids = self.encode(prompt)
        (completion_ids,) = self.encode_continuations([completion])
        if self.end_of_text is not None and completion_ids[-1:] != [self.end_of_text]:
            completion_ids.append(self.end_of_text)
        return prompt_ids + completion_ids, [False] * len(prompt_ids) + [True] * len(completion_ids)

    def _encode_chats(self, conversations: Sequence[chat.Conversation]) -> list[tuple[list[int], list[bool]]]:
        if self.chat_template is None:
            raise InputError("This model has no chat template for these messages; use an instruction-tuned model.")
        for conversation in conversations:
            _check_messages(conversation.messages)
        _warn_of_unused({name for each in conversations for name in each.variables}, self.chat_template)
        added_ids = self.backend.get_added_tokens_decoder().keys()
        encoded = []
        for text, turns in chat.render_conversations(self.chat_template, conversations, self.special_tokens):
            self._require_spellable(text)
            encoding = self.backend.encode(text, add_special_tokens=False)
            encoded.append((encoding.ids, _assistant_mask(encoding, turns, added_ids)))
        return encoded

    def encode_continuations(self, pieces: Sequence[str]) -> list[list[int]]:
        """The ids of pieces from the middle of a text.

        A SentencePiece-style tokenizer puts a space before every text. We let it put that space before a character
        that merges with nothing, and then drop the ids of both.
        """
        if not self._lead_in_ids:
            return self.encode_pieces(pieces)
        encoded = self.encode_pieces([LEAD_IN + piece for piece in pieces])
        return [ids[len(self._lead_in_ids) :] for ids in encoded]

    def encode_pieces(self, pieces: Sequence[str]) -> list[list[int]]:
        """The ids of each piece, with no start token."""
        for piece in pieces:
            self._require_spellable(piece)
        return [encoding.ids for encoding in self.backend.encode_batch_fast(pieces, add_special_tokens=False)]

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        ids = list(ids)
        require_ids(ids, self.vocab_size)
        return self.backend.decode(self.without_start(ids), skip_special_tokens=skip_special_tokens)

    def decode_continuation(self, ids: Sequence[int]) -> str:
        """The text of tokens from the middle of a text.

        A SentencePiece-style tokenizer strips the space from the first word that it decodes. We give it a word of our
        own to strip, and then drop that word.
        """
        word = self.backend.decode(self.word_ids, skip_special_tokens=False)
        return self.backend.decode([*self.word_ids, *ids], skip_special_tokens=False)[len(word) :]

    def with_start(self, ids: list[int]) -> list[int]:
        """Put the start token before `ids`, unless the text began with it."""
        return self.start_ids + self.without_start(ids)

    def without_start(self, ids: list[int]) -> list[int]:
        """Remove the start token that `encode` adds, which is not part of the text."""
        if ids[: len(self.start_ids)] == self.start_ids:
            return ids[len(self.start_ids) :]
        return ids

    def can_spell(self, text: str) -> bool:
        """Whether every character of `text` can be encoded. Only a character tokenizer can lack one."""
        return self._alphabet is None or self._alphabet.issuperset(text)

    def spellable(self, text: str) -> str:
        """`text` without the characters that a character tokenizer lacks."""
        return "".join(filter(self.can_spell, text))

    @cached_property
    def start_ids(self) -> list[int]:
        """The start token (BOS) that the tokenizer puts before a text, as a list of zero or one ids."""
        probe = self.backend.encode("a")
        return probe.ids[:1] if probe.special_tokens_mask[:1] == [1] else []

    @cached_property
    def word_ids(self) -> list[int]:
        return self.backend.encode("a", add_special_tokens=False).ids

    @cached_property
    def _lead_in_ids(self) -> list[int]:
        """The ids of LEAD_IN at the start of a text. Empty if the tokenizer puts no space before a text."""
        once = self.backend.encode(LEAD_IN, add_special_tokens=False).ids
        second_time = self.backend.encode(LEAD_IN * 2, add_special_tokens=False).ids[len(once) :]
        return once if 0 < len(second_time) < len(once) else []

    @cached_property
    def _alphabet(self) -> frozenset[str] | None:
        """The vocabulary of a character tokenizer, or None for other kinds. The library silently drops the rest."""
        return frozenset(self.backend.get_vocab()) if isinstance(self.backend.decoder, decoders.Fuse) else None

    def _require_spellable(self, text: str) -> None:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"The text is not valid Unicode at character {error.start}; save it as UTF-8.") from None
        if not self.can_spell(text):
            unknown = next(character for character in text if not self.can_spell(character))
            raise InputError(
                f"The character {unknown!r} (U+{ord(unknown):04X}) is not in this model's character vocabulary; "
                "remove it, or use a model that was trained with --tokenizer bpe."
            )


def _assistant_mask(encoding: tokenizers.Encoding, turns: Sequence[chat.Turn], added_ids: Container[int]) -> list[bool]:
    mask = [False] * len(encoding)
    tokens = list(zip(encoding.ids, encoding.offsets, strict=True))
    for turn in turns:
        for index, (token, (start, end)) in enumerate(tokens):
            if end > turn.start and start < turn.end:
                mask[index] = True
                if end > turn.text_end and token in added_ids:
                    break  # generation stops at the end-of-turn token, so the model never writes what follows it
    return mask


def _warn_of_unused(variables: Iterable[str], template: str) -> None:
    for name in sorted(set(variables) - set(re.findall(r"\w+", template))):
        log.warning("This model's chat template never reads %r, so the model will not see it.", name)


def _check_messages(messages: chat.Messages) -> None:
    example = '{"role": "user", "content": "Hello"}'
    require(isinstance(messages, Sequence) and messages, f"A chat must be a list of messages such as {example}.")
    for message in messages:
        if not (isinstance(message, Mapping) and all(isinstance(message.get(key), str) for key in ("role", "content"))):
            raise InputError(f"A message needs a role and text as its content, as in {example}; got {message!r:.80}.")


class TextStream:
    """Decodes tokens one at a time, after the tokens in `context`.

    A token cannot always be decoded alone. It may hold only part of a character, and whether it starts with a space
    may depend on the token before it.
    """

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = ()) -> None:
        self.tokenizer = tokenizer
        self.expects_start_token = len(context) == 0
        self.is_first_word = not tokenizer.without_start(list(context))
        self.pending: list[int] = []  # tokens whose text has not been returned yet

    def push(self, token: int) -> str:
        """The text that this token completes. It is empty while a character is incomplete."""
        if self.expects_start_token:
            self.expects_start_token = False
            if [token] == self.tokenizer.start_ids:
                return ""
        if not self.pending:
            # A stream that looked further back would fail if a stray byte followed a character spelt in bytes.
            context = [] if self.is_first_word else self.tokenizer.word_ids
            self.stream = decoders.DecodeStream(context, skip_special_tokens=False)
        self.pending.append(token)
        text = self.stream.step(self.tokenizer.backend, token)
        if text is None:
            return ""
        self.pending = []
        self.is_first_word = False
        return text

    def flush(self) -> str:
        """The text of the pending tokens, with U+FFFD in place of any incomplete character."""
        if not self.pending:
            return ""
        text = self._pending_text()
        self.pending = []
        self.is_first_word = False
        return text

    def _pending_text(self) -> str:
        if self.is_first_word:
            return self.tokenizer.backend.decode(self.pending, skip_special_tokens=False)
        return self.tokenizer.decode_continuation(self.pending)
