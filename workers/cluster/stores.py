"""The places that hold tensors: a Redis, or a folder. Either may lose what it holds."""

import os
import re
import secrets
import shutil
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from attnflow.errors import BrokerError, BrokerUnavailableError, SettingsError
from attnflow.workers.cluster.broker import Broker

OPTION = "--tensor-store"
# A tensor that outlives this is computed again. It only matters if every worker is gone.
_EXPIRY_SECONDS = 3600
# Redis answers nobody else while it takes a part. It also reuses the memory of small parts, but
# gives that of 8 MiB or more back to the system, which doubles its CPU time.
_PART_BYTES = 2 << 20
# The empty file whose random name tells one folder store from another.
_MARK_PATTERN = "[0-9a-f]" * 8 + ".store"


class Store(Protocol):
    """One database's part of a tensor store. Every method may raise `BrokerError`."""

    label: str

    def put(self, key: str, data: memoryview) -> None: ...

    def get(self, key: str) -> bytes | None: ...

    def delete(self, keys: Sequence[str]) -> None: ...

    def keys(self) -> list[str]:
        """Every key in the store, including any that someone else has put there."""

    def space(self) -> tuple[int, int]:
        """The bytes that it uses, and its limit; 0 if it has none, or will not say."""

    def identity(self) -> str:
        """A string that is the same for all who reach this store, by whatever address."""


class RedisStore:
    """Stores a tensor as a list of parts, written atomically, so that it may have any size."""

    def __init__(self, server: Broker, database: str) -> None:
        self._server, self._redis, self.label = server, server.redis, server.label
        self._prefix = f"attnflow:{database}:tensor:"

    def put(self, key: str, data: memoryview) -> None:
        key = self._prefix + key
        with self._server.own_errors():
            for count, start in enumerate(range(0, len(data), _PART_BYTES), 1):
                steps = self._redis.pipeline(transaction=False)
                if not start:
                    steps.delete(key)
                steps.rpush(key, data[start : start + _PART_BYTES])
                steps.expire(key, _EXPIRY_SECONDS)
                if steps.execute()[-2] != count:
                    raise BrokerUnavailableError(f"Redis at {self.label} lost a part of a tensor.")

    def get(self, key: str) -> bytes | None:
        with self._server.own_errors():
            parts: Any = self._redis.lrange(self._prefix + key, 0, -1)
        return b"".join(parts) or None

    def delete(self, keys: Sequence[str]) -> None:
        with self._server.own_errors():
            self._redis.delete(*(self._prefix + key for key in keys))

    def keys(self) -> list[str]:
        with self._server.own_errors():
            found = self._redis.scan_iter(f"{self._prefix}*", count=1000)
            return [key.decode(errors="replace").removeprefix(self._prefix) for key in found]

    def space(self) -> tuple[int, int]:
        info = self._server.info("memory")
        return info.get("used_memory", 0), info.get("maxmemory", 0)

    def identity(self) -> str:
        with self._server.own_errors():
            if not (known := self._redis.get(mark := "attnflow:store")):
                self._redis.set(mark, secrets.token_hex(4), nx=True)
            found: Any = known or self._redis.get(mark) or b""
        return str(found.decode())


class FolderStore:
    """Stores a tensor as a file, which is complete before any job asks for it."""

    def __init__(self, folder: Path, database: str) -> None:
        self._root, self._folder, self.label = folder, folder / f"attnflow-{database}", str(folder)

    def put(self, key: str, data: memoryview) -> None:
        with self._translating():
            self._make_folder()
            self._write(self._path(key), data)

    def get(self, key: str) -> bytes | None:
        with self._translating(), suppress(FileNotFoundError):
            return self._path(key).read_bytes()
        return None

    def delete(self, keys: Sequence[str]) -> None:
        with self._translating():
            for key in keys:
                self._path(key).unlink(missing_ok=True)

    def keys(self) -> list[str]:
        with self._translating():
            return [path.stem.replace("_", ":") for path in self._folder.glob("*.tensor")]

    def space(self) -> tuple[int, int]:
        """Other programs' files count towards neither the use nor the limit."""
        with self._translating():
            there = next(each for each in (self._root, *self._root.parents) if each.exists())
            return 0, max(shutil.disk_usage(there).free, 1)

    def identity(self) -> str:
        with self._translating():
            self._make_folder()
            if not any(self._folder.glob(_MARK_PATTERN)):
                self._write(self._folder / f"{secrets.token_hex(4)}.store", b"")
            return min((path.stem for path in self._folder.glob(_MARK_PATTERN)), default="")

    def _make_folder(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._share_with_group(self._folder, stat.S_IRWXG)

    def _write(self, path: Path, data: memoryview | bytes) -> None:
        with path.open("wb") as file:
            # By its descriptor, since a sweep may delete the file at any moment.
            self._share_with_group(file.fileno(), stat.S_IRGRP | stat.S_IWGRP)
            file.write(data)

    def _share_with_group(self, entry: Path | int, permissions: int) -> None:
        """Give the store's group those of the `permissions` that it has on the store's folder.

        The umask would often take them away, and other users' workers could then neither read nor
        delete the tensors. Only its owner may change an entry, and no other group gains anything.
        """
        store, own = self._root.stat(), os.stat(entry)  # noqa: PTH116 (it may be a descriptor)
        missing = store.st_mode & permissions & ~own.st_mode
        if missing and (own.st_uid, own.st_gid) == (os.geteuid(), store.st_gid):
            os.chmod(entry, stat.S_IMODE(own.st_mode) | missing)  # noqa: PTH101

    def _path(self, key: str) -> Path:
        return self._folder / f"{key.replace(':', '_')}.tensor"

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BrokerError(
                f"Cannot keep tensors in {self.label}: {error.strerror}. Mend that, or choose "
                f"another {OPTION}."
            ) from error


def open_stores(address: str, database: str) -> list[Store]:
    """Redis URLs with commas between them, or one folder. It connects to nothing."""
    if "://" not in address:
        if re.search(r"^[^/]*:|:.*@", address):  # It is not quoted, since it may hold a password.
            raise SettingsError(
                f"{OPTION} looks like a server's address; write it as redis://HOST:PORT, or give "
                "a folder as ./NAME."
            )
        return [FolderStore(Path(address).expanduser().absolute(), database)]
    urls = dict.fromkeys(filter(None, map(str.strip, address.split(","))))
    servers = [Broker(url, OPTION) for url in urls]
    return [RedisStore(server, database) for server in servers]
