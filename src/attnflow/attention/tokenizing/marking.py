"""Marking a text's tokens: which are special, which `--drop` keeps and which `--target` selects."""

from functools import cache
from operator import not_
from typing import Any

import numpy as np

from attnflow.attention.tokenizing.token_texts import TokenTexts
from attnflow.core.options.settings import Settings
from attnflow.core.options.values import ANSWER_TARGET, FIELD_TARGET
from attnflow.core.text.records import TOKEN, Encoding, Record, Tokenized
from attnflow.core.text.words import assign_words, tokens_of, words_of


class Marker:
    def __init__(self, backend: Any, settings: Settings, token_texts: TokenTexts) -> None:
        self._backend, self._settings, self._token_texts = backend, settings, token_texts
        # An unknown word and a mask stand for text, so they are not special.
        self._mask = backend.mask_token_id
        self.special_ids = set(backend.all_special_ids) - {self._mask}
        if backend.unk_token_id not in (backend.eos_token_id, backend.bos_token_id):
            self.special_ids.discard(backend.unk_token_id)
        self._all_are_targets = (settings.drop, settings.target) == ("none", "all")
        self._token_bytes = cache(self._pack)

    def mark(
        self, record: Record, ids: list[int], segments: Any, spans: list[Any], whole: list[Any]
    ) -> Tokenized:
        """`spans` has None for each token that is not in the text. `whole` are the spans before any
        truncation.
        """
        truncated = len(spans) < len(whole)
        tokens: list[Any] = [*map(self._token_texts.__getitem__, ids)]
        if not all(tokens):
            pairs = zip(tokens, spans, strict=True)
            tokens = [token or (record.text[slice(*span)] if span else "") for token, span in pairs]
        words = words_of(record)
        packed = bytearray().join(map(self._token_bytes, ids, map(not_, spans)))
        encoding = np.frombuffer(packed, TOKEN)
        if segments and any(segments):
            encoding["segment"] = segments
        if record.target is not None and not self._all_are_targets:
            encoding["target"] = tokens_of(record.target, spans, words)
            # A truncated target counts as none, since its flow would look right and be wrong.
            n_wanted = sum(tokens_of(record.target, whole, words))
            encoding["target"] &= encoding["target"].sum() == n_wanted
        error = None if any(spans) else "the tokenizer finds no token in it"
        error = error or _doubled(encoding, ids, spans, tokens)
        if not (error or self._all_are_targets):
            error = self._mark_targets(encoding, record)
        if error and truncated:
            error += f" (it was cut to {len(ids)} tokens)"
        owners = assign_words(spans, words)
        return Tokenized(encoding, tokens, spans, words, owners, truncated, error)

    def _pack(self, token_id: int, added: bool) -> bytes:
        """A `TOKEN`. Joining these is far quicker than setting the fields of each text's array."""
        token = np.zeros(1, TOKEN)
        token["id"], token["mask"] = token_id, token_id == self._mask
        token["special"] = added or token_id in self.special_ids
        token["kept"] = token["target"] = self._all_are_targets
        return token.tobytes()

    def _mark_targets(self, encoding: Encoding, record: Record) -> str | None:
        """Mark the kept tokens and the targets, or say why there are none."""
        drop, target = self._settings.drop, self._settings.target
        encoding["kept"] = ~encoding["special"] if drop == "special" else True
        encoding["kept"][0] &= drop != "first"
        if target == "all":
            encoding["target"] = True
        elif target == "mask":
            encoding["target"] = encoding["mask"]
        elif isinstance(target, int):
            encoding["target"][target : target + 1] = True
        elif target == ANSWER_TARGET:  # `Prompts` marks those.
            return None
        elif target != FIELD_TARGET:
            encoding["target"][0 if target == "first" else -1] = True
        if not encoding["kept"].any():
            return f"--drop {drop} leaves it no token"
        if not encoding["target"].any():
            unit = "word" if isinstance(record.target, int) else "tokens in"
            own = f"{unit} {record.target}"
            names: dict[Any, str] = {"mask": self._backend.mask_token, FIELD_TARGET: own}
            wanted = names.get(target, f"position {target}")
            return f"it has no {wanted} to be the target"
        encoding["target"] &= encoding["kept"]
        return None if encoding["target"].any() else f"--drop {drop} removes its target"


def _doubled(encoding: Encoding, ids: list[int], spans: list[Any], tokens: list[str]) -> str | None:
    """The fault of a text that has its special tokens already, as a templated one does."""
    for added, typed in ((0, 1), (-1, -2)) if len(ids) > 1 else ():
        is_double = ids[added] == ids[typed] and spans[added] is None and spans[typed]
        if is_double and not encoding["special"].all():  # Or else the text is that token alone.
            return (
                f"it has {tokens[added]}, and the tokenizer adds another; take it out, or give "
                "--no-special-tokens"
            )
    return None
