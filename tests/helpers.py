import re
import subprocess
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch

import minigpt

ROOT = Path(__file__).parent.parent
ATTENTIONS = ["mha", "gqa", "mqa", "mla"]
VARIANTS = [
    (attention, position)
    for attention in ATTENTIONS
    for position in ("learned", "rope", "decoupled")
    if (attention, position) != ("mla", "rope")
]
DESIGNS = {
    "local": {"layer_pattern": ("local", "global"), "sliding_window": 5},
    "nope": {"layer_pattern": ("global", "nope")},
    "shared": {"n_layers": 3, "share_kv": 2},
    "deltanet": {"layer_pattern": ("global", "deltanet")},
    "experts": {"n_experts": 4},
    "constant": {"layer_pattern": ("deltanet", "local"), "sliding_window": 5},
    "everything": {
        "n_layers": 8,
        "layer_pattern": ("deltanet", "local", "nope", "global"),
        "sliding_window": 5,
        "share_kv": 4,
        "n_experts": 3,
    },
}
TINY_RUN = ["--d-model", 32, "--n-layers", 2, "--max-seq-len", 32, "--batch-size", 4, "--steps", 10]


def tiny_model(attention="gqa", position=None, dtype=torch.float64, **changes):
    """Weights large enough that a wrong position or mask moves the logits by far more than rounding."""
    settings = {"vocab_size": 50, "d_model": 32, "n_heads": 4, "n_layers": 2, "max_seq_len": 128}
    if attention == "mla":
        settings |= {"kv_latent_dim": 12, "value_dim": 6}
    torch.manual_seed(0)
    model = minigpt.Model(minigpt.Config(attention=attention, position=position, **settings | changes))
    return enlarge(model).to(dtype).eval()


@torch.no_grad()
def enlarge(model):
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            weight.normal_(std=1.0 if "embed" in name or "wte" in name else 1.5 * weight.size(1) ** -0.5)
        else:
            weight.add_(0.3 * torch.randn_like(weight))
    return model


@dataclass(frozen=True)
class ByLayer(minigpt.Policy):
    policies: tuple

    def for_layer(self, layer):
        return self.policies[layer.index]


def tokens(length, batch=1, seed=0):
    return torch.randint(50, (batch, length), generator=torch.Generator().manual_seed(seed))


def feed(model, ids, cache, chunks):
    return torch.cat([model(part, cache=cache) for part in ids.split(chunks, dim=1)], dim=1)


def assert_same(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def assert_counts_equal_tables(caches):
    """Each page's reference count is the number of these caches' tables that hold it, and the others are free."""
    stores = [store for cache in caches for store in cache.stores.values()]
    for pool in {store.pool for store in stores}:
        held = Counter(page for store in stores if store.pool is pool for page in store.table.ravel().tolist())
        assert pool.references.tolist() == [held[page] for page in range(len(pool.references))]
        assert set(pool.free) == set(range(len(pool.references))) - set(held)
        assert len(pool.references) <= (pool.limit or 2**40)


def record_logits(request):
    """A list that will get the logits of each token that an engine's request samples."""
    logits, sample = [], request.sampler
    request.sampler = lambda each, text: logits.append(each) or sample(each, text)
    return logits


def fast_logits(model, ids, cache):
    """`model(ids, cache)` on the CPU kernels of --fast."""
    from minigpt.cache.passes import Pass, Span
    from minigpt.serving.fast import fast_forward

    return fast_forward(model, cache)(ids, Pass([Span(cache, cache.open(model, ids))]))


def allocated_bytes(*caches):
    """The memory behind these caches' pools, in use or not."""
    pools = {store.pool for cache in caches for store in cache.stores.values()}
    return sum(field.untyped_storage().nbytes() for pool in pools for field in pool.buffers.kv.fields)


def start_script(*args, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "cwd": ROOT} | options
    return subprocess.Popen([sys.executable, *map(str, args)], **options)


@contextmanager
def serve(respond):
    """A server on loopback. `respond(request)` gives the status, the headers and the body."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            status, headers, body = respond(self)
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_GET = do_HEAD = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def manuals_classes():
    """The classes of docs/extending.md, as the file that its reader would have."""
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(encoding="utf-8"), re.DOTALL)
    return "\n".join(block for block in blocks if re.search("^class ", block, re.MULTILINE))
