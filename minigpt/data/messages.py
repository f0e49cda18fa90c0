"""A record's conversation, from the spellings of the common chat formats into the one that chat templates expect.

What a record says about what is to be learnt is honoured, or else the record is refused. It is never passed over.

A record's `tools`, `documents` and `chat_template_kwargs` go to the template, with a warning if it has no use for them.
Its `system` becomes the first message, unless that is a system message already. An assistant's `tool_calls` are scored
with its turn, whose `content` may then be null. A turn with a `weight` of 0 is read but not scored, as is one with
`train`, `training` or `loss` false, or `masked` true. Roles such as `gpt` or `human` are read as the usual ones.
"""

import json
import re
from collections.abc import Collection
from typing import Any

from minigpt.data.chat import Completion, Conversation
from minigpt.errors import InputError, require

FIELDS = ("system", "tools", "documents", "chat_template_kwargs")  # that a record may have beside its messages
ROLES = ("system", "user", "assistant", "tool")
OTHER_NAMES = {
    **dict.fromkeys(("gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("function", "ipython", "observation", "tool_response"), "tool"),
    "human": "user",
    "developer": "system",
}
IS_SCORED = {"weight": True, "train": True, "training": True, "loss": True, "masked": False}  # if the field is this
NOT_READ = ("train_detail", "loss_scale", "function_call")  # fields of a message


def read_conversation(messages: list[dict[str, Any]], record: dict[str, Any], where: str) -> Conversation:
    require(record.get("weight") in (None, 1), f'{where} has a "weight", but all records count alike; remove it.')
    require(not record.get("functions"), f'{where} has "functions"; write them as "tools".')
    turns = [_message(message, f"{where}: message {number}") for number, message in enumerate(messages, 1)]
    system = record.get("system")
    if system and turns[0]["role"] != "system":
        turns.insert(0, _message({"role": "system", "content": system}, f'{where}: "system"'))

    variables = dict(_nested(record, "chat_template_kwargs", dict, where))
    for name in ("tools", "documents"):
        if values := _nested(record, name, list, where):
            require(is_list_of_objects(values), f'{where} has "{name}" that are not JSON objects; correct them.')
            variables[name] = values
    return Conversation(turns, variables)


def read_completion(record: dict[str, Any], where: str) -> Conversation:
    """As in Hugging Face's TRL, a prompt and its completion are both text, or are both lists of messages."""
    prompt: Any = record.get("prompt")
    completion = record["completion"]
    if isinstance(prompt, str) and isinstance(completion, str):
        for name in FIELDS:
            require(not record.get(name), f'{where} has "{name}", which needs a chat template; write it as "messages".')
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
        return Completion(read_conversation(messages, record, where).messages)
    require(
        is_list_of_objects(prompt) and is_list_of_objects(completion),
        f'{where} has the "prompt" {prompt!r:.40} and the "completion" {completion!r:.40}; '
        "give both as text, or both as lists of messages.",
    )
    return read_conversation([message | {"weight": 0} for message in prompt] + completion, record, where)


def _message(message: dict[str, Any], where: str) -> dict[str, Any]:
    content: Any = message.get("content")
    if is_list_of_objects(content) and all(isinstance(part.get("text"), str) for part in content):
        content = "".join(part["text"] for part in content)
    if isinstance(content, dict) and message.get("role") == "tool":
        content = json.dumps(content, ensure_ascii=False)
    if content is None and message.get("tool_calls"):
        content = ""
    require(
        content is not None or "content" not in message,
        f'{where} has null as its "content"; give it some text, or remove that record.',
    )
    if not isinstance(message.get("role"), str) or not isinstance(content, str):
        raise InputError(
            f'{where} needs a "role" and a text "content", as in {{"role": "user", "content": "Hello"}}. '
            f"Its fields are {listed(message)}."
        )
    for name in NOT_READ:
        require(not message.get(name), f'{where} has "{name}", which minigpt does not read; rewrite or remove it.')

    # A table gives every message the same fields, and fills the gaps with null.
    turn = {name: value for name, value in message.items() if value is not None}
    turn |= {"role": _role(message["role"], where), "content": clean(content, where)}
    turn.pop("tool_calls", None)  # some templates take even an empty list for a call
    if calls := _nested(message, "tool_calls", list, where):
        turn["tool_calls"] = [_tool_call(call, where) for call in calls]
    if not _is_scored(turn, where):
        turn["weight"] = 0
    return turn


def _role(given: str, where: str) -> str:
    role = given.strip().lower()
    role = OTHER_NAMES.get(role, role)
    require(role in ROLES, f'{where} has the "role" {given!r:.40}; use system, user, assistant or tool.')
    return role


def _is_scored(turn: dict[str, Any], where: str) -> bool:
    """False if any of the formats' fields leaves this turn out of the loss."""
    for name in IS_SCORED.keys() & turn.keys():
        require(turn[name] in (0, 1), f'{where} has the "{name}" {turn[name]!r:.40}; give 0 or 1.')
        if turn[name] != IS_SCORED[name]:
            return False
        require(turn["role"] == "assistant", f"{where} is not the assistant's, so can't be scored; remove \"{name}\".")
    return True


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    """OpenAI's format holds the arguments in a string of JSON, and templates expect an object."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and function.get("name") and "arguments" in function):
        raise InputError(f'{where} has incomplete "tool_calls"; give each a "name" and "arguments".')
    function = function | {"arguments": _nested(function, "arguments", dict, where)}
    return call | {"function": function} if "function" in call else function


def _nested(fields: dict[str, Any], name: str, kind: type, where: str) -> Any:
    """A list or an object, which may also be held in a string of JSON. It is empty if the field is."""
    value = fields.get(name) or kind()
    message = f'{where} has "{name}" that are not a JSON {"list" if kind is list else "object"}; correct them.'
    try:
        value = json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise InputError(message) from None
    require(isinstance(value, kind), message)
    return value


def clean(text: str, where: str) -> str:
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"{where} has an incomplete \\u surrogate pair; fix or remove that record.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and all(isinstance(item, dict) for item in value)


def listed(fields: Collection[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(fields)[:12]) or "none"
