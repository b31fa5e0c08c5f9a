"""What the top-level names do: one sentence, a corpus, a stored run."""
