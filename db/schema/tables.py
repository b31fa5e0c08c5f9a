"""The private tables behind the views. A change here needs a migration."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    PrimaryKeyConstraint,
    Table,
    Text,
    exists,
    text,
)

from attnflow.core import series
from attnflow.core.images.cells import CORNERS
from attnflow.db.columns import Id, Series, Sums

metadata = MetaData()

# A 64-bit index would add a kilobyte to each sentence on PostgreSQL.
MOST_SENTENCES = 2**31 - 1


def _key(name: str) -> Column[int]:
    return Column(name, Integer, primary_key=True, autoincrement=False)


def _series(name: str, fields: Sequence[str], holds: str | None, **options: Any) -> Column[Any]:
    """`holds` is the name of the series' table in `Results`, if it has one."""
    return Column(name, Series, info={"fields": fields, "holds": holds}, **options)


def _sentence_key() -> tuple[Column[int], ...]:
    # Checking a foreign key on each of these rows would halve the speed of COPY.
    return _key("run_id"), _key("sentence")


# One row: the database's identity, and what holds for all its runs.
cluster = Table(
    "attnflow_cluster",
    metadata,
    Column("uuid", Text, primary_key=True),
    Column("tensor_budget", BigInteger, nullable=False),
    Column("patrolled_at", Double, nullable=False),
    Column("files", Text),  # The folder of `--files`; see `db/files/location.py`.
)

runs = Table(
    "attnflow_runs",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("name", Text, nullable=False, unique=True),
    Column("model", Text, nullable=False),
    Column("revision", Text, nullable=False),
    Column("n_layers", Integer, nullable=False),
    Column("n_heads", Integer, nullable=False),
    Column("direction", Text, nullable=False),
    Column("settings", Text, nullable=False),  # JSON
    Column("version", Text, nullable=False),
    Column("maths_version", Integer, nullable=False),
    Column("on_cluster", Boolean, nullable=False),  # Whether the dispatcher admits its batches.
    Column("parts", Text, nullable=False),  # JSON: the corpora that the run was given.
    Column("reading", Boolean, nullable=False),
    Column("cancelled", Boolean, nullable=False),
    Column("total", BigInteger, nullable=False),
    Column("done", BigInteger, nullable=False),
    Column("failed", BigInteger, nullable=False),
    Column("truncated", BigInteger, nullable=False),
    Column("tokens_left", BigInteger, nullable=False),
    # Exponentially decaying sums. Their ratios are the current rates.
    Column("recent_sentences", Double, nullable=False),
    Column("recent_tokens", Double, nullable=False),
    Column("recent_seconds", Double, nullable=False),
    Column("turn", BigInteger, nullable=False),  # The run with the lowest is admitted next.
    Column("created_at", Double, nullable=False),
    Column("progressed_at", Double, nullable=False),
    Column("finished_at", Double),
    Column("caveat", Text),  # A warning about what the flows leave out of this model.
    Column("triangular", Boolean),  # See `Layout`. NULL in a run that format 1 began.
    # Which layers of a hybrid model attend; NULL if all do.
    Column("attention_layers", Text),  # JSON
    Column("summed", BigInteger),  # How many of its sentences are in `sums`; NULL for none.
    # These three are NULL except in an experiment's hidden child run.
    Column("kind", Text),
    Column("parent_id", Integer),
    Column("options", Text),  # JSON
    # JSON: by stage, the recent seconds in which it limited the run's speed.
    Column("limits", Text),
    Column("provenance", Text),  # JSON
    Column("in_files", Boolean),  # True if its results are in files, and not in `RESULTS`.
    sqlite_autoincrement=True,
)

UNSUMMED = text("state = 'done' AND summed IS NULL")
_IN_BATCH = text("batch_id IS NOT NULL")
FAILED = text("state = 'failed'")

