"""From a prompt with images to a vision-language model's tokens. Each image is one of them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from attnflow.attention.checkpoints.generation_config import Generation
from attnflow.attention.checkpoints.model_info import ModelInfo
from attnflow.attention.images.processor import Processor, Unrolled
from attnflow.attention.tokenizing.chat import Chat, Messages, Templated
from attnflow.attention.tokenizing.chat_tracing import placeholder
from attnflow.attention.tokenizing.tokenizer import Tokenizer
from attnflow.core.images.families import PROMPTS
from attnflow.core.options.settings import Settings
from attnflow.core.text.records import Record, Tokenized, Turn
from attnflow.errors import SentenceError, SettingsError

_IMAGE = "\ue003"  # Within a message's content, until that is divided into blocks.


class PromptReader(Tokenizer):
    """These models were trained on images in chats, so the template is always applied."""

    def __init__(
        self, processor: Processor, info: ModelInfo, settings: Settings, generation: Generation
    ) -> None:
        if settings.weights not in ("attention", "relevance"):
            raise SettingsError(
                "With images in a prompt, --weights is attention or relevance, whose memory grows "
                "only in step with the cells. Use --preset explain or cite; `evaluate` takes "
                "--spans sentences."
            )
        processor.check(settings.processor_option)
        self._processor = processor
        scores = tuple(name for name in settings.scores if name != "saliency")  # It always is.
        settings = replace(settings, images=PROMPTS, chat=True, scores=scores)
        super().__init__(processor.tokenizer, info, settings, generation)

    def _make_chat(self, backend: Any, settings: Settings) -> Chat:
        return _ImageChat(self._processor, settings)

    def _tokenize_one(self, record: Record, encoded: Any) -> Tokenized:
        found = super()._tokenize_one(record, encoded)
        if found.error or not record.images:
            return found
        encoding, tokens = found.encoding, list(found.tokens)
        unrolled = _unrolled(self._processor, self.settings, record)
        length = len(encoding) + sum(len(each.ids) - 1 for each in unrolled)
        if (length := length + (self.settings.generate or 0)) > (self.info.positions or length):
            raise SentenceError(
                f"with its images' cells it has {length:,} tokens, and the model reads "
                f"{self.info.positions:,}; use fewer images, or fewer tiles (--processor-option)"
            )
        cells = [each.cells.copy() for each in unrolled]
        for number, picture in enumerate(record.images):
            position = found.spans.index((picture.char_start, picture.char_end))
            cells[number]["image"], cells[number]["position"] = number, position
            token, tokens[position] = encoding[position], f"[image {number}]"
            token["id"], token["image"], token["special"], token["kept"] = picture.key, 1, 0, 1
        return found._replace(tokens=tokens, images=record.images, cells=np.concatenate(cells))


class _ImageChat(Chat):
    """The template gets each message as blocks of text and images, as from the processor."""

    def __init__(self, processor: Processor, settings: Settings) -> None:
        super().__init__(processor.tokenizer, settings)
        self._processor, self._settings = processor, settings

    def encode(self, record: Record, *, answered: bool = False) -> Templated:
        for token in (self._processor.placeholder, self._processor.cell_token, _IMAGE):
            if token in record.text:
                raise SentenceError(f"it holds {token!r}, and no image for that place")
        found = super().encode(record, answered=answered)
        positions = [n for n, id_ in enumerate(found.ids) if id_ == self._processor.vision.cell_id]
        for position, picture in zip(positions, record.images, strict=True):
            found.spans[position] = picture.char_start, picture.char_end
            roles = (role for role, _, end in record.turns or () if picture.char_end <= end)
            found.roles[position] = next(roles, "user")
        return found

    def _divide(
        self, record: Record, turns: Sequence[Turn]
    ) -> tuple[Sequence[Turn], list[tuple[str, str]]]:
        """A line break beside an image only sets it apart, so the model does not get it."""
        passages, contents, text = list[Turn](), [], record.text
        for role, start, end in turns:
            inside = [each for each in record.images if start <= each.char_start < end]
            starts = [
                start,
                *(each.char_end + text.startswith("\n", each.char_end) for each in inside),
            ]
            ends = [
                *(each.char_start - text.endswith("\n", 0, each.char_start) for each in inside),
                end,
            ]
            real, marked = [], []
            for a, b in zip(starts, ends, strict=True):
                real.append(text[a:b] if a < b else "")
                marked.append(real[-1] and placeholder(len(passages)))
                if a < b:
                    passages.append(Turn(role, a, b))
            contents.append((_IMAGE.join(real), _IMAGE.join(marked)))
        return passages, contents

    def _render(self, messages: Messages, variables: dict[str, Any], **ending: bool) -> str:
        in_blocks = [each | {"content": _blocks(each["content"] or "")} for each in messages]
        return super()._render(in_blocks, variables, **ending)

    def _finished(self, templated: str, record: Record) -> str:
        first, *rest = templated.split(self._processor.placeholder)
        if len(rest) != len(record.images):
            raise SentenceError("the chat template leaves out an image; put it in a user's message")
        pairs = zip(_unrolled(self._processor, self._settings, record), rest, strict=True)
        cell = self._processor.cell_token
        return first + "".join(f"{x.before}{cell}{x.after}{following}" for x, following in pairs)


def _blocks(content: str) -> list[dict[str, str]]:
    parts = [*filter(None, re.split(f"({_IMAGE})", content))] or [""]
    return [{"type": "image"} if x == _IMAGE else {"type": "text", "text": x} for x in parts]


def _unrolled(processor: Processor, settings: Settings, record: Record) -> list[Unrolled]:
    sizes = ((each.width, each.height) for each in record.images)
    return [processor.unrolled(size, settings.processor_option) for size in sizes]
