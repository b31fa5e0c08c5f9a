"""The folders that `save_to_disk` of the `datasets` library writes."""

import json
from pathlib import Path
from typing import Any

from attnflow.errors import CorpusError, first_line
from attnflow.producer.options import Reading

_STATE, _INFO, _SPLITS = "state.json", "dataset_info.json", "dataset_dict.json"


def is_saved_dataset(folder: Path, reading: Reading) -> bool:
    """Under another --format, such a folder is searched for that format's files, like any other."""
    has_state = all((folder / name).is_file() for name in (_STATE, _INFO))
    return reading.format in (None, "arrow") and (has_state or (folder / _SPLITS).is_file())


def dataset_files(folder: Path) -> list[tuple[Path, dict[str, Any]]]:
    """The Arrow files that the dataset lists, each with its split if there are splits.

    Other Arrow files in the folder are caches, which hold the same rows again.
    """
    try:
        if not (folder / _SPLITS).is_file():
            return [(file, {}) for file in _shards(folder)]
        splits = json.loads((folder / _SPLITS).read_bytes())["splits"]
        return [(file, {"split": split}) for split in splits for file in _shards(folder / split)]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise CorpusError(
            f"Cannot read the dataset in {folder}: {first_line(error)}. Save it again with "
            "save_to_disk, or name its .arrow files."
        ) from error


def _shards(folder: Path) -> list[Path]:
    state = json.loads((folder / _STATE).read_bytes())
    return [folder / shard["filename"] for shard in state["_data_files"]]
