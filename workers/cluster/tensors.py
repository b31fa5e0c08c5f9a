"""Tensors on their way between the stages: raw float32 Redis keys, one for each batch and head.

A key's name holds the database's UUID and the claim that computed it. The wrong tensor would pass
every later check, so none may ever be found under another's name.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import cast

from attnflow.core.arrays import Floats
from attnflow.core.layout import NUMBER
from attnflow.errors import BrokerError
from attnflow.helpers.sizes import format_size
from attnflow.workers.cluster.broker import Broker

# A tensor that outlives this is computed again. It only matters if every worker is gone.
_EXPIRY_SECONDS = 3600


class Tensors:
    def __init__(self, broker: Broker, database: str) -> None:
        self._broker, self._prefix = broker, f"attnflow:{database}:tensor:"

    def put(self, name: str, heads: Sequence[int], tensors: Floats) -> None:
        with self._broker.translating():
            self._check_room(tensors.nbytes)
            for head, tensor in zip(heads, tensors.astype(NUMBER, copy=False), strict=True):
                self._broker.redis.set(
                    self._key(name, head), tensor.data.cast("B"), ex=_EXPIRY_SECONDS
                )

    def get(self, name: str, head: int) -> bytes | None:
        with self._broker.translating():
            return cast(bytes | None, self._broker.redis.get(self._key(name, head)))

    def discard(self, name: str, heads: Iterable[int]) -> None:
        """If Redis cannot be reached, a later sweep will do it."""
        with suppress(BrokerError), self._broker.translating():
            self._broker.redis.delete(*(self._key(name, head) for head in heads))

    def sweep(self, read_needed: Callable[[], set[tuple[str, int | None]]]) -> None:
        """Delete the tensors that no job needs."""
        with self._broker.translating():
            keys = [
                key.decode() for key in self._broker.redis.scan_iter(f"{self._prefix}*", count=1000)
            ]
        # Read second: a key is named in the database before it is written, so none of these can
        # be too new to be known.
        needed = read_needed() if keys else set()
        for key in keys:
            name, _, head = key.removeprefix(self._prefix).rpartition(":")
            if not needed & {(name, None), (name, int(head))}:
                self.discard(name, [int(head)])

    def _key(self, name: str, head: int) -> str:
        return f"{self._prefix}{name}:{head}"

    def _check_room(self, size: int) -> None:
        """A full Redis takes no messages either, so nobody would come to empty it."""
        used, limit = memory(self._broker)
        if limit and used + 1.25 * size > 0.9 * limit:
            raise BrokerError(
                f"Redis has no room for {format_size(size)} of tensors under its maxmemory of "
                f"{format_size(limit)}; raise that, or lower --tensor-budget."
            )


def memory(broker: Broker) -> tuple[int, int]:
    """The bytes that Redis uses, and its limit; 0 if it has none, or will not say."""
    info = broker.info("memory")
    return info.get("used_memory", 0), info.get("maxmemory", 0)
