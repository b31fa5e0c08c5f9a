"""A token as people read it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from attnflow.core.text.records import UNSTORABLE


class TokenTexts(dict[int, str | None]):
    """Each token's text, by id; None for a token that holds only a part of a character."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    @cached_property
    def _added(self) -> dict[int, str]:
        """A byte-level tokenizer would decode an added token's letters as if they were bytes."""
        return {id_: token.content for id_, token in self._backend.added_tokens_decoder.items()}

    def __missing__(self, token_id: int) -> str | None:
        text = self._added.get(token_id) or self._backend.decode(
            [token_id], clean_up_tokenization_spaces=False
        )
        whole = "\ufffd" not in text and "\0" not in text
        self[token_id] = spelled = (text.strip() or text or " ") if whole else None
        return spelled

    def join(self, ids: Sequence[int]) -> str:
        text = self._backend.decode(ids, clean_up_tokenization_spaces=False)
        return UNSTORABLE.sub("\ufffd", text)

    def name(self, token_id: int) -> str:
        """The token's text, or `<token N>` if it has none."""
        known = token_id < len(self._backend) and self[token_id]
        return known or f"<token {token_id}>"
