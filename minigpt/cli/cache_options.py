"""The flags that choose a cache. Those of each method are made from its dataclass's fields."""

import argparse
import ast
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, is_dataclass, make_dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypeVar, get_type_hints

import tyro

from minigpt.cache import policies
from minigpt.cli.parsing import field_names, glue_free_text, parse
from minigpt.errors import InputError

if TYPE_CHECKING:
    from minigpt.cache.cache import Cache
    from minigpt.model import Model

Options = TypeVar("Options")

CACHE_HELP = (
    f"Which tokens are kept and read: {', '.join(policies.POLICIES)}, or a policy of your own as file.py:Class or "
    "module:Class."
)


@dataclass(frozen=True)
class CacheOptions:
    """The cache."""

    cache: Annotated[str, tyro.conf.arg(help=CACHE_HELP)] = "full"
    budget: int | None = None
    """How many tokens the method keeps, or reads per step. Default: 256, or half the model's context if less."""
    prefill: Literal["dense", "criti"] = "dense"
    """How the prompt attends to itself: in full (dense), or to chosen blocks as in CritiPrefill (criti)."""
    chunk_size: int | None = None
    """How many tokens of the prompt go into one forward pass. A policy that evicts after every pass gives other
    answers with another size. Default: 512."""
    kv_bits: Literal[8, 4, 2] | None = None
    """Quantise the stored keys and values to this many bits."""
    kv_codec: str | None = None
    """How to quantise: with a grid for each token (token), for each channel of the keys (kivi), after a random
    rotation (turbo), or with a codec of your own as file.py:Class. Default: token. On its own, it means 4 bits."""
    kv_tail: int | None = None
    """With --kv-bits: how many of the latest tokens stay exact. Default: 32, or a quarter of the budget if less."""
    store: Literal["growing", "fixed", "paged"] = "growing"
    """Store tokens in buffers that grow, in buffers of a fixed size that are always read whole, or in pages."""
    capacity: int | None = None
    """How many tokens the fixed store can hold. Default: the model's context."""
    of_method: tyro.conf.Suppress[dict[str, Any]] = field(default_factory=dict)

    def new_cache(self, model: "Model") -> "Cache":
        return model.new_cache(self.cache, **self.keywords())

    def keywords(self) -> dict[str, Any]:
        options = {name: value for name, value in vars(self).items() if name not in ("cache", "of_method")}
        return options | self.of_method


class Flag(NamedTuple):
    option: str  # the keyword of `model.new_cache`
    type: Any
    help: str


def parse_with_cache(options: type[Options], args: Sequence[str], prog: str | None) -> Options:
    """Like `parse`, for options with a field `cache`. The methods' own flags are added to theirs."""
    flags = {}
    taken = field_names(options)
    for flag in _flags_of_users_policy(args):
        if flag.option != "budget":  # every command has that one already
            flags[f"cache_{flag.option}" if flag.option in taken else flag.option] = flag
    for name, flag in _flags_of_our_methods().items():
        if name not in taken:
            flags.setdefault(name, flag)

    method_fields: list[Any] = [
        (name, Annotated[flag.type | None, tyro.conf.arg(help=flag.help)], None) for name, flag in flags.items()
    ]
    method = make_dataclass("Method", method_fields, frozen=True, namespace={"__doc__": "Options of single methods."})
    extended = make_dataclass(
        options.__name__,
        [("method", method, field(default_factory=method))],
        bases=(options,),
        frozen=True,
        namespace={"__doc__": options.__doc__},
    )
    parsed: Any = parse(extended, args, prog)
    given = {flags[name].option: value for name, value in asdict(parsed.method).items() if value is not None}
    return replace(parsed, cache=replace(parsed.cache, of_method=given))


def _flags_of_our_methods() -> dict[str, Flag]:
    """The fields that have a docstring. They are read from the source, since importing it would wait for torch."""
    flags: dict[str, Flag] = {}
    for prefix, table in (("", policies.BASES | policies.POLICIES), ("prefill_", policies.PREFILLS)):
        for method, address in table.items():
            for name, annotation, text in _documented_fields(address):
                option = prefix + name
                earlier_help = f"{flags[option].help} " if option in flags else ""
                flags[option] = Flag(option, annotation, f"{earlier_help}For {method}: {text[0].lower()}{text[1:]}")
    return flags


def _documented_fields(address: str) -> Iterator[tuple[str, Any, str]]:
    module, class_name = address.split(":")
    path = Path(policies.__file__).parent.parent.joinpath(*module.split(".")[2:]).with_suffix(".py")
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.ClassDef) and node.name == class_name:
            for line, after in zip(node.body, node.body[1:], strict=False):
                if isinstance(line, ast.AnnAssign) and isinstance(after, ast.Expr):
                    annotation = eval(ast.unparse(line.annotation), vars(policies) | {"Literal": Literal})
                    yield ast.unparse(line.target), annotation, ast.literal_eval(after.value)


def _flags_of_users_policy(args: Sequence[str]) -> Iterator[Flag]:
    early = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    early.add_argument("--cache", nargs="?")
    name = early.parse_known_args(glue_free_text(args))[0].cache
    if ":" not in (name or ""):
        return
    from minigpt.cache.lookup import find_policy

    policy: Any = find_policy(name)
    try:
        annotations = get_type_hints(policy)
    except NameError as error:
        raise InputError(f"A field of {policy.__name__} has an unknown type ({error}); import that name.") from None
    for each in fields(policy) if hasattr(policy, "__dataclass_fields__") else ():
        if each.init and not is_dataclass(annotations[each.name]):
            default = f" Default: {getattr(policy, each.name)}." if getattr(policy, each.name, None) is not None else ""
            yield Flag(each.name, annotations[each.name], f"A field of {policy.__name__}.{default}")
