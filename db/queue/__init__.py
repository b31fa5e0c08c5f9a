"""Unfinished work: batches, their jobs, and the workers that claim them."""
