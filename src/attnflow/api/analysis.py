"""Analysing one sentence in memory, with no database."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from attnflow.attention.sources import ModelSource, open_model
from attnflow.core.circuits.naming import along_path
from attnflow.core.images.families import GIVEN
from attnflow.core.images.picture import showing
from attnflow.core.network import first_token
from attnflow.core.network.removal import EVERY_HEAD, EVERY_POSITION, MLP, Removal
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.options.settings import Settings
from attnflow.core.options.values import DEFAULT_MODEL, FIELD_TARGET
from attnflow.core.provenance import Provenance
from attnflow.core.text.context import sentence_probabilities
from attnflow.core.text.objective import Prediction
from attnflow.core.text.records import Encoding, Record, Tokenized, text_fault
from attnflow.core.text.spans import NAMED
from attnflow.errors import SentenceError, SettingsError, SolverError
from attnflow.figures.images.names import node_names
from attnflow.figures.plots.design import Design
from attnflow.flow.sentence import SentenceFlows
from attnflow.flow.stage import solve_sentence
from attnflow.flow.steps import ROUTES_KEPT, Steps
from attnflow.helpers.atomic import PICTURE_FORMS, Place, form_of, replacing
from attnflow.helpers.checks import natural
from attnflow.helpers.machine import usable_cores, usable_memory
from attnflow.helpers.sizes import format_size
from attnflow.helpers.text import count
from attnflow.producer.records.counterfactuals import aligned_ids, require_only_text
from attnflow.producer.records.messages import is_conversation, read_conversation, split_record
from attnflow.producer.records.named_spans import named_spans
from attnflow.producer.records.placed_images import Images, has_image_blocks, located
from attnflow.producer.records.targets import find_target

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from attnflow.attention.explaining.model import GradientModel
    from attnflow.attention.explaining.patching import Contrast
    from attnflow.attention.forward.model import Model

_MEMORY_PER_TENSOR = 8  # An analysis also holds the capacities and the flows, whole and in float64.
_ANY_LAYER = {"layer": 10_000}  # Which layers have an MLP is known only after a pass.


class _Removed(NamedTuple):
    effect: float
    """The fall in the explained score. For an answer that is a sum of log-odds."""
    score: float
    prediction: str
    probability: float | None


class Knockout(_Removed):
    """What the model predicts with some of its attention removed. An answer stays the
    `prediction`, with its own `probability`. It unpacks into those four values.
    """

    answer_span_probabilities: tuple[float, ...] = ()
    """Of each sentence of an answer, under `spans`."""


class Patch(NamedTuple):
    """What the model predicts when some of its parts give their output on another text."""

    effect: float
    """The fall in the explained score."""
    score: float
    prediction: str
    probability: float | None
    counterfactual_score: float
    """The score on the other text itself."""

    @classmethod
    def of(cls, text_score: float, counterfactual_score: float, after: Prediction) -> "Patch":
        score = after.explained_score
        return cls(text_score - score, score, *after[:2], counterfactual_score)


@dataclass(frozen=True, eq=False, repr=False)
class Analysis(SentenceFlows):
    """A sentence's flows, which can draw themselves and be tested on the model."""

    origin: ModelSource = field(default_factory=ModelSource)
    provenance: Provenance = field(default_factory=Provenance)

    def __repr__(self) -> str:
        return f"<attnflow.Analysis of {len(self.tokens)} tokens, {count(len(self.heads), 'head')}>"

    @property
    def labels(self) -> list[str]:
        """The name of each node of a level."""
        return node_names(self.spec, self.text, self.pieces)

    def _repr_html_(self) -> str:
        from attnflow.figures.plots.notebook import as_html

        return as_html(self)

    def to_dict(self) -> dict[str, Any]:
        """Plain lists and numbers, under the names of the SQL columns. NaN becomes None."""
        from attnflow.figures.listing import as_dict

        return as_dict(self)

    def plot(
        self,
        path: Place | None = None,
        head: int | None = None,
        *,
        panels: str | Iterable[str] | None = None,
        layers: int | str | Iterable[int] | None = None,
        size: str | tuple[float, float] | None = None,
        title: str | None = None,
    ) -> "Figure":
        """Draw one head in detail, and all at a glance. Any `path` ends in .png, .svg or .pdf.

        `size` is the width and height in inches. An empty `title` leaves out all headings.
        """
        from attnflow.figures.plots.plot import draw, saved

        form = None if path is None else form_of(path, PICTURE_FORMS)
        design = Design.of(panels=panels, layers=layers, size=size, title=title)
        figure = draw(self, self.index_of(head), design)
        if path is not None and form:
            with replacing(path) as draft:
                draft.write_bytes(saved(figure, form, self._how_made()))
        return figure

    def _how_made(self) -> str:
        defaults, given = Settings().to_dict(), self.settings.to_dict()
        chosen = {name: each for name, each in given.items() if each != defaults[name]}
        made = {"text": self.text, "settings": {"model": self.settings.model} | chosen}
        return json.dumps(made | {"provenance": self.provenance._asdict()})

    def knockout(
        self,
        edges: Iterable[Sequence[int]] = (),
        heads: Iterable[Sequence[int]] = (),
        spans: Iterable[int] = (),
    ) -> Knockout:
        """Set these attention weights to zero together, after the softmax.

        An edge is `(layer, query, key)` in every head, or `(layer, head, query, key)`. A head is
        `(layer, head)`. A span stands for every edge whose key is one of its tokens. With
        `nodes="spans"`, an edge's query and key are spans too.
        """
        sizes = {"layer": self.spec.n_layers, "head": self.spec.n_heads}
        pair = dict.fromkeys(("query", "key"), len(self.labels))
        places = [_place(edge, {"layer": sizes["layer"]} | pair, sizes | pair) for edge in edges]
        places = [[row[0], EVERY_HEAD, *row[1:]] if len(row) == 3 else row for row in places]
        whole = [_place(head, sizes) for head in heads]
        removal = Removal(np.array(places, int).reshape(-1, 4), np.array(whole, int).reshape(-1, 2))
        if (unread := list(spans)) and not self.spans:
            raise SettingsError("This text has no spans to knock out; give spans='sentences'.")
        unread = [_place(span, {"span": len(self.spans)})[0] for span in unread]
        return self.remove([removal._replace(spans=tuple(unread))])[0]

    def patch(
        self,
        counterfactual: Any,
        heads: Iterable[Sequence[int]] = (),
        mlps: Iterable[int | Sequence[int]] = (),
        positions: Iterable[int] | None = None,
    ) -> Patch:
        """Replace these parts' outputs together by their outputs on the `counterfactual`, a text of
        as many tokens.

        A head is `(layer, head)` and an MLP is its layer. They are patched at `positions`, by
        default all; `(layer, head, position)` and `(layer, position)` name their own.
        """
        from attnflow.attention.explaining.patching import patched

        layer, position = {"layer": self.spec.n_layers}, {"position": len(self.tokens)}
        head = layer | {"head": self.spec.n_heads}
        places = [_place(each, head, head | position) for each in heads]
        for number, *rest in (_place(each, _ANY_LAYER, _ANY_LAYER | position) for each in mlps):
            places.append([number, MLP, *rest])
        usual = (
            [EVERY_POSITION] if positions is None else [_place(n, position)[0] for n in positions]
        )
        places = [[*each[:2], n] for each in places for n in each[2:] or usual]
        with self._beside(counterfactual) as (model, contrast):
            (before, after), other = patched(model, contrast, [[], places])
        return Patch.of(before.explained_score, other, after)

    def patch_path(self, counterfactual: Any, *path: str) -> Patch:
        """Give the path's first part its output on the `counterfactual`, and let that change pass
        along the path alone, as in `patch_path(other, "7.9", "9.9 q")`. From the path's last part,
        it spreads freely. A head with no `q`, `k` or `v` receives at all three.
        """
        from attnflow.attention.circuits.edge_patching import EdgePatcher

        with self._beside(counterfactual) as (model, contrast):
            patcher = EdgePatcher(model)
            (found,) = patcher.along([contrast], along_path(patcher.graph, path))
        return Patch.of(*found)

    @contextmanager
    def _beside(self, counterfactual: Any) -> Iterator[tuple["GradientModel", "Contrast"]]:
        from attnflow.attention.checkpoints.task import tested_prediction
        from attnflow.attention.explaining.patching import Contrast

        require_only_text(self.settings)
        self._require_all_that_fits()
        reader = self.origin.tokenizer(self.settings)
        with _giving_reasons(), self.origin.open(self.settings, task_head=True) as opened:
            model = cast("GradientModel", opened)
            ids = aligned_ids(reader, counterfactual, self.encoding, self.answer, {})
            objective = self.objective._replace(counterfactual=ids)
            predicted = tested_prediction(self.settings, model.task)
            yield model, Contrast.of(model, self.encoding, objective, predicted)

    def remove(self, removals: Sequence[Removal]) -> list[Knockout]:
        """Like `knockout`, for several removals, each tried separately."""
        self._require_all_that_fits()
        with (
            showing(self.images, self.settings.processor_option),
            self.origin.experiments(self.encoding, self.objective, self.settings) as experiments,
        ):
            before, found = experiments.intact.explained_score, []
            for after, of_tokens in experiments.outcomes(removals):
                score = after.explained_score
                found.append(Knockout(before - score, score, *after[:2]))
                if of_tokens is not None and self.spans:
                    chances = sentence_probabilities(self.encoding, of_tokens).tolist()
                    found[-1].answer_span_probabilities = tuple(chances)
            return found

    def _require_all_that_fits(self) -> None:
        """An experiment tests a prediction, and that needs all the text that the model can read."""
        if self.truncated:
            with _giving_reasons():
                self.origin.tokenizer(self.settings).require_all_that_fits(self.n_unread_tokens)


