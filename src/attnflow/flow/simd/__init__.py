"""Vectors, and the tiles and rows of them that kernels work on."""
