"""How a config names an attention of the user's own: as file.py:Class, and then any options as `,name=value`.

An address that the user gives is imported. One that comes from a file never is, since loading a model must run no
code. That one is only looked for among the classes that the program already has.
"""

import inspect
import logging
import os
import re
import sys
from pathlib import Path
from typing import Any

from minigpt.errors import InputError, require
from minigpt.user_code import FILE_MODULE, import_class, subclasses_of, value_of

log = logging.getLogger(__name__)


class Attention:
    """What a config needs of `minigpt.Attention`, which attention/own.py defines."""

    @classmethod
    def measure(cls, config: Any) -> tuple[int, int]:
        """How many numbers a token stores in a layer, and how many sets of heads can keep different tokens."""
        raise NotImplementedError

    @classmethod
    def default_options(cls) -> dict[str, Any]:
        """Its options are the class attributes that have a type annotation and a number, a string or a bool."""
        own_classes = [each for each in cls.__mro__[::-1] if issubclass(each, Attention)]
        options = {}
        for each in own_classes:
            for name, annotation in inspect.get_annotations(each).items():
                default = getattr(cls, name, None)
                if isinstance(default, int | float | str):
                    options[name] = float(default) if annotation in (float, "float") else default
        return options


class OwnAttention(str):
    """The address as a file records it, with every option and without the folder. It also carries its class."""

    cls: type[Attention] | None = None  # None if it was read from a file, and has not been looked for yet
    options: dict[str, Any]

    def as_a_flag(self) -> list[str]:
        """How a later command can name the class again."""
        assert self.cls is not None
        module = self.cls.__module__
        place = os.path.relpath(inspect.getfile(self.cls)) if module.startswith(FILE_MODULE) else module
        return ["--attention", f"{place}:{self.cls.__name__}"]


def resolved(given: str | type, recorded: str | None = None) -> OwnAttention:
    """Find the class of an address. If a file has `recorded` one too, they must agree, and that gives the defaults."""
    if isinstance(given, OwnAttention) and given.cls:
        return given
    if isinstance(given, type):
        require(issubclass(given, Attention), f"{given.__name__} is no attention; subclass minigpt.Attention.")
        cls: Any = given
        options: dict[str, Any] = {}
    else:
        address, options = _split(given)
        cls = _already_imported(address) if isinstance(given, OwnAttention) else import_class(address, Attention)
    if recorded is not None:
        is_same = ":" in recorded and _split(recorded)[0].endswith(f":{cls.__name__}")
        require(is_same, f"This model's attention is {recorded}, and not {cls.__name__}; name the one it has.")
        options = _split(recorded)[1] | options

    attention = with_options(cls, options)
    if recorded is not None and attention != recorded:
        log.warning("This model was trained with %s, and now runs with %s.", recorded, attention)
    return attention


def with_options(cls: type[Attention], given: dict[str, Any]) -> OwnAttention:
    options = _checked(cls, {name: str(value) for name, value in given.items()})
    attention = OwnAttention(",".join([_address_of(cls), *(f"{name}={value}" for name, value in options.items())]))
    attention.cls = cls
    attention.options = options
    return attention


def _split(text: str) -> tuple[str, dict[str, Any]]:
    parts = re.fullmatch(r"(.+?:\w+)((?:,[\w-]+=[^,]*)*)", text)
    if parts is None:
        raise InputError(f"attention is {text!r}; write it as file.py:Class, or as file.py:Class,option=value.")
    settings = (setting.partition("=") for setting in parts[2].split(",")[1:])
    return parts[1], {name.replace("-", "_"): value for name, _, value in settings}


def _checked(cls: type[Attention], given: dict[str, str]) -> dict[str, Any]:
    """Every option of the class, with the given texts as values of their defaults' types."""
    options = cls.default_options()
    for name, text in given.items():
        require(
            name in options, f"{cls.__name__} has no option {name}; its options are {', '.join(options) or 'none'}."
        )
        kind = type(options[name])
        value = text if kind is str else value_of(text)
        is_right = type(value) is kind or (kind is float and type(value) is int)
        require(is_right, f"{cls.__name__}'s {name} is {text!r}; give a value of type {kind.__name__}.")
        options[name] = kind(value)
    require(not any("," in str(value) for value in options.values()), f"An option of {cls.__name__} has a comma.")
    return options


def _address_of(cls: type) -> str:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)  # a notebook has none
    return f"{Path(file).name if file else cls.__module__}:{cls.__name__}"


def _already_imported(address: str) -> type[Attention]:
    found = [each for each in subclasses_of(Attention) if _address_of(each) == address]
    require(
        found,
        f"This model has its own attention, {address}, and loading a model never imports code. Name that class with "
        "--attention, in a command that has that flag; in Python, use minigpt.load(..., attention=...).",
    )
    return found[-1]  # the latest, if it was defined again
