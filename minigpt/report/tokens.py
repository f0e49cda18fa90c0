"""What infer.py shows: each token beside what it cost."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from minigpt.cache.formula import layer_bytes, state_bytes
from minigpt.config import Config
from minigpt.errors import format_bytes
from minigpt.report.terminal import one_line

ROWS_IN_FULL = 64  # after these, one row stands for several tokens
TOKENS_PER_ROW = 16
ESCAPE = b"\x1b"


def formula(config: Config) -> str:
    """How many numbers a token should store, from the model's shape alone."""
    if config.kv_latent_dim:
        own = f"{config.kv_latent_dim} latent"
    else:
        heads = f"{config.n_kv_heads} KV head{'s' if config.n_kv_heads > 1 else ''}"
        own = f"{heads} × ({config.key_dim} key + {config.value_dim} value)"
    layer = f"({own} + {config.shared_key_dim} rotary key)" if config.shared_key_dim else own
    if config.has_own_attention:
        layer = f"{config.values_per_layer} (measured)"
    storing = sum(each.stores_tokens for each in config.layers)
    return f"{storing} layer{'' if storing == 1 else 's'} × {layer} = {config.values_per_token:,} values per token"


def other_layers(config: Config, value_bytes: int) -> list[str]:
    """A sentence for each kind of layer whose cache does not grow by that formula."""
    local = sum(layer.stores_tokens and not layer.grows for layer in config.layers)
    readers = sum(layer.reads_from is not None for layer in config.layers)
    recurrent = sum(layer.kind == "deltanet" for layer in config.layers)
    sentences = [
        (local, f"Local layers: {local}. Each sees a window of {config.sliding_window} tokens, including the new one."),
        (readers, f"Shared layers: {readers}. Each reads an earlier layer's keys and values, and stores nothing."),
        (recurrent, f"DeltaNet layers: {recurrent}. Each holds a state of {state_bytes(config, value_bytes):,} bytes."),
    ]
    return [sentence for count, sentence in sentences if count]


class TokenTable:
    """Prints a row as each token comes, so it streams to a terminal and reads as well in a file."""

    def __init__(self, config: Config, value_bytes: int, every_row: bool) -> None:
        self.config = config
        self.value_bytes = value_bytes
        self.bytes_per_token = config.values_per_token * value_bytes
        self.state_bytes = sum(state_bytes(config, value_bytes) for layer in config.layers if layer.kind == "deltanet")
        self.every_row = every_row
        self.count = 0
        self.text = ""  # of the tokens since the last row
        self.positions: list[int] = []  # of the same tokens

    def show(self, record: dict[str, Any], text: str, is_last: bool, rejected: str = "") -> None:
        stored = record["tokens_stored"]
        self.positions.append(record["position"])
        first, last = self.positions[0], self.positions[-1]
        cells = {
            "position": f"{last:,}" if first == last else f"{first:,}-{last:,}",
            "stored": f"{stored:,.0f}",
            "read": f"{record['tokens_read']:,.0f}",
            "values/token": f"{record['values_per_token']:,}",
            "cache bytes": f"{record['cache_bytes']:,}",
            "by formula": f"{stored * self.bytes_per_token + self.state_bytes:,.0f}",
        }
        for key in ("max_diff", "drift"):
            if key in record:
                cells[key.replace("_", " ")] = "-" if record[key] is None else f"{record[key]:.1e}"
        if "pass" in record:
            cells |= {"pass": f"{record['pass']:,}", "from the": "draft" if record["was_drafted"] else "model"}
        if self.count == 0:
            print(f"Formula: {formula(self.config)}, of {self.value_bytes} bytes each.")
            for sentence in other_layers(self.config, self.value_bytes):
                print(sentence)
            per = "per head" if self.config.all_layers_grow else "as a mean over layers and heads"
            print(f"Each row is a new token. `stored` and `read` count tokens in the cache, {per}.\n")
            print(self._row(list(cells), list(cells), "text"))

        if self.count == ROWS_IN_FULL and not self.every_row:
            print(f"From here on, a row stands for {TOKENS_PER_ROW} tokens, and has the figures of the last one.")
        self.count += 1
        self.text += text
        if self.every_row or is_last or self.count <= ROWS_IN_FULL or self.count % TOKENS_PER_ROW == 0:
            note = f"  rejected {_quoted(rejected)}" if rejected else ""
            print(self._row(list(cells), list(cells.values()), _quoted(self.text) + note), flush=True)
            self.text = ""
            self.positions = []

    @staticmethod
    def _row(names: Sequence[str], cells: Sequence[str], text: str) -> str:
        widths = [len("1,000-1,015") if name == "position" else max(6, len(name)) for name in names]
        return "  ".join([*map(str.rjust, cells, widths), text])


