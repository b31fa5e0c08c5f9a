"""A sentence's counterfactual: another text, which must line up with it token for token."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from attnflow.core.options.settings import Settings
from attnflow.core.text.records import Encoding, Record, text_fault
from attnflow.errors import SentenceError, SettingsError
from attnflow.producer.fields.cells import parse_cell
from attnflow.producer.fields.nested import ABSENT, look_up
from attnflow.producer.records.messages import is_conversation, read_conversation
from attnflow.producer.records.shuffling import shuffled_like

if TYPE_CHECKING:
    from attnflow.attention.tokenizing.reader import Reader

_SHOWN = 60  # tokens


def read_field(meta: str | None, field: str) -> Any:
    """The field's value in a stored sentence's `meta`."""
    if (value := look_up(json.loads(meta or "{}"), field)) is ABSENT or value in (None, ""):
        raise SentenceError(f"its {field} is missing")
    return value


def require_only_text(settings: Settings) -> None:
    if settings.images:
        raise SettingsError("Patching takes a counterfactual text, and no images; use `knockout`.")


def aligned_ids(
    reader: "Reader",
    other: Any,
    own: Encoding,
    answer: str | None,
    context: dict[str, Any],
    word_order: Sequence[int] = (),
) -> tuple[int, ...]:
    """`own`'s ids, with those of the `other` text in the place of its own. Any answer stays.

    `context` has a chat's system prompt and tools. `word_order` is that of a shuffled sentence,
    which its counterfactual must follow.
    """
    record = _record(other, reader.settings.chat, context)._replace(answer=answer)
    (pieces,) = reader.tokenize([shuffled_like(record, word_order) if word_order else record])
    # An error with tokens is about a label or a target, and those are the sentence's own.
    if pieces.error and not pieces.tokens:
        raise SentenceError(f"as to its counterfactual, {pieces.error}")
    if pieces.truncated:
        try:
            reader.require_all_that_fits(pieces.n_unread_tokens)
        except SentenceError as error:
            raise SentenceError(f"as to its counterfactual, {error}") from None
    ours, theirs = (each[~each["answer"]] for each in (own, pieces.encoding))
    problem = None
    if len(ours) != len(theirs):
        problem = f"it has {len(ours)} tokens and its counterfactual {len(theirs)}"
    elif any((ours[name] != theirs[name]).any() for name in ("segment", "special", "mask")):
        problem = "its counterfactual has a mask or a special token at another position"
    if problem:
        first, second = (_shown(reader.token_names(each)) for each in (ours, theirs))
        raise SentenceError(f"{problem}: {first} against {second}; make them line up")
    return *theirs["id"].tolist(), *own["id"][own["answer"]].tolist()


def _record(given: Any, chat: bool, context: dict[str, Any]) -> Record:
    if chat and is_conversation(given):
        return read_conversation(given, context)
    pair = parse_cell(given)
    if isinstance(pair, list | tuple) and len(pair) == 2 and not any(map(text_fault, pair)):
        return Record("\n".join(pair), second=len(pair[0]) + 1)
    if fault := text_fault(given):
        raise SentenceError(f"as to its counterfactual, {fault}")
    if chat:
        return read_conversation([{"role": "user", "content": given}], context)
    return Record(given)


def _shown(tokens: Sequence[str]) -> str:
    return "|".join(tokens[:_SHOWN]) + "|..." * (len(tokens) > _SHOWN)
