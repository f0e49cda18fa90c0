"""Train several attention variants on the same batches, once for each seed."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean

from minigpt.config import Shape
from minigpt.lab.sizes import measured_bytes_per_token
from minigpt.report.terminal import with_progress
from minigpt.training.recipe import Recipe
from minigpt.training.run import open_run
from minigpt.training.start import corpus_for
from minigpt.training.variants import variant_shape
from minigpt.user_code import source_hash

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Comparison:
    variant: str
    parameters: int
    cache_bytes_per_token: float
    val_loss: float  # the mean over the seeds
    val_losses: list[float]  # one for each seed
    runs: list[str]


def compare(
    variants: Sequence[str], base: Shape, recipe: Recipe, seeds: int, out: Path, device: str = "auto"
) -> list[Comparison]:
    """Batches depend only on the seed, so every variant sees the same ones."""
    others = replace(base, sliding_window=None) if "local" in variants else base  # the window is then that variant's
    shapes = {name: variant_shape(name, base if name == "local" else others) for name in variants}
    recipe.check()
    # A run's folder is named with a hash of everything that affects its result, so it is reused only if that matches.
    fingerprint = corpus_for(recipe).fingerprint
    relevant_settings = replace(recipe, data=(), seed=0, encoding=None, eval_every=1, save_every=1)

    rows = []
    for name, shape in shapes.items():
        settings = ", ".join(f"{name}={value!r}" for name, value in shape.as_json().items())
        identity = f"(Shape({settings}), {(fingerprint, relevant_settings)!r})"
        own_class = getattr(shape.attention, "cls", None)
        if own_class:
            identity += source_hash(own_class)
        key = hashlib.sha256(identity.encode()).hexdigest()[:8]
        results = []
        for seed in range(recipe.seed, recipe.seed + seeds):
            folder = out / f"{own_class.__name__ if own_class else name}-seed{seed}-{key}"
            with open_run(folder, shape, replace(recipe, seed=seed), resume=None, device=device) as run:
                steps_left = recipe.steps - run.trainer.step
                status = f"{steps_left} steps to train" if steps_left else "reusing the finished run"
                log.info("%s, seed %d: %s.", name, seed, status)
                progress_bar = with_progress(range(steps_left), "Steps")
                for _ in zip(progress_bar, run.steps(), strict=True):
                    pass
                results.append(run.finish())
                cache_bytes = measured_bytes_per_token(run.trainer.model)
        losses = [result.val_loss for result in results]
        folders = [result.out for result in results]
        rows.append(Comparison(name, results[0].parameters, cache_bytes, mean(losses), losses, folders))
    return rows
