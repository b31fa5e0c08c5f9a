"""Users' text, made safe to print."""

import re
from decimal import Decimal

# Control characters, and the marks that reorder or break a line.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    r"""Escape the characters that a terminal would interpret rather than show.

    >>> print(printable("\x1b[31mred\n"))
    \x1b[31mred\n
    """
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def duration(seconds: float) -> str:
    """
    >>> duration(42.4), duration(200), duration(7500)
    ('42s', '3m 20s', '2h 05m')
    """
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return (
        f"{hours}h {minutes:02}m" if hours else f"{minutes}m {rest:02}s" if minutes else f"{rest}s"
    )


def place(source: str | None, line: int | None) -> str:
    """
    >>> place("a.txt", 3), place(None, None)
    (' (a.txt, line 3)', '')
    """
    parts = ", ".join(filter(None, [source, f"line {line}" if line else None]))
    return f" ({parts})" if parts else ""


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def plain_number(value: Decimal) -> int | float:
    """
    >>> plain_number(Decimal("2")), plain_number(Decimal("2.0"))
    (2, 2.0)
    """
    return int(value) if value.as_tuple().exponent == 0 else float(value)
