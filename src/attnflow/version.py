"""The versions that a run records."""

VERSION = __version__ = "0.1.0"

# Raise this when a change would give a stored run other numbers. A run is finished by the
# mathematics that began it, so that none mixes two kinds; one that is not known here is left alone.
# 2: under --drop, every sentence's rows are scaled, not only those of one that lost a token.
# 3: a single head's relevance scores leave out the residual stream.
MATHS_VERSION = 3


def knows_maths(version: int, newest: int = MATHS_VERSION) -> bool:
    return 1 <= version <= newest
