"""`minigpt.inspect`: traces as one self-contained page, for a browser or a notebook.

A step produces one token, and step 1 is the prefill. Each shows which tokens the newest token read, and which the cache
kept afterwards, so a token can be read and evicted in the same step. Two runs are shown at the same positions, even
where their texts have gone different ways.

The map has a square for every head of every layer that attends. Query heads that share a KV head keep the same tokens,
but attend to them differently. A layer that reads another's keys keeps nothing, and shows what that other layer kept.
In the text, evicted tokens are struck out, those that only some heads evicted have a dotted line, and those that were
read are underlined. A character of several tokens is drawn whole. A click on the timeline goes to that step and token.
The likeliest next tokens are listed beside their probabilities under a full cache that was given the same tokens. The
size chart shows a policy's own tensors and DeltaNet's states apart from the keys and values.

In the address, `layer` is the model's own number, and `token` counts positions from 0; a landmark has none. Inside a
notebook the page has no address, so save it to link to it.

A long run leaves out its faintest weights first, and then some of its steps. What was kept and read in the remaining
steps is exact, and so is the step of every eviction. The text and the evictions are never cut.
"""

import html
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from minigpt.cache.cache import Cache
from minigpt.config import LayerConfig
from minigpt.data.tokenizer import Tokenizer
from minigpt.errors import require
from minigpt.lab.inspector.packing import LEVELS_PER_OCTAVE, Reads, pack_numbers, pack_reads
from minigpt.lab.inspector.strip import LEGEND
from minigpt.lab.inspector.trace import Trace
from minigpt.model import Model
from minigpt.report.terminal import finite, printable
from minigpt.report.tokens import other_layers
from minigpt.serving.generation import generate
from minigpt.system.files import write_text

WEB = Path(__file__).parent / "web"
SCRIPTS = "data history address characters map text scrolling find timeline figures page"  # in this order
READS_BYTES = 8_000_000  # what a page may spend on the heads' reads and weights
FLOORS = range(47, 176, LEVELS_PER_OCTAVE)  # the levels of the faintest weight that is shown: 0.012% to 3.1%


class Inspector:
    """A notebook shows it inline. Its text form is each cache's last step, as a strip."""

    def __init__(self, traces: Sequence[Trace]) -> None:
        self._traces = traces

    def save(self, path: str | Path) -> None:
        path = Path(path).expanduser()
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, self.html())

    def html(self) -> str:
        model = self._traces[0].model
        stride, floor, reads = self._fit_reads()
        runs = [
            {
                "name": trace.name,
                "stop": trace.stop,
                "cells": trace.cells(),
                "denseLayers": trace.dense_layers(),
                "steps": finite([{"number": step.number, **step.figures} for step in trace.every(stride)]),
                "packed": packed | {"evictedAt": pack_numbers(trace.evicted_at)},
            }
            for trace, packed in zip(self._traces, reads, strict=True)
        ]
        config = model.config
        shown = self._traces[0].recorder.shown
        data = {"layers": len(shown), "heads": config.n_heads, "runs": runs}
        data |= {"layerNumbers": [layer.index for layer in shown], "layerNames": list(map(_name_of, shown))}
        data |= {"readsFrom": [layer.reads_from for layer in shown]}
        acted_on = [row for row, layer in enumerate(shown) if layer.index in config.compressible_layers] or [0]
        data |= {"firstLayer": acted_on[len(acted_on) // 2]}  # the page opens where the methods can differ
        data |= {"stride": stride, "floor": floor, "levels": LEVELS_PER_OCTAVE}
        template = jinja2.Template(_web_file("page.html"), autoescape=True)
        script = "\n".join(_web_file(f"{name}.js") for name in SCRIPTS.split())
        name = printable(model.name or "An unnamed model")
        notes = other_layers(config, model.dtype.itemsize)
        style = _web_file("page.css")
        return template.render(name=name, config=config, notes=notes, data=data, style=style, script=script)

    def _fit_reads(self) -> tuple[int, int, list[dict[str, str]]]:
        """Fit the reads into their budget: first leave out faint weights, and then every second step."""
        stride = max(trace.stride for trace in self._traces)
        while True:
            runs = [[step.reads for step in trace.every(stride)] for trace in self._traces]
            is_thinnest = all(len(steps) <= 2 for steps in runs)
            for floor in FLOORS:
                is_last_resort = is_thinnest and floor == FLOORS[-1]
                if is_last_resort or sum(_estimated_bytes(steps, floor) for steps in runs) <= READS_BYTES:
                    packed = [pack_reads(steps, floor) for steps in runs]
                    if is_last_resort or sum(map(_bytes, packed)) <= READS_BYTES:
                        return stride, floor, packed
            stride *= 2

    def _repr_html_(self) -> str:
        return (
            f'<iframe title="Cache inspector" sandbox="allow-scripts" srcdoc="{html.escape(self.html())}" '
            'style="width: 100%; height: 760px; border: 0"></iframe>'
        )

    def __repr__(self) -> str:
        return "\n".join([*(f"{trace.last_strip} {trace.name}" for trace in self._traces), LEGEND])


def inspect(
    model: Model, tokenizer: Tokenizer, prompt: str | Sequence[int], *caches: Cache, **sampling: Any
) -> Inspector:
    """Generate once on each empty cache, or on the full one, and show the runs side by side.

    The keywords are those of `generate`. By default it generates 32 tokens greedily.
    """
    require(not sampling.get("fast"), "The inspector can't see inside a compiled step; leave out fast.")
    ids = tokenizer.encode(prompt) if isinstance(prompt, str) else prompt
    sampling = {"max_new_tokens": 32, "temperature": 0} | sampling
    return Inspector([trace_of(model, tokenizer, ids, cache, **sampling) for cache in caches or [model.new_cache()]])


def trace_of(model: Model, tokenizer: Tokenizer, ids: Sequence[int], cache: Cache, **sampling: Any) -> Trace:
    steps = generate(model, ids, cache=cache, **sampling)  # checks the request now, and runs in the loop
    require(cache.seen == 0, "The inspector needs an empty cache; make a new one.")
    trace = Trace(model, tokenizer, ids, cache)
    for step in steps:
        trace.add(step)
    return trace


def _name_of(layer: LayerConfig) -> str:
    """Such as "2", or "3 (local, reads layer 1)"."""
    traits: list[str] = [] if layer.kind == "global" else [layer.kind]
    traits += [] if layer.reads_from is None else [f"reads layer {layer.reads_from}"]
    return f"{layer.index} ({', '.join(traits)})" if traits else str(layer.index)


def _estimated_bytes(steps: Sequence[Reads], floor: int) -> float:
    sample = steps[:: -max(1, len(steps) // 4)]
    return _bytes(pack_reads(sample, floor)) * len(steps) / len(sample)


def _bytes(packed: dict[str, str]) -> int:
    return sum(map(len, packed.values()))


def _web_file(name: str) -> str:
    return (WEB / name).read_text(encoding="utf-8")
