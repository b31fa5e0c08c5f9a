"""Format 2. It touches no stored flow, and only indexes the sentences."""

import sqlalchemy as sa
from alembic import op

from attnflow.db.columns import Series, Sums

revision = "0002"
down_revision = "0001"


def _keys(*names: str) -> list[sa.Column[int]]:
    return [sa.Column(name, sa.Integer(), primary_key=True, autoincrement=False) for name in names]


def upgrade() -> None:
    failures = sa.Column("failures", sa.Integer(), nullable=False, server_default="0")
    op.add_column("attnflow_batches", failures)
    op.add_column("attnflow_batches", sa.Column("moved_at", sa.Double()))
    op.add_column("attnflow_runs", sa.Column("caveat", sa.Text()))
    op.add_column("attnflow_runs", sa.Column("triangular", sa.Boolean()))
    op.add_column("attnflow_runs", sa.Column("attention_layers", sa.Text()))
    op.add_column("attnflow_heads", sa.Column("layer_heads", Series()))
    for name in ("objective", "explained", "explained_versus"):
        op.add_column("attnflow_sentences", sa.Column(name, sa.Text()))
    op.add_column("attnflow_sentences", sa.Column("explained_score", sa.Double()))
    op.add_column("attnflow_sentences", sa.Column("answer", sa.Text()))
    for table in ("attnflow_tokens", "attnflow_words"):
        op.add_column(table, sa.Column("role", sa.Text()))
    op.create_table(
        "attnflow_answer_tokens",
        *_keys("run_id", "sentence", "step"),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("char_start", sa.Integer()),
        sa.Column("char_end", sa.Integer()),
        sa.Column("word_index", sa.Integer()),
        sa.Column("probability", sa.Double()),
        sa.Column("token", sa.Text(), nullable=False),
        sa.Column("word", sa.Text()),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "attnflow_answer_scores",
        *_keys("run_id", "sentence", "head"),
        sa.Column("method", sa.Text(), primary_key=True),
        sa.Column("tokens", Series()),
        sa.Column("words", Series()),
    )
    for name in ("tensor_store", "store_identity"):
        op.add_column("attnflow_workers", sa.Column(name, sa.Text()))
    op.add_column("attnflow_runs", sa.Column("summed", sa.BigInteger()))
    op.add_column("attnflow_sentences", sa.Column("summed", sa.Boolean()))
    op.add_column("attnflow_sentences", sa.Column("mean_max_flow", sa.Double()))
    unsummed = sa.text("state = 'done' AND summed IS NULL")
    op.create_index(
        "attnflow_sentences_unsummed",
        "attnflow_sentences",
        ["run_id", "sentence"],
        sqlite_where=unsummed,
        postgresql_where=unsummed,
    )
    op.create_table(
        "attnflow_sums",
        *_keys("run_id"),
        sa.Column("kind", sa.Text(), primary_key=True),
        sa.Column("name", sa.Text(), primary_key=True),
        sa.Column("n", sa.BigInteger(), nullable=False),
        sa.Column("sums", Sums(), nullable=False),
    )
    op.create_index("attnflow_sums_frequent", "attnflow_sums", ["run_id", "kind", "n"])
    op.create_table(
        "attnflow_knockouts",
        *_keys("run_id", "sentence"),
        sa.Column("what", sa.Text(), primary_key=True),
        *_keys("rank"),
        sa.Column("layer", sa.Integer()),
        sa.Column("head", sa.Integer()),
        sa.Column("n_edges", sa.BigInteger(), nullable=False),
        sa.Column("effect", sa.Double(), nullable=False),
        sa.Column("control", sa.Double(), nullable=False),
        sa.Column("top", sa.Integer()),
    )
