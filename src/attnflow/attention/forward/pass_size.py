"""How many sentences go through the model at once. A batch takes as many passes as it needs."""

from collections.abc import Callable, Iterator, Sequence

from attnflow.core.network.layout import NUMBER

# A CPU gains nothing from passes larger than this, and loses by their padding.
_CPU_TOKENS = 1024
# What a pass holds at first: so many tokens, and so many bytes of all its heads' attention.
_FIRST_TOKENS, _FIRST_BYTES = 4096, 128 << 20


class PassSize:
    """On a GPU the size doubles for as long as passes fit. On any device it halves when memory
    runs out, and then stays.

    >>> size = PassSize(n_heads=72, on_cpu=True)
    >>> [*size.divide([300] * 5 + [900], memory=1, may_pad=lambda *_: True)]
    [slice(0, 3, None), slice(3, 5, None), slice(5, 6, None)]
    """

    def __init__(self, n_heads: int, on_cpu: bool) -> None:
        """`n_heads` counts those of all layers."""
        self._tokens = _CPU_TOKENS if on_cpu else _FIRST_TOKENS
        self._pairs = _FIRST_BYTES // (NUMBER.itemsize * n_heads)
        self._scale, self._may_grow = 1.0, not on_cpu
        self._under_way: tuple[int, float] = (0, 0.0)  # Of the pass under way: sentences and scale.

    def divide(
        self, lengths: Sequence[int], memory: int, may_pad: Callable[[int, int], bool]
    ) -> Iterator[slice]:
        """The sentences of each pass, of ascending `lengths`. Each pass must have succeeded before
        the next is asked for. `memory` is how many times over a pass holds its attention.
        """
        start = 0
        while start < len(lengths):
            stop, full = start + 1, False
            while stop < len(lengths) and may_pad(lengths[start], lengths[stop]):
                if full := self._needs(stop + 1 - start, lengths[stop], memory) > self._scale:
                    break
                stop += 1
            self._under_way = stop - start, self._needs(stop - start, lengths[stop - 1], memory)
            yield slice(start, stop)
            self._under_way = (0, 0.0)
            if full and self._may_grow:
                self._scale *= 2
            start = stop

    def shrink(self) -> bool:
        """After memory ran out. False if no pass of several sentences was under way."""
        (count, scale), self._under_way = self._under_way, (0, 0.0)
        if count > 1:
            self._scale, self._may_grow = scale / 2, False
        return count > 1

    def _needs(self, count: int, width: int, memory: int) -> float:
        return count * width * max(1 / self._tokens, memory * width / self._pairs)
