"""What the search for a circuit found."""

from dataclasses import dataclass, field
from typing import Any, Self

from attnflow.core.circuits.faithfulness import Faithfulness
from attnflow.db.database import Database
from attnflow.db.read.circuits import FoundCircuits, failed_sentences, read_circuits
from attnflow.db.read.explained import describe_score
from attnflow.db.runs import RunSpec
from attnflow.errors import SettingsError
from attnflow.figures.circuit_notes import describe_circuits, doubts_about
from attnflow.helpers.text import count


@dataclass(frozen=True, eq=False, repr=False)
class Circuits:
    """Nested circuits, each measured on sentences that were not used to find it."""

    _run: RunSpec
    _found: FoundCircuits | None
    score_name: str
    """What the explained score is, in words."""
    failures: dict[int, str] = field(default_factory=dict)
    """Why each sentence that is left out is."""
    pending: int = 0
    """How many rounds the cluster has yet to finish. Until then there is no circuit."""

    @classmethod
    def read(cls, database: Database, run: RunSpec, pending: int) -> Self:
        with database.read() as connection:
            found = read_circuits(connection, run.id)
            failures = failed_sentences(connection, run.id)
        return cls(run, found, describe_score(database, run), failures, 0 if found else pending)

    def __repr__(self) -> str:
        if self.pending:
            return f"<attnflow.Circuits, with {count(self.pending, 'round')} to go>"
        return f"<attnflow.Circuits of {', '.join(str(x.n_edges) for x in self.sizes)} edges>"

    def _repr_html_(self) -> str | None:
        from attnflow.figures.pages.circuits import circuit_page
        from attnflow.figures.pages.saving import for_notebook

        if not self._found:
            return None
        return for_notebook(circuit_page(self._run, self._found, self.score_name))

    @property
    def sizes(self) -> list[Faithfulness]:
        """Each circuit's `Faithfulness`, from the smallest."""
        return self._found.sizes if self._found else []

    @property
    def recommended(self) -> int | None:
        """The size of the smallest circuit whose faithfulness is within 0.1 of 1, if any."""
        return self._found.recommended if self._found else None

    def edges(self, n_edges: int | None = None) -> list[dict[str, Any]]:
        """A circuit's rows of `circuit_edges`, the weightiest first. By default those of the
        recommended circuit, or else of the largest.
        """
        if not self._found:
            return []
        sizes = [each.n_edges for each in self.sizes]
        if n_edges is not None and n_edges not in sizes:
            listed = ", ".join(map(str, sizes))
            raise SettingsError(f"The circuits have {listed} edges; not {n_edges!r}.")
        return self._found.edges_of(n_edges or self._found.shown)

    def to_list(self) -> list[dict[str, Any]]:
        """A row for each size, with its `verdict` and whether it is `recommended`."""
        return [
            each._asdict()
            | {"verdict": each.verdict, "recommended": each.n_edges == self.recommended}
            for each in self.sizes
        ]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints: the `circuits`, and the `edges` of the largest."""
        return {
            "circuits": self.to_list(),
            "edges": self._found.edges if self._found else [],
            "recommended": self.recommended,
            "pending": self.pending,
        }

    @property
    def notes(self) -> list[str]:
        """What a reader of the numbers should know."""
        if not self._found:
            return [f"Still to be done: {count(self.pending, 'round')}."]
        return [*describe_circuits(self._found, self.score_name), *doubts_about(self._found)]
