"""Character offsets for SentencePiece tokenizers that have no fast form: Marian's and M2M100's."""

import re
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from attnflow.errors import ModelError

Span = tuple[int, int]
_LANGUAGE_CODE = r"\A>>.*?<<"  # Marian takes it off the front of a text, as one token.


def with_offsets(backend: Any, name: str) -> Any:
    if getattr(backend, "is_fast", False):
        return backend
    if getattr(backend, "separate_vocabs", False):
        raise ModelError(
            f"{name} has separate vocabularies for its two languages, which attnflow cannot read; "
            "choose a model with a shared one."
        )
    if not any(hasattr(backend, model) for model in ("spm_source", "lang_token_to_id")):
        raise ModelError(
            f"The tokenizer of {name} gives no character offsets; choose a model with a "
            "tokenizer.json."
        )
    return _SentencePiece(backend)


@dataclass
class _Encoded:
    """The parts of `tokenizers.Encoding` that attnflow reads."""

    ids: list[int]
    offsets: list[Span]
    sequence_ids: list[int | None]

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def type_ids(self) -> list[int]:
        return [0] * len(self.ids)

    @property
    def special_tokens_mask(self) -> list[bool]:
        return [sequence is None for sequence in self.sequence_ids]


class _SentencePiece:
    """Acts as a fast tokenizer, with transformers' own ids and SentencePiece's offsets."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        added = sorted(backend.added_tokens_encoder, key=len, reverse=True)
        self._added = re.compile(f"({'|'.join(map(re.escape, added))})")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def __len__(self) -> int:
        return len(self._backend)

    def __call__(
        self,
        text: Any = None,
        text_target: Any = None,
        add_special_tokens: bool = True,
        max_length: int | None = None,
        **unused: Any,
    ) -> Any:
        side = "text" if text_target is None else "text_target"
        before, after = self._frame(side) if add_special_tokens else ([], [])
        room = max_length and max_length - len(before) - len(after)
        encodings = []
        for texts in text_target or text:
            tokens = [
                (id_, span, sequence)
                for sequence, part in enumerate([texts] if isinstance(texts, str) else texts)
                for id_, span in zip(self._ids(side, part), self._offsets(side, part), strict=True)
            ]
            rows: list[Any] = [*before, *tokens[:room], *after]
            encodings.append(_Encoded(*([row[n] for row in rows] for n in range(3))))
        return SimpleNamespace(encodings=encodings)

    def _ids(self, side: str, text: str, special: bool = False) -> list[int]:
        found = self._backend(**{side: text}, add_special_tokens=special, verbose=False)
        return list(found["input_ids"])

    def _frame(self, side: str) -> tuple[list[Any], list[Any]]:
        """The special tokens before and after a text."""
        bare, whole = self._ids(side, "a"), self._ids(side, "a", special=True)
        added, start = [(id_, (0, 0), None) for id_ in whole], whole.index(bare[0])
        return added[:start], added[start + len(bare) :]

    def _offsets(self, side: str, text: str) -> list[Span]:
        """transformers splits a text at its added tokens, and gives SentencePiece the rest."""
        marian = getattr(self._backend, "spm_source" if side == "text" else "spm_target", None)
        model = self._backend.sp_model if marian is None else marian
        offsets, start = [], 0
        for number, part in enumerate(self._added.split(text)):
            code = marian is not None and re.match(_LANGUAGE_CODE, part, re.DOTALL)
            whole = len(part) if number % 2 else code.end() if code else 0
            offsets += [(start, start + whole)] * bool(whole)
            pieces = model.encode_as_offset_mapping(part[whole:])["offsets"]
            offsets += [(start + whole + a, start + whole + b) for a, b in pieces]
            start += len(part)
        return offsets
