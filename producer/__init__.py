"""Corpus readers, batching, and storing a run for the workers."""
