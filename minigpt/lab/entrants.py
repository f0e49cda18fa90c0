"""The caches that a sweep compares. An entrant is one method at one budget."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Any

from minigpt.cache.cache import Cache
from minigpt.cache.choice import CODECS
from minigpt.cache.codecs.centred import CentredCodec
from minigpt.cache.codecs.codec import Codec
from minigpt.cache.lookup import find_policy
from minigpt.cache.policies.expected import ExpectedAttention
from minigpt.cache.policies.quest import Quest
from minigpt.cache.policy import Policy
from minigpt.cache.registry import CACHE_OPTIONS
from minigpt.errors import InputError, require
from minigpt.model import Model
from minigpt.user_code import import_place, source_hash, value_of

log = logging.getLogger(__name__)

Method = str | Policy | Codec
DEFAULT_METHODS = ("streaming", "snapkv", "h2o", "expected", "kvzip", "quest")
OTHER_AMOUNTS = {"budget", "top_blocks", "target_tokens"}  # a method that is given one of these runs only once


@dataclass(frozen=True)
class Entrant:
    name: str
    policy: str | Policy
    options: dict[str, Any] = field(default_factory=dict)
    budget: int | None = None

    def new_cache(self, model: Model) -> Cache:
        return model.new_cache(self.policy, **self.options)

    def identity(self, model: Model) -> str | None:
        """Changes when the user edits their own file. None for an instance of their class, whose code may be any."""
        cache = self.new_cache(model)
        is_by_name = isinstance(self.policy, str) and not isinstance(self.options.get("kv_codec"), Codec)
        parts = [self.name, str(self.budget)] + ([] if is_by_name else [repr(self.policy), repr(self.options)])
        for each in (cache.policy, cache.store_choice.codec):
            if each is not None and not type(each).__module__.startswith("minigpt."):
                if not is_by_name:
                    return None
                parts.append(source_hash(type(each)))
        return " ".join([*parts, "as of 0.2"] if _changed_in_0_2(cache) else parts)


def _changed_in_0_2(cache: Cache) -> bool:
    """These gave other results under the same name in version 0.1, so a sweep's trials from then are not theirs."""
    policy = cache.policy.unwrapped
    return (
        isinstance(cache.store_choice.codec, CentredCodec)
        or isinstance(policy, Quest | ExpectedAttention)
        or getattr(policy, "allocation", None) in ("pyramid", "adaptive")
        or (cache.config.window_under_policy is not None and not policy.is_exact)
    )


FULL = Entrant("full", "full")


def entrants_of(model: Model, methods: Sequence[Method] | None, budgets: Sequence[int]) -> list[Entrant]:
    """The full cache, random eviction, and then each method at each budget."""
    entrants = [FULL]
    for method in ["random", *(DEFAULT_METHODS if methods is None else methods)]:
        for budget in budgets:
            try:
                entrant = _at_budget(_parsed(method), budget)
                entrant.new_cache(model)
            except InputError as error:
                require(methods is None or method not in methods, f"{_name_of(method)}: {error}")
                log.warning("Leaving out %s: %s", method, error)
                continue
            if entrant not in entrants:
                is_taken = any((other.name, other.budget) == (entrant.name, entrant.budget) for other in entrants)
                require(not is_taken, f"Two methods are both called {entrant.name}; rename one of the classes.")
                entrants.append(entrant)
    return entrants


def _parsed(method: Method) -> Entrant:
    """A string is a method's name, and then any options: "snapkv,allocation=adaptive,kv_bits=4"."""
    if isinstance(method, Policy):
        return Entrant(_name_of(method), method)
    if isinstance(method, Codec):
        return Entrant(_name_of(method), "full", {"kv_codec": method})
    require(isinstance(method, str), "that is no method; give a name, or an instance of a policy or a codec.")
    name, *settings = method.split(",")
    options: dict[str, Any] = {}
    for setting in settings:
        option, _, text = setting.partition("=")
        require(text, f"{setting!r} is not an option; write it as name=value.")
        options[option.replace("-", "_")] = value_of(text)
    if name in CODECS or _is_users_codec(name):
        options = {"kv_bits" if option == "bits" else option: value for option, value in options.items()}
        require(options.keys() <= set(CACHE_OPTIONS), "a codec's options are kv_bits and kv_tail; leave out others.")
        return Entrant(method, "full", {"kv_codec": name, **options})
    return Entrant(method, name, options)


def _is_users_codec(name: str) -> bool:
    place, _, class_name = name.rpartition(":")
    found = getattr(import_place(place), class_name, None) if place else None
    return isinstance(found, type) and issubclass(found, Codec)


def _at_budget(entrant: Entrant, budget: int) -> Entrant:
    policy: Any = entrant.policy
    policy_class: Any = find_policy(policy) if isinstance(policy, str) else type(policy)
    takes_budget = is_dataclass(policy_class) and "budget" in policy_class.__dataclass_fields__
    if not takes_budget or entrant.options.keys() & OTHER_AMOUNTS:
        return replace(entrant, budget=entrant.options.get("budget"))
    if isinstance(policy, str):
        return replace(entrant, options=entrant.options | {"budget": budget}, budget=budget)
    return replace(entrant, policy=replace(policy, budget=budget), budget=budget)


def _name_of(method: object) -> str:
    """An instance is named by its class, and by the settings that are not the class's defaults."""
    if not isinstance(method, Policy | Codec):
        return str(method)
    changed = {name: value for name, value in vars(method).items() if value != getattr(type(method), name, None)}
    changed.pop("budget", None)
    return ",".join([type(method).__name__, *(f"{name}={value}" for name, value in changed.items())])
