"""Activation patching over a run's sentences."""

from dataclasses import dataclass, field
from dataclasses import replace as with_changes
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from attnflow.api.experiment import Experiment, choose_sentences
from attnflow.api.knockout import check_model
from attnflow.attention.sources import ModelSource
from attnflow.core.text.objective import Objective
from attnflow.core.text.records import stored_encoding, text_fault
from attnflow.db import patches as store
from attnflow.db.database import Database
from attnflow.db.read.groups import describe_fields
from attnflow.db.read.means import fetch_means
from attnflow.db.read.query import fetch
from attnflow.db.runs import RunSpec
from attnflow.db.schema.dialects import literal
from attnflow.errors import SentenceError, SettingsError
from attnflow.helpers.checks import whole_number
from attnflow.helpers.intervals import Estimate
from attnflow.helpers.text import count
from attnflow.producer.records.counterfactuals import aligned_ids, read_field

if TYPE_CHECKING:
    from attnflow.workers.cluster.broker import Broker

_MOST_STEPS = 1000
_UNCHANGED = 0.01  # A counterfactual changes nothing if it moves the score by less than this part.


class Request(NamedTuple):
    field: str
    steps: int
    n_exact: int

    @classmethod
    def checked(cls, field: Any, steps: Any, exact: Any) -> Self:
        if text_fault(field):
            raise SettingsError(f"--counterfactual-field is a field's name; not {field!r}.")
        if (steps := whole_number("steps", steps)) > _MOST_STEPS:
            raise SettingsError(f"--steps is at most {_MOST_STEPS:,}; 5 are usually enough.")
        return cls(field.strip(), steps, min(whole_number("exact", exact, 0), 2**31 - 1))


@dataclass(frozen=True, eq=False, repr=False)
class Patches:
    """Means over all of a run's patched sentences."""

    _parts: list[dict[str, Any]]
    scores: Any
    """(2, sentence): the explained score on each text, and on its counterfactual."""
    correlation: float | None
    """Pearson's, of `estimate` with `exact`, over each sentence's parts that have both."""
    head_correlation: float | None
    """The same for the heads alone."""
    failures: dict[int, str] = field(default_factory=dict)
    """Why each sentence that was tried in this call is left out."""
    pending: int = 0
    """How many sentences the cluster has yet to patch."""

    def __repr__(self) -> str:
        return f"<attnflow.Patches of {count(self.scores.shape[1], 'sentence')}>"

    def to_list(self) -> list[dict[str, Any]]:
        """Each head and MLP with its means and 95% intervals, by the size of its `estimate`."""
        return sorted(self._parts, key=lambda row: -abs(row["estimate"]))

    @property
    def notes(self) -> list[str]:
        """What a reader of the means should know."""
        notes = [f"Still to be patched: {count(self.pending, 'sentence')}."] * bool(self.pending)
        own, other = self.scores
        if len(own):
            means = (str(Estimate.of(each)).strip() for each in (own, other))
            notes.append(
                "The score is {} on the texts, and {} on their counterfactuals.".format(*means)
            )
        if same := int((abs(own - other) <= _UNCHANGED * abs(own)).sum()):
            notes.append(
                f"In {count(same, 'sentence')} the counterfactual moves the score by "
                f"{_UNCHANGED:.0%} or less, so the patches there say little."
            )
        if self.correlation is not None:
            heads = self.head_correlation
            notes.append(
                f"Where both were computed, estimate and exact correlate at {self.correlation:.3f}"
                + ("." if heads is None else f", and for the heads alone at {heads:.3f}.")
            )
        if reversed_ := [name_of(row) for row in self._parts if _has_the_wrong_sign(row)]:
            notes.append(
                f"Trust exact for {', '.join(reversed_[:8])}: the estimate has the other sign."
            )
        if any(0 < row["exact_sentences"] < row["sentences"] for row in self._parts):
            notes.append(
                "A part's exact mean covers only the sentences where its estimate was among the "
                "largest, which overstates it."
            )
        return notes


def name_of(row: dict[str, Any]) -> str:
    return ("head {layer}.{head}" if row["part"] == "head" else "mlp {layer}").format(**row)


