"""Text to tokens, with the positions that a run's settings drop and drain."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any, Self

import numpy as np
import transformers

from attnflow.attention.hub import Pin, loading
from attnflow.attention.shape import Shape, fit_to_model, read_shape
from attnflow.errors import ModelError, SettingsError
from attnflow.records import TOKEN, Encoding, Record, Tokenized
from attnflow.settings import Settings

_LONGEST_BY_DEFAULT = 512


class Tokenizer:
    """A model's tokenizer, bound to settings that it has checked and completed."""

    def __init__(self, backend: Any, shape: Shape, settings: Settings) -> None:
        if not getattr(backend, "is_fast", False):
            raise ModelError(
                f"The tokenizer of {settings.model} gives no character offsets; choose a model "
                "with a tokenizer.json."
            )
        if len(backend) <= len(backend.all_special_ids) + 1:
            raise ModelError(
                f"{settings.model} has no tokenizer files; save them there with "
                "tokenizer.save_pretrained."
            )
        self._backend = backend
        # An unknown word and a mask stand for text, so they are not special.
        self._special = set(backend.all_special_ids) - {backend.mask_token_id}
        if backend.unk_token_id not in (backend.eos_token_id, backend.bos_token_id):
            self._special.discard(backend.unk_token_id)
        self._spelling = cache(self._spell)
        self.shape = shape
        self.settings = replace(fit_to_model(settings, shape), max_tokens=self._limit(settings))
        self.heads = self.settings.head_ids(shape.n_heads)
        self._check_target()

    @classmethod
    def load(cls, pin: Pin, settings: Settings) -> Self:
        backend, shape = _read_files(pin)
        return cls(backend, shape, replace(settings, model=pin.model, revision=pin.revision))

    def tokenize(self, records: Sequence[Record]) -> list[Tokenized]:
        results = []
        limit = self.settings.max_tokens
        for record, pieces in zip(records, self._encode(records, None), strict=True):
            if record.error:
                results.append(Tokenized(np.zeros(0, TOKEN), [], [], False, record.error))
                continue
            truncated = limit is not None and len(pieces) > limit
            if truncated:
                (pieces,) = self._encode([record], limit)
            results.append(self._describe(record, pieces, truncated))
        return results

    def _encode(self, records: Sequence[Record], limit: int | None) -> list[Any]:
        if not records:
            return []
        side, self._backend.truncation_side = self._backend.truncation_side, "right"
        try:
            texts = [record.text for record in records]
            encoded = self._backend(texts, truncation=bool(limit), max_length=limit, verbose=False)
        finally:
            self._backend.truncation_side = side
        return list(encoded.encodings)

    def _describe(self, record: Record, pieces: Any, truncated: bool) -> Tokenized:
        ids, added = pieces.ids, pieces.special_tokens_mask
        spans = [
            None if is_added else _trim(record.text, *span)
            for is_added, span in zip(added, pieces.offsets, strict=True)
        ]
        tokens = [
            self._spelling(id_) or (record.text[slice(*span)] if span else "")
            for id_, span in zip(ids, spans, strict=True)
        ]
        encoding = np.zeros(len(ids), TOKEN)
        encoding["id"] = ids
        if "token_type_ids" in self._backend.model_input_names:
            encoding["segment"] = pieces.type_ids
        encoding["special"] = [a or id_ in self._special for a, id_ in zip(added, ids, strict=True)]
        encoding["mask"] = encoding["id"] == self._backend.mask_token_id
        error = "the tokenizer finds no token in it" if all(added) else self._mark(encoding)
        if error and truncated:
            error += f" (it was cut to {len(ids)} tokens)"
        return Tokenized(encoding, tokens, spans, truncated, error)

    def _spell(self, token_id: int) -> str | None:
        """A token as people read it, or None for one that holds only part of a character."""
        text: str = self._backend.decode([token_id], clean_up_tokenization_spaces=False)
        return None if "\ufffd" in text or "\0" in text else text.strip() or text or " "

    def _mark(self, encoding: Encoding) -> str | None:
        """Mark the kept tokens and the targets, or say why there are none."""
        drop, target = self.settings.drop, self.settings.target
        encoding["kept"] = ~encoding["special"] if drop == "special" else True
        encoding["kept"][0] &= drop != "first"
        if target == "all":
            encoding["target"] = True
        elif target == "mask":
            encoding["target"] = encoding["mask"]
        elif isinstance(target, int):
            encoding["target"][target : target + 1] = True
        else:
            encoding["target"][0 if target == "first" else -1] = True
        if not encoding["kept"].any():
            return f"--drop {drop} leaves it no token"
        if not encoding["target"].any():
            wanted = self._backend.mask_token if target == "mask" else f"position {target}"
            return f"it has no {wanted} to be the target"
        encoding["target"] &= encoding["kept"]
        return None if encoding["target"].any() else f"--drop {drop} removes its target"

    def _limit(self, settings: Settings) -> int:
        wanted, positions = settings.max_tokens, self.shape.positions
        if wanted is None:
            limit = min(_LONGEST_BY_DEFAULT, self._backend.model_max_length)
            return int(min(limit, positions or limit))
        if positions and wanted > positions:
            raise SettingsError(
                f"{settings.model} takes at most {positions} tokens; lower --max-tokens."
            )
        if wanted <= (added := self._backend.num_special_tokens_to_add()):
            raise SettingsError(
                f"{settings.model} adds {added} tokens of its own; --max-tokens must be more."
            )
        return wanted

    def _check_target(self) -> None:
        """Refuse at once a target that every sentence would lack."""
        model, target, limit = self.settings.model, self.settings.target, self.settings.max_tokens
        if target == "mask" and self._backend.mask_token_id is None:
            raise SettingsError(f"{model} has no mask token; choose another --target.")
        if isinstance(target, int) and limit and target >= limit:
            raise SettingsError(f"--target {target} lies past the limit of {limit} tokens.")
        if self.settings.drop == "special" and target in ("first", "last", 0):
            (pieces,) = self._encode([Record("a")], None)
            if pieces.special_tokens_mask[-1 if target == "last" else 0]:
                raise SettingsError(
                    f"With {model}, --target {target} is a special token, which --drop special "
                    "removes; change either."
                )


@lru_cache(maxsize=2)
def _read_files(pin: Pin) -> tuple[Any, Shape]:
    shape = read_shape(pin)
    with loading(pin.model):
        return transformers.AutoTokenizer.from_pretrained(pin.model, **pin.arguments()), shape


def _trim(text: str, start: int, end: int) -> tuple[int, int]:
    """Leave out the space that byte-level tokenizers count into the next word."""
    word = text[start:end].lstrip()
    return (end - len(word), end) if word else (start, end)
