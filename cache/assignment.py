"""Which policy each layer gets. The user's applies to the layers that grow, and a local layer keeps its window."""

import logging

from minigpt.cache.policies.local import Local
from minigpt.cache.policy import Full, Policy
from minigpt.config import Config
from minigpt.errors import require

log = logging.getLogger(__name__)


def policies_of_layers(policy: Policy, config: Config) -> list[Policy]:
    policy.check(config)
    compressible = config.compressible_layers
    if not compressible and not policy.is_exact:
        log.warning("No layer of this model grows, so %s has nothing to act on.", policy.label())
    local = {layer.window: Local(layer.window) for layer in config.layers if layer.window}

    policies: list[Policy] = []
    for layer in config.layers:
        chosen = _for_layer(policy, config, layer.index) if layer.index in compressible else Full()
        if layer.reads_from is not None:
            chosen = policies[layer.reads_from]
        elif layer.window and type(chosen) is Full:
            chosen = local[layer.window]
        policies.append(chosen)
    return policies


def context_of(policy: Policy, policies: list[Policy], config: Config) -> int | None:
    """The most tokens that a sequence may have. A window or a state sets no limit of its own."""
    limits = [policies[index].context(config) for index in config.compressible_layers] or [policy.context(config)]
    return min((limit for limit in limits if limit is not None), default=None)


def _for_layer(policy: Policy, config: Config, index: int) -> Policy:
    chosen = policy.for_layer(config.layer(index))
    require(isinstance(chosen, Policy), f"for_layer must give a minigpt.Policy, and gave a {type(chosen).__name__}.")
    if chosen is not policy:
        chosen.check(config)
    return chosen
