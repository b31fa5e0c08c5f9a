"""The splits of a data set's folder, named as on the Hugging Face Hub."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from attnflow.errors import CorpusError
from attnflow.producer.options import Reading

Files = list[tuple[Path, dict[str, Any]]]  # Each with the fields that its place implies.

_KEYWORD = re.compile(
    r"(?<![a-z])(train(ing)?|valid(ation)?|val|dev|test(ing)?|eval(uation)?)(?![a-z])"
)
_SHARD = re.compile(r"(?!(?:data|part|shard)-)([\w.]+)-[0-9]{5}-of-[0-9]{5}")


def split_names(places: Sequence[Path], reading: Reading) -> list[str | None]:
    """The split of each file, from its path inside the folder.

    One lone `my-test.txt` is no split, unless --split asks for it.

    >>> names = ["data/dev_a-00000-of-00001.parquet", "train/0.csv", "latest.csv"]
    >>> split_names([*map(Path, names)], Reading())
    ['dev_a', 'train', None]
    """
    names = [_split_of(place) for place in places]
    is_sharded = any(_SHARD.match(place.name) for place in places)
    if is_sharded or reading.split or len({*names} - {None}) > 1:
        return names
    return [None] * len(names)


def chosen_split(files: Files, folder: Path, reading: Reading) -> Files:
    """The files of the --split, or else all."""
    names = [str(fields["split"]) for _, fields in files if "split" in fields]
    listed = ", ".join(dict.fromkeys(names))
    if reading.split is None:
        if len({*names}) > 1:
            reading.warn(
                f"{folder} has the splits {listed}; reading them all, with the field `split`. For "
                f"only one, give --split {names[0]}."
            )
        return files
    if reading.split not in names:
        found = f"its splits are {listed}" if names else "it is no folder of a data set's splits"
        raise CorpusError(f"{folder} has no split {reading.split!r}; {found}. Check --split.")
    return [each for each in files if "split" in each[1] and str(each[1]["split"]) == reading.split]


def _split_of(place: Path) -> str | None:
    if shard := _SHARD.match(place.name):
        return shard[1]
    for folder in reversed(place.parent.parts):
        if _KEYWORD.fullmatch(folder.lower()):
            return folder.lower()
    keyword = _KEYWORD.search(place.name.lower())
    return keyword[1] if keyword else None
