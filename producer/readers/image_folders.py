"""Folders of images. A metadata file lists them, or else each subfolder is a label."""

import os
from collections.abc import Sequence
from pathlib import Path

from attnflow.core.images.picture import SUFFIXES
from attnflow.producer.options import Reading
from attnflow.producer.readers.splits import Files, split_names


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def images_below(folder: Path) -> set[str]:
    """Their absolute, normalised paths."""
    return {os.path.normpath(path) for path in folder.absolute().rglob("[!.]*") if is_image(path)}


def image_files(folder: Path, images: Sequence[Path], reading: Reading) -> Files:
    """`images` are relative to the folder."""
    files: Files = []
    splits = split_names([path.parent / "_" for path in images], reading)
    for path, split in zip(images, splits, strict=True):
        subfolders = [name for name in path.parent.parts if name.lower() != split]
        fields = {"split": split, "label": "/".join(subfolders)}
        files.append((folder / path, {name: value for name, value in fields.items() if value}))
    return files
