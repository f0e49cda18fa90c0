"""Numba's threads, and the message that a kernel is being compiled."""

import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numba
import torch
from numba.core import event

log = logging.getLogger(__name__)

_one_caller = threading.RLock()  # Numba's own thread pool aborts the process if two threads enter it at once


@contextmanager
def threads() -> Iterator[int]:
    """Run kernels inside this. It gives the number of threads, which follows `torch.get_num_threads()`."""
    with _one_caller:
        count = min(torch.get_num_threads(), _start_pool())
        numba.set_num_threads(count)
        yield count


@cache
def _start_pool() -> int:
    if sys.platform != "linux" and "NUMBA_THREADING_LAYER" not in os.environ:
        # Elsewhere, Numba's OpenMP would be a second runtime beside PyTorch's, which is a known cause of crashes.
        numba.config.THREADING_LAYER = "workqueue"
    of_torch = torch.get_num_threads()
    numba.get_num_threads()  # this starts the pool, which resets the OpenMP count that PyTorch shares
    torch.set_num_threads(of_torch)
    event.register("numba:compile", _CompileNotice())
    return numba.config.NUMBA_NUM_THREADS


class _CompileNotice(event.Listener):  # type: ignore[misc]
    has_spoken = False

    def on_start(self, compilation: Any) -> None:
        is_ours = compilation.data["dispatcher"].py_func.__module__.startswith(__package__)
        if is_ours and not self.has_spoken:
            self.has_spoken = True
            log.info("Compiling the CPU kernels. This takes some seconds, and later runs reuse the result.")

    def on_end(self, compilation: Any) -> None:
        """There is nothing more to say."""
