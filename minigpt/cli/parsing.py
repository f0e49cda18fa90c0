"""Parse a command line into options, print --help, and turn a failure into one line and an exit status."""

import argparse
import errno
import inspect
import io
import logging
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

import tyro

from minigpt.errors import InputError, RunError
from minigpt.report.terminal import one_line
from minigpt.system.allocator import keep_freed_memory

Options = TypeVar("Options")

ALL_FLAGS = "All flags:"
FREE_TEXT = ("--prompt", "--system")  # their values may begin with a hyphen
BAD_PATH = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EACCES, errno.EEXIST, errno.ENAMETOOLONG, errno.EROFS)


def parse(
    options: type[Options], args: Sequence[str], prog: str | None = None, default: Options | None = None
) -> Options:
    """Read `args` into the dataclass `options`. Its fields are the flags, and its docstring opens --help.

    If a flag is unknown or its value has the wrong type, tyro says so and exits with status 2.
    """
    config = (tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone, tyro.conf.HelptextFromCommentsOff)
    base = tyro.MISSING_NONPROP if default is None else default
    args, attention_help = _with_attention_options(_gather_stops(args), flag_names(options))
    # tyro looks at stdout's encoding to decide whether it may draw boxes, so the stand-in has the same one.
    tyro_help = io.TextIOWrapper(io.BytesIO(), sys.stdout.encoding, errors="backslashreplace")
    try:
        with redirect_stdout(tyro_help):
            return tyro.cli(options, args=args, prog=prog, description=ALL_FLAGS, default=base, config=config)
    except SystemExit as stop:
        if not stop.code:  # tyro has answered --help
            tyro_help.seek(0)
            print(inspect.cleandoc(options.__doc__ or ""))
            print(f"\n{ALL_FLAGS}\n{_flag_list(tyro_help.read())}{attention_help}")
        raise


def flag_names(options: Any) -> set[str]:
    names = set()
    for each in fields(options):
        names |= flag_names(each.type) if is_dataclass(each.type) else {each.name}
    return names


def _with_attention_options(args: list[str], taken: set[str]) -> tuple[list[str], str]:
    """Rewrite `--attention mine.py:Mine --size 2` as `--attention mine.py:Mine,size=2`. Gives their help too."""
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False, usage=argparse.SUPPRESS, exit_on_error=False)
    early.add_argument("--attention", nargs="?", help=argparse.SUPPRESS)
    address = early.parse_known_args(args)[0].attention
    if "attention" not in taken or ":" not in (address or ""):
        return args, ""
    from minigpt.own_attention import resolved

    group = early.add_argument_group(f"Options of {one_line(address)}")
    options = resolved(address).options
    for name, default in options.items():
        flag = f"attention_{name}" if name in taken else name
        action: Any = argparse.BooleanOptionalAction if isinstance(default, bool) else "store"
        spellings = dict.fromkeys([f"--{flag.replace('_', '-')}", f"--{flag}"])
        group.add_argument(*spellings, dest=name, action=action, help=f"Default: {default}.")
    try:
        given, rest = early.parse_known_args(args)
    except argparse.ArgumentError as error:
        raise InputError(f"{error}; give it a value.") from None
    settings = [f"{name}={getattr(given, name)}" for name in options if getattr(given, name) is not None]
    return [*rest, f"--attention={','.join([address, *settings])}"], f"\n\n{early.format_help()}"


def _flag_list(tyro_help: str) -> str:
    """The boxes of flags in tyro's help, without the usage text that comes before them."""
    boxes = tyro_help.partition(ALL_FLAGS)[2]
    # None means that the flag is off, or that its help text gives the real default, so it is not worth showing.
    # The note may be wrapped over two lines. Blanking it, and not cutting it, keeps the box's edges aligned.
    boxes = re.sub(r"\(default:[\s│]+(None)?\)", lambda note: re.sub(r"[^\s│]", " ", note[0]), boxes)
    return "\n".join(line for line in boxes.splitlines() if line.strip("│ "))


def flags_in(args: Sequence[str]) -> set[str]:
    """The field names of the options that a command line sets."""
    return {arg[2:].split("=")[0].replace("-", "_").removeprefix("no_") for arg in args if arg.startswith("--")}


def refuse_unused(args: Sequence[str], reasons: Mapping[str, str]) -> None:
    for name in sorted(flags_in(args) & reasons.keys()):
        raise InputError(f"--{name.replace('_', '-')} has no effect: {reasons[name]}; leave it out.")


def glue_free_text(args: Sequence[str]) -> list[str]:
    """Rewrite `--prompt -x` as `--prompt=-x`, so that the text is not mistaken for a flag."""
    glued: list[str] = []
    for arg in args:
        if glued and glued[-1] in FREE_TEXT and arg.startswith("-"):
            glued[-1] += f"={arg}"
        else:
            glued.append(arg)
    return glued


def _gather_stops(args: Sequence[str]) -> list[str]:
    """`--stop a --stop b` means `--stop a b`. tyro would keep only the last."""
    stops: list[str] = []
    others: list[str] = []
    is_in_stops = False
    for arg in glue_free_text(args):
        is_in_stops = is_in_stops and not arg.startswith("--")
        if arg == "--stop":
            is_in_stops = True
        elif arg.startswith("--stop=") or is_in_stops:
            stops.append(arg.removeprefix("--stop="))
        else:
            others.append(arg)
    return [*others, "--stop", *stops] if stops else others


class _Notes(logging.Handler):
    """Prints the log. An evaluation makes many caches, so a warning that comes again is left out."""

    def __init__(self) -> None:
        super().__init__()
        self.warnings: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = one_line(record.getMessage())
        if message not in self.warnings:
            print(message, file=sys.stderr)
        if record.levelno >= logging.WARNING:
            self.warnings.add(message)


@contextmanager
def command() -> Iterator[None]:
    """Run a command's body. Exit with status 2 on bad input and 1 on a failed run, without a traceback."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A file or a pipe gets UTF-8, whatever the locale. A terminal shows an escape for a character it lacks.
            encoding = stream.encoding if stream.isatty() else "utf-8"
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
    keep_freed_memory()
    log = logging.getLogger("minigpt")
    notes = _Notes()
    log.setLevel(logging.INFO)
    log.addHandler(notes)
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails too
    except InputError as error:
        _fail(str(error), 2)
    except RunError as error:
        _fail(str(error), 1)
    except KeyboardInterrupt:
        _fail("Interrupted.", 1)
    except OSError as error:
        way_out = "check the path" if error.errno in BAD_PATH else "check that the disk has room, and try again"
        place = f"{error.filename}: " if error.filename else ""
        _fail(f"{place}{error.strerror or error}; {way_out}.", 2 if error.errno in BAD_PATH else 1)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search("out of memory|allocate memory", str(error)):
            raise
        _fail("Out of memory; choose a smaller model, batch or prompt.", 1)
    finally:
        log.removeHandler(notes)


def _fail(message: str, status: int) -> None:
    print(f"error: {one_line(message)}", file=sys.stderr)
    raise SystemExit(status)
