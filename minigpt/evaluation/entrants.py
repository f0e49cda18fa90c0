"""The caches that a sweep compares. An entrant is one method at one budget."""

import hashlib
import inspect
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, is_dataclass, replace
from pathlib import Path
from typing import Any

from minigpt.cache.cache import Cache
from minigpt.cache.lookup import find_policy, import_place
from minigpt.cache.policy import Policy
from minigpt.cache.stores.choice import CODECS
from minigpt.cache.stores.codec import Codec
from minigpt.errors import InputError, require
from minigpt.model import Model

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
        """Changes when the user edits their own class. None if its source can't be read, as in a notebook."""
        cache = self.new_cache(model)
        parts = [self.name, str(self.budget)]
        for each in (cache.policy, cache.store_choice.codec):
            if each is None:
                continue
            if not isinstance(self.policy, str) or not type(each).__module__.startswith("minigpt."):
                try:
                    source = Path(inspect.getfile(type(each))).read_bytes()
                except (OSError, TypeError):
                    return None
                parts += [repr(vars(each)), hashlib.sha256(source).hexdigest()]
        return " ".join(parts)


FULL = Entrant("full", "full")


def entrants_of(model: Model, methods: Sequence[Method] | None, budgets: Sequence[int]) -> list[Entrant]:
    """The full cache, random eviction, and then each method at each budget."""
    entrants = [FULL]
    for method in ["random", *(DEFAULT_METHODS if methods is None else methods)]:
        try:
            at_budgets = _at_budgets(_parsed(method), budgets)
            for entrant in at_budgets:
                entrant.new_cache(model)
        except InputError as error:
            if methods is not None and method in methods:
                raise InputError(f"{_name_of(method)}: {error}") from None
            log.warning("Leaving out %s: %s", method, error)
            continue
        for entrant in at_budgets:
            if entrant not in entrants:
                namesakes = sum(_is_namesake(entrant, other) for other in entrants)
                entrants.append(replace(entrant, name=f"{entrant.name} ({namesakes + 1})") if namesakes else entrant)
    return entrants


def _is_namesake(entrant: Entrant, other: Entrant) -> bool:
    return other.name.partition(" (")[0] == entrant.name and other.budget == entrant.budget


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
        try:
            value = json.loads(text.lower())
        except ValueError:
            value = text
        options[option.replace("-", "_")] = value
    if name in CODECS or _is_users_codec(name):
        return Entrant(method, "full", {"kv_codec": name, **options})
    return Entrant(method, name, options)


def _is_users_codec(name: str) -> bool:
    place, _, class_name = name.rpartition(":")
    found = getattr(import_place(place), class_name, None) if place else None
    return isinstance(found, type) and issubclass(found, Codec)


def _at_budgets(entrant: Entrant, budgets: Sequence[int]) -> list[Entrant]:
    policy: Any = entrant.policy
    policy_class: Any = find_policy(policy) if isinstance(policy, str) else type(policy)
    takes_budget = is_dataclass(policy_class) and "budget" in policy_class.__dataclass_fields__
    if not takes_budget or entrant.options.keys() & OTHER_AMOUNTS:
        return [replace(entrant, budget=entrant.options.get("budget"))]
    if isinstance(policy, str):
        return [replace(entrant, options=entrant.options | {"budget": budget}, budget=budget) for budget in budgets]
    return [replace(entrant, policy=replace(policy, budget=budget), budget=budget) for budget in budgets]


def _name_of(method: object) -> str:
    if isinstance(method, Codec):
        return method.label()
    if isinstance(method, Policy):
        return ", ".join(part for part in method.label().split(", ") if not part.startswith("budget "))
    return str(method)
