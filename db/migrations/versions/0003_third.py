"""Format 3. It only adds tables, and columns that are NULL in the rows that were there."""

import sqlalchemy as sa
from alembic import op

from attnflow.db.columns import Series

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("attnflow_runs", sa.Column("kind", sa.Text()))
    op.add_column("attnflow_runs", sa.Column("parent_id", sa.Integer()))
    op.add_column("attnflow_runs", sa.Column("options", sa.Text()))
    op.add_column("attnflow_runs", sa.Column("limits", sa.Text()))
    op.add_column("attnflow_runs", sa.Column("provenance", sa.Text()))
    op.add_column("attnflow_sentences", sa.Column("answer_truncated", sa.Boolean()))
    op.add_column("attnflow_knockouts", sa.Column("n_control_edges", sa.BigInteger()))
    op.add_column("attnflow_knockouts", sa.Column("removed_share", sa.Double()))
    _add_spans()
    op.add_column("attnflow_heads", sa.Column("head_relevance", Series()))
    op.add_column("attnflow_heads", sa.Column("head_scores", Series()))
    op.create_table(
        "attnflow_patches",
        *_keys(),
        sa.Column("field", sa.Text(), nullable=False),
        sa.Column("steps", sa.Integer(), nullable=False),
        sa.Column("n_exact", sa.Integer(), nullable=False),
        sa.Column("score", sa.Double(), nullable=False),
        sa.Column("counterfactual_score", sa.Double(), nullable=False),
        sa.Column("parts", Series(), nullable=False),
        sa.Column("tokens", Series(), nullable=False),
    )


def _add_spans() -> None:
    op.add_column("attnflow_sentences", sa.Column("n_spans", sa.Integer()))
    op.add_column("attnflow_tokens", sa.Column("span", sa.Integer()))
    op.add_column("attnflow_answer_tokens", sa.Column("answer_span", sa.Integer()))
    op.add_column("attnflow_heads", sa.Column("span_nodes", Series()))
    op.add_column("attnflow_answer_scores", sa.Column("spans", Series()))
    op.add_column("attnflow_knockouts", sa.Column("span", sa.Integer()))
    op.create_table(
        "attnflow_spans",
        *_keys("span"),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("char_start", sa.Integer()),
        sa.Column("char_end", sa.Integer()),
        sa.Column("field", sa.Text()),
        sa.Column("item", sa.Integer()),
        sa.Column("role", sa.Text()),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "attnflow_answer_spans",
        *_keys("answer_span"),
        sa.Column("char_start", sa.Integer(), nullable=False),
        sa.Column("char_end", sa.Integer(), nullable=False),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "attnflow_span_edges", *_keys("head", "layer"), sa.Column("edges", Series(), nullable=False)
    )
    op.create_table(
        "attnflow_span_scores",
        *_keys("head"),
        sa.Column("method", sa.Text(), primary_key=True),
        sa.Column("scores", Series(), nullable=False),
    )


def _keys(*names: str) -> list[sa.Column[int]]:
    return [
        sa.Column(name, sa.Integer(), primary_key=True, autoincrement=False)
        for name in ("run_id", "sentence", *names)
    ]
