"""Per-sample gradient kernels.

Each family has two modules with the same functions and signatures: `linear` is plain torch, which is both the tuned
CPU path and the reference, and `linear_triton` launches Triton kernels. Only the `_triton` modules import Triton.

Axes: B samples, T tokens, N rows within one sample, C channels, S positions, d inputs, p outputs.
"""
