"""Numbers that may still be on their way from a GPU."""

from collections.abc import Callable

from attnflow.core.arrays import Floats


class Arriving:
    """Only `result` gives the numbers, and it waits for them. Even a reshape of a buffer that is
    still being filled may copy rubbish, and rubbish often passes for attention.

    >>> import numpy as np
    >>> Arriving.of(np.zeros(6, np.float32)).then(lambda all: all.reshape(2, 3)).result().shape
    (2, 3)
    """

    def __init__(self, nbytes: int, result: Callable[[], Floats]) -> None:
        """Any thread may call `result`, any number of times."""
        self.nbytes, self.result = nbytes, result

    @classmethod
    def of(cls, numbers: Floats) -> "Arriving":
        """Numbers that are here already."""
        return cls(numbers.nbytes, lambda: numbers)

    def then(self, rearrange: Callable[[Floats], Floats]) -> "Arriving":
        return Arriving(self.nbytes, lambda: rearrange(self.result()))
