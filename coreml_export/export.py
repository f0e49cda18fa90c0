"""`minigpt export coreml`: save a model as several Core ML packages, called its parts.

The parts are the embedding, one or more bodies that each hold some of the transformer blocks, and the output head.
"""

import logging
import math
from pathlib import Path

import numpy as np

from minigpt.checkpoint.tokenizer_files import write_tokenizer
from minigpt.coreml_export.convert import convert, save_functions
from minigpt.coreml_export.float16 import require_activations_fit
from minigpt.coreml_export.inputs import Array, body_inputs, embedding_inputs, sample_ids
from minigpt.coreml_export.manifest import LONGEST_AXIS, Manifest, Part
from minigpt.coreml_export.parts import Body, Embedding, Head
from minigpt.coreml_export.rewrite import for_neural_engine
from minigpt.coreml_export.settings import Settings
from minigpt.coreml_export.tools import coremltools
from minigpt.data.tokenizer import Tokenizer
from minigpt.errors import require
from minigpt.model import Model
from minigpt.system.files import atomic_folder

log = logging.getLogger(__name__)

SAMPLE_TOKENS = 256  # on which the activations are measured


def export(model: Model, tokenizer: Tokenizer, out: Path, source: str, settings: Settings) -> Manifest:
    manifest, spans = plan(model, source, settings)
    require_activations_fit(model, sample_ids(tokenizer, min(manifest.context, SAMPLE_TOKENS)))
    lengths = sorted({1, manifest.chunk})

    def hidden(tokens: int) -> dict[str, Array]:
        return {"hidden": np.zeros((1, model.config.d_model, 1, tokens), np.float16)}

    with atomic_folder(out) as folder:
        model = for_neural_engine(model, settings.convolutions)
        log.info("Converting the embedding.")
        inputs = {tokens: embedding_inputs(manifest, [0] * tokens, 0) for tokens in lengths}
        functions = {f"length_{n}": convert(Embedding(model), inputs[n], ["output"], 16) for n in lengths}
        save_functions(functions, folder / manifest.embedding.path)

        for part, layers in zip(manifest.bodies, spans, strict=True):
            functions = {}
            for tokens in lengths:
                log.info("Converting layers %d to %d for inputs of length %d.", layers.start, layers.stop - 1, tokens)
                body = Body(model, layers, manifest.slots, tokens)
                example = body_inputs(manifest, tokens, 0)
                functions[f"length_{tokens}"] = convert(body, hidden(tokens) | example, ["output"], part.bits)
            log.info("Merging them into %s.", part.path)
            save_functions(functions, folder / part.path)

        log.info("Converting the head.")
        head = convert(Head(model), hidden(1), manifest.head_outputs, manifest.head.bits)
        save_functions({"length_1": head}, folder / manifest.head.path)
        write_tokenizer(tokenizer, folder)
        manifest.write(folder)
    return manifest


def plan(model: Model, source: str, settings: Settings) -> tuple[Manifest, list[range]]:
    """Work out the manifest and each body's layers. What can't be exported is refused here, before the slow part."""
    config = model.config
    context = settings.context or min(512, config.max_seq_len)
    chunk = settings.chunk or min(64, context)
    require(
        not config.landmark_block,
        "A landmark model can't be exported: choosing blocks at run time needs dynamic shapes; use another model.",
    )
    require(
        "deltanet" not in config.layer_pattern,
        "A model with DeltaNet layers can't be exported: we write no recurrent state for Core ML; use another model.",
    )
    require(
        not config.n_experts,
        "A model with experts can't be exported: routing at run time needs dynamic shapes; use another model.",
    )
    require(not config.has_own_attention, "Only our own attentions can be exported; use another model.")
    require(config.mla_decode == "absorbed", "Only absorbed MLA can be exported; load it with mla_decode='absorbed'.")
    require(context <= config.max_seq_len, f"--context {context} exceeds the model's {config.max_seq_len}; lower it.")
    require(chunk <= context, f"--chunk {chunk} is longer than the context of {context}; lower it.")

    layer_mb = sum(weight.numel() for weight in model.layers[0].parameters()) * settings.body_bits / 8e6
    require(
        layer_mb <= settings.max_body_mb,
        f"One layer takes {layer_mb:.3g} MB, over the limit of {settings.max_body_mb:g}; raise --max-body-mb.",
    )
    layers_per_body = int(settings.max_body_mb / layer_mb)
    count = math.ceil(config.n_layers / layers_per_body)
    spans = [range(config.n_layers * index // count, config.n_layers * (index + 1) // count) for index in range(count)]
    for span in spans:  # a package can't read another's state
        require(
            all(config.layer(index).reads_from in (None, *span) for index in span),
            f"Layers that share keys and values must be in one body; raise --max-body-mb to "
            f"{math.ceil(layer_mb * config.n_layers)}.",
        )
    bodies = tuple(Part(f"body_{index}.mlpackage", settings.body_bits) for index in range(count))
    head = Part("head.mlpackage", settings.head_bits)
    manifest = Manifest(source, config, context, chunk, Part("embedding.mlpackage"), bodies, head)

    axes = {
        "The cache": manifest.slots,
        "The MLP": config.d_ff,
        "The heads": config.n_heads * config.head_dim,
        "One chunk across all heads": config.n_heads * chunk,
    }
    for name, length in axes.items():
        require(
            length <= LONGEST_AXIS,
            f"{name} would need an axis of {length:,}, but the Neural Engine allows {LONGEST_AXIS:,}; make it smaller.",
        )
    with coremltools():  # fails now if it is not installed
        return manifest, spans
