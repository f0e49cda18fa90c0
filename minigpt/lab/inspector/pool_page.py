"""`minigpt batch --html`: a page that plays the pool step by step.

It shows the pool of the first layer whose cache grows with the text, with any layers that share it. A mark under the
slider leads to each step at which a request starts, is pre-empted, resumes or finishes. The address holds the step, as
in pool.html#step=40.
"""

from pathlib import Path
from typing import Any

import jinja2

from minigpt.cache.store import NO_PAGE
from minigpt.data.tokenizer import Tokenizer
from minigpt.errors import require
from minigpt.report.terminal import printable
from minigpt.serving.engine import Engine, Work
from minigpt.system.files import write_text

WEB = Path(__file__).parent / "web"
SCRIPTS = ["history.js", "characters.js", "pool.js"]
MOST_STEPS = 2000  # a longer run is cut off, and the page says so
QUEUE_SHOWN = 40
PROMPT_KEPT = 240  # code points from its end, since beginnings are often shared; pool.js shows 60 whole characters


class PoolPage:
    """Make it after adding the requests, and before running them."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer) -> None:
        require(engine.pages.pools, "This model has only DeltaNet layers, and so no pages to show; leave out --html.")
        self.engine = engine
        # A local layer's pool hardly fills, and so would not show why a request waits.
        self.layer = min(engine.model.config.compressible_layers or engine.pages.pools)
        self.pool = engine.pages.pools[self.layer]
        self.layers = [index for index, pool in engine.pages.pools.items() if pool is self.pool]
        self.prompts = [printable(tokenizer.decode(each.tokens))[-PROMPT_KEPT:] for each in engine.waiting]
        self.steps: list[dict[str, Any]] = []
        self.total_steps = 0
        self.was_running: set[int] = set()
        self.has_run: set[int] = set()
        engine.observers.append(self._observe)

    def _observe(self, work: Work) -> None:
        self.total_steps += 1
        if len(self.steps) == MOST_STEPS:
            return
        engine = self.engine
        spans = {request.number: tokens for request, tokens in work}
        running = []
        for request in engine.running:
            stores = [request.cache.stores[index] for index in self.layers]
            of_heads = [table for store in stores for table in store.table.tolist()[0]]
            tables = [[page for page in table if page != NO_PAGE] for table in of_heads]
            stored = [length for store in stores for length in store.lengths[0].tolist()]
            row = {"number": request.number, "tables": tables, "stored": stored}
            row |= {"span": spans.get(request.number, 0), "seen": request.computed, "prompt": request.prompt_length}
            running.append(row | {"generated": len(request.answer)})
        queue = [engine.waiting[index].number for index in range(min(QUEUE_SHOWN, len(engine.waiting)))]
        step = {"running": running, "queue": queue, "waiting": len(engine.waiting)}
        step["events"] = self._note_events()
        step["cached"] = [page for page in self.pool.free if page in self.pool.name_of]
        self.steps.append(step)

    def _note_events(self) -> dict[str, list[int]]:
        """The requests to which each kind of event happens in this step."""
        running = {request.number for request in self.engine.running}
        finishing = {request.number for request in self.engine.running if request.stop}
        admitted = running - self.was_running
        events = {
            "preempted": self.was_running - running,
            "starts": admitted - self.has_run,
            "resumes": admitted & self.has_run,
            "finishes": finishing,
        }
        self.was_running = running - finishing
        self.has_run |= running
        return {kind: sorted(numbers) for kind, numbers in events.items() if numbers}

    def save(self, path: Path) -> None:
        pages = self.engine.pages
        data = {"pages": self.pool.limit, "shown": len(self.pool.references), "pageSize": pages.page_size}
        data |= {"sets": pages.sets * len(self.layers), "layer": self.layer, "layers": len(self.layers)}
        template = jinja2.Template((WEB / "pool.html").read_text(encoding="utf-8"), autoescape=True)
        page = template.render(
            name=printable(self.engine.model.name or "An unnamed model"),
            data=data | {"prompts": self.prompts, "steps": self.steps, "totalSteps": self.total_steps},
            script="\n".join((WEB / name).read_text(encoding="utf-8") for name in SCRIPTS),
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, page)