def analyze(
    text: str | Sequence[Mapping[str, Any]] | Mapping[str, Any] | None = None,
    model: Any = DEFAULT_MODEL,
    *,
    tokenizer: Any = None,
    device: str = "auto",
    pair: str | None = None,
    word: str | int | tuple[int, int] | None = None,
    image: Any = None,
    **options: Any,
) -> Analysis:
    """The flows of one sentence, or of one with its `pair`, or of a `chat`'s messages.

    A chat may also be a whole record: `{"messages": [...], "tools": [...], "documents": [...]}`.

    `model` is a Hub id, a folder, or a loaded model with its `tokenizer` (or the two as a pair).
    The last model loaded by name is kept for the next call. `word` is the target: a word, its
    index or its span. `spans` may also name parts of the text: `{"subject": "keys"}`.
    `image` is a path, bytes or a PIL image, or a list of them. A loaded model then takes its
    processor as the `tokenizer`.
    """
    with _giving_reasons():
        record = _record(text, pair, word, bool(options.get("chat")), image)
        options["images"] = GIVEN if record.images else None
        if isinstance(given := options.get("spans"), Mapping | list):
            options["spans"], record = NAMED, _with_ranges(record, given)
    if word is not None:
        if options.get("target") is not None:
            raise SettingsError("Give --target, or --word, but not both.")
        options["target"] = FIELD_TARGET
    if options.get("label_ids") and options.get("label") is options.get("versus") is None:
        raise SettingsError("--label-ids says how a label is read; give --label too.")
    with open_model(model, tokenizer, device, options) as (reader, network):
        if reader.settings.spans == "fields":
            raise SettingsError("One text has no fields; give --spans sentences or paragraphs.")
        if reader.settings.context_field:
            raise SettingsError("One text has no fields; leave out --context-field.")
        (pieces,) = reader.tokenize([record])
        origin = ModelSource.of(model, tokenizer, device)
        return analyze_tokens(
            record.text, pieces, network.info.network(reader.settings), network, origin
        )


