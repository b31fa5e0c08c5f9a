"""The versions that a run records."""

VERSION = __version__ = "0.1.0"

# Raise this when a change would give a stored run other numbers, and say which in CHANGELOG.md.
# A run of any other version is read as it is, but never continued, so that none mixes two kinds.
MATHS_VERSION = 4
