"""What the Parquet files hold, and the SQL that makes each view from them.

Most files hold a view's rows for some finished sentences. Their columns are a storage format.
"""

from collections.abc import Mapping
from functools import cache

import pyarrow

from attnflow.db.arrow import arrow_schema
from attnflow.db.schema import views
from attnflow.db.schema.sums import OF_WORDS, series_columns
from attnflow.db.schema.views import experiments
from attnflow.db.schema.views.summaries import summary_of_heads, summary_of_sums

# These views have rows for sentences that are not finished, too.
TEXTS: tuple[str, ...] = ("sentences", "tokens", "words", "spans", "answer_tokens", "answer_spans")
TEXTS += ("images", "image_cells")
# These stay in the database: they are small, or they change after a sentence is finished.
IN_DATABASE = ("runs", *experiments.VIEWS)
# The sums of each word over one file's sentences, with their kinds. Adding them to the database's
# would take as long as all else that filing does, and only one worker at a time could do it.
SUMS = {f"{kind}_sums": kind for kind in OF_WORDS}

# The numbers that the solver gives in float32. Sums and ratios of them are kept in float64, but for
# `token_flows.flow_share`, which would otherwise be a third of all the bytes.
_SINGLE = {
    "token_flows": ("flow", "attention", "flow_share", "attention_total"),
    "span_flows": ("flow", "attention"),
    "edge_flows": ("flow", "attention"),
    "span_edge_flows": ("flow", "attention"),
    **{
        name: tuple(views.view(name).columns)
        for name in (
            *("layer_flows", "layer_head_flows", "layer_head_scores", "token_scores"),
            *("span_scores", "answer_scores", "answer_word_scores", "answer_span_scores"),
        )
    },
}
_SINGLE |= dict.fromkeys(["citations", "image_scores", "answer_image_scores"], ("score",))
_LONG = ("line", "record")

_TOKEN_FLOWS = """(SELECT * REPLACE (
        CAST(flow AS DOUBLE) AS flow, CAST(attention AS DOUBLE) AS attention,
        CAST(flow_share AS DOUBLE) AS flow_share
    ), CAST(attention AS DOUBLE) / NULLIF(attention_total, 0) AS attention_share
    FROM files.token_flows)"""
_WORD = "run, sentence, head, level, word_index"
# The views that have no files of their own, or other columns there. Most words are one token, and
# need no GROUP BY, whose memory grows with its groups.
_COMPUTED = {
    "token_flows": _TOKEN_FLOWS,
    "word_flows": f"""(
        SELECT {_WORD}, flow, attention, flow_share, attention_share
        FROM {_TOKEN_FLOWS} WHERE is_word
        UNION ALL
        SELECT {_WORD}, sum(flow), sum(attention), sum(flow_share), sum(attention_share)
        FROM {_TOKEN_FLOWS} WHERE NOT is_word AND word_index IS NOT NULL GROUP BY {_WORD}
    ) JOIN files.words USING (run, sentence, word_index)""",
    "head_summary": summary_of_heads("files.head_flows"),
    "word_summary": summary_of_sums("word", "SELECT * FROM files.word_sums"),
}
FILED = (
    *(name for name in views.NAMES if name not in (*IN_DATABASE, *_COMPUTED)),
    *("token_flows", *SUMS),
)


def definition(view: str) -> str:
    """A view's query, over a table in the schema `files` for each name that it reads."""
    source = _COMPUTED.get(view, f"files.{view}")
    listed = (
        f"CAST({name} AS DOUBLE) AS {name}" if kind is float else name
        for name, kind in views.view(view).columns.items()
    )
    return f"SELECT {', '.join(listed)} FROM {source}"


@cache
def schema_of(name: str) -> pyarrow.Schema:
    """The columns of the files in a folder."""
    fields = []
    for field in arrow_schema(_types(name)):
        if field.type == pyarrow.float64() and field.name in _SINGLE.get(name, ()):
            field = field.with_type(pyarrow.float32())
        elif field.type == pyarrow.int64() and field.name not in _LONG:
            field = field.with_type(pyarrow.int32())
        fields.append(field)
    return pyarrow.schema(fields)


def _types(name: str) -> Mapping[str, type]:
    if name in SUMS:
        keys = {"run": str, "name": str, "head": int, "n": int}
        return keys | dict.fromkeys(series_columns(SUMS[name])[2:], float)
    types = dict(views.view(name).columns)
    if name == "token_flows":  # A level's total repeats, and so takes far less room than shares.
        del types["attention_share"]
        types |= {"attention_total": float, "word_index": int, "is_word": bool}
    return types
