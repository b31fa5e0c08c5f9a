"""Numbers of bytes, as people write them."""

import re

from attnflow.errors import SettingsError


def parse_size(option: str, value: int | str) -> int:
    """
    >>> parse_size("--size", "1.5 GiB"), parse_size("--size", "2MB"), parse_size("--size", "4k")
    (1610612736, 2000000, 4096)
    """
    match = re.fullmatch(
        r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i?b|i)?|b)?", str(value).strip().lower()
    )
    if match:
        base = 1000 if match[3] == "b" else 1024
        size = int(float(match[1]) * base ** " kmgt".index(match[2] or " "))
        if 0 < size < 2**60:
            return size
    raise SettingsError(f"{option} is a size such as 512MiB or 2GB; not {value!r}.")


def format_size(size: float) -> str:
    """
    >>> format_size(900), format_size(1 << 30), format_size(75_497_472)
    ('900 B', '1 GiB', '72 MiB')
    """
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1024
    return f"{size:,.1f} TiB"
