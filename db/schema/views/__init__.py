"""The public views. Each is defined once, for every store, in one of this folder's modules.

In a definition `r` is the run, `s` the sentence, `h` a row of results, `u` a record of its series,
and `t` the token or span. A view gains columns only at its end, and is recreated after a migration.
"""

from functools import cache

from sqlalchemy import Connection

from attnflow.db.schema.dialects import dialect_named
from attnflow.db.schema.views import answers, experiments, networks, nodes, summaries, texts
from attnflow.db.schema.views.view import Definitions, View

_DEFINITIONS: Definitions = {
    name: define
    for module in (texts, networks, nodes, answers, experiments, summaries)
    for name, define in module.VIEWS.items()
}
NAMES = tuple(_DEFINITIONS)
# The views of what the solver finds. A database with files has no rows of these itself.
OF_RESULTS = tuple(name for name in NAMES if name.endswith(("_flows", "_scores", "_summary")))


@cache
def view(name: str, dialect: str = "sqlite") -> View:
    return _DEFINITIONS[name](dialect_named(dialect))


def create_views(connection: Connection) -> None:
    # On a server, dropping a view would lose its grants, and users' own views would forbid it.
    on_server = connection.dialect.name == "postgresql"
    for name in NAMES:
        if not on_server:
            connection.exec_driver_sql(f"DROP VIEW IF EXISTS {name}")
        create = "CREATE OR REPLACE" if on_server else "CREATE"
        statement = f"{create} VIEW {name} AS {view(name, connection.dialect.name).query}"
        connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
