"""Format 4. It only adds tables, and columns that are NULL in the rows that were there."""

from typing import Any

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
        *_keys("sentence", "layer", "head"),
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
    _create_tables_of_circuits()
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
    op.create_table(
        "attnflow_images",
        *_keys("sentence", "image"),
        sa.Column("path", sa.Text()),
        sa.Column("digest", sa.Text(), nullable=False),
        *_required(sa.Integer(), "width", "height", "char_start", "char_end"),
        sa.Column("content", sa.LargeBinary()),
    )
    op.create_table(
        "attnflow_cells",
        *_keys("sentence", "cell"),
        *_required(sa.Integer(), "image", "tile", "position"),
        *_required(sa.Double(), "x0", "y0", "x1", "y1"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "attnflow_cell_scores",
        *_keys("sentence", "head"),
        sa.Column("method", sa.Text(), primary_key=True),
        sa.Column("scores", Series()),
        sa.Column("steps", Series()),
    )


def _create_tables_of_circuits() -> None:
    op.create_table(
        "attnflow_searches",
        *_keys(),
        *_required(sa.Text(), "request", "token"),
        *_required(sa.Integer(), "round"),
        *_required(sa.LargeBinary(), "ranked", "importance", "sums"),
    )
    op.create_table(
        "attnflow_circuit_sentences",
        *_keys("sentence"),
        *_required(sa.BigInteger(), "text_key", "other_key", "family"),
        *_required(sa.Boolean(), "held_out"),
        *_required(sa.Integer(), "last_round"),
        sa.Column("score", sa.Double()),
        sa.Column("counterfactual_score", sa.Double()),
        sa.Column("error", sa.Text()),
        sa.Column("objective", sa.Text()),
    )
    op.create_table(
        "attnflow_circuit_tests", *_keys("sentence", "n_edges"), *_required(sa.Double(), "score")
    )
    op.create_table(
        "attnflow_circuit_effects",
        *_keys("sentence"),
        sa.Column("part", sa.Text(), primary_key=True),
        *_required(sa.Double(), "effect"),
    )
    op.create_table(
        "attnflow_circuits",
        *_keys("n_edges"),
        *(sa.Column(name, sa.Double()) for name in ("faithfulness", "low", "high", "miss")),
        *_required(sa.Boolean(), "recommended"),
        *_required(sa.Integer(), "n_sentences"),
        *_required(sa.Double(), "score", "text_score", "counterfactual_score"),
        *_required(sa.Text(), "field"),
    )
    op.create_table(
        "attnflow_circuit_edges",
        *_keys("rank"),
        *_required(sa.Text(), "sender", "receiver"),
        sa.Column("port", sa.Text()),
        *_required(sa.Double(), "score"),
        sa.Column("exact", sa.Double()),
        *_required(sa.Integer(), "n_edges"),
    )


def _keys(*after_the_run: str) -> list[sa.Column[int]]:
    names = "run_id", *after_the_run
    return [sa.Column(n, sa.Integer(), primary_key=True, autoincrement=False) for n in names]


def _required(kind: sa.types.TypeEngine[Any], *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _create_list_of_files(table: str, *more: sa.schema.SchemaItem) -> None:
    numbers = ("n_bytes", "checksum", "modified")
    op.create_table(
        table,
        sa.Column("path", sa.Text(), primary_key=True),
        sa.Column("run_id", sa.Integer(), nullable=False),
        *(sa.Column(name, sa.BigInteger(), nullable=False) for name in numbers),
        *more,
    )
