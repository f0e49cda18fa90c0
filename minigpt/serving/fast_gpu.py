"""`--fast` on a GPU: the model's own blocks, recorded once as a CUDA graph and then replayed for every decoding step.

A graph repeats the same kernels on the same addresses, and runs no Python. So all that changes between steps lives in
*static* tensors, into which each step's plan (cache/plan.py) is copied. The Triton decode kernel reads the tables and
lengths from there, so one graph serves any lengths and any eviction. Evicting stays outside it, at the commit.

A batch is padded to a power of two, and each such size has a graph. A graph is recorded again when a pool moves to
other memory, or when the tables outgrow their width, which is also a power of two. The matrix products are PyTorch's.

Shapes: L layers, N new tokens. Each token is a row of the batch, even if several belong to one sequence.
"""

import logging
from collections.abc import Sequence
from functools import cache as once
from importlib.util import find_spec
from subprocess import CalledProcessError

import numpy as np
import torch
from torch import Tensor, nn

from minigpt import layers, quantised_layers
from minigpt.attention.grouped import GroupedAttention
from minigpt.attention.mla import LatentAttention
from minigpt.attention.rope import rotations_by_layer
from minigpt.cache.cache import Cache
from minigpt.cache.interface import Expand, Rope
from minigpt.cache.passes import Forward, Pass, advance
from minigpt.cache.plan import Plan
from minigpt.cache.pool import Pool
from minigpt.cache.step import Inputs
from minigpt.kernels.inputs import CAUSAL, KV
from minigpt.kernels.tables import Pages, Sinks
from minigpt.model import Block, Model, SandwichBlock

log = logging.getLogger(__name__)

LONGEST_SPAN = 16  # enough for a draft's guesses; each token reads the cache for itself, which a long chunk should not
# These never branch on data. Any other module might, as experts do, and a graph would repeat its first choice.
KNOWN_MODULES = (Model, Block, SandwichBlock, GroupedAttention, LatentAttention)
KNOWN_PACKAGES = (layers.__name__, quantised_layers.__name__, nn.__name__)


def graph_decoding(model: Model, cache: Cache) -> Forward:
    """If the step can't be a graph, this says why and gives the model itself."""
    obstacle = _what_stops_the_kernel(model) or _what_stops_a_graph(model)
    if obstacle:
        log.warning("On a GPU, --fast %s. Running the default path.", obstacle)
        return model
    if any(layer.reading is None for layer in cache.layers.values()):
        log.warning("On a GPU, --fast doesn't cover this cache. Running the default path for it.")
    from triton.errors import TritonError

    decoder = GPUDecoder(model)
    scratch = model.new_cache()
    try:
        for _ in range(2):  # a prompt, and then a step that shows whether this machine can compile the kernel
            advance(model, [(scratch, [0])], decoder)
    except (RuntimeError, CalledProcessError, TritonError) as error:  # Triton needs a C compiler, for one
        reason = str(error).strip().partition("\n")[0]
        log.warning("--fast could not record a CUDA graph (%s). Running the default path.", reason)
        return model
    return decoder


