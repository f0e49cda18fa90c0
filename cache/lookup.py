"""Finding a policy: one of ours by its name, or the user's own as file.py:Class or module:Class."""

from minigpt.cache.policies import POLICIES
from minigpt.cache.policy import Policy
from minigpt.errors import require
from minigpt.user_code import import_class


def find_policy(name: str) -> type[Policy]:
    require(name not in ("centred", "token", "kivi", "turbo"), f"{name} is a codec; give it as --kv-codec {name}.")
    require(
        name in POLICIES or ":" in name,
        f"cache is {name!r}; choose one of {', '.join(POLICIES)}, or name your own as file.py:Class or module:Class.",
    )
    return import_policy(POLICIES.get(name, name))


def import_policy(address: str) -> type[Policy]:
    return import_class(address, Policy)
