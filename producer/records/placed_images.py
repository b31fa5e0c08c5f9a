"""Putting images into a text or a conversation.

An image stands in the text under a name such as `[image cat.jpg]`. So it has offsets, and is a word
and a span like any other.
"""

import base64
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from attnflow.core.images.cells import IMAGE_WORD
from attnflow.core.images.picture import Picture, as_png, is_pil_image
from attnflow.core.text.records import Record
from attnflow.errors import SentenceError
from attnflow.helpers.text import printable
from attnflow.producer.fields.cells import parse_cell
from attnflow.producer.readers.image_folders import typed_path
from attnflow.producer.records.messages import is_conversation

_BLOCK_KEYS = ("image", "path", "url", "image_url", "base64")


class Images:
    """The images of one record. A path that is given as text is relative to `folder`."""

    def __init__(self, folder: Path = Path()) -> None:
        self._folder = folder
        self.by_name: dict[str, Picture] = {}

    def add(self, given: Any) -> list[str]:
        """Read an image, or a list of them, and return their names."""
        given = parse_cell(given)
        if isinstance(given, list | tuple) or getattr(given, "dtype", None) == "O":
            return [name for each in given for name in self.add(each)]
        if given is None or (isinstance(given, str | float) and str(given) in ("", "nan")):
            return []
        typed, source = _source(given, self._folder)
        picture = Picture.of(source)
        name = f"[image {printable(typed) or picture.digest[:8]}]"
        if self.by_name.setdefault(name, picture).digest != picture.digest:
            self.by_name[name := f"[image {picture.digest[:8]}]"] = picture
        return [name]

    def place(self, text: Any, names: Sequence[str]) -> Any:
        """Each goes in the place of an `<image>` or an empty image block, or else at the start."""
        waiting = list(names)
        if is_conversation(text) and isinstance(messages := parse_cell(text), list):
            placed = [self._in_message(each, waiting) for each in messages]
            if waiting == names and (first := next(filter(_is_users, placed), None)):
                key = _content_key(first)
                first[key] = _opened_by(waiting, first.get(key))
                waiting.clear()
            text = placed
        elif text is None or isinstance(text, str):
            text = _filled(text or "", waiting)
            if waiting == names:
                text, waiting = _opened_by(waiting, text), []
        if waiting:
            raise SentenceError(f"it has {len(names)} images, and places for fewer")
        return text

    def _in_message(self, message: Any, waiting: list[str]) -> Any:
        if not isinstance(message, Mapping):
            return message
        content = message.get(key := _content_key(message))
        if isinstance(content, str):
            return {**message, key: _filled(content, waiting)}
        if isinstance(content, list):
            return {**message, key: [self._in_block(block, waiting) for block in content]}
        return message

    def _in_block(self, block: Any, waiting: list[str]) -> Any:
        if not is_image_block(block):
            return block
        own = next((block[key] for key in _BLOCK_KEYS if block.get(key) is not None), None)
        if isinstance(block.get("base64"), str):
            own = f"data:;base64,{own.rpartition(',')[2]}"  # type: ignore[union-attr]
        return {"type": "text", "text": "\n".join(self.add(own) or [_next_of(waiting)])}


def located(record: Record, by_name: Mapping[str, Picture]) -> Record:
    """With a `Picture` for each place where its text names one."""
    if record.error or not by_name:
        return record
    names = "|".join(map(re.escape, sorted(by_name, key=len, reverse=True)))
    found = [*re.finditer(names, record.text)]
    if lost := by_name.keys() - {match[0] for match in found}:
        return record._replace(error=f"its {min(lost)} is not in the text that the model reads")
    placed = (by_name[m[0]]._replace(char_start=m.start(), char_end=m.end()) for m in found)
    return record._replace(images=tuple(placed), words=None)


def has_image_blocks(value: Any) -> bool:
    """Whether it is a conversation with an image among its messages' blocks."""
    messages = parse_cell(value) if is_conversation(value) else None
    contents = (each.get("content") for each in messages or () if isinstance(each, Mapping))
    return any(any(map(is_image_block, each)) for each in contents if isinstance(each, list))


def is_image_block(block: Any) -> bool:
    return isinstance(block, Mapping) and block.get("type") in ("image", "image_url")


def _source(given: Any, folder: Path) -> tuple[str, Path | bytes]:
    """Its name, if it has one, and its path or bytes."""
    if isinstance(given, Mapping):  # As the Hub's data sets and OpenAI's messages hold one.
        return _source(given.get("bytes") or given.get("path") or given.get("url") or 0, folder)
    if isinstance(given, bytes):
        return "", given
    if is_pil_image(given):
        return "", as_png(given)
    if isinstance(given, os.PathLike):
        return Path(given).name, Path(given)
    if not isinstance(given, str) or "\0" in given:
        raise SentenceError("its image is no path, bytes or PIL image")
    if given.startswith("data:"):
        try:
            return "", base64.b64decode(given.partition(",")[2], validate=True)
        except ValueError:
            raise SentenceError("its image is a data: address, but not in base64") from None
    if re.match(r"[a-z][a-z0-9+]+://", given := given.strip().removeprefix("file://"), re.I):
        raise SentenceError(
            "its image is a URL, and none is fetched; download it, and give its path"
        )
    return given, typed_path(given, folder)


def _filled(text: str, waiting: list[str]) -> str:
    return re.sub(IMAGE_WORD, lambda _: _next_of(waiting), text)


def _next_of(waiting: list[str]) -> str:
    if not waiting:
        raise SentenceError("it has more places for images than images")
    return waiting.pop(0)


def _opened_by(names: Sequence[str], content: Any) -> Any:
    if isinstance(content, list):
        return [*names, *content]
    return "\n".join(filter(None, [*names, content]))


def _content_key(message: Mapping[str, Any]) -> str:
    return "value" if message.get("value") is not None else "content"


def _is_users(message: Any) -> bool:
    role = isinstance(message, dict) and (message.get("role") or message.get("from"))
    return str(role).lower() in ("user", "human")
