"""Finding a model, and pinning exactly which one it is."""

import hashlib
import json
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from attnflow.core.images.families import how_it_sees
from attnflow.core.options.settings import Settings
from attnflow.errors import AttnflowError, ModelError, first_line

_FOLDER_REVISION = "sha256:"
_CONFIG, _ADAPTER = "config.json", "adapter_config.json"
# The files of a sentence-transformers model.
MODULES_FILE, READING_FILE = "modules.json", "sentence_bert_config.json"
PROMPTS_FILE = "config_sentence_transformers.json"
_MODEL_FILES = (
    *(_CONFIG, "*.safetensors", "pytorch_model*.bin", "*.index.json", _ADAPTER, "adapter_*.bin"),
    *("tokenizer*.json", "vocab.*", "merges.txt", "*.model", "*.spm", "*_tokens*.json"),
    *(MODULES_FILE, READING_FILE, PROMPTS_FILE),
)
# How long to wait for the Hub when a model is cached, and how long to trust what that showed.
_HUB_SECONDS, _TRUSTED_SECONDS = 3, 60


class Pin(NamedTuple):
    """A Hub id and its commit, or a folder's full path and a hash of its files."""

    model: str
    revision: str
    base: "Pin | None" = None  # The base model, if this is an adapter.

    @classmethod
    def of(cls, settings: Settings) -> "Pin":
        """The model of a stored run."""
        assert settings.revision
        base = settings.base_model and cls(settings.base_model, settings.base_revision or "")
        return cls(settings.model, settings.revision, base or None)

    def record_in(self, settings: Settings) -> Settings:
        pinned = replace(settings, model=self.model, revision=self.revision)
        if self.base:
            return replace(pinned, base_model=self.base.model, base_revision=self.base.revision)
        return pinned

    @property
    def is_folder(self) -> bool:
        return self.revision.startswith(_FOLDER_REVISION)

    def arguments(self) -> dict[str, Any]:
        """The keywords that make `from_pretrained` load this revision, with no remote code."""
        source = {"revision": None} if self.is_folder else _source(self.model, self.revision)
        return source | {"trust_remote_code": False}

    def file(self, name: str) -> Path | None:
        """None if the model has no such file. Raises if the Hub does not answer."""
        if self.is_folder:
            return path if (path := Path(self.model, name)).is_file() else None
        from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

        if known := try_to_load_from_cache(self.model, name, revision=self.revision):
            return Path(known) if isinstance(known, str) else None
        try:
            return Path(hf_hub_download(self.model, name, **_source(self.model, self.revision)))
        except errors.EntryNotFoundError as error:
            # A mirror's 404 lacks the Hub's own header, and comes wrapped as a failure to connect.
            responses = (getattr(each, "response", None) for each in (error, error.__cause__))
            if any(response is not None and response.status_code == 404 for response in responses):
                return None
            raise

    def verify(self) -> None:
        """Raise if a folder's files have changed since it was pinned."""
        if self.base:
            self.base.verify()
        if self.is_folder and _hash_folder(Path(self.model)) != self.revision:
            raise ModelError(
                f"The files in {self.model} have changed since the run began; restore them, or "
                "start a new run."
            )


def pin_for(settings: Settings) -> Pin:
    return pin(settings.model, settings.revision, settings.base_model, settings.base_revision)


def pin(
    model: str,
    revision: str | None,
    base_model: str | None = None,
    base_revision: str | None = None,
) -> Pin:
    """Pin a folder or a Hub model, and an adapter's base. Cached models work offline."""
    found = _find(model, revision, "--revision")
    if not _is_adapter(found):
        if base_model or base_revision:
            raise ModelError(f"{model} is no adapter; leave out --base-model and --base-revision.")
        return found
    saved = read_adapter_config(found)
    if base_model is None:
        base_model = saved.get("base_model_name_or_path")
        base_revision = base_revision or saved.get("revision")
    try:
        if not base_model:
            raise ModelError("Its adapter_config.json names none.")
        if _is_adapter(base := _find(base_model, base_revision, "--base-revision")):
            raise ModelError(f"{base_model} is an adapter too.")
    except ModelError as error:
        raise ModelError(
            f"The adapter {model} needs its base, which --base-model can name. {error}"
        ) from error
    return found._replace(base=base)


def model_type_of(found: Pin) -> str:
    """Read without transformers, which is slow to import. Loading reports any fault in the file."""
    return _type_in((found.base or found).file(_CONFIG))


def _type_in(config: Path | None) -> str:
    with suppress(OSError, ValueError, LookupError, TypeError):
        return str(json.loads(Path(config or "").read_bytes())["model_type"])
    return ""


def read_adapter_config(adapter: Pin) -> dict[str, Any]:
    try:
        file = adapter.file(_ADAPTER)
        assert file
        saved = dict(json.loads(file.read_bytes()))
    except Exception as error:
        raise ModelError(
            f"Cannot read the {_ADAPTER} of {adapter.model}: {first_line(error)}. Check its files."
        ) from error
    require_lora(saved, adapter.model)
    return saved


