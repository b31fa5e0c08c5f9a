"""Finding a model, and pinning exactly which one it is."""

import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from attnflow.core.settings import Settings
from attnflow.errors import AttnflowError, ModelError, first_line

_FOLDER_REVISION = "sha256:"
_MODEL_FILES = (
    *("config.json", "*.safetensors", "pytorch_model*.bin", "*.index.json"),
    *("tokenizer*.json", "vocab.*", "merges.txt", "*.model", "*_tokens*.json"),
)


class Pin(NamedTuple):
    """A Hub id and its commit, or a folder's full path and a hash of its files."""

    model: str
    revision: str

    @classmethod
    def of(cls, settings: Settings) -> "Pin":
        """The model of a stored run."""
        assert settings.revision
        return cls(settings.model, settings.revision)

    @property
    def is_folder(self) -> bool:
        return self.revision.startswith(_FOLDER_REVISION)

    def arguments(self) -> dict[str, Any]:
        """The keywords for `from_pretrained` to load exactly this, and run none of its code."""
        return {"revision": None if self.is_folder else self.revision, "trust_remote_code": False}

    def verify(self) -> None:
        """Refuse a folder that is not what it was when it was pinned."""
        if self.is_folder and _hash_folder(Path(self.model)) != self.revision:
            raise ModelError(
                f"The files in {self.model} have changed since the run began; restore them, or "
                "start a new run."
            )


def pin(model: str, revision: str | None) -> Pin:
    """Find a folder or a Hub model. A model that is cached needs no network."""
    folder = Path(os.path.expanduser(model))  # noqa: PTH111 (Path's own raises on an unknown ~user)
    if not (os.path.isdir(folder) or model.startswith(("/", ".", "~"))):  # noqa: PTH112
        return Pin(model, _find_commit(model, revision))
    found = Pin(str(folder.resolve()), _hash_folder(folder))
    if revision not in (None, found.revision):
        raise ModelError(
            f"{model} is a folder, and not at revision {revision}; leave out --revision."
        )
    return found


@contextmanager
def loading(model: str) -> Iterator[None]:
    """Silence transformers' advice, and turn whatever it raises into one line."""
    from transformers.utils import logging as chatter

    level, bars = chatter.get_verbosity(), chatter.is_progress_bar_enabled()
    chatter.set_verbosity(logging.CRITICAL)
    chatter.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        yield
    except AttnflowError:
        raise
    except Exception as error:
        raise ModelError(
            f"Cannot load {model}: {first_line(error)}. Check its files, or choose another --model."
        ) from error
    finally:
        chatter.set_verbosity(level)
        if bars:
            chatter.enable_progress_bar()  # type: ignore[no-untyped-call]


def _find_commit(model: str, revision: str | None) -> str:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(model, "config.json", revision=revision)).parent.name
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"{model} has no revision {revision}; check --revision.") from error
    except errors.GatedRepoError as error:
        raise ModelError(
            f"{model} is gated; accept its terms, then run `hf auth login`."
        ) from error
    except Exception as error:
        at = f" at revision {revision}" if revision else ""
        raise ModelError(
            f"Cannot find the model {model!r}{at}: it is not a folder, not cached, and the Hugging "
            "Face Hub did not supply it. Check the name and the network, or run `hf auth login` "
            "for a private model."
        ) from error


def _hash_folder(folder: Path) -> str:
    try:
        if not (folder / "config.json").is_file():
            raise ModelError(
                f"There is no model in {folder}: it has no config.json on this machine. Give a "
                "folder written by save_pretrained, or a Hub id."
            )
        paths = sorted(
            {path for name in _MODEL_FILES for path in folder.glob(name) if path.is_file()}
        )
        files = "".join(f"{path.name} {_hash_file(path, _stamp(path))}\n" for path in paths)
    except OSError as error:
        raise ModelError(f"Cannot read the model in {folder}: {error.strerror}.") from error
    return _FOLDER_REVISION + hashlib.sha256(files.encode()).hexdigest()[:40]


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns


@lru_cache(maxsize=256)
def _hash_file(path: Path, stamp: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
