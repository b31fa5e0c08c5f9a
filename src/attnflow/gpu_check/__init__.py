"""`python -m attnflow.gpu_check`: whether a device gives the CPU's numbers, and how fast.

It needs no network, and no library but torch, transformers, NumPy, SciPy, Numba and, for a GPU,
accelerate.
"""
