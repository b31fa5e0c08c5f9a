"""The options that a run needs in order to fill each view."""

from collections.abc import Sequence

from attnflow.core.network.spec import NetworkSpec

_SPANS, _TOKENS = "--spans", "--nodes tokens"
_FLOWS, _EDGES, _SCORES = "--store tokens", "--store edges", "--scores"
_ANSWER, _JOINT = "--generate or --answer-field", "--heads joint"
_SPAN_EDGES = "--nodes spans and --store edges"
_HEADS_BY_SPAN = "--preset explain, --heads joint and --spans"
_WORD_MEASURES = "--store tokens or --scores"

_IMAGES = "images"
_NEEDS: dict[str, Sequence[str]] = {
    "spans": [_SPANS],
    "layer_head_flows": [_JOINT],
    "layer_head_scores": [_HEADS_BY_SPAN],
    "token_flows": [_TOKENS, _FLOWS],
    "word_flows": [_TOKENS, _FLOWS],
    "span_flows": [_SPANS, _FLOWS],
    "edge_flows": [_TOKENS, _EDGES],
    "span_edge_flows": [_SPANS, _SPAN_EDGES],
    "token_scores": [_TOKENS, _SCORES],
    "word_scores": [_TOKENS, _SCORES],
    "span_scores": [_SPANS, _SCORES],
    "answer_tokens": [_ANSWER],
    "answer_spans": [_SPANS, _ANSWER],
    "answer_scores": [_TOKENS, _ANSWER, _SCORES],
    "answer_word_scores": [_TOKENS, _ANSWER, _SCORES],
    "answer_span_scores": [_SPANS, _ANSWER, _SCORES],
    "citations": [_SPANS, _ANSWER, _SCORES],
    **dict.fromkeys(["images", "image_cells", "image_scores"], (_IMAGES,)),
    "answer_image_scores": [_IMAGES, _TOKENS, _ANSWER],
    "word_summary": [_TOKENS, _WORD_MEASURES],
}


def missing_option(spec: NetworkSpec, view: str) -> str | None:
    """The first option that the view needs, and that the run did not have."""
    settings = spec.settings
    had = {
        _IMAGES: settings.images,
        _SPANS: settings.spans,
        _TOKENS: spec.has_tokens,
        _FLOWS: settings.store != "heads",
        _EDGES: settings.store == "edges",
        _SCORES: settings.scores,
        _ANSWER: settings.answers,
        _JOINT: settings.joint,
        _SPAN_EDGES: not spec.has_tokens and settings.store == "edges",
        _HEADS_BY_SPAN: settings.joint and settings.weighting.conserved and settings.spans,
        _WORD_MEASURES: spec.word_measures,
    }
    return next((option for option in _NEEDS.get(view, ()) if not had[option]), None)
