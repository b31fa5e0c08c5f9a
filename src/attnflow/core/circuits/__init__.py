"""Circuits: the graph of a model's parts, the search through it, and how a circuit is judged."""
