"""Watching a cache. It joins a layer as a policy around the layer's own, so an unwatched cache never runs this."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from minigpt.cache.policy import Policy, Wrapper
from minigpt.cache.step import Step
from minigpt.errors import require

# Each layer calls an observer after attention and before eviction, with the slots that will survive (None for all).
Observer = Callable[[Step, Tensor | None], None]


@dataclass
class Observed(Wrapper):
    inner: Policy
    observers: list[Observer]

    def attend(self, step: Step) -> Tensor:
        out = self.inner.attend(step)
        require(isinstance(out, Tensor), "A policy's attend must return the attention output, as a tensor.")
        step.notes["output"] = out
        last_read = step.store.last_read
        if step.read_mask is None and isinstance(last_read, Tensor):
            step.read_mask = last_read
        elif step.read_mask is None and 0 < last_read < step.store.length:  # a window read only the latest slots
            is_latest = torch.arange(step.store.length, device=out.device) >= step.store.length - last_read
            step.read_mask = is_latest.expand(len(out), 1, -1)
        return out

    def keep(self, step: Step) -> Tensor | None:
        survivors = self.inner.keep(step)
        for observe in [] if step.decides_later else self.observers:
            observe(step, survivors)
        return survivors


def unobserved(policy: Policy) -> Policy:
    return policy.inner if isinstance(policy, Observed) else policy


def by_position(by_slot: Tensor, step: Step) -> Tensor:
    """Slots are in no order, so move each value to its token's position: (heads or 1, S) -> (H, positions).

    This is for the first sequence of the step. A token that is no longer stored gets 0, or False.
    """
    heads = step.query.size(1)
    length = int(step.rope.positions[0, -1]) + 1
    positions = step.positions[0].cpu()
    places = positions.where(positions >= 0, length)  # empty slots go to a spare column
    places = places.repeat_interleave(heads // len(places), dim=0)
    by_slot = by_slot.cpu().repeat_interleave(heads // len(by_slot), dim=0)
    return by_slot.new_zeros(heads, length + 1).scatter_(1, places, by_slot)[:, :length]


def kept_mask(step: Step, survivors: Tensor | None) -> Tensor:
    """Which slots of the step's first sequence survive it: (sets, S)."""
    in_use = step.positions[0] >= 0
    if survivors is None:
        return in_use
    sets, slots = in_use.shape
    places = survivors[0].expand(sets, -1) % (slots + 1)  # the -1 that pads a shorter head goes to a spare column
    return in_use.new_zeros(sets, slots + 1).scatter_(1, places, True)[:, :slots]