def _quoted(text: str) -> str:
    quote = "'" if '"' in text else '"'
    return quote + one_line(text) + quote


def draft_summary(records: Sequence[dict[str, Any]]) -> str:
    accepted = sum(record["was_drafted"] for record in records)
    guessed = accepted + sum(len(record["rejected"]) for record in records)
    passes = records[-1]["pass"]
    return f"Draft: {accepted:,} of {guessed:,} guesses accepted; {len(records) - 1:,} tokens in {passes:,} passes."


def original_cache_bytes(config: Config, tokens: int, value_bytes: int) -> int | None:
    """What a full cache took before `minigpt convert`, or None if the model was not converted."""
    if config.original_values_per_layer is None:
        return None
    slots = config.slots_between(0, tokens)
    widening = config.original_values_per_layer / config.values_per_layer
    total = 0.0
    for layer in config.layers:
        total += layer_bytes(config, layer, slots, value_bytes) * (widening if layer.stores_tokens else 1)
    return round(total)


def size_summary(result: dict[str, Any]) -> str:
    by_kind = [f"{kind} {format_bytes(size)}" for kind, size in result["cache_bytes_by_kind"].items()]
    now = result["cache_bytes"]
    mha = result["mha_cache_bytes"]
    original = result["original_cache_bytes"]
    lines = [
        f"Cache: {format_bytes(now)} now, {format_bytes(result['peak_cache_bytes'])} at its peak; "
        f"{now / mha:.1%} of a full MHA cache ({format_bytes(mha)})."
    ]
    if original:
        lines.append(
            f"That is {now / original:.1%} of the full cache of the model that it was converted from "
            f"({format_bytes(original)})."
        )
    if len(by_kind) > 1:
        lines.append(f"By kind of layer: {', '.join(by_kind)}.")
    return "\n".join(lines)


def speed_summary(result: dict[str, Any]) -> str:
    tokens = result["prompt_tokens"]
    seconds = result["prefill_seconds"]
    rate = result["decode_tokens_per_second"]
    plural = "s" if tokens > 1 else ""
    prefill = f"Prefill: {tokens:,} token{plural} in {seconds:.2f} s ({tokens / seconds:,.0f} tokens/s)."
    return f"{prefill} Decode: {rate:,.1f} tokens/s." if rate else prefill


def wait_for_key() -> str:
    """The key that was pressed, or "" at the end of the input. From a pipe, each line counts as one key."""
    if not sys.stdin.isatty():
        return sys.stdin.readline()[:1]
    if sys.platform == "win32":
        import msvcrt

        pressed = msvcrt.getwch()
        while msvcrt.kbhit():  # an arrow key sends two characters
            msvcrt.getwch()
        return pressed
    import termios
    import tty

    before = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin, termios.TCSANOW)
        key = os.read(sys.stdin.fileno(), 1)
        if key == ESCAPE or not key.isascii():  # an arrow key or an accented letter sends several bytes
            termios.tcflush(sys.stdin, termios.TCIFLUSH)
        return key.decode("latin-1")
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSANOW, before)
