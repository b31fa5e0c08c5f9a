"""One sentence, now."""

from typing import TYPE_CHECKING, Any

from attnflow.attention.prepared import prepared
from attnflow.core import first_token
from attnflow.core.records import Record, Tokenized, text_fault
from attnflow.core.settings import DEFAULT_MODEL, Settings
from attnflow.errors import SentenceError, SolverError
from attnflow.flow.sentence import SentenceFlows
from attnflow.flow.stage import solve_stack
from attnflow.helpers.atomic import PICTURE_FORMS, Place, form_of, replacing
from attnflow.version import MATHS_VERSION

if TYPE_CHECKING:
    from attnflow.attention.model import Model


class Analysis(SentenceFlows):
    """A sentence's flows, which can draw themselves."""

    def __repr__(self) -> str:
        return f"<attnflow.Analysis of {len(self.tokens)} tokens, {len(self.heads)} heads>"

    def _repr_html_(self) -> str:
        from attnflow.figures.notebook import as_html

        return as_html(self)

    def plot(self, path: Place, head: int | None = None) -> None:
        """Draw one head in detail, and all at a glance, to a .png, .svg or .pdf file."""
        from attnflow.figures.plot import draw

        picture = draw(self, self.index_of(head), form_of(path, PICTURE_FORMS))
        with replacing(path) as draft:
            draft.write_bytes(picture)


def analyze(
    text: str,
    model: Any = DEFAULT_MODEL,
    *,
    tokenizer: Any = None,
    device: str = "auto",
    **options: Any,
) -> Analysis:
    """The flows of one sentence.

    `model` is a Hub id, a folder, or a loaded model with its `tokenizer` (or the two as a pair).
    The last model loaded by name is kept for the next call.
    """
    if fault := text_fault(text):
        raise SentenceError(f"Cannot analyse this text: {fault}.")
    with prepared(model, tokenizer, device, options) as (reader, network):
        (pieces,) = reader.tokenize([Record(text)])
        return solve_sentence(text, pieces, reader.settings, network)


def solve_sentence(
    text: str, pieces: Tokenized, settings: Settings, model: "Model", maths: int = MATHS_VERSION
) -> Analysis:
    heads, layout = settings.head_ids(model.info.n_heads), model.info.layout
    try:
        if pieces.error:
            raise SentenceError(pieces.error)
        weighed = settings.weighed_heads(model.info.n_heads)
        tensors, (explanation,) = model.weigh([pieces.encoding], weighed, settings, layout)
        ((_, block),) = layout.blocks(tensors, [pieces.encoding])
        weights = block.swapaxes(0, 1) if settings.joint else block[:, 0]
        solved = solve_stack(weights, pieces.encoding[None], heads, settings, maths)
        flows, scores, _ = solved.checked()
    except (SentenceError, SolverError) as error:
        raise type(error)(f"Cannot analyse this text: {error}.") from None
    if model.info.causal and len(pieces.tokens) >= first_token.LEAST_TOKENS:
        first_token.tell_if_soaked(settings, flows.flow.value.tolist())
    prediction, probability, *_ = explanation or (None, None)
    about = (text, pieces.tokens, pieces.truncated, heads, settings)
    return Analysis(*about, flows, scores, prediction, probability, model.info.caveat)
