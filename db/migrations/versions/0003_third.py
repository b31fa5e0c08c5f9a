"""Format 3. It only adds columns, which are NULL in the rows that were there."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("attnflow_runs", sa.Column("kind", sa.Text()))
    op.add_column("attnflow_runs", sa.Column("parent_id", sa.Integer()))
    op.add_column("attnflow_runs", sa.Column("options", sa.Text()))
    op.add_column("attnflow_runs", sa.Column("limits", sa.Text()))
    op.add_column("attnflow_sentences", sa.Column("answer_truncated", sa.Boolean()))
    op.add_column("attnflow_knockouts", sa.Column("n_control_edges", sa.BigInteger()))
    op.add_column("attnflow_knockouts", sa.Column("removed_share", sa.Double()))
