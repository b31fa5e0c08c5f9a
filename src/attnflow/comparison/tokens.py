"""Whether two runs divided a text into the same tokens."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

from attnflow.db.read.texts import Token


def same_tokens(text_a: str, a: Sequence[Token], text_b: str, b: Sequence[Token]) -> bool:
    """Truncating a text or shuffling its words changes its tokens under one tokenizer, too. So one
    side may lack some of the other's tokens, and shuffled texts are compared piece by piece.

    >>> whole = [Token("a", 1), Token("cat", 5)]
    >>> same_tokens("a cat", whole, "a cat", whole[:1])
    True
    >>> same_tokens("a cat", whole, "a cat", [Token("a", 1), Token("c", 3), Token("at", 5)])
    False
    """
    if a == b:
        return True
    added_a, added_b = ([each.token for each in side if each.char_end is None] for side in (a, b))
    if added_a != added_b:
        return False
    if text_a == text_b:
        return _one_holds_the_other(set(a), set(b))
    mine, theirs = _by_piece(text_a, a), _by_piece(text_b, b)
    return all(_one_holds_the_other(mine[key], theirs[key]) for key in mine.keys() & theirs.keys())


def _one_holds_the_other(a: set[Token], b: set[Token]) -> bool:
    return a <= b or b <= a


def _by_piece(text: str, tokens: Sequence[Token]) -> dict[str, set[Token]]:
    """The tokens of each stretch between spaces, with where they end in it.

    A piece is named together with the spaces around it, since a tokenizer may spell a word
    differently at the start of a text or of a line.
    """
    spans = [match.span() for match in re.finditer(r"\S+", text)]
    ends, found = [end for _, end in spans], defaultdict(set)
    for token, token_end in tokens:
        if token_end is not None and (n := bisect_left(ends, token_end)) < len(spans):
            start, end = spans[n]
            if start < token_end:
                found[text[max(start - 1, 0) : end + 1]].add(Token(token, token_end - start))
    return found
