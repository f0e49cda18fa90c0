"""PyTorch's scaled_dot_product_attention (SDPA) on a GPU, with its known traps avoided.

These follow PyTorch's documentation and bug reports. They have not run on a GPU.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

ALIGNMENT = 16  # bytes


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float) -> Tensor:
    if query.is_cuda:
        has_flash = torch.cuda.get_device_capability(query.device) >= (8, 0)
        return attend_on_cuda(query, key, value, mask, is_causal, scale, has_flash)
    return attend_on_mps(query, key, value, mask, is_causal, scale)


def attend_on_cuda(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float, has_flash: bool
) -> Tensor:
    # Only the flash and math kernels accept fewer KV heads than query heads (see the docs of SDPA), and the math
    # kernel keeps every score in memory. So where flash can't run, copy each KV head for its query heads.
    has_explicit_mask = type(mask) is Tensor  # flash accepts only PyTorch's own causal masks, which are subclasses
    can_use_flash = has_flash and query.itemsize == 2 and not has_explicit_mask
    group = query.size(1) // key.size(1)
    if group > 1 and not can_use_flash:
        key = key.repeat_interleave(group, dim=1)
        value = value.repeat_interleave(group, dim=1)
    is_grouped = key.size(1) < query.size(1)
    if torch.compiler.is_compiling():  # it can't trace the rest, and lays out the kernel's inputs itself
        return F.scaled_dot_product_attention(
            query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=is_grouped
        )

    # On an H100, cuDNN's kernel builds a graph for each new length (pytorch/pytorch#155958). Only training repeats one.
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(was_enabled and query.requires_grad)
    try:
        q, k, v = aligned(query), aligned(key), aligned(value)
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=is_grouped)
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def aligned(x: Tensor) -> Tensor:
    """CUDA's kernels read 16 bytes at a time, and don't check that a view starts on such a boundary.

    MLA and decoupled RoPE cut their tensors at any width (pytorch/pytorch#183484).
    """
    offsets = [x.storage_offset()]
    if x.size(-1) * x.itemsize % ALIGNMENT == 0:  # otherwise a copy has the same odd rows, which SDPA does check
        offsets += x.stride()[:-1]
    is_aligned = all(offset * x.itemsize % ALIGNMENT == 0 for offset in offsets)
    return x if is_aligned else x.clone(memory_format=torch.contiguous_format)


def attend_on_mps(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float
) -> Tensor:
    # In 16 bits, is_causal can let a query see later tokens (pytorch/pytorch#195910). An explicit mask doesn't.
    if is_causal and query.itemsize == 2:
        mask = torch.ones(query.size(2), key.size(2), dtype=torch.bool, device=query.device).tril()
        is_causal = False
    is_grouped = key.size(1) < query.size(1)
    return F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=is_causal, scale=scale, enable_gqa=is_grouped
    )
