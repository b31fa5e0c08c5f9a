"""TMX translation memories: a record for each translation unit, with a field for each language."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from xml.parsers import expat

import regex

from attnflow.core.text.words import UNSPACED
from attnflow.errors import CorpusError
from attnflow.producer.fields.values import MAX_DEPTH
from attnflow.producer.readers.decoding import RECORD_LIMIT, check_size
from attnflow.producer.readers.row import Row

# These elements hold the formatting codes of the original document, such as its HTML tags.
_CODES = {"bpt", "ept", "it", "ph", "ut"}
_GAP = "\0"  # Stands for a code that separates words. XML cannot hold this character.
_GAPS = regex.compile(
    rf"(?<=[^\s\0\p{{Ps}}\p{{Pi}}{UNSPACED}])\0+(?=[^\s\0\p{{Pe}}\p{{Pf}}.,;:!?{UNSPACED}])"
)
# In HTML and RTF: the codes that break a line, and those that may stand inside a word.
_BREAK = re.compile(
    r"</?(br|hr|p|div|li|[ou]l|t[dhr]|h[1-6])\b|\\(par|line|tab|cell)\b|&nbsp;", re.IGNORECASE
)
_INSIDE_A_WORD = re.compile(
    r"\s*(</?(wbr|[abius]|em|strong|span|font|su[bp])\b[^>]*>|&shy;|\\-|\xad)\s*", re.IGNORECASE
)
_DECLARED = re.compile(rb"""<\?xml\s[^>]*?encoding\s*=\s*["']([\w.:-]+)["']""")


def declared_encoding(head: bytes, source: str) -> str | None:
    """The encoding that an XML declaration names. UTF-16 and UTF-32 are told by their bytes, so
    a declaration of those that can be read as ASCII is left over from before a conversion.
    """
    if not (match := _DECLARED.match(head)):
        return None
    name = match[1].decode()
    try:
        return name if match[0].decode(name, "replace") == match[0].decode("latin-1") else None
    except (LookupError, ValueError):
        raise CorpusError(
            f"{source} declares the unknown encoding {name!r}; name its --encoding."
        ) from None


def read_tmx(pieces: Iterator[str], source: str) -> Iterator[Row]:
    units = _Units(source)
    try:
        for piece in pieces:
            yield from units.feed(piece)
        yield from units.feed("", final=True)
    except expat.ExpatError as error:
        raise CorpusError(
            f"{source}, line {error.lineno}: not valid XML ({expat.ErrorString(error.code)}). "
            "Repair it, or export the translation memory again."
        ) from error
    except UnicodeError as error:
        raise CorpusError(
            f"{source} has bytes that are not in its encoding; convert it, or name its --encoding."
        ) from error


def _with_spaces(text: str) -> str:
    return _GAPS.sub(" ", text).replace(_GAP, "") if _GAP in text else text


class _Units:
    """Collects translation units from Expat's events. No DTD is fetched and declared entities are
    refused, so a file can neither expand without limit nor read other files.
    """

    def __init__(self, source: str) -> None:
        self._source = source
        self._parser = parser = expat.ParserCreate()
        parser.StartElementHandler, parser.EndElementHandler = self._start, self._end
        parser.CharacterDataHandler = self._add_text
        parser.EntityDeclHandler = self._refuse_entity
        parser.SkippedEntityHandler = self._skip_entity
        self._open: list[str] = []  # The elements around the parser's position.
        self._rows: list[Row] = []
        self._n_bytes = 0
        self._begin_unit()

    def feed(self, text: str, *, final: bool = False) -> list[Row]:
        """The units that end in this text."""
        self._parser.Parse(text, final)
        # Expat holds an unfinished tag or comment in memory. A character has up to four bytes.
        self._n_bytes += len(text.encode())
        if self._n_bytes - self._parser.CurrentByteIndex > 4 * RECORD_LIMIT:
            check_size(self._n_bytes, self._source, self._parser.CurrentLineNumber)
        rows, self._rows = self._rows, []
        return rows

    def _begin_unit(self) -> None:
        self._values: dict[str, list[str]] = defaultdict(list)
        self._line, self._size = self._parser.CurrentLineNumber, 0
        self._field, self._text = "", list[str]()
        self._code: list[str] = []  # The content of the open formatting code.
        self._error: str | None = None

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        if not self._open and name != "tmx":
            raise CorpusError(
                f"{self._source} is XML of the kind <{name}>, not TMX; check --format."
            )
        if len(self._open) > MAX_DEPTH:
            raise CorpusError(
                f"{self._source} nests its elements over {MAX_DEPTH} deep; is it TMX?"
            )
        self._open.append(name)
        self._count(len(name))
        if name == "tu":
            self._begin_unit()
            self._values |= {"tuid": [attributes["tuid"]]} if "tuid" in attributes else {}
        elif name == "tuv":
            self._field = attributes.get("xml:lang", attributes.get("lang", "")).strip().lower()
            if not self._field:
                self._error = "one of its <tuv> elements names no language"
        elif self._open[-2:] in (["tu", "prop"], ["tu", "note"]):
            self._field = f"prop_{attributes.get('type', '')}" if name == "prop" else name

    def _add_text(self, text: str) -> None:
        in_segment = "seg" in self._open and _CODES.isdisjoint(self._open)
        if in_segment or self._open[-2:] in (["tu", "prop"], ["tu", "note"]):
            self._count(len(text))
            self._text.append(text)
        elif "seg" in self._open:
            self._count(len(text))
            self._code.append(text)

    def _end(self, name: str) -> None:
        if self._open[-2:] in (["tuv", "seg"], ["tu", "prop"], ["tu", "note"]):
            self._values[self._field].append(_with_spaces("".join(self._text)).strip())
            self._text = []
        elif name in _CODES and "seg" in self._open:
            # A placeholder stands for something, such as a line break or a picture.
            code, self._code = "".join(self._code), []
            if _BREAK.search(code) or (name == "ph" and not _INSIDE_A_WORD.fullmatch(code)):
                self._text.append(_GAP)
        elif name == "tu":
            # A unit may have two translations into one language. They become a list.
            fields = {key: v[0] if len(v) == 1 else v for key, v in self._values.items()}
            self._rows.append(Row(fields, self._line, self._error, id_field="tuid"))
        self._open.pop()

    def _count(self, size: int) -> None:
        self._size += size
        check_size(self._size, self._source, self._line)

    def _skip_entity(self, name: str, is_parameter: bool) -> None:
        self._error = f"it has the entity &{name};, which XML does not define"

    def _refuse_entity(self, name: str, *details: Any) -> None:
        raise CorpusError(
            f"{self._source} declares the XML entity {name!r}, which TMX does not allow. Replace "
            "each use of it with its text, and remove the declaration."
        )
