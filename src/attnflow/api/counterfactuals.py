"""The counterfactuals of a run's stored sentences, from one of its fields."""

import json
from collections.abc import Iterable, Iterator, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

from attnflow.attention.sources import ModelSource
from attnflow.core.circuits.relatives import Keys
from attnflow.core.text.objective import Objective
from attnflow.core.text.records import Encoding, stored_encoding, text_fault
from attnflow.db.database import Database
from attnflow.db.experiments import read_for_patching
from attnflow.db.read.groups import describe_fields
from attnflow.db.read.texts import is_shuffled, read_word_order
from attnflow.db.runs import RunSpec
from attnflow.errors import SentenceError, SettingsError
from attnflow.producer.records.counterfactuals import aligned_ids, read_field, require_only_text


class Paired(NamedTuple):
    sentence: int
    encoding: Encoding
    objective: Objective  # With the counterfactual's tokens.

    def keys(self, seed: int) -> Keys:
        texts = tuple(self.encoding["id"].tolist()), self.objective.counterfactual
        own, other = (blake2b(repr((seed, ids)).encode(), digest_size=7).digest() for ids in texts)
        return int.from_bytes(own), int.from_bytes(other)


def checked_field(run: RunSpec, field: Any) -> str:
    require_only_text(run.settings)
    if text_fault(field):
        raise SettingsError(f"--counterfactual-field is a field's name; not {field!r}.")
    return str(field).strip()


def with_counterfactuals(
    database: Database, run: RunSpec, field: str, chosen: Sequence[int], failures: dict[int, str]
) -> Iterator[Paired]:
    """The sentences whose counterfactuals line up with them. The others go to `failures`."""
    if not chosen:
        return
    reader = ModelSource().tokenizer(run.settings)
    shuffled = database.transact(is_shuffled, run.id, write=False)
    for row in read_for_patching(database, run.id, chosen):
        order: list[int] = []
        if shuffled:
            order = database.transact(read_word_order, run.id, row.sentence, write=False)
        try:
            other = read_field(row.meta, field)
            context = json.loads(row.context or row.meta)
            own = stored_encoding(row.encoding, row.n_tokens)
            ids = aligned_ids(reader, other, own, row.answer, context, order)
        except SentenceError as error:
            failures[row.sentence] = str(error)
        else:
            objective = Objective.from_json(row.objective)._replace(counterfactual=ids)
            yield Paired(row.sentence, own, objective)


def differing(paired: Iterable[Paired], failures: dict[int, str]) -> Iterator[Paired]:
    """A mean over the others would only be diluted by those whose counterfactual is their text."""
    for each in paired:
        if each.objective.counterfactual == tuple(each.encoding["id"].tolist()):
            failures[each.sentence] = "its counterfactual is the same text"
        else:
            yield each


def none_usable(database: Database, run: RunSpec, first_error: str) -> SentenceError:
    message = f"No sentence could be patched; of the first, {first_error}."
    if first_error.endswith("is missing"):
        message += f" In this run, {describe_fields(database, run)}."
    return SentenceError(message)
