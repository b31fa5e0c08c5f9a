"""Exit statuses."""

from enum import IntEnum


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    BAD_INPUT = 2
    SOME_FAILED = 3
    INTERRUPTED = 130
