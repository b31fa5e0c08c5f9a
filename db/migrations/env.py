"""Alembic runs this, on the connection that `attnflow.db.schema.formats.upgrade` hands it."""

from alembic import context

from attnflow.db.schema.formats import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
