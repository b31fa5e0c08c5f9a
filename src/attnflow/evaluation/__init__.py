"""How faithful each ranking of tokens is to a model."""
