"""Finding installed fonts for the characters that Matplotlib's own lacks."""

from collections.abc import Iterable
from contextlib import suppress

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

_DEFAULT = "DejaVu Sans"


def choose_fonts(texts: Iterable[str]) -> tuple[list[str], set[str]]:
    """Font families to try in turn, and the characters that none of them has."""
    families = [_DEFAULT]
    missing = _lacking(FT2Font(font_manager.findfont(_DEFAULT)), set("".join(texts)))
    # Matplotlib's own list is cached, and would not know a font that was installed after it.
    for path in sorted(font_manager.findSystemFonts(), key=_plainness) if missing else ():
        with suppress(RuntimeError, OSError, NotImplementedError):  # A bitmap font, as for emoji.
            font = FT2Font(path)
            if font.scalable and (lacking := _lacking(font, missing)) != missing:
                font_manager.fontManager.addfont(path)
                families.append(font.family_name)
                missing = lacking
        if not missing:
            break
    return families, missing


def _lacking(font: FT2Font, characters: set[str]) -> set[str]:
    return {character for character in characters if not font.get_char_index(ord(character))}


def _plainness(path: str) -> tuple[bool, bool, str]:
    name = path.lower()
    return "sans" not in name, "regular" not in name, name
