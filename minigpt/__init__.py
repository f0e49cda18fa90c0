"""minigpt: a small GPT/Llama that shows what attention variants and KV caches do."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

# In a checkout, attention/, cache/, kernels/, coreml_export/, course/ and benchmarks/ lie beside this package.
if not (Path(__file__).parent / "attention").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

# Public names load on first use, so that a program loads only the modules that it needs.
_HOMES = {
    "Attention": "attention.own",
    "Cache": "cache.cache",
    "Codec": "cache.codecs.codec",
    "Config": "config",
    "Engine": "serving.engine",
    "KV": "kernels.inputs",
    "Model": "model",
    "PlainCache": "cache.plain",
    "Policy": "cache.policy",
    "Scored": "cache.scored",
    "Tokenizer": "data.tokenizer",
    "check_attention": "lab.conformance",
    "check_cache": "lab.conformance",
    "export_hf": "checkpoint.hf_export",
    "generate": "serving.generation",
    "generate_batch": "serving.generation",
    "inspect": "lab.inspector.page",
    "load": "checkpoint.load",
    "passkey": "lab.passkey",
    "perplexity": "lab.perplexity",
    "prefill": "serving.generation",
    "save": "checkpoint.native",
    "sweep": "lab.sweep",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from minigpt.attention.own import Attention as Attention
    from minigpt.cache.cache import Cache as Cache
    from minigpt.cache.codecs.codec import Codec as Codec
    from minigpt.cache.plain import PlainCache as PlainCache
    from minigpt.cache.policy import Policy as Policy
    from minigpt.cache.scored import Scored as Scored
    from minigpt.checkpoint.hf_export import export_hf as export_hf
    from minigpt.checkpoint.load import load as load
    from minigpt.checkpoint.native import save as save
    from minigpt.config import Config as Config
    from minigpt.data.tokenizer import Tokenizer as Tokenizer
    from minigpt.kernels.inputs import KV as KV
    from minigpt.lab.conformance import check_attention as check_attention
    from minigpt.lab.conformance import check_cache as check_cache
    from minigpt.lab.inspector.page import inspect as inspect
    from minigpt.lab.passkey import passkey as passkey
    from minigpt.lab.perplexity import perplexity as perplexity
    from minigpt.lab.sweep import sweep as sweep
    from minigpt.model import Model as Model
    from minigpt.serving.engine import Engine as Engine
    from minigpt.serving.generation import generate as generate
    from minigpt.serving.generation import generate_batch as generate_batch
    from minigpt.serving.generation import prefill as prefill


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'minigpt' has no attribute {name!r}")
    return getattr(import_module(f"minigpt.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
