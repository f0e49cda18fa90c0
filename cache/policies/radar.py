"""Radar (Hao et al., 2025): keep every token, but read only the segments that are likely to matter.

The first tokens (the sinks) and the latest ones are always read. Those between them, the archive, are cut into
segments of equal size, and each query head reads only its best segments, and the remainder after the last.

Random features φ give φ(q)·φ(k) ≈ exp(q·k × scale). So the sum of φ(k) over a segment is a summary of it: one
product with φ(q) estimates the segment's whole share of the softmax. Radar saves reads, and its summaries cost
memory. We follow the authors' code, but scale each summary, so that small shares don't round to zero; they add
1e-18 to each feature instead.

Our defaults are those of the authors' LongBench script: 1 sink, 32 recent tokens and an aspect ratio of 4, where their
library has 1,024 recent tokens and a ratio of 2. `budget` counts every token that is read, so a small one shrinks the
recent tokens and the segments; `target_tokens` and `top_blocks` count as theirs do. We read a later chunk of several
tokens in full, where their code shows it only the sinks and the recent tokens. The paper is "Radar: Fast Long-Context
Decoding for Any Transformer".
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import torch
from torch import Tensor

from minigpt.cache.history import History
from minigpt.cache.policy import Policy, best, random_scores, require_no_window, require_unexpanded
from minigpt.cache.step import Call, Step
from minigpt.config import AUTO, Config
from minigpt.errors import require, require_choice, require_integer, require_number, require_seed
from minigpt.kernels import reference
from minigpt.kernels.inputs import KV
from minigpt.kernels.tables import Ranges

SEGMENTS_AT_ONCE = 8  # a key has thousands of features, so summaries are made a few at a time
HEADROOM = 35  # e to twice this, times the number of features, still fits in float32


@dataclass(frozen=True)
class Radar(Policy):
    budget: int | None = None  # all the tokens read in a step; or give one of the next two instead
    target_tokens: int | None = None
    """How many tokens are read from the segments, in place of a budget."""
    top_blocks: int | None = None
    """How many segments are read (the paper's top-k), in place of a budget."""
    residual_length: int = AUTO
    """How many recent tokens are always read. Default: 32, or a quarter of the budget if that is less."""
    sinks: int = 1
    """How many of the first tokens are always read. Default: 1."""
    aspect_ratio: float = 4.0
    """n tokens are cut into segments of sqrt(n) / aspect_ratio tokens. Default: 4."""
    projection_dim: int | None = None
    """How many random directions make the features. Default: 16 times the width of a key."""
    ablation: Literal["none", "exact", "bottom", "last", "random"] = "none"
    """Pick segments another way, for comparison: by their true attention, the worst estimates, recency or chance."""
    seed: int = 0

    needs_prompt = True
    prefills_densely = True

    def attend(self, step: Step) -> Tensor:
        if not step.call.decoding:
            return step.attend()
        if step.query.size(2) > 1:  # a chunk after the prompt is read in full, as the prompt was
            step.state.setdefault("chunk_starts", []).append(step.call.start)
            return step.attend()
        size = self._segment_size(step)
        if size is None:
            return step.attend()
        require(
            step.expand is None,
            "Radar reads keys as they are stored; decode on MLA's absorbed form, or use another method.",
        )

        segments, remainder = divmod(self._archived(step.store.length), size)
        count = self.top_blocks or (self._target - (remainder if self.budget else 0)) // size
        picks = best(self._scores(step, segments, size), max(1, count))  # (B, H, count)
        step.notes["radar"] = picks[0]

        starts = self.sinks + picks * size
        archive_end = self.sinks + segments * size
        return step.attend_ranges(Ranges.of(starts, size, first=self.sinks, last=(archive_end, step.store.length)))

    def _scores(self, step: Step, segments: int, size: int) -> Tensor:
        """The log of each segment's estimated share of the softmax: (B, H, segments)."""
        if self.ablation in ("exact", "last", "random"):
            return self._ablation_scores(step, segments, size)
        sums, sums_offset = self._summaries(step, segments, size)  # (B, G, segments, features) and (B, G, segments, 1)
        features, _ = in_range(self._log_features(step.query, step.scale))  # (B, H, 1, features)
        by_kv_head = zip(sums.flatten(0, 1), reference.fold_heads(features, sums.size(1)).flatten(0, 1), strict=True)
        # φ(q)·Σφ(k). On a CPU, one product for each KV head is nearly twice as fast as a batched one.
        estimates = torch.stack([of_keys @ of_queries.T for of_keys, of_queries in by_kv_head])
        estimates = estimates.unflatten(0, sums.shape[:2])  # (B, G, segments, H/G)
        scores = (estimates.log() + sums_offset).mT.flatten(1, 2)
        return -scores if self.ablation == "bottom" else scores

    def _summaries(self, step: Step, segments: int, size: int) -> tuple[Tensor, Tensor]:
        """Σ φ(k) for each segment, as `in_range` gives it. A segment is summarised once, when it is complete."""
        parts = [step.state["summaries"]] if "summaries" in step.state else []
        done = parts[0][0].size(2) if parts else 0
        if done < segments:
            keys = self._read_segments(step, done, segments, size).whole_keys()
            keys = keys.unflatten(2, (-1, size))  # (B, G, new segments, size, D)
            for some_keys in keys.split(SEGMENTS_AT_ONCE, dim=2):
                parts.append(in_range(self._log_features(some_keys, step.scale).logsumexp(dim=3)))
            step.state["summaries"] = tuple(torch.cat(each, dim=2) for each in zip(*parts, strict=True))
        return step.state["summaries"]

    def _log_features(self, x: Tensor, scale: float) -> Tensor:
        """log φ(x), up to a constant: (..., D) -> (..., 2 × projection_dim)."""
        x = reference.upcast(x) * scale**0.5
        width = x.size(-1)
        projected = x @ directions(width, self.projection_dim or 16 * width, self.seed, x.dtype, x.device)
        return torch.cat([projected, -projected], dim=-1) - x.square().sum(dim=-1, keepdim=True) / 2

    def _segment_size(self, step: Step) -> int | None:
        """None while the whole archive may be read. It is cut anew each time that it has about doubled."""
        archived = self._archived(step.store.length)
        cuts = step.state.get("cuts", [])  # (the sequence's length, the size from then on)
        size = cuts[-1][1] if cuts else None
        if size is not None and archived // size < 2 * self.aspect_ratio**2 * size:
            return size
        worth_cutting_from = self._target or ((self.top_blocks or 0) / self.aspect_ratio) ** 2
        if archived < max(1, worth_cutting_from):
            return None

        largest = self._target // 2 if self.budget else archived  # a segment and the remainder must fit the budget
        new_size = max(1, min(int(math.sqrt(archived) / self.aspect_ratio), largest))
        if new_size != size:
            step.state["cuts"] = [*cuts, (step.call.stop, new_size)]
            step.state.pop("summaries", None)
        return new_size

    def _read_segments(self, step: Step, first: int, stop: int, size: int) -> KV:
        slots = self.sinks + torch.arange(first * size, stop * size, device=step.query.device)
        return step.read(slots.expand(len(step.query), 1, -1))

    def _ablation_scores(self, step: Step, segments: int, size: int) -> Tensor:
        batch, heads = step.query.shape[:2]
        device = step.query.device
        if self.ablation == "last":
            return torch.arange(segments, device=device).expand(batch, heads, -1)
        if self.ablation == "random":
            seeds = (self.seed, step.layer, step.store.length)
            return random_scores(heads, segments, seeds, device).expand(batch, -1, -1)
        logits = reference.logits(step.query, self._read_segments(step, 0, segments, size), step.scale)
        return logits[:, :, 0].unflatten(2, (segments, size)).logsumexp(dim=3)

    def _archived(self, length: int) -> int:
        """The tokens between the sinks and the recent ones."""
        return length - self._always_read

    @property
    def _always_read(self) -> int:
        return self.sinks + self.residual_length + 1  # and the query's own token

    @property
    def _target(self) -> int:
        """How many tokens of the archive may be read; 0 if `top_blocks` sets the amount."""
        return self.budget - self._always_read if self.budget else self.target_tokens or 0

    def slow_mask(self, history: History) -> Tensor:
        sees = history.causal_mask()
        if history.decoding and history.queries.size(1) == 1:
            _slow_hide_unpicked_segments(self, history, sees)
        return sees

    def segment_edges(self, step: Step) -> range | None:
        if "radar" not in step.notes:  # this step read everything
            return None
        size = step.state["cuts"][-1][1]
        return range(self.sinks, self.sinks + self._archived(step.store.length) + 1, size)

    def can_rewind(self, undone: Call, state: dict[Any, Any]) -> bool:
        """A chunk's first token was read in full. Had it come alone, it would have read only some segments."""
        return undone.start - 1 not in state.get("chunk_starts", [])

    def rewind(self, undone: Call, state: dict[Any, Any]) -> None:
        cuts = state.get("cuts", [])
        state["cuts"] = [(length, size) for length, size in cuts if length <= undone.start]
        state["chunk_starts"] = [start for start in state.get("chunk_starts", []) if start < undone.start]
        summaries = state.pop("summaries", None)
        if summaries is not None and state["cuts"] == cuts:  # otherwise the next step summarises anew
            segments = self._archived(undone.start) // cuts[-1][1]
            state["summaries"] = tuple(each[:, :, :segments].clone() for each in summaries)

    def __post_init__(self) -> None:
        amounts = {"budget": self.budget, "target_tokens": self.target_tokens, "top_blocks": self.top_blocks}
        given = [name for name, amount in amounts.items() if amount is not None]
        require(len(given) == 1, f"Give Radar exactly one of {', '.join(amounts)}.")
        require_integer(given[0], amounts[given[0]])
        require_integer("residual_length", self.residual_length, low=0)
        require_integer("sinks", self.sinks, low=0)
        require_integer("projection_dim", self.projection_dim, high=1 << 16)
        require_number("aspect_ratio", self.aspect_ratio, low=1e-3, high=1e6)
        require_choice("ablation", self.ablation, ("none", "exact", "bottom", "last", "random"))
        require_seed(self.seed)
        if self.residual_length is None:
            object.__setattr__(self, "residual_length", min(32, self.budget // 4) if self.budget else 32)
        require(
            self.budget is None or self.budget > self._always_read + 1,
            f"budget {self.budget} leaves no room beside the {self._always_read} sinks and recent tokens; raise it.",
        )

    def check(self, config: Config) -> None:
        super().check(config)
        require_no_window(config, "Radar")
        require_unexpanded(config, "Radar")


def in_range(log_features: Tensor) -> tuple[Tensor, Tensor]:
    """Features as a product can take them: each row divided by e to an offset that suits it, and that offset."""
    offset = log_features.amax(dim=-1, keepdim=True) - HEADROOM
    return (log_features - offset).exp(), offset


@lru_cache(maxsize=8)
def directions(width: int, count: int, seed: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The random directions, which all layers and heads share: (width, count)."""
    return torch.randn(width, count, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def _slow_hide_unpicked_segments(radar: Radar, history: History, sees: Tensor) -> None:
    archived = history.length - 1 - radar.sinks - radar.residual_length
    target = radar.budget - 1 - radar.sinks - radar.residual_length if radar.budget else radar.target_tokens or 0
    size = history.state.get("size")
    if size is None or archived // size >= 2 * radar.aspect_ratio**2 * size:
        if archived < 1 or archived < (target or ((radar.top_blocks or 0) / radar.aspect_ratio) ** 2):
            return
        largest = target // 2 if radar.budget else archived
        size = max(1, min(math.floor(math.sqrt(archived) / radar.aspect_ratio), largest))
        history.state["size"] = size

    starts = [radar.sinks + size * index for index in range(archived // size)]
    count = radar.top_blocks or (target - (archived % size if radar.budget else 0)) // size
    scores = _slow_scores(radar, history, starts, size)
    for head in range(history.heads):
        picked = history.top(scores[head], max(1, count), "radar", head)
        for index in set(range(len(starts))) - set(picked):
            sees[head, :, starts[index] : starts[index] + size] = False


def _slow_scores(radar: Radar, history: History, starts: list[int], size: int) -> Tensor:
    """(H, segments)."""
    cpu = torch.device("cpu")
    if radar.ablation == "random":
        return random_scores(history.heads, len(starts), (radar.seed, history.layer, history.length), cpu)
    if radar.ablation == "last":
        return torch.arange(len(starts)).expand(history.heads, -1)
    if radar.ablation == "exact":
        logits = (history.queries @ history.keys.mT)[:, 0] * history.scale
        return torch.stack([logits[:, start : start + size].logsumexp(dim=1) for start in starts], dim=1)

    width = history.keys.size(2)
    omega = directions(width, radar.projection_dim or 16 * width, radar.seed, torch.float64, cpu)

    def phi(x: Tensor) -> Tensor:
        x = x * history.scale**0.5
        return (torch.cat([x @ omega, -x @ omega], dim=-1) - (x * x).sum(dim=-1, keepdim=True) / 2).exp()

    known = history.state.get("sums", {})  # a segment is summed once, from the keys as they were stored then
    sums = {}
    for start in starts:
        is_known = (start, size) in known
        sums[start, size] = known[start, size] if is_known else phi(history.keys[:, start : start + size]).sum(dim=1)
    history.state["sums"] = sums
    query = phi(history.queries[:, 0])
    scores = torch.stack([(query * total).sum(dim=1).log() for total in sums.values()], dim=1)
    return -scores if radar.ablation == "bottom" else scores
