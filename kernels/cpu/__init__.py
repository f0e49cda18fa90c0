"""Kernels for decoding on a CPU, which Numba compiles from plain loops. docs/cpu.md gives the reading order."""
