"""A pool of pages, which many sequences share (PagedAttention; Kwon et al., 2023).

A page has slots for a few tokens of one layer, and each layer has a pool of its own. A page's reference count says
how many sequences' tables hold it. A full page may also have a name, by which another sequence with the same
beginning finds it. A page that is free keeps its name, and its contents, until it is needed for something else.
"""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import Tensor

from minigpt.errors import RunError
from minigpt.kernels.inputs import KV


class PagePool:
    def __init__(self, page_size: int) -> None:
        self.page_size = page_size
        self.limit: int | None = None  # the most pages; without one, the pool grows as it must
        self.buffers = KV(torch.empty(0, 0, 0, 0))  # (B, G, pages × page_size, D): page p begins at slot p × page_size
        self.positions = torch.empty(0, 0, 0, dtype=torch.long)  # (B, sets, pages × page_size)
        self.references: list[int] = []
        self.free: OrderedDict[int, None] = OrderedDict()  # in the order in which they will be reused
        self.page_named: dict[bytes, int] = {}
        self.name_of: dict[int, bytes] = {}

    def allocate(self, like: KV) -> int:
        """A page with one reference. `like` shows the shapes of what it will hold."""
        has_room_to_grow = self.limit is not None and len(self.references) < self.limit
        if not self.free or (has_room_to_grow and next(iter(self.free)) in self.name_of):
            self._grow(like)
        page, _ = self.free.popitem(last=False)
        if page in self.name_of:
            del self.page_named[self.name_of.pop(page)]
        self.references[page] = 1
        return page

    def retain(self, page: int) -> None:
        self.free.pop(page, None)
        self.references[page] += 1

    def release(self, page: int) -> None:
        self.references[page] -= 1
        if self.references[page] == 0:
            self.free[page] = None
            self.free.move_to_end(page, last=page in self.name_of)  # a page with a name may yet be found: reuse it last

    def publish(self, page: int, name: bytes) -> None:
        """Name a page whose every slot has been computed."""
        if name not in self.page_named:
            self.page_named[name] = page
            self.name_of[page] = name

    def copy_page(self, source: int, target: int) -> None:
        for buffer in (*self.buffers.fields, self.positions):
            buffer[:, :, self.slots_of(target)] = buffer[:, :, self.slots_of(source)]

    def slots_of(self, page: int) -> slice:
        return slice(page * self.page_size, (page + 1) * self.page_size)

    def suits(self, kv: KV) -> bool:
        """False for tokens of another batch size than those that it holds."""
        return not self.references or len(kv.key) == len(self.buffers.key)

    @property
    def pages_in_use(self) -> int:
        return len(self.references) - len(self.free)

    @property
    def bytes_per_slot(self) -> int:
        return sum(field[:, :, :1].nbytes for field in self.buffers.fields)

    @torch.inference_mode(False)  # a tensor that is made in that mode could not be written outside it
    def _grow(self, like: KV) -> None:
        old = len(self.references)
        if old == self.limit:
            raise RunError(f"All {old} pages of the pool are in use; give it more.")
        new = min(2 * old + 4, self.limit or 2**40)
        if old == 0:
            sets = min(field.size(1) for field in like.fields)
            self.buffers = like.map(_no_slots)
            self.positions = torch.empty(len(like.key), sets, 0, dtype=torch.long, device=like.key.device)
        more_slots = (new - old) * self.page_size
        self.buffers = self.buffers.map(lambda field: F.pad(field, (0, 0, 0, more_slots)))
        self.positions = F.pad(self.positions, (0, more_slots))
        self.references += [0] * (new - old)
        self.free = OrderedDict.fromkeys([*range(old, new), *self.free])


def _no_slots(field: Tensor) -> Tensor:
    return torch.empty(*field.shape[:2], 0, field.size(3), dtype=field.dtype, device=field.device)
