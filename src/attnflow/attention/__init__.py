"""Tokenizers and models: the only place that imports torch or transformers."""