def analyze_under(
    settings: Settings,
    device: str,
    text: Any,
    pair: str | None = None,
    word: str | None = None,
    **changes: str | None,
) -> Analysis:
    """Analyse with a stored run's settings and exact model revision, apart from any `changes`."""
    settings = settings.with_options(**{name: value for name, value in changes.items() if value})
    settings = replace(settings, context_field=None)  # A typed text has no fields,
    if settings.spans in ("fields", NAMED):  # and no named spans.
        settings = replace(settings, spans="sentences")
    if settings.of_patches:
        raise SettingsError("This run's model reads images; try one with `attnflow show --image`.")
    if settings.target == FIELD_TARGET and word is None:
        raise SettingsError("This run's sentences each have a target; give a word of the text.")
    if settings.answers and not (settings.generate or settings.answer):
        raise SettingsError("This run's sentences each have an answer; give one.")
    with _giving_reasons():
        record = _record(text, pair, word, settings.chat)
    with (origin := ModelSource(device)).open(settings) as model:
        reader = origin.tokenizer(settings)
        (pieces,) = reader.tokenize([record])
        return analyze_tokens(
            record.text, pieces, model.info.network(reader.settings), model, origin
        )


def analyze_tokens(
    text: str, pieces: Tokenized, spec: NetworkSpec, model: "Model", origin: ModelSource
) -> Analysis:
    """One tokenized sentence, through the model and the solver."""
    settings, with_routes = spec.settings, spec.kind.summed
    with _giving_reasons(), showing(pieces.images, settings.processor_option):
        if pieces.error:
            raise SentenceError(pieces.error)
        _check_size(spec, pieces.encoding)
        (pieces,) = model.with_answers([pieces], settings)
        steps = Steps(spec, pieces.encoding, n_threads=usable_cores(), with_routes=with_routes)
        tensors, (explanation,) = model.edge_weights(
            spec, [pieces.encoding], [pieces.objective], steps.add
        )
        chances = explanation and model.measure_context(pieces.encoding, explanation, settings)
        own_steps = steps.scores()
        solved = solve_sentence(spec, tensors, pieces.encoding)
    if spec.triangular and len(pieces.tokens) >= first_token.LEAST_TOKENS:
        warning = first_token.first_token_warning(settings, solved.flows.flow.value.tolist())
        first_token.warn_once(settings, warning)
    provenance = model.provenance._replace(task=model.info.task.kind if model.info.task else "")
    found: dict[str, Any] = {"caveat": model.info.caveat, "provenance": provenance}
    if with_routes and spec.weighs_steps:  # An answer of one sentence has the whole one's routes.
        whole = [solved.flows.routes(spec, n, ROUTES_KEPT) for n in range(len(spec.heads))]
        found["step_routes"] = steps.routes() or [whole]
    if explanation:
        pieces = pieces._replace(objective=explanation.objective)
        found |= explanation.prediction._asdict()
        found["answer_probabilities"] = explanation.probabilities
        found["chances"], found["cell_map"] = chances, explanation.cell_map
    solved = solved._replace(steps=own_steps or solved.steps)
    return Analysis(text, pieces, spec, solved, origin=origin, **found)


