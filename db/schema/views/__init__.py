"""The public views. Each is defined once, for every store, in one of this folder's modules.

In a definition `r` is the run, `s` the sentence, `h` a row of results, `u` a record of its series,
and `t` the token or span. A view gains columns only at its end, and is recreated after a migration.
"""

import re
from functools import cache

from sqlalchemy import Connection, select

from attnflow.db.schema.dialects import dialect_named
from attnflow.db.schema.tables import cluster
from attnflow.db.schema.views import answers, experiments, images, networks, nodes, summaries, texts
from attnflow.db.schema.views.view import Definitions, View

_DEFINITIONS: Definitions = {
    name: define
    for module in (texts, networks, nodes, answers, images, experiments, summaries)
    for name, define in module.VIEWS.items()
}
NAMES = tuple(_DEFINITIONS)
# The views of what the solver finds. A database with files does not have these itself.
OF_RESULTS = tuple(
    name for name in NAMES if name.endswith(("_flows", "_scores", "_summary", "citations"))
)


LISTED = f"The views are {', '.join(NAMES)}."


def named_in(statement: str) -> set[str]:
    """The views that a statement may read.

    >>> named_in("SELECT * FROM Words -- it's 'tokens'\\nWHERE word = 'spans'")
    {'words'}
    """
    code = re.sub(r"""("[^"]*")|'[^']*'|--.*|/\*[\s\S]*?\*/""", r" \1 ", statement)
    return {*re.findall(r"\w+", code.lower())} & {*NAMES}


@cache
def view(name: str, dialect: str = "sqlite") -> View:
    return _DEFINITIONS[name](dialect_named(dialect))


def create_views(connection: Connection) -> None:
    # On a server, dropping a view would lose its grants, and users' own views would forbid it.
    on_server = connection.dialect.name == "postgresql"
    has_files = connection.scalar(select(cluster.c.files)) is not None
    for name in NAMES:
        if has_files and name in OF_RESULTS:
            continue
        if not on_server:
            connection.exec_driver_sql(f"DROP VIEW IF EXISTS {name}")
        create = "CREATE OR REPLACE" if on_server else "CREATE"
        statement = f"{create} VIEW {name} AS {view(name, connection.dialect.name).query}"
        connection.exec_driver_sql(statement, execution_options={"no_parameters": True})
