"""The Python API: analysing one sentence, running a corpus, and using a stored run."""
