"""The first schema."""

import uuid

import sqlalchemy as sa
from alembic import op

from attnflow.db.columns import Id, Series

revision = "0001"
down_revision = None

_HEAD_KEY, _HEAD_NUMBERS = ["run_id", "sentence", "head"], ["bottleneck_layer", "max_flow"]


def upgrade() -> None:
    _create_tables()
    first_row = sa.text("INSERT INTO attnflow_cluster VALUES (:uuid, 1073741824, 0)")
    op.execute(first_row.bindparams(uuid=uuid.uuid4().hex))
    if op.get_bind().dialect.name == "postgresql":
        # Floats hardly compress, and trying costs more than writing them.
        for table, column in [
            ("attnflow_heads", "layers"),
            ("attnflow_heads", "nodes"),
            ("attnflow_edges", "edges"),
            ("attnflow_scores", "scores"),
        ]:
            op.execute(f"ALTER TABLE {table} ALTER {column} SET STORAGE EXTERNAL")
        # A summary reads the index alone only where the table has been vacuumed. And a row of up
        # to half a page takes less room in the table than in pieces beside it.
        op.execute(
            "ALTER TABLE attnflow_heads SET "
            "(autovacuum_vacuum_insert_scale_factor = 0.01, toast_tuple_target = 4080)"
        )
    else:
        op.create_index("attnflow_heads_summary", "attnflow_heads", _HEAD_KEY + _HEAD_NUMBERS)


