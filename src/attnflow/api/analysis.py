"""One sentence, now."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from os import PathLike
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from attnflow.attention.hub import Pin, pin
from attnflow.core.arrays import Bools, Floats
from attnflow.core.predictors import unpredictable
from attnflow.core.records import Record, Tokenized, text_fault
from attnflow.core.settings import DEFAULT_MODEL, Options, Settings
from attnflow.errors import ModelError, SentenceError, SettingsError, SolverError
from attnflow.flow.heads import LAYER_MEASURES, HeadFlows, solve_heads
from attnflow.flow.scores.methods import Scores, score_heads
from attnflow.flow.solve import Flow
from attnflow.flow.warmup import warm_up
from attnflow.helpers.atomic import PICTURE_FORMS, Place, form_of, replacing

if TYPE_CHECKING:
    from attnflow.attention.model import Model
    from attnflow.attention.tokenizer import Tokenizer


@dataclass(frozen=True, eq=False, repr=False)
class Analysis:
    """A sentence's flows. The first axis of every array follows `heads`."""

    text: str
    tokens: list[str]
    truncated: bool
    heads: tuple[int, ...]
    settings: Settings
    flows: HeadFlows
    scores: dict[str, Scores] = field(default_factory=dict)
    """By method: `values` (H, T) or (H, T, target position), `errors` and `targets`."""
    prediction: str | None = None
    probability: float | None = None

    def __repr__(self) -> str:
        return f"<attnflow.Analysis of {len(self.tokens)} tokens, {len(self.heads)} heads>"

    def _repr_html_(self) -> str:
        from attnflow.figures.notebook import as_html

        return as_html(self)

    def index_of(self, head: int | None) -> int:
        """Where a head is on the first axis; None is the first."""
        if head is not None and head not in self.heads:
            raise SettingsError(
                f"There is no head {head} here; choose from {', '.join(map(str, self.heads))}."
            )
        return 0 if head is None else self.heads.index(head)

    def plot(self, path: Place, head: int | None = None) -> None:
        """Draw one head in detail, and all at a glance, to a .png, .svg or .pdf file."""
        from attnflow.figures.plot import draw

        picture = draw(self, self.index_of(head), form_of(path, PICTURE_FORMS))
        with replacing(path) as draft:
            draft.write_bytes(picture)

    @property
    def flow(self) -> Flow:
        """Values, nodes and cuts. Its edges are `[tail, head]`, as the solver has them."""
        return self.flows.flow

    @property
    def max_flow(self) -> Floats:
        """(H,)"""
        return np.asarray(self.flow.value)

    @property
    def attention(self) -> Floats:
        """(H, L, query, key), after any gradients, drop and residual."""
        return self.flows.attention

    @property
    def edge_flows(self) -> Floats:
        """(H, L, query, key)"""
        return self.flows.edge_flows

    @property
    def token_flows(self) -> Floats:
        """(H, L + 1, T): the flow through each node."""
        return self.flow.nodes

    @property
    def token_attention(self) -> Floats:
        """(H, L + 1, T): the attention that each node receives as a key; NaN where it is none."""
        return self.flows.node_attention

    @property
    def is_special(self) -> Bools:
        """(T,)"""
        return np.asarray(self.flows.encodings["special"][0])

    def to_dict(self) -> dict[str, Any]:
        """Plain lists and numbers, under the names of the SQL columns. NaN becomes None."""
        measures, bottlenecks = self.flows.layer_measures(), self.flow.bottleneck_layer.tolist()
        heads = [
            {
                "head": head,
                "max_flow": float(self.max_flow[index]),
                "bottleneck_layer": None if bottlenecks[index] < 0 else bottlenecks[index],
                **dict(zip(LAYER_MEASURES, _plain(measures[index]), strict=True)),
                "flow": _plain(self.token_flows[index]),
                "attention": _plain(self.token_attention[index]),
                "scores": self._score_rows(index),
            }
            for index, head in enumerate(self.heads)
        ]
        return {
            "text": self.text,
            "tokens": self.tokens,
            "is_special": self.is_special.tolist(),
            "truncated": self.truncated,
            "prediction": self.prediction,
            "probability": self.probability,
            "settings": self.settings.to_dict(),
            "heads": heads,
        }

    def _score_rows(self, index: int) -> list[dict[str, Any]]:
        return [
            {
                "method": method,
                "position": int(position),
                "token": self.tokens[int(position)],
                "target": None if target is None else int(target),
                "score": score,
                "error": error,
            }
            for method, scores in self.scores.items()
            for position, target, score, error in _plain(scores.series(index).T)
        ]


