"""Chat templates, which turn a list of messages into the prompt that an instruction-tuned model expects.

A template is a Jinja program that arrives with a downloaded model, so we run it in Jinja's sandbox. The sandbox keeps
it away from Python's internals, but does not stop it from looping forever or filling the memory. For that reason,
templates are rendered by running this file as a separate process, with limits on time and memory.
"""

import json
import re
import subprocess
import sys
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import compress
from os.path import commonprefix
from typing import Any, NamedTuple, NoReturn

SECONDS = 5
SECONDS_PER_MESSAGE = 0.01  # extra time for the conversations of a training set
MEMORY = 1 << 29
ADDED_CHARACTERS = 1 << 17  # the most text that a template may add to the messages
MARK = uuid.uuid4().hex  # text that no message holds, with which we find places in a template's output

MARKUP = r"<[^<>\s]+>"  # how special tokens are spelt

Messages = Sequence[Mapping[str, Any]]


class Conversation(NamedTuple):
    messages: Messages  # each has a "role" and a "content". One whose "weight" is 0 is not scored.
    variables: Mapping[str, object] = {}  # for the template, such as "tools"


class Completion(Conversation):
    """A prompt and its completion, as a user's message and the assistant's. They are joined without a template."""


class Turn(NamedTuple):
    """Where an assistant's turn lies in a rendered chat, in characters."""

    start: int
    text_end: int
    end: int  # from text_end to here is what the template closes the turn with


def render(template: str, messages: Messages, variables: Mapping[str, object]) -> str:
    """The text of a chat, up to where the assistant's next answer starts."""
    (answer,) = _run_worker(template, [Conversation(messages)], variables, for_training=False)
    return answer["text"]


def render_conversations(
    template: str, conversations: Sequence[Conversation], variables: Mapping[str, object]
) -> list[tuple[str, list[Turn]]]:
    """The whole text of each conversation, and the assistant's scored turns in it."""
    answers = _run_worker(template, conversations, variables, for_training=True)
    return [(answer["text"], [Turn(*turn) for turn in answer["turns"]]) for answer in answers]


