"""The texts and tokens that a run stored, by which two runs are checked against each other."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection, select

from attnflow.core.text.words import ORIGINAL_INDEX
from attnflow.db.columns import among
from attnflow.db.ingest import end_of, read_parts
from attnflow.db.runs import read_run
from attnflow.db.schema.tables import sentences, tokens, words


class Token(NamedTuple):
    token: str
    char_end: int | None  # None for a token that the tokenizer or a template adds.


class StoredCorpus(NamedTuple):
    total: int
    stop: int  # One past the last index. While producers append at once, there may be gaps.
    digests: tuple[str, ...] | None  # Of its inputs. None for a stream, or while it is being read.


def read_corpus(connection: Connection, run_id: int) -> StoredCorpus:
    run, parts = read_run(connection, run_id), read_parts(connection, run_id)
    digests = tuple(part.digest for part in parts if part.digest)
    known = not run.reading and 0 < len(digests) == len(parts)
    return StoredCorpus(run.total, end_of(connection, run_id, {}).stop, digests if known else None)


def read_texts(connection: Connection, run_id: int, indices: range) -> dict[int, str]:
    """The texts by index, without the records that could not be read or tokenized."""
    statement = (
        select(sentences.c.sentence, sentences.c.text)
        .filter_by(run_id=run_id)
        .where(sentences.c.sentence.between(indices[0], indices[-1]), sentences.c.n_tokens > 0)
    )
    return dict(connection.execute(statement).all())


def find_shuffled(connection: Connection, run_id: int, indices: Sequence[int]) -> set[int]:
    """Those of these sentences whose words were shuffled."""
    first_words = select(words.c.sentence).filter_by(run_id=run_id, word_index=0)
    moved = words.c.tags.contains(f'"{ORIGINAL_INDEX}":', autoescape=True)
    return set(connection.scalars(first_words.where(among(indices), moved)))


def is_shuffled(connection: Connection, run_id: int) -> bool | None:
    """Whether the run's words were shuffled. None if it has no word yet."""
    first = select(words.c.sentence).filter_by(run_id=run_id).order_by(words.c.sentence).limit(1)
    index = connection.scalar(first)
    return None if index is None else bool(find_shuffled(connection, run_id, [index]))


def read_word_order(connection: Connection, run_id: int, index: int) -> list[int]:
    """Each word's index before a sentence was shuffled. Empty if it was not."""
    listed = select(words.c.tags).filter_by(run_id=run_id, sentence=index).order_by("word_index")
    tags = (json.loads(each or "{}") for each in connection.scalars(listed))
    return [each[ORIGINAL_INDEX] for each in tags if ORIGINAL_INDEX in each]


def read_words(connection: Connection, run_id: int, index: int) -> Sequence[str]:
    return connection.scalars(select(words.c.word).filter_by(run_id=run_id, sentence=index)).all()


def read_tokens(
    connection: Connection, run_id: int, indices: Sequence[int]
) -> dict[int, list[Token]]:
    """The tokens by sentence, without an answer's, which have no offsets and are not special."""
    statement = (
        select(*tokens.c["sentence", "token", "char_end"])
        .filter_by(run_id=run_id)
        .where(among(indices), tokens.c.is_special | tokens.c.char_end.is_not(None))
        .order_by(tokens.c.sentence, tokens.c.position)
    )
    found = defaultdict(list)
    for sentence, token, end in connection.execute(statement).all():
        found[sentence].append(Token(token, end))
    return found
