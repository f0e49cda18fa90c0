"""Kernels for decoding on a CPU, which Numba compiles from plain loops.

They sum in float32, name no instruction set, and use as many threads as PyTorch does. Read them in this order:

    product.py          the matrix product, with weights in 32, 16, 8 or 4 bits
    attention.py        attention through page tables
    steps.py, block.py  the norm, SwiGLU and RoPE, and the twin of `Model.run_blocks` that joins them
    quest.py            Quest's choice of pages

cache/plan.py prepares the tables before the call, and cache/stack.py evicts after it. minigpt/serving/fast_cpu.py and
fused.py run the model's own forward pass on all these. You can skip vectors.py, compiling.py and setup.py.

What is compiled stays on disk until this folder's source changes. The kernels check no bounds, so `make test-slow` runs
their tests with NUMBA_BOUNDSCHECK=1. NUMBA_THREADING_LAYER overrides the thread pool that setup.py chooses.
"""
