"""Numbers that a policy attaches to slots. An eviction may reorder the slots, and each number follows its token."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

SLOT_STATE = "slot state"  # where a layer's policy state holds them: {name: (B, G, S)}


def fitted(values: Tensor, slots: int) -> Tensor:
    """The same (B, G, S) numbers, with a 0 for each new slot."""
    return values if values.size(2) == slots else F.pad(values, (0, slots - values.size(2)))


def follow_tokens(state: dict[Any, Any], before: Tensor, after: Tensor) -> None:
    """Move the numbers from slots with the (B, sets, S) positions `before` to slots with the positions `after`."""
    in_order, slot_of_rank = before.contiguous().sort(dim=2)
    old_slots = slot_of_rank.gather(2, torch.searchsorted(in_order, after.contiguous()))
    for name, values in state[SLOT_STATE].items():
        moved = fitted(values, before.size(2)).gather(2, old_slots.expand(*values.shape[:2], -1))
        state[SLOT_STATE][name] = moved.masked_fill(after < 0, 0)
