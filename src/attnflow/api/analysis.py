"""One sentence, now."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from attnflow.attention.prepared import Origin, prepared
from attnflow.core import first_token
from attnflow.core.objective import Objective
from attnflow.core.records import Record, Tokenized, text_fault
from attnflow.core.removal import EVERY_HEAD, Removal
from attnflow.core.settings import DEFAULT_MODEL, FIELD_TARGET, Settings
from attnflow.errors import SentenceError, SettingsError, SolverError
from attnflow.flow.sentence import SentenceFlows
from attnflow.flow.stage import solve_stack
from attnflow.helpers.atomic import PICTURE_FORMS, Place, form_of, replacing
from attnflow.helpers.checks import natural
from attnflow.producer.targets import TARGET_FORMS, fits, only_place, parse_target
from attnflow.version import MATHS_VERSION

if TYPE_CHECKING:
    from attnflow.attention.model import Model


class Knockout(NamedTuple):
    """The model without some of its attention."""

    effect: float
    """The fall in the explained score."""
    score: float
    prediction: str
    probability: float | None


@dataclass(frozen=True, eq=False, repr=False)
class Analysis(SentenceFlows):
    """A sentence's flows, which can draw themselves and be tested on the model."""

    objective: Objective = field(default_factory=Objective)
    origin: Origin = field(default_factory=Origin)

    @classmethod
    def of(cls, text: str, pieces: Tokenized, settings: Settings, **found: Any) -> Self:
        names = ("tokens", "truncated", "words", "word_indices", "objective")
        return cls(text, settings=settings, **{n: getattr(pieces, n) for n in names}, **found)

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

    def knockout(
        self, edges: Iterable[Sequence[int]] = (), heads: Iterable[Sequence[int]] = ()
    ) -> Knockout:
        """Set these attention weights to zero together, after the softmax.

        An edge is `(layer, query, key)` in every head, or `(layer, head, query, key)`. A head is
        `(layer, head)`.
        """
        with self.origin.open(self.settings) as model:
            sizes = {"layer": model.info.n_layers, "head": model.info.n_heads}
        pair = dict.fromkeys(("query", "key"), len(self.tokens))
        places = [_place(edge, {"layer": sizes["layer"]} | pair, sizes | pair) for edge in edges]
        places = [[row[0], EVERY_HEAD, *row[1:]] if len(row) == 3 else row for row in places]
        whole = [_place(head, sizes) for head in heads]
        removal = Removal(np.array(places, int).reshape(-1, 4), np.array(whole, int).reshape(-1, 2))
        return self.remove([removal])[0]

    def remove(self, removals: Sequence[Removal]) -> list[Knockout]:
        """`knockout` for several removals, each by itself."""
        encoding = self.flows.encodings[0]
        with self.origin.experiments(encoding, self.objective, self.settings) as experiments:
            before = experiments.intact.explained_score
            return [
                Knockout(before - each.explained_score, each.explained_score, *each[:2])
                for each in experiments.without(removals)
            ]


def analyze(
    text: str,
    model: Any = DEFAULT_MODEL,
    *,
    tokenizer: Any = None,
    device: str = "auto",
    pair: str | None = None,
    word: str | int | tuple[int, int] | None = None,
    **options: Any,
) -> Analysis:
    """The flows of one sentence, or of one with its `pair`.

    `model` is a Hub id, a folder, or a loaded model with its `tokenizer` (or the two as a pair).
    The last model loaded by name is kept for the next call. `word` is the target: a word, its
    index or its span.
    """
    record = _record(text, pair, word)
    if word is not None:
        if options.get("target") is not None:
            raise SettingsError("Give --target, or --word, but not both.")
        options["target"] = FIELD_TARGET
    with prepared(model, tokenizer, device, options) as (reader, network):
        (pieces,) = reader.tokenize([record])
        origin = Origin.of(model, tokenizer, device)
        return solve_sentence(record.text, pieces, reader.settings, network, origin)


def solve_sentence(
    text: str,
    pieces: Tokenized,
    settings: Settings,
    model: "Model",
    origin: Origin,
    maths: int = MATHS_VERSION,
) -> Analysis:
    info, alone = model.info, [pieces.encoding]
    heads, layout = settings.head_ids(info.n_heads), info.layout.of(settings.weighting)
    try:
        if pieces.error:
            raise SentenceError(pieces.error)
        weighed = settings.weighed_heads(info.n_heads)
        tensors, (explanation,) = model.weigh(alone, weighed, settings, layout, [pieces.objective])
        ((_, block),) = layout.blocks(tensors, alone)
        weights = block.swapaxes(0, 1) if settings.joint else block[:, 0]
        solved = solve_stack(weights, pieces.encoding[None], heads, settings, maths)
        flows, scores, _ = solved.checked()
    except (SentenceError, SolverError) as error:
        raise type(error)(f"Cannot analyse this text: {error}.") from None
    if info.causal and len(pieces.tokens) >= first_token.LEAST_TOKENS:
        first_token.tell_if_soaked(settings, flows.flow.value.tolist())
    return Analysis.of(
        text,
        pieces._replace(objective=explanation.objective) if explanation else pieces,
        settings,
        heads=heads,
        flows=flows,
        scores=scores,
        caveat=info.caveat,
        causal=layout.triangular,
        origin=origin,
        **(explanation.prediction._asdict() if explanation else {}),
    )


def _record(text: str, pair: str | None, word: Any) -> Record:
    if fault := text_fault(text):
        raise SentenceError(f"Cannot analyse this text: {fault}.")
    if pair is not None and (fault := text_fault(pair)):
        raise SentenceError(f"Cannot analyse this text: in its pair, {fault}.")
    record = Record(text) if pair is None else Record(f"{text}\n{pair}", second=len(text) + 1)
    if word is None:
        return record
    target = parse_target(str(word))
    target = only_place(str(word), record.text) if target is None else target
    if target is None or not fits(target, record.text):
        raise SettingsError(f"--word is {TARGET_FORMS}; not {word!r}.")
    return record._replace(target=target)


def _place(given: Any, *forms: dict[str, int]) -> list[int]:
    """Indices, checked against the sizes of the form that has as many."""
    parts = list(given) if isinstance(given, Iterable) else [given]
    form = next((form for form in forms if len(form) == len(parts)), None)
    if form is None:
        wanted = " or ".join(f"({', '.join(form)})" for form in forms)
        raise SettingsError(f"Give a list of {wanted}; {given!r} is none.")
    for part, (name, size) in zip(parts, form.items(), strict=True):
        if natural(part) not in range(size):
            raise SettingsError(f"In {tuple(parts)}, the {name} must be from 0 to {size - 1}.")
    return list(map(int, parts))
