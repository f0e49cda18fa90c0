"""What a full cache should hold, calculated from a config alone. sizes.py measures the same from the tensors."""

from minigpt.config import Config, LayerConfig

STATE_BYTES = 4  # a DeltaNet's matrix has at least 32 bits, however few the rest of the model has


def cache_bytes(config: Config, tokens: int, value_bytes: float) -> float:
    """For one sequence, with `value_bytes` bytes for each number."""
    return sum(layer_bytes(config, layer, tokens, value_bytes) for layer in config.layers)


def layer_bytes(config: Config, layer: LayerConfig, tokens: int, value_bytes: float) -> float:
    if layer.kind == "deltanet":
        return state_bytes(config, value_bytes)
    if layer.reads_from is not None:
        return 0
    if layer.window:
        tokens = min(tokens, max(1, layer.window - 1))  # the next token completes the window
    return tokens * config.values_per_layer * value_bytes


def state_bytes(config: Config, value_bytes: float) -> float:
    """One DeltaNet layer's matrices, and the inputs that its convolution has yet to see again."""
    sizes = config.deltanet_shape
    matrices = sizes.value_heads * sizes.key_dim * sizes.value_dim * max(STATE_BYTES, value_bytes)
    return matrices + (sizes.conv_width - 1) * sizes.channels * value_bytes