def _run_worker(
    template: str, conversations: Sequence[Conversation], variables: Mapping[str, object], for_training: bool
) -> list[dict[str, Any]]:
    from minigpt.errors import InputError

    lines = [json.dumps({"template": template, "variables": dict(variables), "for_training": for_training})]
    lines += [json.dumps([list(map(dict, each.messages)), dict(each.variables)]) for each in conversations]
    seconds = SECONDS + int(SECONDS_PER_MESSAGE * sum(len(each.messages) for each in conversations))
    try:
        worker = subprocess.run(
            [sys.executable, "-P", __file__], input="\n".join(lines).encode(), capture_output=True, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        error = f"it ran past the limit of {seconds} s"
    else:
        answers = [json.loads(line) for line in worker.stdout.splitlines()] if worker.returncode == 0 else []
        error = answers[-1].get("error", "") if answers else "it ended without an answer"
        if not error or not conversations:
            return answers
        if for_training and answers:
            opening = conversations[len(answers) - 1].messages[0]["content"]
            error += f", in the conversation that begins {opening[:60]!r}"
    way_out = "Correct the messages, or use another model" if for_training else "Remove --chat or --system"
    raise InputError(f"The model's chat template failed: {error}. {way_out}.")


# The rest of this file runs in the separate process.


class _Template:
    def __init__(self, source: str) -> None:
        from jinja2 import ext, nodes, parser, sandbox

        class Generation(ext.Extension):
            """Some templates put {% generation %} and {% endgeneration %} around what the assistant writes."""

            tags = {"generation"}  # noqa: RUF012

            def parse(self, parser: parser.Parser) -> list[nodes.Node]:
                next(parser.stream)
                body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
                before, after = (nodes.Output([nodes.Name("generation_mark", "load")]) for _ in range(2))
                return [before, nodes.Scope(body), after]

        # Templates on the Hub are written for these settings and helpers.
        jinja = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, Generation]
        )
        jinja.globals |= {"raise_exception": _refuse, "strftime_now": datetime.now().strftime}
        jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        self.template = jinja.from_string(source)
        self.variables: dict[str, object] = {}  # of the conversation at hand
        self.writes_tool_calls = "tool_calls" in source
        self.has_generation_tags = bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", source))

    def render(self, messages: Messages, opens_answer: bool = False, mark: str = "") -> str:
        ours = {"messages": messages, "add_generation_prompt": opens_answer, "generation_mark": mark}
        text = self.template.render(self.variables | ours)
        if len(text) > len(json.dumps([messages, self.variables], ensure_ascii=False)) + ADDED_CHARACTERS:
            _refuse(f"it adds more than the limit of {ADDED_CHARACTERS:,} characters")
        return text

    def without_doubles(self, messages: Messages) -> Messages:
        """Some records already hold the start token, or the tokens that end their turns. The template adds those."""
        messages = list(messages)
        for index, message in enumerate(messages):
            is_first = all(earlier["role"] == "system" for earlier in messages[:index])
            start = re.match(MARKUP, message["content"]) if is_first else None
            end = re.search(rf"({MARKUP})\s*\Z", message["content"])
            if not (start or end) or message.get("tool_calls"):
                continue
            before, _, after = self.render(_marked(messages, index)).partition(MARK)
            first = start.end() if start and before.startswith(start[0]) else 0
            last = end.start() if end and after.lstrip().startswith(end[1]) else None
            messages[index] = {**message, "content": message["content"][first:last]}
        return messages

    def require_all_written(self, messages: Messages) -> None:
        """Many templates pass over a role or a field that they don't know."""
        if not self.writes_tool_calls and any(message.get("tool_calls") for message in messages):
            _refuse('it leaves out "tool_calls"')
        marks = {index: f"{MARK}{index}." for index, message in enumerate(messages) if message["content"].strip()}
        text = self.render([{**each, "content": marks.get(index, "")} for index, each in enumerate(messages)])
        for index, mark in marks.items():
            if mark not in text:
                _refuse(f"it leaves out the text of message {index + 1}, whose role is {messages[index]['role']}")

    def turns(self, messages: Messages, text: str) -> list[Turn]:
        """The assistant's scored turns in `text`, which is `messages` rendered."""
        answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        parts = self.render(messages, mark=MARK).split(MARK) if self.has_generation_tags else []  # out, in, out, ...
        if "".join(parts) == text:  # a template that trims a marked block gives other text with the marks
            turns = _marked_turns(parts)
        else:
            turns = []
            for index in answers:
                turns.append(self._find_turn(messages, index, text, turns[-1].end if turns else 0))

        is_scored = [messages[index].get("weight") != 0 for index in answers]
        if all(is_scored):
            return turns
        if len(turns) != len(answers):
            _refuse("it does not mark each answer once, so none can be left out of the loss")
        return list(compress(turns, is_scored))

    def _find_turn(self, messages: Messages, index: int, text: str, earliest: int) -> Turn:
        # A shorter chat is not always a prefix of a longer one: Qwen3 and Mistral render their last turn differently.
        # So we find the answer by putting a mark in its place, and seeing which part of the text changes.
        marked = _marked(messages, index)
        opening, _, closing = self.render(marked[: index + 1]).partition(MARK)
        if messages[index].get("tool_calls"):  # without its calls, the messages that follow may not be allowed
            so_far = self.render(messages[: index + 1])
            answer = so_far[slice(*_part_between(opening, closing, so_far))]
            start = text.find(answer, earliest)
            text_end = start + len(answer)
        else:
            before, found, after = self.render(marked).partition(MARK)
            start, text_end = _part_between(before, after, text) if found else (-1, -1)
        if start < 0:
            _refuse("it leaves out an assistant's message")

        # The model also writes whatever lies between its prompt and the answer, such as an empty <think> block.
        if index > 0:
            prompt = self.render(messages[:index], opens_answer=True)
            if text.startswith(prompt):
                start = min(start, len(prompt))
        return Turn(start, text_end, text_end + _shared_length(closing, text[text_end:]))


def _marked(messages: Messages, index: int) -> Messages:
    """The messages, with the mark in place of one's text and tool calls."""
    others = {name: value for name, value in messages[index].items() if name != "tool_calls"}
    return [*messages[:index], others | {"content": MARK}, *messages[index + 1 :]]


def _part_between(before: str, after: str, text: str) -> tuple[int, int]:
    """Where `text` stops beginning like `before`, and where it starts to end like `after`."""
    start = _shared_length(before, text)
    return start, max(start, len(text) - _shared_length(after[::-1], text[::-1]))


def _marked_turns(parts: Sequence[str]) -> list[Turn]:
    turns = []
    start = 0
    for index, part in enumerate(parts):
        end = start + len(part)
        if index % 2 == 1:
            turns.append(Turn(start, end, end))
        start = end
    return turns


def _shared_length(first: str, second: str) -> int:
    """How many characters both texts begin with."""
    return len(commonprefix([first, second]))  # noqa: RUF071 - they are not paths


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _work() -> None:
    """Read the template and then one conversation from each line of stdin. Print a line for each, or an error."""
    with suppress(ImportError, ValueError, OSError):  # Windows and macOS have no such limit
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
    try:
        request = json.loads(sys.stdin.readline())
        template = _Template(request["template"])
        for line in sys.stdin:
            messages, own_variables = json.loads(line)
            template.variables = {"tools": None, "documents": None, **request["variables"], **own_variables}
            if request["for_training"]:
                template.require_all_written(messages)
                messages = template.without_doubles(messages)
            text = template.render(messages, opens_answer=not request["for_training"])
            turns = template.turns(messages, text) if request["for_training"] else []
            print(json.dumps({"text": text, "turns": turns}))
    except MemoryError:
        print(json.dumps({"error": f"it needs more than the limit of {MEMORY >> 20} MiB"}))
    except Exception as error:  # a template can raise anything
        print(json.dumps({"error": str(error)[:300].rstrip(".") or type(error).__name__}))


if __name__ == "__main__":
    _work()
