"""Writing a file whole, or not at all."""

import os
import signal
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from threading import current_thread, main_thread

from attnflow.errors import SettingsError

PICTURE_FORMS = ("png", "svg", "pdf")
Place = str | os.PathLike[str]


def form_of(path: Place, forms: Iterable[str]) -> str:
    """A file's format, by its extension. Also refuses an unwritable path, before any work."""
    target = Path(path)
    if (form := target.suffix.lower().removeprefix(".")) not in forms:
        raise SettingsError(f"Cannot write {target}: its name must end in .{', .'.join(forms)}.")
    if target.is_dir() or not os.access(target.parent, os.W_OK) or not target.parent.is_dir():
        raise SettingsError(
            f"Cannot write {target}; choose a file in a folder that exists and is writable."
        )
    return form


@contextmanager
def replacing(path: Place) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` only if all goes well."""
    with _draft_beside(target := Path(path)) as draft:
        yield draft
        draft.replace(target)


@contextmanager
def creating(path: Place) -> Iterator[Path]:
    """Like `replacing`, for a file or folder that must be new. Of two writers, only one wins."""
    if os.path.lexists(target := Path(path)):
        raise SettingsError(f"{path} already exists, and may hold other runs; choose a new name.")
    with _draft_beside(target) as draft:
        yield draft
        # Only one process can make the empty entry that the draft then replaces. A hard link would
        # do this in one step, but not for a folder, nor on every file system.
        make, remove = (Path.mkdir, Path.rmdir) if draft.is_dir() else (Path.touch, Path.unlink)
        try:
            make(target, exist_ok=False)
        except FileExistsError:
            raise SettingsError(
                f"{path} already exists: something else made it meanwhile, and it was left as it "
                "is. Give the command again with a new name."
            ) from None
        try:
            draft.replace(target)
        finally:
            if draft.exists():
                remove(target)


@contextmanager
def _draft_beside(target: Path) -> Iterator[Path]:
    """A path in a hidden folder on the target's file system. The folder is removed at the end."""
    try:
        with (
            _cleaning_up_before_termination(),
            tempfile.TemporaryDirectory(prefix=".attnflow-", dir=target.parent) as folder,
        ):
            yield Path(folder, target.name)
    except OSError as error:
        raise SettingsError(
            f"Cannot write {target}: {error.strerror or error}. Choose another place."
        ) from error


@contextmanager
def _cleaning_up_before_termination() -> Iterator[None]:
    """Let SIGTERM or SIGHUP unwind the block, as Ctrl-C does, and only then end the process.

    The process still dies of that signal. A signal that the program handles or ignores is left
    alone, and so is every signal outside the main thread, where Python can set no handler.
    """
    received: list[int] = []

    def unwind(number: int, frame: object) -> None:
        received.append(number)
        if len(received) == 1:  # A second signal must not interrupt the cleaning up.
            raise KeyboardInterrupt

    stops = (signal.SIGTERM, signal.SIGHUP) if current_thread() is main_thread() else ()
    fatal = [number for number in stops if signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in fatal:
            signal.signal(number, unwind)
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
