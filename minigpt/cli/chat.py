"""`infer.py --interactive`: read a message from each line, and answer it.

Blank lines are skipped. After Ctrl-C, an answer stays in the conversation as far as it got. With no chat template, each
line is added to the text after a line break, and a stop string stays in the context although it is not shown.
"""

import io
import logging
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event
from typing import Any

from minigpt.cache.cache import Cache
from minigpt.cli.infer_options import InferOptions
from minigpt.cli.monitor import report_check
from minigpt.data.tokenizer import Tokenizer
from minigpt.errors import InputError, format_bytes, require
from minigpt.lab.checker import Checker
from minigpt.model import Model
from minigpt.report.terminal import print_json, printable
from minigpt.serving.conversation import Conversation, Turn, way_out_of_context
from minigpt.serving.generation import Decoding, steps_of
from minigpt.serving.transcript import Transcript

log = logging.getLogger(__name__)


class Chat:
    def __init__(self, options: InferOptions, model: Model, tokenizer: Tokenizer, cache: Cache) -> None:
        is_possible = tokenizer.chat_template is not None or not options.input.chat
        require(is_possible, "This model has no chat template; leave out --chat, --system and --chat-variables.")
        self.options = options
        self.model = model
        self.tokenizer = tokenizer
        self.cache = cache
        self.conversation = Conversation(tokenizer, cache, options.input.system, options.input.variables())
        self.sample = options.sampling.sampler(model.config)  # one stream of random numbers for the whole chat
        self.new_draft = options.speculation.loader(options, model)
        self.checker: Checker | None = None
        self.records: list[dict[str, Any]] = []  # of the check
        self.turns: list[dict[str, Any]] = []

    def run(self) -> None:
        if sys.stdin.isatty():
            log.info("Type a message, and press Enter. Ctrl-C ends an answer, and Ctrl-D ends the chat.")
        for message in _messages(self.options.input.text()):
            try:
                turn = self.conversation.begin_turn(message, may_rewind=not (self.checker and self.checker.slow))
            except InputError as error:
                log.info("That message was left out. %s", error)
                continue
            self._answer(turn)
        if self.options.json:
            print_json({"turns": self.turns})
        if self.checker:
            report_check(self.checker, self.records, self.options)

    def _answer(self, turn: Turn) -> None:
        options = self.options
        checker = self._checker_for(turn) if options.check else None
        transcript = Transcript(self.tokenizer, turn.ids, options.stop)
        how = Decoding(self.sample, options.fast, self.new_draft(), options.speculation.draft_tokens, options.stop)
        new_ids = turn.ids[turn.reused :]
        with _catching_ctrl_c() as is_interrupted:
            earlier = turn.ids[: turn.reused]
            for step in steps_of(self.model, new_ids, options.sampling.max_new_tokens, self.cache, how, earlier):
                if checker:
                    self.records.append(step.figures() | checker(step))
                stop = step.stop or ("interrupted" if is_interrupted.is_set() else None)
                text = transcript.add(step.token, step.seconds, stop)
                if not options.json:
                    print(printable(text), end="\n" if stop else "", flush=True)
                if stop:
                    break
        self.conversation.end_turn(transcript.tokens, transcript.text)
        sizes = {"reused_tokens": turn.reused, "computed_tokens": len(new_ids), "cache_bytes": self.cache.nbytes}
        self.turns.append(transcript.result() | sizes | {"passes": step.passes})
        self._report(turn, transcript)

    def _checker_for(self, turn: Turn) -> Checker:
        if self.checker is None:
            self.checker = Checker(self.model, turn.ids, self.cache)
        else:
            self.checker.continue_with(turn.ids, turn.reused)
        return self.checker

    def _report(self, turn: Turn, transcript: Transcript) -> None:
        line = f"Reused {turn.reused:,} tokens, computed {len(turn.ids) - turn.reused:,}"
        line += f", and generated {len(transcript.tokens):,}. The cache holds {format_bytes(self.cache.nbytes)}."
        if turn.forgotten:
            line += f" An earlier turn now has other tokens, so it forgot {turn.forgotten:,}."
        if transcript.stop == "context":
            line += f" It is full. {way_out_of_context(self.cache)}"
        say = log.info if self.options.json or self.options.text_only else print
        say(f"[{line}]")


def _messages(first: str | None) -> Iterator[str]:
    """Ctrl-C while we wait for a message ends the chat, as the end of the input does."""
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():  # a file may have a byte order mark
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    if first is not None:
        yield first
    while True:
        try:
            if sys.stdin.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            line = sys.stdin.readline()
        except KeyboardInterrupt:
            return
        except UnicodeDecodeError:
            raise InputError("The input is not valid text in this terminal's encoding; send it as UTF-8.") from None
        if not line:
            return
        if line.strip():
            yield line.rstrip("\r\n")


@contextmanager
def _catching_ctrl_c() -> Iterator[Event]:
    """Ctrl-C only sets a flag, so that the step in progress finishes and the cache stays whole."""
    is_interrupted = Event()
    before = signal.signal(signal.SIGINT, lambda *_: is_interrupted.set())
    try:
        yield is_interrupted
    finally:
        signal.signal(signal.SIGINT, before)
