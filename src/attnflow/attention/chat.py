"""A chat template around a text, with each token traced to its message or to the template."""

import hashlib
import re
from datetime import date
from typing import Any, NamedTuple

from attnflow.attention.continuing import Span, trimmed
from attnflow.core.answers import ASSISTANT, TEMPLATE
from attnflow.core.records import Record, Turn
from attnflow.errors import ModelError, SentenceError, first_line

# For templates that tell the model the date: the same command must give the same tokens.
_TODAY = date(2025, 1, 1)
_ASKS_THE_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_ANSWER = "\ue002answer"
_PLACE = re.compile("\ue000([0-9]+)\ue001")


class Templated(NamedTuple):
    text: str
    gap: str  # Any space that belongs to an answer's first token.
    ids: list[int]
    spans: list[Span | None]  # In the record's own text.
    roles: list[str]


class Chat:
    """Its methods raise `SentenceError` with the reason why a sentence fails."""

    def __init__(self, backend: Any, name: str) -> None:
        try:
            template = backend.get_chat_template()
        except ValueError:
            raise ModelError(
                f"{name} has no chat template; choose its instruction-tuned version, or leave out "
                "--chat."
            ) from None
        self._backend = backend
        self._template = _ASKS_THE_DATE.sub(lambda call: repr(_TODAY.strftime(call[2])), template)
        self.digest = "sha256:" + hashlib.sha256(template.encode()).hexdigest()[:16]

    def encode(self, record: Record, *, answered: bool = False) -> Templated:
        """Up to where the model would write or, if it is `answered`, where that answer stands."""
        turns = record.turns or (Turn("user", 0, len(record.text)),)
        roles = [turn.role for turn in turns]
        contents = [record.text[turn.start : turn.end] for turn in turns]
        marks = [f"\ue000{n}\ue001" for n in range(len(turns))]
        opening = (
            self._before_answer if answered and roles[-1] != ASSISTANT else self._before_writing
        )
        (text, gap), (marked, _) = opening(roles, contents), opening(roles, marks)
        places = _locate(text, marked, record.text, turns)
        (pieces,) = self._backend([text], add_special_tokens=False, verbose=False).encodings
        found = Templated(text, gap, pieces.ids, [], [])
        for start, end in pieces.offsets:
            span, role = None, TEMPLATE
            for shift, turn in places:
                inside = max(start - shift, turn.start), min(end - shift, turn.end)
                if inside[0] < inside[1] or turn.start < inside[0] == inside[1] < turn.end:
                    span, role = trimmed(record.text, inside), turn.role
            found.spans.append(span)
            found.roles.append(role)
        return found

    def _before_writing(self, roles: list[str], contents: list[str]) -> tuple[str, str]:
        return self._render(roles, contents), ""

    def _before_answer(self, roles: list[str], contents: list[str]) -> tuple[str, str]:
        """A reasoning model's template opens a finished answer otherwise than one to come."""
        whole = self._render([*roles, ASSISTANT], [*contents, _ANSWER])
        if _ANSWER not in whole:
            raise SentenceError("the chat template leaves out its answer")
        before, prompt = whole.rpartition(_ANSWER)[0], self._render(roles, contents)
        gap = before.removeprefix(prompt)
        before, gap = (prompt, gap) if gap.isspace() else (before, "")
        bare = before.rstrip(" ")
        return bare, before[len(bare) :] + gap

    def _render(self, roles: list[str], contents: list[str]) -> str:
        messages = [{"role": r, "content": c} for r, c in zip(roles, contents, strict=True)]
        try:
            return str(
                self._backend.apply_chat_template(
                    messages,
                    tokenize=False,
                    add_generation_prompt=roles[-1] != ASSISTANT,
                    chat_template=self._template,
                )
            )
        except Exception as error:
            raise SentenceError(f"the chat template refuses it: {first_line(error)}") from None


def _locate(text: str, marked: str, own: str, turns: tuple[Turn, ...]) -> list[tuple[int, Turn]]:
    """What the template kept of each turn, and how much later that stands in its `text`."""
    opening, *rest = _PLACE.split(marked)
    if lost := set(range(len(turns))) - set(map(int, rest[::2])):
        raise SentenceError(f"the chat template leaves out its {turns[min(lost)].role} message")
    places, done = [], opening
    for number, after in zip(rest[::2], rest[1::2], strict=True):
        role, start, end = turns[int(number)]
        whole = own[start:end]
        forms = (whole, whole.rstrip(), whole.lstrip(), whole.strip())
        kept = next((each for each in forms if text.startswith(done + each + after)), whole)
        start += whole.index(kept)
        places.append((len(done) - start, Turn(role, start, start + len(kept))))
        done += kept + after
    if done != text:
        raise SentenceError(
            "the chat template rewrites its text, so words cannot be traced; take out what it "
            "changes, such as a <think> block"
        )
    return places
