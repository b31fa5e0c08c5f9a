"""In a figure an image has the name that it has in the text, such as `[image cat.jpg]`.

The views store it as the word `<image>` and the token `[image 0]`, which SQL can group by.
"""

from collections.abc import Sequence

from attnflow.core.images.picture import Picture
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.text.records import Tokenized, Word

LONGEST_NAME = 18  # As long as a chart's label.
_SHORTENED = "[image …"


def image_name(text: str, picture: Picture) -> str:
    """A long name keeps its end, since that is where paths differ.

    >>> image_name("[image photos/cats/12.jpg]", Picture(None, "", 1, 1, None, 0, 26))
    '[image …ts/12.jpg]'
    """
    name = text[picture.char_start : picture.char_end]
    if len(name) <= LONGEST_NAME:
        return name
    return _SHORTENED + name[len(_SHORTENED) - LONGEST_NAME :]


def word_names(text: str, words: Sequence[Word], pictures: Sequence[Picture]) -> list[str]:
    by_start = {picture.char_start: image_name(text, picture) for picture in pictures}
    return [by_start.get(word.start, word.form) for word in words]


def node_names(spec: NetworkSpec, text: str, pieces: Tokenized) -> list[str]:
    """The name of each node of a level."""
    names = list(spec.kind.labels(text, pieces))
    if spec.has_tokens and not spec.settings.of_patches:
        for number, picture in enumerate(pieces.images):
            position = pieces.cells["position"][pieces.cells["image"] == number][0]
            names[position] = image_name(text, picture)
    return names