def _create_tables() -> None:
    op.create_table(
        "attnflow_cluster",
        sa.Column("uuid", sa.Text(), nullable=False),
        sa.Column("tensor_budget", sa.BigInteger(), nullable=False),
        sa.Column("patrolled_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("uuid"),
    )
    op.create_table(
        "attnflow_edges",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("sentence", sa.Integer(), nullable=False),
        sa.Column("head", sa.Integer(), nullable=False),
        sa.Column("layer", sa.Integer(), nullable=False),
        sa.Column("edges", Series(), nullable=False),
        sa.PrimaryKeyConstraint("run_id", "sentence", "head", "layer"),
    )
    op.create_table(
        "attnflow_heads",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("sentence", sa.Integer(), nullable=False),
        sa.Column("head", sa.Integer(), nullable=False),
        sa.Column("bottleneck_layer", sa.Integer(), nullable=False),
        sa.Column("max_flow", sa.Double(), nullable=False),
        sa.Column("layers", Series(), nullable=False),
        sa.Column("nodes", Series()),
        sa.PrimaryKeyConstraint(*_HEAD_KEY, postgresql_include=_HEAD_NUMBERS),
    )
    op.create_table(
        "attnflow_notes",
        sa.Column("worker", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("blocks", sa.Boolean(), nullable=False),
        sa.Column("note", sa.Text(), nullable=False),
        sa.Column("noted_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("worker", "kind", "run_id"),
    )
    op.create_table(
        "attnflow_runs",
        sa.Column("id", sa.Integer(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("model", sa.Text(), nullable=False),
        sa.Column("revision", sa.Text(), nullable=False),
        sa.Column("n_layers", sa.Integer(), nullable=False),
        sa.Column("n_heads", sa.Integer(), nullable=False),
        sa.Column("direction", sa.Text(), nullable=False),
        sa.Column("settings", sa.Text(), nullable=False),
        sa.Column("version", sa.Text(), nullable=False),
        sa.Column("maths_version", sa.Integer(), nullable=False),
        sa.Column("on_cluster", sa.Boolean(), nullable=False),
        sa.Column("parts", sa.Text(), nullable=False),
        sa.Column("reading", sa.Boolean(), nullable=False),
        sa.Column("cancelled", sa.Boolean(), nullable=False),
        sa.Column("total", sa.BigInteger(), nullable=False),
        sa.Column("done", sa.BigInteger(), nullable=False),
        sa.Column("failed", sa.BigInteger(), nullable=False),
        sa.Column("truncated", sa.BigInteger(), nullable=False),
        sa.Column("tokens_left", sa.BigInteger(), nullable=False),
        sa.Column("recent_sentences", sa.Double(), nullable=False),
        sa.Column("recent_tokens", sa.Double(), nullable=False),
        sa.Column("recent_seconds", sa.Double(), nullable=False),
        sa.Column("turn", sa.BigInteger(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("progressed_at", sa.Double(), nullable=False),
        sa.Column("finished_at", sa.Double()),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("name"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "attnflow_scores",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("sentence", sa.Integer(), nullable=False),
        sa.Column("head", sa.Integer(), nullable=False),
        sa.Column("method", sa.Text(), nullable=False),
        sa.Column("scores", Series(), nullable=False),
        sa.PrimaryKeyConstraint("run_id", "sentence", "head", "method"),
    )
    op.create_table(
        "attnflow_sentences",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("sentence", sa.Integer(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("n_tokens", sa.Integer(), nullable=False),
        sa.Column("truncated", sa.Boolean(), nullable=False),
        sa.Column("batch_id", sa.BigInteger()),
        sa.Column("error", sa.Text()),
        sa.Column("prediction", sa.Text()),
        sa.Column("probability", sa.Double()),
        sa.Column("fingerprint", sa.LargeBinary(), nullable=False),
        sa.Column("external_id", sa.Text()),
        sa.Column("source", sa.Text()),
        sa.Column("line", sa.BigInteger()),
        sa.Column("record", sa.BigInteger(), nullable=False),
        sa.Column("field", sa.Text()),
        sa.Column("encoding", sa.LargeBinary()),
        sa.Column("text", sa.Text(), nullable=False),
        sa.Column("meta", sa.Text()),
        sa.PrimaryKeyConstraint("run_id", "sentence"),
    )
    op.create_index(
        "attnflow_sentences_batch",
        "attnflow_sentences",
        ["batch_id"],
        sqlite_where=sa.text("batch_id IS NOT NULL"),
        postgresql_where=sa.text("batch_id IS NOT NULL"),
    )
    op.create_index(
        "attnflow_sentences_failed",
        "attnflow_sentences",
        ["run_id", "sentence"],
        sqlite_where=sa.text("state = 'failed'"),
        postgresql_where=sa.text("state = 'failed'"),
    )
    op.create_table(
        "attnflow_tokens",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("sentence", sa.Integer(), nullable=False),
        sa.Column("position", sa.Integer(), nullable=False),
        sa.Column("char_start", sa.Integer()),
        sa.Column("char_end", sa.Integer()),
        sa.Column("word_index", sa.Integer()),
        sa.Column("is_special", sa.Boolean(), nullable=False),
        sa.Column("token", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("run_id", "sentence", "position"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "attnflow_words",
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("sentence", sa.Integer(), nullable=False),
        sa.Column("word_index", sa.Integer(), nullable=False),
        sa.Column("char_start", sa.Integer(), nullable=False),
        sa.Column("char_end", sa.Integer(), nullable=False),
        sa.Column("n_tokens", sa.Integer(), nullable=False),
        sa.Column("word", sa.Text(), nullable=False),
        sa.Column("tags", sa.Text()),
        sa.PrimaryKeyConstraint("run_id", "sentence", "word_index"),
        sqlite_with_rowid=False,
    )
    op.create_table(
        "attnflow_workers",
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("run_id", sa.Integer()),
        sa.Column("slots", sa.Integer(), nullable=False),
        sa.Column("broker", sa.Text()),
        sa.Column("version", sa.Text(), nullable=False),
        sa.Column("maths_version", sa.Integer(), nullable=False),
        sa.Column("seen_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("name", "kind"),
    )
    op.create_table(
        "attnflow_batches",
        sa.Column("id", Id, nullable=False),
        sa.Column("run_id", sa.Integer(), nullable=False),
        sa.Column("n_sentences", sa.Integer(), nullable=False),
        sa.Column("tensor_bytes", sa.BigInteger(), nullable=False),
        sa.Column("admitted", sa.Boolean(), nullable=False),
        sa.Column("suspect", sa.Boolean(), nullable=False),
        sa.ForeignKeyConstraint(["run_id"], ["attnflow_runs.id"]),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index("attnflow_batches_next", "attnflow_batches", ["admitted", "run_id", "id"])
    op.create_table(
        "attnflow_jobs",
        sa.Column("id", Id, nullable=False),
        sa.Column("batch_id", sa.BigInteger(), nullable=False),
        sa.Column("head", sa.Integer()),
        sa.Column("tensors", sa.Text()),
        sa.Column("token", sa.Integer(), nullable=False),
        sa.Column("worker", sa.Text()),
        sa.Column("lease_until", sa.Double()),
        sa.Column("send_at", sa.Double()),
        sa.Column("sends", sa.Integer(), nullable=False),
        sa.Column("failures", sa.Integer(), nullable=False),
        sa.ForeignKeyConstraint(["batch_id"], ["attnflow_batches.id"]),
        sa.PrimaryKeyConstraint("id"),
        sqlite_autoincrement=True,
    )
    op.create_index("attnflow_jobs_batch", "attnflow_jobs", ["batch_id"])
