"""`minigpt compare`: plot loss against cache size on your text, or list the cache sizes of large models."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from minigpt.cli.parsing import flags_in, parse, refuse_unused
from minigpt.cli.train import unused_flags
from minigpt.config import Config, Shape
from minigpt.errors import format_bytes, require, require_integer
from minigpt.report.terminal import one_line, print_json, print_table
from minigpt.training.recipe import PRESETS, Recipe

SIZE_FLAGS = ("sizes", "context", "bits")
VARIANT_FLAGS = (
    "attention init n_kv_heads kv_latent_dim q_latent_dim latent_norm mla_decode landmark_block layer_pattern share_kv"
)
PLOT = "compare.png"


@dataclass(frozen=True)
class CompareOptions:
    """Train attention variants of nearly equal size on the same batches, and compare their loss and cache size.

    Examples:
      minigpt compare --data my_book.txt
      minigpt compare --data my_book.txt --variants mha mla --seeds 1
      minigpt compare --sizes

    Common flags:
      --data PATH ...       The text files or folders to train on.
      --variants NAME ...   Such as mha (multi-head), gqa (grouped-query), mqa (multi-query) or mla (latent).
      --seeds N             How many times to train each variant.
      --out FOLDER          Where the runs and the plot are saved.
      --sizes MODEL ...     Train nothing, and list the cache sizes of these models, or of some well-known ones.
    """

    variants: tuple[str, ...] = ("mha", "gqa", "mqa", "mla")
    """The variants to train: any of gpt, mha, gqa, mqa, mla and landmark, or GQA with sliding windows (local),
    with layers that share keys and values (shared), or with DeltaNet layers (hybrid). An attention of your own is
    file.py:Class or file.py:Class,option=value; --attention adds one too."""
    seeds: int = 3
    """How many times to train each variant. The seeds count up from --seed."""
    out: Path = Path("runs/compare")
    """The folder for the runs and the plot. Finished runs in it are reused."""
    device: str = "auto"
    """auto, cpu, cuda or mps."""
    sizes: tuple[str, ...] | None = None
    """List the cache sizes of these config.json files, folders or Hub ids. With none, use some well-known models."""
    context: tuple[int, ...] = (1024, 8192, 131_072)
    """With --sizes: the context lengths to list, in tokens."""
    bits: int = 16
    """With --sizes: the bits per cached number."""
    json: bool = False
    """Print one JSON object and nothing else."""
    shape: Shape = field(default_factory=lambda: replace(PRESETS["speedrun"][0], n_heads=8))
    recipe: Recipe = field(default_factory=lambda: PRESETS["speedrun"][1])


def main(args: Sequence[str], prog: str) -> None:
    options = parse(CompareOptions, args, prog)
    if options.sizes is not None:
        used = {*SIZE_FLAGS, "revision", "json", *(["attention"] if options.shape.has_own_attention else [])}
        refuse_unused(args, dict.fromkeys(flags_in(args) - used, "--sizes trains nothing"))
        _sizes(options)
        return
    unused = dict.fromkeys(SIZE_FLAGS, "it only applies with --sizes") | unused_flags(options.shape, options.recipe)
    unused |= dict.fromkeys(VARIANT_FLAGS.split(), "--variants decides that")
    if options.shape.has_own_attention:
        del unused["attention"]
        variants = (*options.variants, options.shape.attention)
        options = replace(options, variants=variants, shape=replace(options.shape, attention="mha"))
    refuse_unused(args, unused)
    require(options.variants, "--variants is empty; name some, such as mha mla.")
    require_integer("seeds", options.seeds, high=1000)
    _losses(options)


def _losses(options: CompareOptions) -> None:
    from minigpt.lab.compare import compare
    from minigpt.report.plots import save_plot, tradeoff_plot

    rows = compare(options.variants, options.shape, options.recipe, options.seeds, options.out, options.device)
    plot = options.out / PLOT
    points = {Path(row.variant).name: (row.cache_bytes_per_token, row.val_losses) for row in rows}
    save_plot(tradeoff_plot(points), plot)
    if options.json:
        print_json({"variants": [asdict(row) for row in rows], "plot": str(plot)})
        return
    table = []
    for row in sorted(rows, key=lambda row: row.val_loss):
        size = f"{row.cache_bytes_per_token:,.0f}"
        spread = f"{min(row.val_losses):.3f} to {max(row.val_losses):.3f}"
        table.append([row.variant, f"{row.parameters:,}", size, f"{row.val_loss:.3f}", spread])
    print_table(["variant", "parameters", "cache bytes per token", "validation loss", "range over seeds"], table)
    print("Cache bytes per token are the bytes of a full context, divided by its number of tokens.")
    print(one_line(f"A difference smaller than the range over seeds may be due to chance. The plot is in {plot}."))


def _sizes(options: CompareOptions) -> None:
    require_integer("bits", options.bits, high=64)
    for context in options.context:
        require_integer("context", context)
    from minigpt.cache.formula import cache_bytes
    from minigpt.lab.sizes import LARGE_MODELS, config_of

    configs = {name: config_of(name, options.recipe.revision) for name in options.sizes or LARGE_MODELS}
    value_bytes = options.bits / 8
    rows: list[dict[str, Any]] = [
        {
            "name": name,
            "cache_bytes_per_token": len(config.compressible_layers) * config.values_per_layer * value_bytes,
            "cache_bytes": [cache_bytes(config, count, value_bytes) for count in options.context],
        }
        for name, config in configs.items()
    ]
    if options.json:
        print_json({"bits": options.bits, "context": options.context, "models": rows})
        return
    table = []
    for row, config in zip(rows, configs.values(), strict=True):
        sizes = map(format_bytes, (row["cache_bytes_per_token"], *row["cache_bytes"]))
        table.append((row["name"], _design(config), *sizes))
    print_table(["model", "attention", "per token", *(f"{count:,} tokens" for count in options.context)], table)
    print(f"Sizes are calculated for one sequence in a full cache, with {options.bits} bits per number.")
    print("They ignore each model's own limit on context length.")
    if not all(config.all_layers_grow for config in configs.values()):
        print("In a model that mixes kinds of layer, `per token` counts only those that grow. The other columns also")
        print("count the windows, and the DeltaNet states, which have at least 32 bits.")


def _design(config: Config) -> str:
    """Its attention, and whatever else changes the size of its cache."""
    kinds = [kind for kind in ("local", "deltanet") if any(layer.kind == kind for layer in config.layers)]
    if config.share_kv:
        kinds.append("shared")
    return ", ".join([config.attention, *kinds])
