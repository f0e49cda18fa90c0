"""From a name and options, or from a file, to a cache."""

import inspect
from dataclasses import MISSING, Field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from minigpt.cache.cache import Cache
from minigpt.cache.codecs.codec import Codec
from minigpt.cache.interface import CachedModel
from minigpt.cache.lookup import find_policy, import_policy
from minigpt.cache.policies import POLICIES, PREFILLS
from minigpt.cache.policy import Policy
from minigpt.cache.saving import read_cache
from minigpt.cache.scored import Scored
from minigpt.config import Config
from minigpt.errors import InputError, require, require_choice
from minigpt.user_code import require_no_arguments

CACHE_OPTIONS = [name for name in inspect.signature(Cache).parameters if name not in ("config", "policy", "prefill")]
DEFAULT_BUDGET = 256


def make_cache(model: CachedModel, policy: str | Policy, **options: Any) -> Cache:
    """Split the options among the cache, the prefill method and the policy. None stands for the default."""
    options = {name: value for name, value in options.items() if value is not None}
    of_cache = {name: options.pop(name) for name in CACHE_OPTIONS if name in options}
    if "page_size" in of_cache and isinstance(policy, str) and _has_field(find_policy(policy), "page_size"):
        # A policy such as Quest has pages too, and in a paged store they are the same.
        options["page_size"] = of_cache["page_size"] if of_cache.get("store") == "paged" else of_cache.pop("page_size")
    of_prefill = {name: options.pop(name) for name in list(options) if name.startswith("prefill_")}
    prefill = _make_prefill(options.pop("prefill", "dense"), of_prefill)

    if isinstance(policy, str):
        policy = _make_policy(model.config, policy, options)
    else:
        require(not isinstance(policy, Codec), "That is a codec, and not a policy; give it as kv_codec.")
        require(isinstance(policy, Policy), f"{policy!r} is not a policy; give a name, or an instance: MyPolicy().")
        if isinstance(policy, Scored) and "allocation" in options:
            policy = replace(policy, allocation=options.pop("allocation"))
        for name in options:
            raise InputError(f"{name} can't be given beside a policy object; pass it to {type(policy).__name__}(...).")
    cache = Cache(model.config, policy, prefill=prefill, **of_cache)
    cache.attach(model)
    return cache


def load_cache(model: CachedModel, path: Path) -> Cache:
    settings, state = read_cache(path, model)
    cache = Cache(model.config, **settings)
    cache.attach(model)
    cache.load(state)
    return cache


def _has_field(policy_class: type, name: str) -> bool:
    return is_dataclass(policy_class) and any(field.name == name for field in fields(policy_class))


def _make_policy(config: Config, name: str, options: dict[str, Any]) -> Policy:
    policy_class = find_policy(name)
    settings: list[Field[Any]] = (
        [field for field in fields(policy_class) if field.init] if is_dataclass(policy_class) else []
    )
    known = [field.name for field in settings]
    for option in options.keys() - set(known) if name not in POLICIES else ():
        require(
            not hasattr(policy_class, option),
            f"{option} is not a field of {name}; put @dataclass on the class, and give {option} a type annotation.",
        )
    _check_options(options, known, f"cache {name}")
    for field in settings:
        has_value = field.name in options or field.default is not MISSING or field.default_factory is not MISSING
        require(has_value, f"{field.name} has no default in cache {name}; give --{field.name.replace('_', '-')}.")
    if not is_dataclass(policy_class):
        require_no_arguments(policy_class, name)

    if name == "full" and config.landmark_block:  # such a model reads even a full cache through its landmarks
        return find_policy("landmark")()
    inherits_budget = issubclass(policy_class, Scored) and policy_class.budget == DEFAULT_BUDGET
    has_our_budget = inherits_budget or (name in POLICIES and "budget" in known)
    if has_our_budget and not options.keys() & {"budget", "top_blocks", "target_tokens"}:
        two_landmark_blocks = 2 * (config.landmark_block + 1)
        options["budget"] = max(min(DEFAULT_BUDGET, config.max_seq_len // 2), two_landmark_blocks)
    return policy_class(**options)


def _make_prefill(name: str, options: dict[str, Any]) -> Policy | None:
    require_choice("prefill", name, ("dense", *PREFILLS))
    if name == "dense":
        _check_options(options, [], "prefill dense")
        return None
    prefill_class: Any = import_policy(PREFILLS[name])
    known = [f"prefill_{field.name}" for field in fields(prefill_class) if field.name != "inner"]
    _check_options(options, known, f"prefill {name}")
    return prefill_class(**{option.removeprefix("prefill_"): value for option, value in options.items()})


def _check_options(options: dict[str, Any], known: list[str], owner: str) -> None:
    way_out = f"use one of {', '.join(known)}" if known else "choose a method that has it"
    for name in options:
        require(name in known, f"{name} is not an option of {owner}; leave it out, or {way_out}.")