sentences = Table(
    "attnflow_sentences",
    metadata,
    *_sentence_key(),
    Column("state", Text, nullable=False),
    Column("n_tokens", Integer, nullable=False),
    Column("truncated", Boolean, nullable=False),
    Column("batch_id", BigInteger),  # Set only while the sentence is pending.
    Column("error", Text),  # On a pending sentence: a head has failed, and so will the sentence.
    Column("prediction", Text),
    Column("probability", Double),
    Column("fingerprint", LargeBinary, nullable=False),
    Column("external_id", Text),
    Column("source", Text),
    Column("line", BigInteger),
    Column("record", BigInteger, nullable=False),
    Column("field", Text),
    # NULL if the sentence could not be read or tokenized.
    Column("encoding", LargeBinary),
    Column("text", Text, nullable=False),
    Column("meta", Text),  # JSON
    Column("objective", Text),
    # Not `label` and `score`: users' queries have those names for their own fields and for scores.
    Column("explained", Text),
    Column("explained_versus", Text),
    Column("explained_score", Double),
    Column("answer", Text),
    Column("summed", Boolean),  # True once the sentence is in `sums`; NULL before.
    Column("mean_max_flow", Double),  # Stored with the sums; until then the view computes it.
    Column("answer_truncated", Boolean),
    Column("n_spans", Integer),
    Column("n_unread_tokens", Integer),
    Column("context", Text),  # See `Record`. Before format 4 it was only in `meta`.
    Column("solved_in", BigInteger),  # The batch whose `parts` hold its results, until it is filed.
    Column("answer_probability", Double),
    Column("answer_log_probability", Double),  # A long answer's probability underflows.
    Index(
        "attnflow_sentences_unsummed",
        "run_id",
        "sentence",
        sqlite_where=UNSUMMED,
        postgresql_where=UNSUMMED,
    ),
    Index(
        "attnflow_sentences_batch", "batch_id", sqlite_where=_IN_BATCH, postgresql_where=_IN_BATCH
    ),
    Index(
        "attnflow_sentences_failed",
        "run_id",
        "sentence",
        sqlite_where=FAILED,
        postgresql_where=FAILED,
    ),
)

tokens = Table(
    "attnflow_tokens",
    metadata,
    *_sentence_key(),
    _key("position"),
    Column("char_start", Integer),
    Column("char_end", Integer),
    Column("word_index", Integer),
    Column("is_special", Boolean, nullable=False),
    Column("token", Text, nullable=False),
    Column("role", Text),
    Column("span", Integer),
    sqlite_with_rowid=False,
)

words = Table(
    "attnflow_words",
    metadata,
    *_sentence_key(),
    _key("word_index"),
    Column("char_start", Integer, nullable=False),
    Column("char_end", Integer, nullable=False),
    Column("n_tokens", Integer, nullable=False),
    Column("word", Text, nullable=False),
    Column("tags", Text),  # JSON
    Column("role", Text),
    sqlite_with_rowid=False,
)

answer_tokens = Table(
    "attnflow_answer_tokens",
    metadata,
    *_sentence_key(),
    _key("step"),
    Column("position", Integer, nullable=False),
    Column("char_start", Integer),
    Column("char_end", Integer),
    Column("word_index", Integer),
    Column("probability", Double),
    Column("token", Text, nullable=False),
    Column("word", Text),
    Column("answer_span", Integer),
    sqlite_with_rowid=False,
)

spans = Table(
    "attnflow_spans",
    metadata,
    *_sentence_key(),
    _key("span"),
    Column("name", Text, nullable=False),
    Column("char_start", Integer),
    Column("char_end", Integer),
    Column("field", Text),
    Column("item", Integer),
    Column("role", Text),
    sqlite_with_rowid=False,
)

answer_spans = Table(
    "attnflow_answer_spans",
    metadata,
    *_sentence_key(),
    _key("answer_span"),
    Column("char_start", Integer, nullable=False),
    Column("char_end", Integer, nullable=False),
    Column("probability", Double),
    Column("context_effect", Double),
    sqlite_with_rowid=False,
)

