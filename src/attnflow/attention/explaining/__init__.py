"""A model with its head: what its prediction rests on, and experiments that test it."""
