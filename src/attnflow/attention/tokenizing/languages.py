"""The languages of a multilingual translator, which it reads from special tokens.

| Family | The source language | The target language |
|---|---|---|
| NLLB, M2M100, mBART-50 | A token in the source | The decoder's second token |
| mBART | The same | The decoder's first token |
| Marian | Needs none | If it has several: a token such as `>>fra<<` before the source |
"""

import copy
import re
from collections.abc import Collection
from difflib import get_close_matches
from typing import Any, NamedTuple

from attnflow.attention.checkpoints.generation_config import Generation
from attnflow.core.options.settings import Settings
from attnflow.errors import SentenceError, SettingsError
from attnflow.helpers.checks import flag

_NLLB_CODE = re.compile(r"[a-z]{3}_[A-Z][a-z]{3}")
# A tokenizer that is given no source language assumes English, and is saved with that.
_DEFAULT_SOURCES = ("eng_Latn", "en", "en_XX")


class Languages(NamedTuple):
    backend: Any  # The tokenizer, set to these languages.
    source: str | None = None  # These two go into the settings.
    target: str | None = None
    opening: list[int] | None = None  # The decoder's start tokens, if they name a language.
    code_ids: Collection[int] = ()  # Marian's tokens for all its target languages.
    code_id: int | None = None  # The chosen one.

    def prefix(self, first_id: int) -> list[int]:
        """The language token, if any, to put before a source text that begins with `first_id`."""
        if first_id in self.code_ids:
            if self.code_id not in (None, first_id):
                raise SentenceError("it begins with another language's code than --target-lang")
            return []
        if self.code_ids and self.code_id is None:
            raise SentenceError("the model writes several languages; name one with --target-lang")
        return [] if self.code_id is None else [self.code_id]


def set_languages(
    backend: Any, settings: Settings, generation: Generation, start_id: int
) -> Languages:
    """Set the source and target language. The caller's tokenizer is not changed."""
    if codes := _language_ids(backend):
        return _with_codes(copy.deepcopy(backend), codes, settings, generation, start_id)
    tokens = getattr(backend, "supported_language_codes", ())
    code_ids = {token.strip("<>"): backend.convert_tokens_to_ids(token) for token in tokens}
    for name in ("source_lang", "target_lang")[: 1 if code_ids else 2]:
        if getattr(settings, name) not in (None, getattr(backend, name, None)):
            raise SettingsError(
                f"{settings.model} has no choice of that language; leave out {flag(name)}."
            )
    if not (code_ids and settings.answers):
        return Languages(backend)
    typed = settings.target_lang
    target = typed and _find_code("target_lang", typed.strip("<>"), code_ids)
    return Languages(backend, None, target, None, {*code_ids.values()}, code_ids.get(target or ""))


def _language_ids(backend: Any) -> dict[str, int]:
    if not hasattr(backend, "src_lang"):
        return {}
    added = {
        code: id_ for code, id_ in backend.get_added_vocab().items() if _NLLB_CODE.fullmatch(code)
    }
    return getattr(backend, "lang_code_to_id", None) or added


def _with_codes(
    backend: Any, codes: dict[str, int], settings: Settings, generation: Generation, start_id: int
) -> Languages:
    """A language that the tokenizer was saved with is in the model's hash, and is not recorded."""
    source = settings.source_lang and _find_code("source_lang", settings.source_lang, codes)
    if source:
        backend.src_lang = source
    elif backend.src_lang in _DEFAULT_SOURCES and not backend.tgt_lang:
        raise _missing_language("source_lang", settings, codes)
    if not settings.answers:
        return Languages(backend, source)
    by_id = {id_: code for code, id_ in codes.items()}
    saved = by_id.get(generation.get("forced_bos_token_id", -1), by_id.get(start_id))
    typed = settings.target_lang
    target = _find_code("target_lang", typed, codes) if typed else saved
    recorded = None if target == backend.tgt_lang else target
    backend.tgt_lang = target or backend.tgt_lang
    if backend.tgt_lang not in codes:
        raise _missing_language("target_lang", settings, codes)
    language = codes[backend.tgt_lang]
    # mBART's tokenizer ends a target with its language, which training moves to the front.
    ends_with_it = backend(text_target="a")["input_ids"][-1] == language
    alone = ends_with_it and not getattr(backend, "legacy_behaviour", False)
    return Languages(backend, source, recorded, [language] if alone else [start_id, language])


def _find_code(option: str, typed: str, codes: Collection[str]) -> str:
    """The code in the model's own letter case."""
    by_case = {code.casefold(): code for code in codes}
    if (wanted := typed.casefold()) in by_case:
        return by_case[wanted]
    longer = [code for code in by_case if code.startswith(wanted)]
    near = longer or get_close_matches(wanted, by_case)
    listed = ", ".join(by_case[code] for code in (near or [*by_case])[:6])
    raise SettingsError(f"The model has no {flag(option)} {typed!r}; its codes include {listed}.")


def _missing_language(option: str, settings: Settings, codes: Collection[str]) -> SettingsError:
    return SettingsError(
        f"{settings.model} knows {len(codes)} languages, and attnflow does not guess; give "
        f"{flag(option)} with a code such as {', '.join([*codes][:3])}."
    )
