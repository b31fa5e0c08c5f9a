"""The databases that released versions wrote, and what those versions showed of them."""

import json
import lzma
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psycopg

FOLDER = Path(__file__).parents[1] / "release"
FORMATS = sorted(path.name for path in FOLDER.glob("format-*"))
MODELS = FOLDER / "models"
WRITTEN_IN = Path("/tmp/attnflow-release")  # Where the models lay then.
_FIRST_VIEWS = (
    *("runs", "sentences", "tokens", "words", "head_flows", "layer_flows", "token_flows"),
    *("word_flows", "edge_flows", "token_scores"),
)
_SECOND_VIEWS = (
    *("layer_head_flows", "word_scores", "answer_tokens", "answer_scores", "answer_word_scores"),
    *("head_summary", "word_summary", "knockouts"),
)
_THIRD_VIEWS = (
    *("spans", "answer_spans", "span_flows", "span_scores", "answer_span_scores"),
    *("span_edge_flows", "layer_head_scores", "counterfactuals", "patches", "token_patches"),
)
VIEWS = {
    "format-1": _FIRST_VIEWS,
    "format-2": _FIRST_VIEWS + _SECOND_VIEWS,
    "format-3": _FIRST_VIEWS + _SECOND_VIEWS + _THIRD_VIEWS,
}

_TEXTS = ["Dogs bark!", "Birds sing.", "The cat sat.", "Hi", "The mat sat on the cat.", "cat 猫"]
_REVIEWS = [
    *({"id": f"0{n}", "text": text, "reply": "Hi", "stars": n} for n, text in enumerate(_TEXTS)),
    {"id": "broken", "text": None, "reply": "Hi"},
]
_CHATS = [
    {"messages": [{"role": "system", "content": "Hi"}, {"role": "user", "content": text}]}
    for text in _TEXTS
]
QUESTIONS = [
    {"passages": [first, "The cat sat."], "question": "Dogs bark?", "answer": f"Hi! {first}"}
    for first in ("Birds sing.", "Dogs bark!", "The mat sat.", "Birds bark.", "Dogs sing.")
]
PAIRS = [
    {"text": f"The cat {verb}.", "other": f"The mat {verb}.", "parts": {"subject": "cat"}}
    for verb in ("sat", "sat on the mat", "sing", "bark", "sat on the mat sat")
]
_CITED = {"preset": "cite", "chat": True, "answer_field": "answer", "store": "edges"}
_SIGNED = {"preset": "explain", "heads": "joint", "label": "mat", "start_token": True}
_TREEBANK = ("treebank.conllu", "bert", {"store": "edges", "scores": "shapley,rollout"})
# name: corpus, model, options. All but the treebank are also there unfinished, in two ways.
RUNS = {
    "format-1": {
        "treebank": _TREEBANK,
        "reviews": (_REVIEWS, "bert", {"preset": "signed", "pair_field": "reply", "max_tokens": 9}),
        "decoder": (_TEXTS, "gpt2", {"preset": "abnar", "top_edges": 3, "drop": "special"}),
        "next-word": (_TEXTS, "gpt2", {"preset": "signed", "target": "all"}),
    },
    "format-2": {
        "treebank": _TREEBANK,
        "reviews": (_REVIEWS, "bert", {"preset": "explain", "heads": "joint", "label": 1}),
        "each-head": (_TEXTS, "bert", {"preset": "explain", "heads": "each"}),
        "chats": (_CHATS, "chat", {"preset": "explain", "chat": True, "generate": 3}),
        "translations": (_REVIEWS, "t5", {"preset": "abnar", "answer_field": "reply"}),
    },
    "format-3": {
        "treebank": _TREEBANK,
        "reviews": (_REVIEWS, "bert", {"preset": "explain", "max_tokens": 6}),
        "decoder": (_TEXTS, "gpt2", {}),
        "chats": (_CHATS, "chat", {"preset": "explain", "chat": True, "generate": 3}),
        "passages": (QUESTIONS, "chat", _CITED | {"prompt": "{passages}\n\n{question}"}),
        "pairs": (PAIRS, "gpt2", _SIGNED | {"spans_field": "parts"}),
    },
}
_ALL = ("route", "cut", "heads")
KNOCKED_OUT = {
    "format-1": {},
    "format-2": {"reviews": _ALL, "chats": _ALL},
    "format-3": {"reviews": _ALL, "passages": ("spans",)},
}


def with_upgrade_steps(model, options):
    """What CHANGELOG.md says to add, for a decoder's numbers from before format 4."""
    return options if model in ("bert", "t5") else {"start_token": False, "drop": "none"} | options


def unfinished_runs(release):
    return {name: run for name, run in RUNS[release].items() if name != "treebank"}


def shown_rows(db, views):
    """By view, as `attnflow sql` gives them. PostgreSQL's times are in UTC."""
    script = """if True:
        import sys
        from attnflow.cli import main
        db, *views = sys.argv[1:]
        for view in views:
            sys.argv[1:] = ["sql", f"SELECT * FROM {view}", "--format", "json", "--db", db]
            try:
                main()
            except SystemExit as stop:
                assert not stop.code
                print("\\0")
    """
    command = [sys.executable, "-c", "import os; os.environ['PGTZ'] = 'UTC'\n" + script, db, *views]
    answers = subprocess.check_output(command, text=True).split("\0")[:-1]
    return dict(zip(views, map(json.loads, answers), strict=True))


def restore(release, db):
    """Fill an empty database as the release did. Returns the rows that it showed."""
    kind = "postgres" if "://" in db else "sqlite"
    data = lzma.decompress((FOLDER / release / f"{kind}.xz").read_bytes())
    here = str(MODELS)
    with_paths = ["model", "settings", *["provenance"] * (release >= "format-3")]
    moved = ", ".join(f"{c} = replace({c}, '{WRITTEN_IN}', '{here}')" for c in with_paths)
    if kind == "sqlite":
        Path(db).write_bytes(data)
        with closing(sqlite3.connect(db, isolation_level=None)) as connection:
            connection.execute(f"UPDATE attnflow_runs SET {moved}")
    else:
        with psycopg.connect(db, autocommit=True) as connection:
            connection.execute(data)
            connection.execute(f"UPDATE public.attnflow_runs SET {moved}")
    rows = lzma.decompress((FOLDER / release / f"{kind}-rows.json.xz").read_bytes()).decode()
    return json.loads(rows.replace(str(WRITTEN_IN), here))


def assert_shows(db, released):
    """Each view has the released rows, and the released columns first and in their order."""
    for view, rows in shown_rows(db, list(released)).items():
        columns = list(released[view][0])
        assert list(rows[0])[: len(columns)] == columns
        found, expected = (
            sorted(json.dumps([_rounded(row[name]) for name in columns]) for row in each)
            for each in (rows, released[view])
        )
        assert found == expected, view


def _rounded(value):
    """A sum's last bit depends on its order, which is the database's choice."""
    return float(f"{value:.11g}") if isinstance(value, float) else value
