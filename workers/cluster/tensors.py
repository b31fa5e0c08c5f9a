"""Tensors on their way from GPU jobs to CPU jobs: raw float32, one for each batch and head.

A tensor's key holds the database's UUID and the claim that computed it. Keys must never collide,
because the wrong tensor would pass every later check.

The key's hash says which store to try first. If that one is down or full, the next is used, so a
reader tries them all, and the work goes on as long as any store works.
"""

import os
import re
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from attnflow.core import timers
from attnflow.core.arrays import Floats
from attnflow.core.network.layout import NUMBER
from attnflow.errors import BrokerError
from attnflow.helpers.sizes import format_size
from attnflow.workers.cluster.broker import Broker
from attnflow.workers.cluster.stores import RedisStore, Store, open_stores

VARIABLE = "ATTNFLOW_TENSOR_STORE"
# A tensor's key is JOB.TOKEN.RANDOM:HEAD. Anything else in a store is not ours to delete.
_KEY = re.compile(r"(?P<name>[0-9]+\.[0-9]+\.[0-9a-f]+):(?P<head>-?[0-9]+)")


class Tensors:
    def __init__(self, broker: Broker, database: str, address: str | None = None) -> None:
        address = address or os.environ.get(VARIABLE)
        self.stores = open_stores(address, database) if address else [RedisStore(broker, database)]
        self.label = ",".join(store.label for store in self.stores) if address else None
        self._failed_at: dict[Store, float] = {}

    def put(self, name: str, heads: Sequence[int], tensors: Floats) -> None:
        space: dict[Store, tuple[int, int]] = {}  # The bytes in use, and the limit.
        for head, tensor in zip(heads, tensors.astype(NUMBER, copy=False), strict=True):
            errors: list[BrokerError] = []
            for store in self._in_turn(key := f"{name}:{head}"):
                with self._trying(store, errors):
                    used, limit = space.get(store) or store.space()
                    _check_room(store, tensor.nbytes, used, limit)
                    store.put(key, tensor.data.cast("B"))
                    if used + tensors.nbytes < limit / 2 or not limit:  # No need to ask again.
                        space[store] = used, limit
                    break
            else:
                self._raise_any(errors)

    def get(self, name: str, head: int) -> bytes | None:
        """The tensor, or None if it is lost, or in a store that is down while another works."""
        errors: list[BrokerError] = []
        for store in self._in_turn(key := f"{name}:{head}"):
            with self._trying(store, errors):
                if data := store.get(key):
                    return data
        if len(errors) == len(self.stores):
            self._raise_any(errors)
        return None

    def discard(self, name: str, heads: Iterable[int]) -> None:
        """Delete tensors. If a store cannot be reached, a later `sweep` deletes them."""
        keys = [f"{name}:{head}" for head in heads]
        for store in self.stores:
            if len(self.stores) == 1 or not self._just_failed(store):
                with self._trying(store, []):
                    store.delete(keys)

    def sweep(self, read_needed: Callable[[], set[tuple[str, int | None]]]) -> None:
        """Delete the tensors that no job needs. Raises at the end if a store failed."""
        errors: list[BrokerError] = []
        for store in self.stores:
            with self._trying(store, errors):
                keys = store.keys()
                # Read after the keys: a tensor is named in the database before it is written, so
                # every listed key is already known there.
                needed = read_needed() if keys else set()
                if orphans := [key for key in keys if _is_orphan(key, needed)]:
                    store.delete(orphans)
        self._raise_any(errors)

    def identity(self) -> str:
        """A string that is equal for workers with the same stores. Empty if a store is down."""
        with suppress(BrokerError):
            return ",".join(sorted(store.identity() for store in self.stores))
        return ""

    def mismatches(self, workers: Iterable[Any]) -> list[str]:
        """A warning for each of these workers that uses other stores than ours."""
        own = self.identity()
        return [
            f"{w.name} uses another tensor store ({w.tensor_store or 'its broker'}); give every "
            "worker the same --tensor-store."
            for w in workers
            if own and w.store_identity and w.store_identity != own
        ]

    def limit(self) -> int:
        """The bytes that all stores may take together; 0 if one has no limit."""
        limits: list[int] = []
        errors: list[BrokerError] = []
        for store in self.stores:
            with self._trying(store, errors):
                limits.append(store.space()[1])
        self._raise_any(errors)
        return sum(limits) if all(limits) else 0

    def can_never_hold(self, size: int) -> bool:
        """Whether `size` bytes are too many for the stores, however long one waits."""
        with suppress(BrokerError):
            used, limits = zip(*(store.space() for store in self.stores), strict=True)
            return all(limits) and sum(used) < sum(limits) < 3 * size
        return False

    def _raise_any(self, errors: list[BrokerError]) -> None:
        if errors:
            meanwhile = " The other stores do its work meanwhile." * (
                len(errors) < len(self.stores)
            )
            raise type(errors[0])(" ".join(sorted(map(str, errors))) + meanwhile) from errors[0]

    def _in_turn(self, key: str) -> list[Store]:
        first = zlib.crc32(key.encode()) % len(self.stores)
        return sorted(self.stores[first:] + self.stores[:first], key=self._just_failed)

    def _just_failed(self, store: Store) -> bool:
        """Whether a store failed just now. It is then tried last, since a try may time out."""
        return time.monotonic() - self._failed_at.get(store, -1e9) < timers.GRACE

    @contextmanager
    def _trying(self, store: Store, errors: list[BrokerError]) -> Iterator[None]:
        try:
            yield
        except BrokerError as error:
            self._failed_at[store] = time.monotonic()
            errors.append(error)


def _is_orphan(key: str, needed: set[tuple[str, int | None]]) -> bool:
    """Whether this is the key of one of our tensors, which no job needs any more."""
    if not (parts := _KEY.fullmatch(key)):
        return False
    return needed.isdisjoint({(parts["name"], None), (parts["name"], int(parts["head"]))})


def _check_room(store: Store, size: int, used: int, limit: int) -> None:
    """Keep a store from filling up: a full Redis refuses the very messages that would empty it."""
    if limit and used + 1.25 * size > 0.9 * limit:
        bound = "its maxmemory" if isinstance(store, RedisStore) else "its free space"
        raise BrokerError(
            f"{store.label} has no room for {format_size(size)} of tensors under {bound} of "
            f"{format_size(limit)}; raise that, or lower --tensor-budget."
        )
