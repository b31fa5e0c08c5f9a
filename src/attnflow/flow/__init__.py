"""Networks, solvers and what is measured on their flows: NumPy and Numba alone, no I/O."""
