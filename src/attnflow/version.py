"""The versions that a run records."""

VERSION = __version__ = "0.1.0"

# Raise this when a change would give a stored run other numbers. Workers and `run` leave a run
# of another version alone, so that no run mixes two kinds of mathematics.
MATHS_VERSION = 1