images = Table(
    "attnflow_images",
    metadata,
    *_sentence_key(),
    _key("image"),
    Column("path", Text),
    Column("digest", Text, nullable=False),
    *(
        Column(name, Integer, nullable=False)
        for name in ("width", "height", "char_start", "char_end")
    ),
    Column("content", LargeBinary),  # Only where there is no `path`.
)

cells = Table(
    "attnflow_cells",
    metadata,
    *_sentence_key(),
    _key("cell"),
    *(Column(name, Integer, nullable=False) for name in ("image", "tile", "position")),
    *(Column(name, Double, nullable=False) for name in CORNERS),
    sqlite_with_rowid=False,
)

_HEAD_KEY, _HEAD_NUMBERS = ["run_id", "sentence", "head"], ["bottleneck_layer", "max_flow"]

# An index holds the two plain numbers as well, so that a summary of a whole run reads little.
heads = Table(
    "attnflow_heads",
    metadata,
    *_sentence_key(),
    _key("head"),
    Column("bottleneck_layer", Integer, nullable=False),  # -1 at zero flow.
    Column("max_flow", Double, nullable=False),
    _series("layers", series.LAYERS, "layers", nullable=False),
    _series("nodes", series.FLOWS, "token_flows"),
    _series("layer_heads", series.LAYER_HEADS, "layer_heads"),
    _series("span_nodes", series.FLOWS, "span_flows"),
    _series("head_relevance", series.HEAD_RELEVANCE, "head_relevance"),
    _series("head_scores", series.HEAD_SCORES, "span_head_scores"),
    PrimaryKeyConstraint(*_HEAD_KEY, postgresql_include=_HEAD_NUMBERS),
    Index("attnflow_heads_summary", *_HEAD_KEY, *_HEAD_NUMBERS).ddl_if(dialect="sqlite"),
)

edges, span_edges = (
    Table(
        name,
        metadata,
        *_sentence_key(),
        _key("head"),
        _key("layer"),
        _series("edges", series.EDGES, f"{unit}_edges", nullable=False),
    )
    for unit, name in (("token", "attnflow_edges"), ("span", "attnflow_span_edges"))
)

scores, span_scores = (
    Table(
        name,
        metadata,
        *_sentence_key(),
        _key("head"),
        Column("method", Text, primary_key=True),
        _series("scores", series.SCORES, f"{unit}_scores", nullable=False),
    )
    for unit, name in (("token", "attnflow_scores"), ("span", "attnflow_span_scores"))
)

# Words and spans have their own series: summed from the top tokens alone, they would be wrong.
answer_scores = Table(
    "attnflow_answer_scores",
    metadata,
    *_sentence_key(),
    _key("head"),
    Column("method", Text, primary_key=True),
    _series("tokens", series.STEPS, "token_steps"),
    _series("words", series.STEPS, "word_steps"),
    _series("spans", series.STEPS, "span_steps"),
)

cell_scores = Table(
    "attnflow_cell_scores",
    metadata,
    *_sentence_key(),
    _key("head"),
    Column("method", Text, primary_key=True),
    _series("scores", series.CELL_SCORES, "cell_scores"),
    _series("steps", series.STEPS, "cell_steps"),
)

TEXTS = (sentences, tokens, words, answer_tokens, spans, answer_spans, images, cells)
RESULTS = (heads, edges, scores, answer_scores, span_edges, span_scores, cell_scores)
# The column that holds each table of `Results`.
SERIES = {c.info["holds"]: c for table in RESULTS for c in table.c if "holds" in c.info}


def _file() -> tuple[Column[Any], ...]:
    """See `Written` in `db/files/folder.py`."""
    return (
        Column("path", Text, primary_key=True),
        Column("run_id", Integer, nullable=False),
        *(Column(name, BigInteger, nullable=False) for name in ("n_bytes", "checksum", "modified")),
    )


