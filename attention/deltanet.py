"""Gated DeltaNet (Yang et al., 2024): a layer that remembers in a matrix of fixed size, and has no KV cache.

Each head has a *state* S of shape (Dk, Dv), which answers a key k with the value Sᵀk. Each token first fades the
state by its decay α. It then corrects the answer to its own key, moving it towards its own value by its write
strength β. That correction is the *delta rule*. Finally, the token reads the state with its query:

    S ← α S        S ← S + k (β (v − Sᵀk))ᵀ        o = Sᵀq

Decoding runs this recurrence. Training and prefill run the chunked form, which gives the same result with a few
matrix products for each chunk of tokens. There is no RoPE: the recurrence itself knows the order of the tokens.

Both forms are plain PyTorch under every backend, and `--check` compares them. A sequence holds H × Dk × Dv numbers in
each such layer, in at least 32 bits, and the projections of its last three tokens, for a short convolution. By default
the layer has the same heads as the attention layers.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minigpt.attention.rope import Rotary
from minigpt.cache.interface import Recurrence, State
from minigpt.config import Config, LayerConfig
from minigpt.kernels.reference import upcast
from minigpt.layers import FusedLinear, Linear, RMSNorm

CHUNK = 64


def delta_rule(q: Tensor, k: Tensor, v: Tensor, log_alpha: Tensor, beta: Tensor, S: Tensor) -> tuple[Tensor, Tensor]:
    """One token at a time. q and k are (B, H, T, Dk), v is (B, H, T, Dv), and the gates are (B, H, T, 1).

    Gives the (B, H, T, Dv) output, and the (B, H, Dk, Dv) state after the last token.
    """
    outputs = []
    for t in range(q.size(2)):
        now = slice(t, t + 1)
        S = log_alpha[:, :, now].exp() * S
        remembered = k[:, :, now] @ S  # (B, H, 1, Dv)
        correction = beta[:, :, now] * (v[:, :, now] - remembered)
        S = S + k[:, :, now].mT @ correction
        outputs.append(q[:, :, now] @ S)
    return torch.cat(outputs, dim=2), S


def chunked_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_alpha: Tensor, beta: Tensor, S: Tensor
) -> tuple[Tensor, Tensor]:
    """The same, a chunk of L tokens at a time."""
    outputs = []
    for chunk in zip(*(x.split(CHUNK, dim=2) for x in (q, k, v, log_alpha, beta)), strict=True):
        output, S = _one_chunk(*chunk, S)  # type: ignore[call-arg]
        outputs.append(output)
    return torch.cat(outputs, dim=2), S


def _one_chunk(q: Tensor, k: Tensor, v: Tensor, log_alpha: Tensor, beta: Tensor, S: Tensor) -> tuple[Tensor, Tensor]:
    log_decay = log_alpha.cumsum(dim=2)  # in logs, because a product of many decays would underflow
    state_left = log_decay.exp()  # (B, H, L, 1): how much of S is left at each token
    between = (log_decay - log_decay.mT).tril()  # above the diagonal these would be positive, and exp could overflow
    write_left = between.exp().tril()  # (B, H, L, L): how much of token j's write is left at token i

    # Each correction depends on the earlier ones in its chunk, so together they solve a triangular linear system.
    from_earlier = (beta * write_left * (k @ k.mT)).tril(-1)
    if_alone = beta * (v - state_left * (k @ S))
    corrections = torch.linalg.solve_triangular(from_earlier, if_alone, upper=False, unitriangular=True)

    # The output is what S answers, and then causal attention over the corrections, with no softmax.
    output = state_left * (q @ S) + (write_left * (q @ k.mT)) @ corrections
    left_at_the_end = write_left[:, :, -1:].mT  # (B, H, L, 1)
    return output, state_left[:, :, -1:] * S + k.mT @ (left_at_the_end * corrections)


class GatedDeltaNet(nn.Module):
    """The layer around the delta rule, as Qwen3.5 builds it."""

    def __init__(self, config: Config, layer: LayerConfig) -> None:
        super().__init__()
        self.sizes = config.deltanet_shape
        heads = self.sizes.value_heads
        output_width = heads * self.sizes.value_dim
        widths = {"in_proj_qkv": self.sizes.channels, "in_proj_a": heads, "in_proj_b": heads, "in_proj_z": output_width}
        self.in_proj = FusedLinear(config.d_model, widths)
        # Each channel is mixed with the same channel of the last few tokens, so a key can describe the token before.
        bound = self.sizes.conv_width**-0.5
        self.conv_weight = nn.Parameter(torch.empty(self.sizes.channels, 1, self.sizes.conv_width))
        nn.init.uniform_(self.conv_weight, -bound, bound)
        # At first the heads forget at different rates: the slowest in some 100 tokens, the fastest in one or two.
        self.A_log = nn.Parameter(torch.linspace(math.log(0.01), 0, heads))
        self.dt_bias = nn.Parameter(torch.zeros(heads))
        self.norm = RMSNorm(self.sizes.value_dim, config.norm_eps)
        self.o_proj = Linear(output_width, config.d_model)

    def forward(self, x: Tensor, rope: Rotary, cache: Recurrence) -> Tensor:
        qkv, a, b, gate = self.in_proj(x)  # `a` sets each head's decay α, and `b` its write strength β
        out = cache.recur(self.update, torch.cat([qkv, a, b], dim=2))  # (B, T, H × Dv)
        out = self.norm(out.unflatten(2, (self.sizes.value_heads, -1))).flatten(2)
        return self.o_proj(out * F.silu(gate))

    def update(self, inputs: Tensor, state: State) -> tuple[Tensor, State]:
        """From the new tokens' projections and the state before them: their output, and the state after them."""
        sizes = self.sizes
        qkv, a, b = inputs.split([sizes.channels, sizes.value_heads, sizes.value_heads], dim=2)
        state = state or self._empty_state(qkv)
        recent = torch.cat([state["recent"], qkv], dim=1)  # (B, conv_width - 1 + T, channels)
        mixed = F.conv1d(recent.mT, self.conv_weight.to(recent.dtype), groups=sizes.channels).mT

        with torch.autocast(inputs.device.type, enabled=False):  # errors in the state would add up, so it has 32 bits
            q, k, v = self._heads(F.silu(upcast(mixed)))
            log_alpha = -upcast(self.A_log).exp() * F.softplus(upcast(a) + self.dt_bias)  # (B, T, H)
            beta = upcast(b).sigmoid()
            rule = delta_rule if inputs.size(1) == 1 else chunked_delta_rule
            out, S = rule(q, k, v, log_alpha.mT.unsqueeze(3), beta.mT.unsqueeze(3), state["matrix"])
        new_state = {"matrix": S, "recent": recent[:, inputs.size(1) :].clone()}
        return out.transpose(1, 2).flatten(2).to(inputs.dtype), new_state

    def _heads(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(B, T, channels) -> queries, keys and values, (B, H, T, D) each. As in GQA, several heads share a key."""
        sizes = self.sizes
        qk, v = qkv.tensor_split([2 * sizes.key_heads * sizes.key_dim], dim=2)
        qk = qk.unflatten(2, (-1, sizes.key_dim)).transpose(1, 2)
        qk = qk * (qk.square().sum(dim=3, keepdim=True) + 1e-6).rsqrt()  # with unit keys, β = 1 overwrites exactly
        q, k = qk.repeat_interleave(sizes.value_heads // sizes.key_heads, dim=1).chunk(2, dim=1)
        return q * sizes.key_dim**-0.5, k, v.unflatten(2, (sizes.value_heads, -1)).transpose(1, 2)

    def _empty_state(self, like: Tensor) -> State:
        sizes = self.sizes
        return {
            "matrix": upcast(like.new_zeros(len(like), sizes.value_heads, sizes.key_dim, sizes.value_dim)),
            "recent": like.new_zeros(len(like), sizes.conv_width - 1, sizes.channels),
        }
