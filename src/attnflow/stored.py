"""A run in a database, as Python sees it."""

from typing import TYPE_CHECKING, Any

from attnflow.db.address import Address
from attnflow.db.database import Database
from attnflow.db.query import query, view_of_run
from attnflow.db.runs import RunSpec, require_run
from attnflow.db.status import Status, read_status
from attnflow.errors import AttnflowError

if TYPE_CHECKING:
    import pandas


class Run:
    """A stored run. It keeps no connection open."""

    def __init__(self, database: Database, spec: RunSpec) -> None:
        self._database, self._spec = database, spec

    def __repr__(self) -> str:
        return f"<attnflow.Run {self.name!r} in {self._database.label}>"

    @property
    def name(self) -> str:
        return self._spec.name

    @property
    def settings(self) -> dict[str, Any]:
        return self._spec.settings.to_dict()

    def status(self) -> Status:
        with self._database, self._database.read() as connection:
            return read_status(connection, self._spec.id)

    def to_pandas(self, view: str = "head_flows") -> "pandas.DataFrame":
        """This run's rows of a view."""
        try:
            import pandas
        except ImportError as error:
            raise AttnflowError("to_pandas needs pandas; run `pip install pandas`.") from error
        with self._database, query(self._database, view_of_run(view, self.name)) as rows:
            return pandas.DataFrame(rows.each(), columns=rows.columns)


def load(name: str, db: Address = None) -> Run:
    """A run that is stored in `db`, a path or a URL."""
    with Database(db) as database, database.open().read() as connection:
        return Run(database, require_run(connection, name))
