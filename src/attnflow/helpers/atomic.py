"""Writing a file whole, or not at all."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from attnflow.errors import SettingsError

PICTURE_FORMS = ("png", "svg", "pdf")
Place = str | os.PathLike[str]


def form_of(path: Place, forms: Iterable[str]) -> str:
    """A file's format, by its ending. Also refuses, before any work, a place where it cannot go."""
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
    target = Path(path)
    try:
        with tempfile.TemporaryDirectory(prefix=".attnflow-", dir=target.parent) as folder:
            yield (draft := Path(folder, target.name))
            draft.replace(target)
    except OSError as error:
        raise SettingsError(
            f"Cannot write {target}: {error.strerror or error}. Choose another place."
        ) from error
