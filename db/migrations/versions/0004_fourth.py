"""Format 4. It only adds a table, and columns that are NULL in the rows that were there."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("attnflow_sentences", sa.Column("n_unread_tokens", sa.Integer()))
    op.add_column("attnflow_sentences", sa.Column("context", sa.Text()))
    op.add_column("attnflow_patches", sa.Column("objective", sa.Text()))
    op.create_table(
        "attnflow_exact_heads",
        *(
            sa.Column(name, sa.Integer(), primary_key=True, autoincrement=False)
            for name in ("run_id", "sentence", "layer", "head")
        ),
        sa.Column("exact", sa.Double(), nullable=False),
        sqlite_with_rowid=False,
    )