def analyze(
    text: str,
    model: Any = DEFAULT_MODEL,
    *,
    tokenizer: Any = None,
    device: str = "auto",
    **options: Unpack[Options],
) -> Analysis:
    """The flows of one sentence.

    `model` is a Hub id, a folder, or a loaded model with its `tokenizer` (or the two as a pair).
    The last model loaded by name is kept for the next call.
    """
    if fault := text_fault(text):
        raise SentenceError(f"Cannot analyse this text: {fault}.")
    with prepared(model, tokenizer, device, options) as (reader, network):
        (pieces,) = reader.tokenize([Record(text)])
        if pieces.error:
            raise SentenceError(f"Cannot analyse this text: {pieces.error}.")
        return solve_sentence(text, pieces, reader.settings, network)


def solve_sentence(text: str, pieces: Tokenized, settings: Settings, model: "Model") -> Analysis:
    heads, length = settings.head_ids(model.info.n_heads), len(pieces.tokens)
    encodings = pieces.encoding[None]
    for reason in unpredictable(encodings, settings).values():
        raise SentenceError(f"Cannot analyse this text: {reason}.")
    tensors, (explanation,) = model.weigh([pieces.encoding], heads, settings)
    weights = tensors.reshape(len(heads), -1, length, length)
    warm_up()
    flows = solve_heads(weights, encodings, settings)
    for index, reason in flows.failures().items():
        raise SolverError(f"Head {heads[index]} has no flow: {reason}.")
    scores = score_heads(weights, flows, settings)
    predicted = (explanation.prediction, explanation.probability) if explanation else (None, None)
    return Analysis(
        text, pieces.tokens, pieces.truncated, heads, settings, flows, scores, *predicted
    )


@contextmanager
def prepared(
    model: Any, tokenizer: Any, device: str, options: Options
) -> Iterator[tuple["Tokenizer", "Model"]]:
    """A tokenizer with checked settings and a model ready to run, from `analyze`'s arguments."""
    if isinstance(model, tuple) and len(model) == 2:
        model, tokenizer = model
    if isinstance(model, str | PathLike):
        if tokenizer is not None:
            raise ModelError(
                "A model given by name brings its own tokenizer; leave out `tokenizer`."
            )
        settings = Settings.from_options(model=model, **options)
        pinned = pin(settings.model, settings.revision)
        from attnflow.attention.tokenizer import Tokenizer

        yield Tokenizer.load(pinned, settings), cached_model(pinned, device, settings.weights)
        return
    from attnflow.attention.loading import borrow_model
    from attnflow.attention.tokenizer import Tokenizer

    settings = Settings.from_options(
        model=getattr(model, "name_or_path", "") or type(model).__name__, **options
    )
    with borrow_model(model, settings.model, tokenizer, settings.weights) as network:
        yield Tokenizer(tokenizer, network.info, settings), network


@lru_cache(maxsize=1)
def cached_model(pinned: Pin, device: str, weights: str) -> "Model":
    from attnflow.attention.loading import load_model

    return load_model(pinned, device, weights)


def _plain(array: Floats) -> Any:
    return np.where(np.isnan(array), None, array.astype(object)).tolist()  # type: ignore[call-overload]
