"""Format 2. It touches no stored flow, so its time and space do not grow with them."""

import sqlalchemy as sa
from alembic import op

from attnflow.db.columns import Series

revision = "0002"
down_revision = "0001"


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
    op.create_table(
        "attnflow_knockouts",
        sa.Column("run_id", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("sentence", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("what", sa.Text(), primary_key=True),
        sa.Column("rank", sa.Integer(), primary_key=True, autoincrement=False),
        sa.Column("layer", sa.Integer()),
        sa.Column("head", sa.Integer()),
        sa.Column("n_edges", sa.BigInteger(), nullable=False),
        sa.Column("effect", sa.Double(), nullable=False),
        sa.Column("control", sa.Double(), nullable=False),
        sa.Column("top", sa.Integer()),
    )
