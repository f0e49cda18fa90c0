"""Quest (Tang et al., 2024): keep every token, but read only the pages that could hold a large logit.

A page is a run of tokens, and its summary is each channel's minimum and maximum over its keys. No key in the page
can give a larger q·k than Σ max(q × minimum, q × maximum), so each query head reads the pages with the highest such
bounds. The latest page, which holds the query's own token, is always read. As in the authors' code, the prompt and
the first layers are read in full. The authors feed a question token by token, so here each query of a later chunk
picks its own pages, as if it had come alone.

The latest page counts towards the budget, while the authors read at least three pages under any budget. Below a budget
of 64 our pages shrink to a quarter of it, which loses much less than pages of 16 do. A model with under eight layers
has fewer than their two dense ones. In Python, `dense_chunks=True` reads a later chunk in full. The paper is "Quest:
Query-Aware Sparsity for Efficient Long-Context LLM Inference".
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from minigpt.cache.history import History
from minigpt.cache.policy import Policy, require_no_window, require_unexpanded
from minigpt.cache.step import Call, Step
from minigpt.cache.store import Store
from minigpt.config import AUTO, Config
from minigpt.errors import require, require_integer
from minigpt.kernels.inputs import CAUSAL
from minigpt.kernels.reference import fold_heads, upcast


@dataclass(frozen=True)
class Quest(Policy):
    budget: int = 256  # tokens that a query head reads in a step
    page_size: int = AUTO
    """How many tokens share a summary. Default: 16, or a quarter of the budget if that is less. With --store paged,
    this also sets the size of the store's pages, under any method."""
    dense_layers: int | None = None
    """How many of the first layers read everything. Default: 2, or a quarter of the layers if that is less."""
    dense_chunks: bool = False  # read a later chunk in full, like the prompt, as caches saved in format 2 did

    needs_prompt = True
    prefills_densely = True

    def attend(self, step: Step) -> Tensor:
        tokens = step.query.size(2)
        if not step.call.decoding or self.is_dense(step.layer, step.config):
            return step.attend()
        if self.dense_chunks and tokens > 1:
            step.state.setdefault("chunk_starts", []).append(step.call.start)
            return step.attend()
        if step.store.length <= self.budget:
            return step.attend()
        require(
            step.expand is None,
            "Quest reads keys as they are stored; decode on MLA's absorbed form, or use another method.",
        )

        outputs = []
        for length, query in enumerate(step.query.split(1, dim=2), start=step.store.length - tokens + 1):
            kv = step.read(self._slots_to_read(step, query, length))
            outputs.append(step.rope.kernels.attend(query, kv, step.scale, CAUSAL))
        return torch.cat(outputs, dim=2)

    def _slots_to_read(self, step: Step, query: Tensor, length: int) -> Tensor | slice:
        """For one query, whose own token is the last of `length`: (B, H, slots), or a slice if all of them fit."""
        if length <= self.budget:
            return slice(length)
        pages = (length - 1) // self.page_size  # before the latest one
        latest_page = torch.arange(pages * self.page_size, length, device=query.device)
        count = (self.budget - len(latest_page)) // self.page_size
        picks = self.bounds(step, query, pages).topk(count, sorted=False).indices  # (B, H, count)
        step.notes["quest", length] = picks[0]

        slots_of_pages = torch.arange(pages * self.page_size, device=picks.device).view(pages, self.page_size)
        picked = F.embedding(picks, slots_of_pages).flatten(2)
        return torch.cat([picked, latest_page.expand(*picks.shape[:2], -1)], dim=2)

    def bounds(self, step: Step, query: Tensor, pages: int) -> Tensor:
        """(B, H, pages). The query's negative channels meet the minima, and its positive ones the maxima."""
        query = upcast(query)
        by_sign = torch.cat([query.clamp(max=0), query.clamp(min=0)], dim=3)  # (B, H, 1, 2 × D)
        extremes = upcast(self.extremes(step.store.own, step.state, pages))
        return (extremes @ fold_heads(by_sign, extremes.size(1)).mT).mT.flatten(1, 2)

    def extremes(self, store: Store, state: dict[Any, Any], pages: int) -> Tensor:
        """Each page's minima and then its maxima: (B, G, pages, 2 × D). A page is summarised once."""
        parts = [state["extremes"]] if "extremes" in state else []
        done = parts[0].size(2) if parts else 0
        if done < pages:
            keys = store.read(slice(done * self.page_size, pages * self.page_size)).whole_keys()
            keys = keys.unflatten(2, (-1, self.page_size))
            parts.append(torch.cat([keys.amin(dim=3), keys.amax(dim=3)], dim=3))
            state["extremes"] = torch.cat(parts, dim=2)
        return state["extremes"]

    def is_dense(self, layer: int, config: Config) -> bool:
        return layer < (min(2, config.n_layers // 4) if self.dense_layers is None else self.dense_layers)

    def slow_mask(self, history: History) -> Tensor:
        sees = history.causal_mask()
        is_dense_chunk = self.dense_chunks and history.queries.size(1) > 1
        if history.decoding and not is_dense_chunk and not self.is_dense(history.layer, history.config):
            for position in range(max(history.first, self.budget), history.length):
                self._slow_hide_pages(history, position, sees)
        return sees

    def _slow_hide_pages(self, history: History, position: int, sees: Tensor) -> None:
        row = position - history.first
        *pages, latest = history.keys[:, : position + 1].split(self.page_size, dim=1)
        known = history.state.setdefault("pages", [])  # a page is summarised once, from its keys as they were then
        known += pages[len(known) :]
        query = history.queries[:, row]
        bounds = [torch.maximum(query * page.amin(dim=1), query * page.amax(dim=1)).sum(dim=1) for page in known]
        count = (self.budget - latest.size(1)) // self.page_size
        for head, of_head in enumerate(torch.stack(bounds, dim=1)):
            picked = history.top(of_head, count, ("quest", position + 1), head)
            for page in set(range(len(pages))) - set(picked):
                sees[head, row, page * self.page_size : (page + 1) * self.page_size] = False

    def segment_edges(self, step: Step) -> range | None:
        length = step.store.length
        return range(0, length, self.page_size) if ("quest", length) in step.notes else None

    def can_rewind(self, undone: Call, state: dict[Any, Any]) -> bool:
        """A dense chunk's first token was read in full. Had it come alone, it would have read only some pages."""
        return undone.start - 1 not in state.get("chunk_starts", [])

    def rewind(self, undone: Call, state: dict[Any, Any]) -> None:
        state["chunk_starts"] = [start for start in state.get("chunk_starts", []) if start < undone.start]
        extremes = state.pop("extremes", None)
        if extremes is not None and undone.start > max(self.budget, undone.prompt_length):
            state["extremes"] = extremes[:, :, : (undone.start - 1) // self.page_size].clone()

    def warning_for(self, prompt_length: int) -> str | None:
        if prompt_length >= self.budget:
            return None
        return (
            f"The prompt's {prompt_length} tokens fit the budget of {self.budget}, so nothing was dropped. Quest skips "
            "pages once the text outgrows the budget."
        )

    def __post_init__(self) -> None:
        require_integer("budget", self.budget, low=2)
        require_integer("page_size", self.page_size)
        require_integer("dense_layers", self.dense_layers, low=0)
        if self.page_size is None:  # the paper's 16 would leave a small budget only a page or two to choose
            object.__setattr__(self, "page_size", max(1, min(16, self.budget // 4)))
        require(
            self.budget >= 2 * self.page_size,
            f"budget {self.budget} leaves no page of {self.page_size} tokens beside the latest one; raise it.",
        )

    def check(self, config: Config) -> None:
        super().check(config)
        require_no_window(config, "Quest")
        require_unexpanded(config, "Quest")