# The results that jobs have written, until they are filed.
parts = Table(
    "attnflow_parts",
    metadata,
    *_file(),
    Column("batch_id", BigInteger, nullable=False),
    Column("from_model", Boolean, nullable=False),
    Column("claimed_at", Double),  # When a worker began to file it.
)

files = Table(
    "attnflow_files",
    metadata,
    *_file(),
    Column("holds", Text, nullable=False),  # The name of its folder, which is usually a view's.
    # Its sentences lie between these two.
    Column("first", Integer, nullable=False),
    Column("last", Integer, nullable=False),
)

# Running sums over a run's sentences; `db/summaries.py` adds to them, and says what they hold.
sums = Table(
    "attnflow_sums",
    metadata,
    _key("run_id"),
    Column("kind", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    # Repeats the series' count, so that a query can skip rare words.
    Column("n", BigInteger, nullable=False),
    Column("sums", Sums, nullable=False),
    Index("attnflow_sums_frequent", "run_id", "kind", "n"),
)

# A sentence's removals of one kind are stored together, or not at all.
knockouts = Table(
    "attnflow_knockouts",
    metadata,
    *_sentence_key(),
    Column("what", Text, primary_key=True),
    _key("rank"),
    Column("layer", Integer),
    Column("head", Integer),
    Column("n_edges", BigInteger, nullable=False),
    Column("effect", Double, nullable=False),
    Column("control", Double, nullable=False),
    Column("top", Integer),  # How many were asked for.
    Column("n_control_edges", BigInteger),  # NULL for the easier controls of format 2.
    Column("removed_share", Double),
    Column("span", Integer),
)

# A run has the patches of one counterfactual field, `steps` and `n_exact`.
patches = Table(
    "attnflow_patches",
    metadata,
    *_sentence_key(),
    Column("field", Text, nullable=False),
    Column("steps", Integer, nullable=False),
    Column("n_exact", Integer, nullable=False),
    Column("score", Double, nullable=False),
    Column("counterfactual_score", Double, nullable=False),
    _series("parts", series.PATCHES, None, nullable=False),
    _series("tokens", series.TOKEN_PATCHES, None, nullable=False),
    # With the counterfactual's tokens. NULL in format 3, which only estimated the MLPs.
    Column("objective", Text),
)

# The heads to patch for real are known only once every sentence has its row in `patches`.
exact_heads = Table(
    "attnflow_exact_heads",
    metadata,
    *_sentence_key(),
    Column("layer", Integer, primary_key=True, autoincrement=False),
    Column("head", Integer, primary_key=True, autoincrement=False),
    Column("exact", Double, nullable=False),
    sqlite_with_rowid=False,
)

# A run has one search for a circuit. See `Pruning` in `core/circuits/search.py`.
searches = Table(
    "attnflow_searches",
    metadata,
    _key("run_id"),
    Column("request", Text, nullable=False),  # JSON
    Column("token", Text, nullable=False),  # Tells its jobs from those of one that it replaced.
    Column("round", Integer, nullable=False),
    *(Column(name, LargeBinary, nullable=False) for name in ("ranked", "importance", "sums")),
)

circuit_sentences = Table(
    "attnflow_circuit_sentences",
    metadata,
    *_sentence_key(),
    # See `core/circuits/relatives.py`.
    *(Column(name, BigInteger, nullable=False) for name in ("text_key", "other_key", "family")),
    Column("held_out", Boolean, nullable=False),
    Column("last_round", Integer, nullable=False),  # The last that has its results.
    Column("score", Double),
    Column("counterfactual_score", Double),
    Column("error", Text),
    Column("objective", Text),
)

# A held-out sentence's score under each circuit, and the effect of each part in the largest.
circuit_tests, circuit_effects = (
    Table(name, metadata, *_sentence_key(), key, Column(value, Double, nullable=False))
    for name, key, value in (
        ("attnflow_circuit_tests", _key("n_edges"), "score"),
        ("attnflow_circuit_effects", Column("part", Text, primary_key=True), "effect"),
    )
)

# These two are filled when the search ends.
circuits = Table(
    "attnflow_circuits",
    metadata,
    _key("run_id"),
    _key("n_edges"),
    *(Column(name, Double) for name in ("faithfulness", "low", "high", "miss")),
    Column("recommended", Boolean, nullable=False),
    Column("n_sentences", Integer, nullable=False),
    *(
        Column(name, Double, nullable=False)
        for name in ("score", "text_score", "counterfactual_score")
    ),
    Column("field", Text, nullable=False),
)

circuit_edges = Table(
    "attnflow_circuit_edges",
    metadata,
    _key("run_id"),
    _key("rank"),
    Column("sender", Text, nullable=False),
    Column("receiver", Text, nullable=False),
    Column("port", Text),
    Column("score", Double, nullable=False),
    Column("exact", Double),
    Column("n_edges", Integer, nullable=False),
)

CIRCUITS = (searches, circuit_sentences, circuit_tests, circuit_effects, circuits, circuit_edges)
EXPERIMENTS = (knockouts, patches, exact_heads, *CIRCUITS)

# Unfinished work only: a batch is deleted with its last result, so no query here slows as a run
# goes on. Ids are never reused.
batches = Table(
    "attnflow_batches",
    metadata,
    Column("id", Id, primary_key=True),
    Column("run_id", Integer, ForeignKey(runs.c.id), nullable=False),
    Column("n_sentences", Integer, nullable=False),
    Column("tensor_bytes", BigInteger, nullable=False),
    Column("admitted", Boolean, nullable=False),
    Column("suspect", Boolean, nullable=False),  # Split from a batch that failed.
    # Counted here by the local runner, which has no jobs.
    Column("failures", Integer, nullable=False, server_default="0"),
    Column("moved_at", Double),  # When a worker last stored one of its heads.
    Index("attnflow_batches_next", "admitted", "run_id", "id"),
    sqlite_autoincrement=True,
)

OF_FINISHED_BATCH = ~exists().where(batches.c.id == parts.c.batch_id)  # A condition on `parts`.

# An admitted batch has a GPU job until its tensors are up, and a CPU job for each unfinished head.
jobs = Table(
    "attnflow_jobs",
    metadata,
    Column("id", Id, primary_key=True),
    Column("batch_id", BigInteger, ForeignKey(batches.c.id), nullable=False),
    Column("head", Integer),  # NULL for the GPU job.
    Column("tensors", Text),  # The name of its tensors in the store; NULL until known.
    Column("token", Integer, nullable=False),
    Column("worker", Text),
    Column("lease_until", Double),
    Column("send_at", Double),  # When its message is next due; NULL while it waits for tensors.
    Column("sends", Integer, nullable=False),
    Column("failures", Integer, nullable=False),
    Index("attnflow_jobs_batch", "batch_id"),
    sqlite_autoincrement=True,
)

# Who is alive: Celery workers, and each `attnflow run`.
workers = Table(
    "attnflow_workers",
    metadata,
    Column("name", Text, primary_key=True),
    Column("kind", Text, primary_key=True),  # gpu, cpu or local
    Column("run_id", Integer),  # Only for a local runner.
    Column("slots", Integer, nullable=False),
    Column("broker", Text),
    Column("version", Text, nullable=False),
    Column("maths_version", Integer, nullable=False),
    Column("seen_at", Double, nullable=False),
    Column("tensor_store", Text),  # With no password. NULL for the broker.
    Column("store_identity", Text),
)

# A worker's note on a run: why it cannot serve the run, or that it is loading the model.
notes = Table(
    "attnflow_notes",
    metadata,
    Column("worker", Text, primary_key=True),
    Column("kind", Text, primary_key=True),
    _key("run_id"),
    Column("blocks", Boolean, nullable=False),
    Column("note", Text, nullable=False),
    Column("noted_at", Double, nullable=False),
)