def require_lora(saved: dict[str, Any], name: str) -> None:
    # An activated LoRA acts on only some tokens, and needs peft's own forward pass to say which.
    kind = "activated LoRA" if saved.get("alora_invocation_tokens") else saved.get("peft_type")
    if kind != "LORA":
        raise ModelError(
            f"{name} is an adapter of the kind {kind}, and attnflow reads only LoRA. "
            "If peft can merge it into its base, save that and give it as --model."
        )


@contextmanager
def loading(model: str) -> Iterator[None]:
    """Silence transformers' advice, and turn whatever it raises into one line."""
    from transformers.utils import logging as hf_logging

    level, bars = hf_logging.get_verbosity(), hf_logging.is_progress_bar_enabled()
    hf_logging.set_verbosity(logging.CRITICAL)
    hf_logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        yield
    except AttnflowError:
        raise
    except Exception as error:
        raise ModelError(
            f"Cannot load {model}: {first_line(error)}. Check its files, or choose another --model."
        ) from error
    finally:
        hf_logging.set_verbosity(level)
        if bars:
            hf_logging.enable_progress_bar()  # type: ignore[no-untyped-call]


def _find(model: str, revision: str | None, flag: str) -> Pin:
    folder = Path(os.path.expanduser(model))  # noqa: PTH111 (Path's own raises on an unknown ~user)
    if not (os.path.isdir(folder) or model.startswith(("/", ".", "~"))):  # noqa: PTH112
        return Pin(model, _find_commit(model, revision, flag))
    found = Pin(str(folder.resolve()), _hash_folder(folder))
    if revision not in (None, found.revision):
        raise ModelError(f"{model} is a folder, and not at revision {revision}; leave out {flag}.")
    return found


def _is_adapter(found: Pin) -> bool:
    try:
        adapter = found.file(_ADAPTER)
    except Exception:  # A cached full model must work offline. `Checkpoint` checks again.
        return False
    if adapter and found.is_folder and any(Path(found.model).glob("model*.safetensors")):
        raise ModelError(
            f"{found.model} holds both a whole model and an adapter, which may or may not be "
            "merged into it; move either to a folder of its own."
        )
    return adapter is not None


def _find_commit(model: str, revision: str | None, flag: str) -> str:
    from huggingface_hub import errors, hf_hub_download

    try:
        source = _source(model, revision)
        with suppress(errors.EntryNotFoundError):
            return Path(hf_hub_download(model, _CONFIG, **source)).parent.name
        return Path(hf_hub_download(model, _ADAPTER, **source)).parent.name
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"{model} has no revision {revision}; check {flag}.") from error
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


def _source(model: str, revision: str | None) -> dict[str, Any]:
    """The keywords that find a Hub model's files. If it is cached and the Hub is down, only the
    cache is used: the library would retry for 23 s for each file that the model does not have.
    """
    from huggingface_hub import try_to_load_from_cache

    files = (try_to_load_from_cache(model, name, revision=revision) for name in (_CONFIG, _ADAPTER))
    cached = any(isinstance(file, str) for file in files)
    offline = cached and not _hub_answers(model, time.monotonic() // _TRUSTED_SECONDS)
    return {"revision": revision, "local_files_only": offline}


@lru_cache(maxsize=16)
def _hub_answers(model: str, period: float) -> bool:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    seconds = float(os.environ.get("HF_HUB_ETAG_TIMEOUT") or _HUB_SECONDS)
    try:
        get_hf_file_metadata(hf_hub_url(model, _CONFIG), timeout=seconds)
    except Exception as error:  # Such as "no such file", which is an answer.
        return getattr(getattr(error, "response", None), "status_code", 0) in (401, 403, 404)
    return True


def _hash_folder(folder: Path) -> str:
    try:
        if not any((folder / name).is_file() for name in (_CONFIG, _ADAPTER)):
            raise ModelError(
                f"There is no model in {folder}: it has no config.json on this machine. Give a "
                "folder written by save_pretrained, or a Hub id."
            )
        names = {path.name for pattern in _MODEL_FILES for path in folder.glob(pattern)}
        if how_it_sees(_type_in(folder / _CONFIG)):
            names |= {"preprocessor_config.json", "processor_config.json"}
        paths = {name: folder / name for name in sorted(names | _module_configs(folder))}
        files = "".join(
            f"{name} {_hash_file(path, _stamp(path))}\n"
            for name, path in paths.items()
            if path.is_file()
        )
    except OSError as error:
        raise ModelError(f"Cannot read the model in {folder}: {error.strerror}.") from error
    return _FOLDER_REVISION + hashlib.sha256(files.encode()).hexdigest()[:40]


def module_config(module: dict[str, Any]) -> str:
    """The file that describes an entry of the `MODULES_FILE`, such as the pooling."""
    return Path(module["path"], _CONFIG).as_posix()


def _module_configs(folder: Path) -> set[str]:
    with suppress(FileNotFoundError, ValueError, TypeError, KeyError):
        modules = json.loads((folder / MODULES_FILE).read_bytes())
        return set(map(module_config, modules))
    return set()


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns


@lru_cache(maxsize=256)
def _hash_file(path: Path, stamp: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
