"""Corpus readers, and storing a run for the workers."""
