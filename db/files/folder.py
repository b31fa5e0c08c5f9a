"""The folder of a database's files: finding it, and writing and checking the files in it.

| Path | Holds |
|---|---|
| `_attnflow` | The database's UUID, and a SQLite file's relative path |
| | If it is missing, the folder has moved or is not mounted |
| `RUN/VIEW/*.parquet` | A run's rows of a view |
| `_incoming/` | Parts, and files that are still being written |

Every file's name begins with its run's id, and is never used twice.
"""

import os
import re
import secrets
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, TypeVar

from attnflow.db.runs import RunSpec
from attnflow.errors import FilesError

Result = TypeVar("Result")
MARK, INCOMING = "_attnflow", "_incoming"
_OWN_NAME = re.compile(r"(\d+)-.*[0-9a-f]{16}\.(parquet|part|draft)")


class Written(NamedTuple):
    """What the database records of a file."""

    path: str  # Within the folder.
    n_bytes: int
    checksum: int
    modified: int  # In nanoseconds.


@dataclass(frozen=True)
class Folder:
    path: Path
    uuid: str

    def is_there(self) -> bool:
        try:
            return (self.path / MARK).read_bytes().partition(b"\n")[0] == self.uuid.encode()
        except OSError:
            return False

    def require(self) -> None:
        if not self.is_there():
            raise FilesError(
                f"The database's files are not at {self.path}: its file {MARK} is missing, "
                "unreadable or another database's. Mount the folder or put it back, or set "
                "ATTNFLOW_FILES to its new place."
            )

    def check_unused(self) -> None:
        """Raise any error that `create` would raise, without creating anything."""
        with self._own_errors():
            if self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
                raise self._in_use()
        if not os.access(self.path if self.path.exists() else self.path.parent, os.W_OK):
            raise FilesError(
                f"Cannot make {self.path}; give --files a place in a folder that exists and is "
                "writable."
            )

    def owner(self) -> Path | None:
        """Where its SQLite file lay, as seen from here, when the folder was made."""
        way = (self.path / MARK).read_bytes().partition(b"\n")[2]
        return (self.path / os.fsdecode(way)).resolve() if way else None

    def create(self, owner: Path | None) -> None:
        if not self.is_there():
            self.check_unused()
            with self._own_errors():
                self.path.mkdir(exist_ok=True)
                way = os.path.relpath(owner, self.path) if owner else ""
                try:
                    with (self.path / MARK).open("xb") as mark:
                        mark.write(os.fsencode(f"{self.uuid}\n{way}"))
                except FileExistsError:  # Another database has just taken it.
                    raise self._in_use() from None
                _sync(self.path / MARK, self.path, self.path.parent)

    def _in_use(self) -> FilesError:
        return FilesError(
            f"{self.path} already holds something; give --files a new or an empty folder."
        )

    @contextmanager
    def incoming(self, run_id: int, ending: str) -> Iterator[Path]:
        """A new path to write to. If the block fails, the file is removed."""
        self.require()
        path = self.path / INCOMING / f"{run_id}-{secrets.token_hex(8)}.{ending}"
        try:
            with self._own_errors():
                path.parent.mkdir(exist_ok=True)
                yield path
        except BaseException:
            self.remove([path])
            raise

    def make_durable(self, path: Path) -> Written:
        """Put an incoming file safely on the disk, and describe it."""
        _sync(path, path.parent)
        self.require()  # Or it may have been written below a mount that had just gone.
        status = path.stat()
        return Written(f"{INCOMING}/{path.name}", status.st_size, _sum(path), status.st_mtime_ns)

    def move(self, file: Written, path: str) -> None:
        """Give an incoming file its place. It may be there already, from an earlier try."""
        target = self.path / path
        with self._own_errors():
            if not target.exists():
                target.parent.parent.mkdir(exist_ok=True)
                target.parent.mkdir(exist_ok=True)
                (self.path / file.path).rename(target)
            _sync(*target.parents[:3])

    def checked(self, file: Written, *, thoroughly: bool = False) -> Path:
        """The path of a file that is whole. Reading all of it would take longer than most queries,
        so unless `thoroughly`, its checksum is compared only if its time has changed.
        """
        path = self.path / file.path
        try:
            status = path.stat()
            whole = status.st_size == file.n_bytes
            if whole and (thoroughly or status.st_mtime_ns != file.modified):
                whole = _remembered_sum(path, status.st_ctime_ns) == file.checksum
        except OSError as error:
            raise self.unusable(file, f"cannot be read ({error.strerror})") from error
        if not whole:
            raise self.unusable(file, "is damaged")
        return path

    def read(self, file: Written) -> bytes:
        try:
            data = (self.path / file.path).read_bytes()
        except OSError as error:
            raise self.unusable(file, f"cannot be read ({error.strerror})") from error
        if zlib.crc32(data) != file.checksum:
            raise self.unusable(file, "is damaged")
        return data

    def unusable(self, file: Written, why: str) -> FilesError:
        self.require()
        fix = "Restore it from a backup, or delete its run and repeat it"
        if file.path.startswith(INCOMING):
            fix = "`attnflow retry`, or the run's own command, computes them again"
        return FilesError(
            f"The file {self.path / file.path} {why}, so some results are missing. {fix}."
        )

    def found(self, run: RunSpec) -> dict[str, int]:
        """The files that attnflow has left among the incoming and in a run's own folder, recorded
        or not, each with the id of its run.
        """
        self.require()
        with self._own_errors():
            folders = [self.path / INCOMING, *_inside(self.path / name_of(run))]
            paths = [path for folder in folders for path in _inside(folder)]
        matches = {path: _OWN_NAME.fullmatch(path.name) for path in paths}
        return {
            path.relative_to(self.path).as_posix(): int(match[1])
            for path, match in matches.items()
            if match
        }

    def remove_run(self, run: RunSpec) -> None:
        self.sweep([path for path, owner in self.found(run).items() if owner == run.id])

    def sweep(self, paths: Sequence[str]) -> None:
        """`remove`, but it is an error if any file stays, or could return after a crash."""
        with self._own_errors():
            for path in paths:
                (self.path / path).unlink(missing_ok=True)
            _sync(*filter(Path.exists, {(self.path / path).parent for path in paths}))
        self.remove(paths)
        self.require()

    def remove(self, paths: Iterable[str | Path]) -> None:
        """As far as possible, with the folders of views and runs that this leaves empty."""
        for path in (self.path / each for each in paths):
            with suppress(OSError):
                path.unlink(missing_ok=True)
                if path.parent.name != INCOMING:
                    path.parent.rmdir()
                    path.parent.parent.rmdir()

    @contextmanager
    def _own_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno else str(error)
            raise FilesError(
                f"Cannot write in {self.path}: {cause}. Check the free space, the permissions and "
                "the mount; what is finished stays, and the run can be resumed."
            ) from error


def despite_filing(read: Callable[[], Result]) -> Result:
    """Call `read`, and again if it met a file that a worker had filed or merged meanwhile. Then
    the next snapshot of the database lists other files, so the same error twice is a real one.
    """
    errors = set()
    while True:
        try:
            return read()
        except FilesError as error:
            if str(error) in errors:
                raise
            errors.add(str(error))


def name_of(run: RunSpec) -> str:
    """The name of a run's folder. Spark and others skip one that begins with a dot or a `_`."""
    plain = re.sub(r"[^\w.-]", "_", run.name).lstrip("._").encode()[:200].decode(errors="ignore")
    return plain if plain == run.name else f"{plain or 'run'}+{run.id}"


def _inside(folder: Path) -> list[Path]:
    """Unlike `glob`, this does not take a folder that it may not read for an empty one."""
    try:
        return [*folder.iterdir()]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _sum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


@lru_cache(maxsize=100_000)
def _remembered_sum(path: Path, changed_at: int) -> int:
    """A process reads a file only once, unless it changes."""
    return _sum(path)