def _has_the_wrong_sign(row: dict[str, Any]) -> bool:
    """Whether the whole interval of the exact falls lies on the other side of 0."""
    return all(end * row["estimate"] < 0 for end in row["exact_interval"] or [0])


def patch_run(
    database: Database,
    run: RunSpec,
    request: Request,
    *,
    sample: int | None,
    seed: int,
    replace: bool,
    device: str,
    progress: bool | None,
    broker: "Broker | None",
) -> Patches:
    """With a `broker`, the work goes to the cluster, and the result has what is stored so far."""
    chosen = choose_sentences(database, run, sample, seed)
    database.check_writable()
    options = request._asdict() | {"replace": replace and not broker}
    experiment = Experiment(database, run, "patch", run.settings, options)
    experiment.withdraw(only_cancelled=True)
    known, failures = set[int](), dict[int, str]()
    if not replace:
        database.transact(store.check_same_request, run, request._asdict(), write=False)
        known = database.transact(store.patched_sentences, run.id, write=False)
    if untested := [index for index in chosen if index not in known]:
        check_model(run.settings)
        if broker:
            broker.check()
        objectives, failures = _counterfactuals(database, run, request.field, untested)
        experiment = with_changes(experiment, objectives=objectives)
        if objectives and replace:
            experiment.withdraw()
        if objectives and broker:
            if replace:  # Locally, the old rows stay until there are new ones.
                database.create().transact(store.forget_patches, run.id)
            failures |= experiment.submit([*objectives], broker)
        elif objectives:
            failures |= experiment.run_here([*objectives], device, progress)
    if len(failures) == len(chosen):
        first = next(iter(failures.values()))
        fields = f" In this run, {describe_fields(database, run)}." * first.endswith("is missing")
        raise SentenceError(f"No sentence could be patched; of the first, {first}.{fields}")
    done = database.transact(store.patched_sentences, run.id, write=False)
    return Patches(*_summary(database, run), failures, len(set(chosen) - done - {*failures}))


def _counterfactuals(
    database: Database, run: RunSpec, field: str, chosen: list[int]
) -> tuple[dict[int, Objective], dict[int, str]]:
    reader, objectives, failures = ModelSource().tokenizer(run.settings), {}, {}
    for row in store.read_for_patching(database, run.id, chosen):
        try:
            other, fields = read_field(row.meta, field)
            own = stored_encoding(row.encoding, row.n_tokens)
            ids = aligned_ids(reader, other, own, row.answer, fields)
        except SentenceError as error:
            failures[row.sentence] = str(error)
        else:
            objectives[row.sentence] = Objective.from_json(row.objective)._replace(
                counterfactual=ids
            )
    return objectives, failures


def _summary(
    database: Database, run: RunSpec
) -> tuple[list[dict[str, Any]], Any, float | None, float | None]:
    mine, parts = f"WHERE run = {literal(run.name)}", dict[Any, dict[str, Any]]()
    for value, counted in (("estimate", "sentences"), ("exact", "exact_sentences")):
        found = fetch_means(database, "part, layer, head", value, f"FROM patches {mine}")
        for part, layer, head, n, mean, low, high in found.rows:
            row = parts.setdefault((layer, head), {"part": part, "layer": layer, "head": head})
            row |= {counted: n} | Estimate(mean, None if low is None else [low, high]).named(value)
    scores = fetch(database, f"SELECT score, counterfactual_score FROM counterfactuals {mine}")
    tested = f"SELECT estimate, exact FROM patches {mine} AND exact IS NOT NULL"
    both, heads = (fetch(database, tested + only).rows for only in ("", " AND part = 'head'"))
    by_text = np.array(scores.rows, float).reshape(-1, 2).T
    return [*parts.values()], by_text, _correlation(both), _correlation(heads)


def _correlation(rows: Any) -> float | None:
    pairs = np.array(rows, float).reshape(-1, 2).T
    varies = pairs.shape[1] > 2 and np.ptp(pairs, axis=1).all()
    return float(np.corrcoef(pairs)[0, 1]) if varies else None