class GPUDecoder:
    """It takes any pass that has a plan, and leaves the others to the model."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.steps: dict[tuple[int, bool], StaticStep] = {}  # by their rows, and by whether they read sinks

    @torch.no_grad()
    def __call__(
        self, ids: Tensor, forward: Pass, last_only: bool = False, only: Sequence[int] | None = None
    ) -> Tensor:
        forward.begin(self.model, ids)
        plan = Plan.of(forward, LONGEST_SPAN)
        if plan is None:
            return self.model(ids, forward, last_only=last_only, only=only)

        step = self._step_for(plan)
        step.load(ids, plan)
        logits = step.replay()[: ids.numel()].view(*ids.shape, -1).clone()  # the next replay overwrites its outputs
        step.finish(plan)
        forward.commit()
        if only is not None:
            logits = logits[:, only]
        return logits[:, -1:] if last_only else logits

    def _step_for(self, plan: Plan) -> "StaticStep":
        self.steps = {key: step for key, step in self.steps.items() if step.has_buffers_of(plan)}
        key = (_power_of_two(len(plan.positions)), bool(plan.sinks.any()))
        if key not in self.steps or self.steps[key].tables.size(3) < plan.tables.shape[3]:
            self.steps[key] = StaticStep(self.model, plan, *key)
        return self.steps[key]


class StaticStep:
    """One graph, and the tensors that it reads and writes."""

    @torch.inference_mode(False)  # a tensor that is made in that mode could not be written outside it
    def __init__(self, model: Model, plan: Plan, rows: int, has_sinks: bool) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.long, device=model.device)

        n_layers, _, sets, pages = plan.tables.shape
        self.model = model
        self.pools = plan.pools
        self.buffers = [pool.buffers for pool in plan.pools]
        self.has_sinks = has_sinks
        self.ids = zeros(rows, 1)
        self.positions = zeros(rows, 1)
        self.tables = zeros(n_layers, rows, sets, _power_of_two(pages))  # with room to grow
        self.lengths = zeros(n_layers, rows, sets)
        self.places = zeros(n_layers, rows, sets, 1)  # where the new tokens go
        self.sinks = zeros(n_layers, rows)
        self.sink_positions = zeros(n_layers, rows)
        self.graph: torch.cuda.CUDAGraph | None = None

    def has_buffers_of(self, plan: Plan) -> bool:
        """False once a pool has moved to other memory."""
        return all(pool.buffers is ours for pool, ours in zip(plan.pools, self.buffers, strict=True))

    def load(self, ids: Tensor, plan: Plan) -> None:
        """Spare rows repeat the last token. They write what it writes to the same place, so they need no mask."""
        tokens = np.arange(len(self.ids)).clip(max=ids.numel() - 1)
        self.ids[: ids.numel()] = ids.reshape(-1, 1)
        self.ids[ids.numel() :] = ids[-1, -1]
        page, offset = np.divmod(plan.lengths[..., None] - 1, plan.page_size)
        places = np.take_along_axis(plan.tables, page, axis=3) * plan.page_size + offset

        self.positions.copy_(torch.from_numpy(plan.positions[tokens, None]))
        for static, planned in (
            (self.tables[..., : plan.tables.shape[3]], plan.tables),
            (self.lengths, plan.lengths),
            (self.places, places),
            (self.sinks, plan.sinks),
            (self.sink_positions, plan.sink_positions),
        ):
            static.copy_(torch.from_numpy(planned.take(tokens, axis=1)))

    def run(self) -> None:
        """What the graph records. It reads only static tensors, and running it twice does no harm."""
        model = self.model
        self.layers = [
            StaticLayer(pool, self._pages(index), self.places[index]) for index, pool in enumerate(self.pools)
        ]
        if self.has_sinks:  # one RoPE for all layers, whose positions stand side by side as if they were tokens
            ropes = rotations_by_layer(model.config, self.sink_positions.T, model.dtype, model.kernels)
            for index, layer in enumerate(self.layers):
                layer.sinks = (ropes[index].part(slice(None), slice(index, index + 1)), self.sinks[index])
        x = model.embed(self.ids, self.positions)  # (rows, 1, C)
        self.logits = model.head(model.run_blocks(x, self.positions, self.layers))

    def replay(self) -> Tensor:
        with torch.cuda.device(self.ids.get_device()):  # Triton launches on the current GPU
            if self.graph is None:
                self.graph = self._record()
            self.graph.replay()
        return self.logits

    def finish(self, plan: Plan) -> None:
        """Hand the plan copies of the queries, keys and values, since a policy may keep them for later steps."""

        def stacked(*of_layers: Tensor) -> Tensor:
            return torch.stack(of_layers)[:, : len(plan.positions), :, 0].transpose(1, 2)  # (L, heads, N, D)

        queries, kvs, ropes, scales, _ = zip(*(layer.inputs for layer in self.layers), strict=True)
        plan.finish(stacked(*queries), kvs[0].map(stacked, *kvs[1:]), ropes, scales[0])

    def _record(self) -> torch.cuda.CUDAGraph:
        stream = _stream_for_recording(self.ids.get_device())
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.run()  # compiles the kernels, which can't happen while recording
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            self.run()
        return graph

    def _pages(self, index: int) -> Pages:
        """The true lengths are known only to the GPU, so `longest` and `shortest` are bounds."""
        page_size = self.pools[index].page_size
        return Pages(self.tables[index], self.lengths[index], page_size, self.tables.size(3) * page_size, shortest=1)


class StaticLayer:
    """What one layer's attention is given as its cache."""

    decoding = True

    def __init__(self, pool: Pool, pages: Pages, places: Tensor) -> None:
        self.pool = pool
        self.pages = pages
        self.places = places
        self.sinks: tuple[Rope, Tensor] | None = None  # the RoPE of their query, and how many each row has

    def attend(self, query: Tensor, new: KV | None, rope: Rope, scale: float, expand: Expand | None = None) -> Tensor:
        from minigpt.kernels.triton.decode import decode  # imported only now, because Triton is optional

        assert new is not None
        self.inputs = Inputs(query, new, rope, scale, expand)  # for the policy, at the commit
        self.pool.write(self.places, rope.keys(new), rope.positions[:, None])
        sinks = None
        if self.sinks:
            sink_rope, counts = self.sinks
            sinks = Sinks(sink_rope.queries(query), counts)
        return decode(rope.queries(query), self.pool.buffers.kv, scale, CAUSAL, self.pages, sinks)[0]


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


@once
def _stream_for_recording(gpu: int) -> torch.cuda.Stream:
    """PyTorch's own stays on one GPU, and would record nothing on another (pytorch/pytorch#87894).

    One stream serves all graphs, because cuBLAS keeps a workspace for each stream that it has run on.
    """
    return torch.cuda.Stream(gpu)


def _what_stops_the_kernel(model: Model) -> str | None:
    if model.device.type == "mps" or not find_spec("triton"):
        return "needs an NVIDIA GPU and Triton, which the `kernels` extra installs on Linux"
    from minigpt.kernels.triton.tiles import WIDEST_HEAD, WIDEST_LATENT

    config = model.config
    if model.dtype == torch.float64:
        return "has no kernel for float64"
    if config.attention == "mla" and config.mla_decode == "expanded":
        return "has no kernel for expanded MLA"
    if max(config.head_dim, config.value_dim) > WIDEST_HEAD or (config.kv_latent_dim or 0) > WIDEST_LATENT:
        return "has no kernel for such wide heads"
    return None


def _what_stops_a_graph(model: Model) -> str | None:
    if model.config.share_kv:
        return "doesn't cover layers that share keys and values"
    for module in model.modules():
        kind = type(module)
        if kind not in KNOWN_MODULES and not kind.__module__.startswith(KNOWN_PACKAGES):
            return f"can't record {kind.__name__} in a CUDA graph"
        if module._forward_hooks or module._forward_pre_hooks:
            return "can't record a module's hooks in a CUDA graph"
    return None
