"""Detects a file's format from its name and its first lines."""

import json
import re
from pathlib import Path

from attnflow.errors import CorpusError
from attnflow.producer.options import FORMATS, Reading
from attnflow.producer.readers.conll import looks_like_conll
from attnflow.producer.readers.decoding import ends_lines_with_cr

COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
_SUFFIXES = {
    **{f".{name}": name for name in FORMATS},
    **{".txt": "text", ".tab": "tsv", ".ndjson": "jsonl", ".pq": "parquet"},
    **{".arrows": "arrow", ".feather": "arrow"},
}
_COLUMN = re.compile(r"([\w#-]+( [\w#-]+){0,2})?")
_CONLLU_WORD = re.compile(r"1(-\d+)?(\t[^\t]+){9}")
_TAGGED_WORD = re.compile(r"""\S+( [-A-Z$#.,:()'"`]+)+""")
# Before the root element there may be a declaration, a document type and comments.
_TMX = re.compile(r"\s*(?:(?><!--.*?-->|<[?!][^>]*>)\s*)*?<(tmx|!DOCTYPE tmx)\b", re.DOTALL)


def format_by_name(path: Path) -> str | None:
    name = Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path
    return _SUFFIXES.get(name.suffix.lower())


def format_by_content(head: str, named: str | None, source: str, reading: Reading) -> str:
    """The format of a text that starts with `head`. `named` may be wrong: a .txt may be a table."""
    if reading.format:
        return reading.format
    endings = r"\r\n?|\n" if ends_lines_with_cr(head) else r"\r*\n"
    sample = re.split(endings, head[:100_000])
    lines = [line for line in sample if line.strip()][:50]
    if named in ("json", "jsonl"):
        return _json_layout(lines, named)
    if named not in (None, "text", "conll") or not lines:
        return named or "text"
    if re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"[^"\n]*"\s*[,\]]', head):
        return _json_layout(lines, "jsonl")
    uncommented = (line.rstrip() for line in lines if not line.startswith("#"))
    if _CONLLU_WORD.fullmatch(next(uncommented, "")):
        return "conllu"
    if _TMX.match(head):
        return "tmx"
    if head.lstrip().startswith("<?xml"):
        raise CorpusError(
            f"{source} is XML, and of XML only TMX can be read. Convert it to JSON Lines or CSV, "
            "or give --format text if each line is one sentence."
        )
    table = "tsv" if "\t" in lines[0] else "csv"
    if reading.delimiter or not reading.header:
        return table
    # Prose has a space after its commas, and a header has none.
    cells = [cell.strip('"').casefold() for cell in re.split(r"[,;\t|]", lines[0].rstrip())]
    has_header = len(cells) > 1 and bool(reading.text_names & {*cells})
    if not has_header and looks_like_conll(sample):
        return "conll"
    if reading.text_columns:
        return table
    if has_header and all(map(_COLUMN.fullmatch, cells)):
        reading.warn(f"{source} begins with a header; reading it as a table (see --format).")
        return table
    if named == "conll":
        return named
    if len(lines) > 1 and all("\t" in line.strip() for line in lines[:-1] + lines[1:2]):
        raise CorpusError(
            f"{source} has tabs on every line. Give --format tsv if they divide columns, --format "
            "conll if each line is a word and its tags, or --format text if it is one sentence."
        )
    is_grid = len(lines) > 2 and len({len(line.split()) for line in lines}) == 1
    if is_grid and all(_TAGGED_WORD.fullmatch(line.strip()) for line in lines):
        raise CorpusError(
            f"{source} has equally many words on every line. Give --format conll if each line is "
            "a word and its tags, or --format text if it is one sentence."
        )
    return "text"


def _json_layout(lines: list[str], named: str) -> str:
    """Whether the lines are JSON Lines or a single JSON document."""
    first = lines[0].strip() if lines else ""
    if first == "{" or re.match(r'\[\s*($|[{"\]])', first):
        return "json"
    try:
        json.loads(first)
    except (ValueError, RecursionError):
        return named
    return "jsonl" if len(lines) > 1 else named
