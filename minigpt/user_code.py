"""Importing a class of the user's own, which they name as file.py:Class or module:Class."""

import hashlib
import inspect
import sys
import traceback
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from minigpt.errors import InputError, require

Base = TypeVar("Base")
FILE_MODULE = "minigpt_user_"  # a file that we import becomes a module whose name begins with this


def import_class(address: str, base: type[Base]) -> type[Base]:
    """The subclass of `base` that file.py:Class or module:Class names."""
    place, _, class_name = address.rpartition(":")
    module = import_place(place)
    subclasses = {
        name: each for name, each in vars(module).items() if isinstance(each, type) and issubclass(each, base)
    }
    if class_name not in subclasses:
        others = [name for name, each in subclasses.items() if each is not base]
        way_out = (
            f"choose one of {', '.join(others)}" if others else f"define a subclass of minigpt.{base.__name__} there"
        )
        raise InputError(f"{place} has no {base.__name__.lower()} named {class_name!r}; {way_out}.")
    return subclasses[class_name]


def import_place(place: str) -> ModuleType:
    is_file = place.endswith(".py")
    path = Path(place).expanduser().resolve()
    require(not is_file or path.is_file(), f"{place} does not exist; check the path.")
    try:
        return _run_file(path, path.stat().st_mtime_ns) if is_file else import_module(place)
    except Exception as error:  # the user's file can raise anything
        raise InputError(f"Could not import {place}{line_of(error, path)}: {error!r}. {_advice(is_file)}") from None


def require_no_arguments(users_class: type, name: str, but: Collection[str] = ()) -> None:
    parameters = inspect.signature(users_class).parameters.values()
    needed = [each.name for each in parameters if each.default is each.empty and each.name not in but]
    require(
        not needed, f"{name} needs arguments ({', '.join(needed)}); make it a dataclass whose fields have defaults."
    )


def subclasses_of(base: type[Base]) -> Iterator[type[Base]]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from subclasses_of(subclass)


def value_of(text: str) -> object:
    """An option's value, in a name such as "snapkv,kv_bits=4"."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


def source_hash(users_class: type) -> str:
    """Changes when the class's file is edited, so that stored results are not taken for those of the new code."""
    return hashlib.sha256(Path(inspect.getfile(users_class)).read_bytes()).hexdigest()


@cache
def _run_file(path: Path, modified: int) -> ModuleType:
    """Import a file once, and again only if it has been modified."""
    spec = spec_from_file_location(FILE_MODULE + path.stem, path)
    assert spec is not None and spec.loader is not None
    module = module_from_spec(spec)
    sys.modules[spec.name] = module  # dataclasses look their module up there
    sys.path.append(str(path.parent))  # so that it can import its neighbours, as a script can
    try:
        spec.loader.exec_module(module)
    finally:
        sys.path.remove(str(path.parent))
    return module


def line_of(error: Exception, path: Path) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    return f", line {lines[-1]}" if lines else ""


def _advice(is_file: bool) -> str:
    return "Mend that file." if is_file else "Install that module, or name its file, as in mine.py:MyClass."
