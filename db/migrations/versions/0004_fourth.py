"""Format 4. It only adds tables, and columns that are NULL in the rows that were there."""

import sqlalchemy as sa
from alembic import op

from attnflow.db.columns import Series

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
    op.add_column("attnflow_cluster", sa.Column("files", sa.Text()))
    op.add_column("attnflow_runs", sa.Column("in_files", sa.Boolean()))
    op.add_column("attnflow_sentences", sa.Column("solved_in", sa.BigInteger()))
    op.add_column("attnflow_sentences", sa.Column("answer_probability", sa.Double()))
    op.add_column("attnflow_sentences", sa.Column("answer_log_probability", sa.Double()))
    op.add_column("attnflow_answer_spans", sa.Column("probability", sa.Double()))
    op.add_column("attnflow_answer_spans", sa.Column("context_effect", sa.Double()))
    _create_tables_of_images()
    _create_list_of_files(
        "attnflow_parts",
        sa.Column("batch_id", sa.BigInteger(), nullable=False),
        sa.Column("from_model", sa.Boolean(), nullable=False),
        sa.Column("claimed_at", sa.Double()),
    )
    _create_list_of_files(
        "attnflow_files",
        sa.Column("holds", sa.Text(), nullable=False),
        sa.Column("first", sa.Integer(), nullable=False),
        sa.Column("last", sa.Integer(), nullable=False),
    )


def _create_tables_of_images() -> None:
    def keys(last: str) -> list[sa.Column[int]]:
        names = "run_id", "sentence", last
        return [sa.Column(n, sa.Integer(), primary_key=True, autoincrement=False) for n in names]

    def whole_numbers(*names: str) -> list[sa.Column[int]]:
        return [sa.Column(name, sa.Integer(), nullable=False) for name in names]

    op.create_table(
        "attnflow_images",
        *keys("image"),
        sa.Column("path", sa.Text()),
        sa.Column("digest", sa.Text(), nullable=False),
        *whole_numbers("width", "height", "char_start", "char_end"),
        sa.Column("content", sa.LargeBinary()),
    )
    op.create_table(
        "attnflow_cells",
        *keys("cell"),
        *whole_numbers("image", "tile", "position"),
        *(sa.Column(name, sa.Double(), nullable=False) for name in ("x0", "y0", "x1", "y1")),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "attnflow_cell_scores",
        *keys("head"),
        sa.Column("method", sa.Text(), primary_key=True),
        sa.Column("scores", Series()),
        sa.Column("steps", Series()),
    )


def _create_list_of_files(table: str, *more: sa.schema.SchemaItem) -> None:
    numbers = ("n_bytes", "checksum", "modified")
    op.create_table(
        table,
        sa.Column("path", sa.Text(), primary_key=True),
        sa.Column("run_id", sa.Integer(), nullable=False),
        *(sa.Column(name, sa.BigInteger(), nullable=False) for name in numbers),
        *more,
    )
