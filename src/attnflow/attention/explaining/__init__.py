"""A model with its task head: attribution of its prediction, and ablations that test that."""