def _check_size(spec: NetworkSpec, encoding: Encoding) -> None:
    """Refuse at once what would fill the memory."""
    n_nodes = len(spec.nodes(encoding))
    needed, usable = _MEMORY_PER_TENSOR * spec.n_bytes([n_nodes]), usable_memory()
    if needed > usable:
        fix = "--heads mean" if len(spec.tensor_heads) > 1 else "--nodes spans"
        fix = "fewer spans, as with --spans paragraphs" if spec.kind.summed else fix
        raise SentenceError(
            f"networks of {n_nodes:,} {spec.settings.nodes} would take about "
            f"{format_size(needed)} of memory, and there is {format_size(usable)}; use {fix}, or "
            "a shorter text"
        )


@contextmanager
def _giving_reasons() -> Iterator[None]:
    try:
        yield
    except (SentenceError, SolverError) as error:
        raise type(error)(f"Cannot analyse this text: {error}.") from None


def _record(text: Any, pair: str | None, word: Any, chat: bool, image: Any = None) -> Record:
    text, fields = split_record(text) if chat or not isinstance(text, str) else (text, {})
    images = Images()
    if (names := images.add(image)) or has_image_blocks(text):
        if pair is not None or word is not None:
            raise SentenceError("with an image, it takes no --pair or --word")
        text, chat = images.place(text, names), chat or not isinstance(text, str | None)
    if is_conversation(text) and (chat or not isinstance(text, str)):
        if pair is not None or not chat:
            raise SentenceError("it is a list of messages; give --chat, and no pair")
        record = read_conversation(text, fields)
    elif fault := text_fault(text):
        raise SentenceError(fault)
    elif pair is not None and (fault := text_fault(pair)):
        raise SentenceError(f"as to its pair, {fault}")
    else:
        record = Record(text) if pair is None else Record(f"{text}\n{pair}", second=len(text) + 1)
    record = located(record, images.by_name)
    return record if word is None else record._replace(target=find_target(word, record.text))


def _with_ranges(record: Record, given: Any) -> Record:
    try:
        return record._replace(ranges=named_spans(given, record.text))
    except SentenceError as fault:
        raise SettingsError(f"`spans` {fault}.") from None


def _place(given: Any, *forms: dict[str, int]) -> list[int]:
    """An edge's or a head's indices, checked against the sizes of the form of that length."""
    parts = list(given) if isinstance(given, Iterable) else [given]
    form = next((form for form in forms if len(form) == len(parts)), None)
    if form is None:
        wanted = " or ".join(f"({', '.join(form)})" for form in forms)
        raise SettingsError(f"Give a list of {wanted}; {given!r} is none.")
    for part, (name, size) in zip(parts, form.items(), strict=True):
        if natural(part) not in range(size):
            raise SettingsError(f"In {tuple(parts)}, the {name} must be from 0 to {size - 1}.")
    return list(map(int, parts))
