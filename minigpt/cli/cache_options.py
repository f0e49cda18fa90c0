"""The flags that choose a cache. Those of each method are made from its dataclass's fields."""

import argparse
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, is_dataclass, make_dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, TypeVar, get_type_hints

import docstring_parser
import tyro

from minigpt.cache.policies import POLICIES, PREFILLS
from minigpt.cli.parsing import flag_names, glue_free_text, parse
from minigpt.errors import InputError

if TYPE_CHECKING:
    from minigpt.cache.cache import Cache
    from minigpt.model import Model

Options = TypeVar("Options")

CACHE_HELP = (
    f"Which tokens are kept and read: {', '.join(POLICIES)}, or a policy of your own as file.py:Class or module:Class."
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
    """How to quantise: with a grid for each token (token), the same after each channel's mean is taken out (centred),
    with a grid for each channel of the keys (kivi), after a random rotation (turbo), or with a codec of your own as
    file.py:Class. Default: centred. On its own, it means 4 bits."""
    kv_tail: int | None = None
    """With --kv-bits: how many of the latest tokens stay exact. Default: 32, or a quarter of the budget if less."""
    store: Literal["growing", "fixed", "paged"] | None = None
    """Store tokens in memory that grows, in memory of a fixed size, or in pages from a pool. Default: growing; but
    with no cache flags, infer runs on the textbook cache, PlainCache."""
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
    taken = flag_names(options)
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
    """The fields that have a docstring. Methods whose fields have the same name share one flag."""
    from minigpt.cache.lookup import import_policy
    from minigpt.cache.policies.snapkv import Voting
    from minigpt.cache.scored import Scored

    classes = {name: import_policy(address) for name, address in (POLICIES | PREFILLS).items()}
    flags: dict[str, Flag] = {}
    for method, policy in {"the scored methods": Scored, "snapkv and rkv": Voting, **classes}.items():
        annotations = get_type_hints(policy)
        for documented in docstring_parser.parse_from_object(policy).params:
            option = f"prefill_{documented.arg_name}" if method in PREFILLS else documented.arg_name
            text = " ".join((documented.description or "").split())
            text = f"For {method}: {text[0].lower()}{text[1:]}"
            if option in flags:
                text = f"{flags[option].help} {text}"
            flags[option] = Flag(option, annotations[documented.arg_name], text)
    return flags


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
