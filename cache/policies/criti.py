"""CritiPrefill (Lv et al., 2024): in a long prompt, neighbouring queries need much the same keys.

So the prompt's queries are cut into segments, and its keys into blocks. Each segment reads itself and a budget of
earlier blocks, which it chooses from each channel's minimum and maximum. Every token is still stored, and decoding
is left to the policy that this one wraps. The choice uses all of a segment's queries, so it is not causal inside a
segment: judge the method on the tokens after the prompt.

We follow the authors' code, but limit the budget to the blocks that exist, and rank in log space.

With no options, the settings are the authors' defaults. They keep segments of 512, blocks of 32 and a dense first 4,096
tokens under any budget. If a budget is given, ours follow it, so that the method acts on short prompts. The paper is
"CritiPrefill: A Segment-wise Criticality-based Approach for Prefilling Acceleration in LLMs".
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from minigpt.cache.history import History
from minigpt.cache.interface import Rope
from minigpt.cache.policy import Full, Policy, Reading, best, random_scores, require_no_window
from minigpt.cache.step import Call, Step
from minigpt.config import AUTO, Config, LayerConfig
from minigpt.errors import require, require_choice, require_integer
from minigpt.kernels.inputs import CAUSAL, KV
from minigpt.kernels.reference import upcast
from minigpt.kernels.tables import Segments

OWN_SHARE = 0.75  # of a block's score; the rest comes from the previous layer


@dataclass(frozen=True)
class CritiPrefill(Policy):
    budget: int = AUTO
    """Earlier tokens that each segment attends to. Default: 2,048, and prompts under 4,096 tokens stay dense."""
    segment: int = AUTO
    """How many queries choose together. Default: half the budget, and at most 512."""
    threshold: int = AUTO
    """Segments that start before this position attend to everything. Default: the budget, or 4,096 without one."""
    block: int = AUTO
    """How many keys are chosen together. Default: about a quarter of the budget, and at most 32."""
    layer_skip: int = 1
    """How many of the first layers attend to everything. Default: 1."""
    fusion: bool = True
    """Blend the previous layer's scores into each layer's. Default: on."""
    ablation: Literal["none", "random"] = "none"
    """Pick blocks by chance, for comparison."""
    inner: Policy = field(default_factory=Full)

    needs_prompt = True

    def attend(self, step: Step) -> Tensor:
        if step.call.decoding or step.layer < self.layer_skip:
            return self.inner.attend(step)
        call = step.call
        starts = self._sparse_starts(call)
        kv = step.read()
        kernels = step.rope.kernels
        if not starts:
            return kernels.attend(step.query, kv, step.scale, CAUSAL)

        # The sparse segments' tokens lie from `begin` to `end`. Those before and after attend to everything.
        begin = max(call.start, starts[0])
        end = min(call.stop, starts[-1] + self.segment)
        before, query, after = step.query.split([begin - call.start, end - begin, call.stop - end], dim=2)
        picks = best(self._scores(step, starts, query, begin, kv), self.budget // self.block)
        for start, of_segment in zip(starts, picks[0].unbind(1), strict=True):
            step.notes["criti", start] = of_segment  # (G, blocks read)

        segments = Segments(picks, self.block, self.segment)
        outputs = [kernels.attend_segments(query, kv.slots(0, end), step.scale, segments)]
        if begin > call.start:
            outputs.insert(0, kernels.attend(before, kv.slots(0, begin), step.scale, CAUSAL))
        if end < call.stop:
            outputs.append(kernels.attend(after, kv, step.scale, CAUSAL))
        return torch.cat(outputs, dim=2) if len(outputs) > 1 else outputs[0]

    def _sparse_starts(self, call: Call) -> range:
        """Where this call's sparse segments begin. The prompt's last one is dense: it predicts the answer's start."""
        first_sparse = math.ceil(max(self.threshold, self.budget + 1) / self.segment) * self.segment
        first_of_call = call.start - call.start % self.segment
        return range(max(first_sparse, first_of_call), min(call.stop, call.prompt_length - self.segment), self.segment)

    def _scores(self, step: Step, starts: range, query: Tensor, begin: int, kv: KV) -> Tensor:
        """The log of each earlier block's estimated share of each segment's attention: (B, G, segments, blocks)."""
        batch, kv_heads = kv.key.shape[:2]
        blocks = step.call.stop // self.block
        device = query.device
        if self.ablation == "random":
            scores = torch.full((batch, kv_heads, len(starts), blocks), -torch.inf, device=device)
            for index, start in enumerate(starts):
                earlier = start // self.block
                scores[:, :, index, :earlier] = random_scores(kv_heads, earlier, (step.layer, start), device)
            return scores

        centres = self._centres(query, begin).unflatten(1, (kv_heads, -1))  # (B, G, H/G, segments, D)
        keys = kv.slots(0, blocks * self.block).whole_keys().unflatten(2, (-1, self.block))  # (B, G, blocks, block, D)
        with_maxima = centres.flatten(2, 3) @ upcast(keys.amax(dim=3)).mT  # (B, G, H/G × segments, blocks)
        with_minima = centres.flatten(2, 3) @ upcast(keys.amin(dim=3)).mT
        bounds = with_maxima.clamp_(min=with_minima).unflatten(2, (-1, len(starts))).mean(dim=2)
        block_starts = torch.arange(blocks, device=device) * self.block
        segment_starts = torch.arange(starts.start, starts.stop, starts.step, device=device)
        scores = bounds.masked_fill_(block_starts >= segment_starts[:, None], -torch.inf).log_softmax(dim=3)

        latest = step.call.shared.setdefault(("criti", self.block), {})  # each segment's scores in an earlier layer
        if self.fusion and latest and step.layer >= 2:
            rows = [latest.get(start, own) for start, own in zip(starts, scores.unbind(2), strict=True)]
            previous = torch.stack(rows, dim=2)
            scores = torch.logaddexp(scores + math.log(OWN_SHARE), previous + math.log(1 - OWN_SHARE))
        latest.update(zip(starts, scores.unbind(2), strict=True))
        return scores

    def _centres(self, query: Tensor, begin: int) -> Tensor:
        """One query stands for each segment: the middle of each channel's range. Gives (B, H, segments, D)."""
        missing_before = begin % self.segment
        missing_after = -(begin + query.size(2)) % self.segment
        if missing_before or missing_after:  # repeating a query changes no range
            rows = torch.arange(-missing_before, query.size(2) + missing_after, device=query.device)
            query = query[:, :, rows.clamp(0, query.size(2) - 1)]
        by_segment = query.unflatten(2, (-1, self.segment))
        return (upcast(by_segment.amax(dim=3)) + by_segment.amin(dim=3)) / 2

    def slow_weights(self, history: History) -> Tensor:
        if history.decoding:
            return self.inner.slow_weights(history)
        sees = self.inner.slow_mask(history)
        for start in range(self.segment, history.length, self.segment):
            is_dense = start < self.threshold or start + self.segment >= history.prompt_length
            if not is_dense and history.layer >= self.layer_skip and start + self.segment > history.first:
                self._slow_hide_blocks(history, start, sees)
        return history.softmax(history.queries, sees)

    def _slow_hide_blocks(self, history: History, start: int, sees: Tensor) -> None:
        rows = slice(max(0, start - history.first), start + self.segment - history.first)
        queries = history.queries[:, rows]
        centre = (queries.amax(dim=1) + queries.amin(dim=1)) / 2
        bounds = []
        for keys in history.keys[:, :start].split(self.block, dim=1):
            bounds.append(torch.maximum((centre * keys.amax(1)).sum(1), (centre * keys.amin(1)).sum(1)))

        for group, heads in enumerate(torch.arange(history.heads).chunk(history.kv_heads)):
            share = torch.stack(bounds, dim=1)[heads].mean(dim=0).softmax(dim=0)
            if self.fusion and history.layer >= 2 and (start, group) in history.shared:
                share = 0.75 * share + 0.25 * history.shared[start, group]
            history.shared[start, group] = share
            scores = share.log()
            if self.ablation == "random":
                scores = random_scores(history.kv_heads, len(bounds), (history.layer, start), sees.device)[group]
            picks = history.top(scores, self.budget // self.block, ("criti", start), group)
            for index in set(range(len(bounds))) - set(picks):
                sees[heads, rows, index * self.block : (index + 1) * self.block] = False

    def acts_on(self, prompt_length: int) -> bool:
        """False if every segment of such a prompt attends to everything."""
        return bool(self._sparse_starts(Call(0, prompt_length, prompt_length)))

    def warning_for(self, prompt_length: int) -> str | None:
        if self.acts_on(prompt_length):
            return self.inner.warning_for(prompt_length)
        return f"CritiPrefill leaves a prompt of {prompt_length} tokens dense; give a smaller --prefill-budget."

    def can_rewind(self, undone: Call, state: dict[Any, Any]) -> bool:
        """A shorter prompt would have had another last segment, and so other keys in later layers."""
        cuts_a_sparse_prompt = undone.start < undone.prompt_length and self.acts_on(undone.prompt_length)
        return not cuts_a_sparse_prompt and self.inner.can_rewind(undone, state)

    def prefill_segment(self) -> int:
        return self.segment

    # The rest is left to the policy that it wraps.

    def rotate(self, kv: KV, rope: Rope) -> KV:
        return self.inner.rotate(kv, rope)

    def keep(self, step: Step) -> Tensor | None:
        return self.inner.keep(step)

    def may_evict(self, call: Call) -> bool:
        return self.inner.may_evict(call)

    @property
    def has_unequal_heads(self) -> bool:
        return self.inner.has_unequal_heads

    @property
    def has_unequal_layers(self) -> bool:
        return self.inner.has_unequal_layers

    def rewind(self, undone: Call, state: dict[Any, Any]) -> None:
        self.inner.rewind(undone, state)

    def for_layer(self, layer: LayerConfig) -> Policy:
        return replace(self, inner=self.inner.for_layer(layer))

    def context(self, config: Config) -> int | None:
        return self.inner.context(config)

    def plain_reading(self) -> Reading | None:
        return self.inner.plain_reading()

    def last_weights(self, step: Step) -> Tensor:
        return self.inner.last_weights(step)

    def segment_edges(self, step: Step) -> range | None:
        return self.inner.segment_edges(step)

    def label(self) -> str:
        return f"{self.inner.label()}, CritiPrefill"

    @property
    def has_slow_form(self) -> bool:
        return self.inner.has_slow_form

    def __post_init__(self) -> None:
        for name, low in (("budget", 0), ("segment", 1), ("threshold", 0), ("block", 1), ("layer_skip", 0)):
            require_integer(f"prefill_{name}", getattr(self, name), low)
        require_choice("prefill_ablation", self.ablation, ("none", "random"))

        budget = 2048 if self.budget is None else self.budget
        threshold = 4096 if self.budget is None else budget
        quarter = 2 ** int(math.log2(max(1, budget // 4)))  # of the budget, rounded down to a power of two
        block = self.block or math.gcd(self.segment or 0, min(32, quarter))
        half = min(512, budget // 2 or 32)
        segment = self.segment or max(1, half // block) * block
        for name, default in {"budget": budget, "threshold": threshold, "block": block, "segment": segment}.items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, default)
        require(segment % block == 0, f"prefill_block {block} must divide prefill_segment {segment}; change one.")

    def check(self, config: Config) -> None:
        self.inner.check(config)
        name = type(self.inner).__name__
        require(
            self.inner.prefills_densely,
            f"{name} may have its own way to prefill; use criti with full, snapkv, radar, or a policy that sets "
            "prefills_densely = True.",
        )
        require_no_window(config, "CritiPrefill")
