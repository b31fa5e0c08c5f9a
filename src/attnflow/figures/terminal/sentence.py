"""One sentence's flows in a terminal."""

from collections.abc import Iterator, Sequence

import numpy as np
from rich import box
from rich.cells import cell_len
from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from attnflow.core.arrays import Floats
from attnflow.core.options.presets import PRESETS
from attnflow.core.options.wording import (
    CHAINS,
    capacity_name,
    head_label,
    head_name,
    model_name,
)
from attnflow.core.text.spans import span_labels
from attnflow.figures.answers import source_lines
from attnflow.figures.citations import citation_lines
from attnflow.figures.explanation import (
    UNREAD,
    Piece,
    mean_span_scores,
    particulars,
    route_lines,
    shaded_text,
    sides,
    verdict,
)
from attnflow.figures.images.of_sentence import image_lines
from attnflow.figures.real_heads import head_maps, how_to_read, network_kind, signed_heads
from attnflow.figures.svg.elements import FLOW, short, tint
from attnflow.figures.terminal.status import how_to_explain
from attnflow.flow.measures import shares
from attnflow.flow.sentence import SentenceFlows
from attnflow.helpers.text import printable

_LEVEL_WIDTH = 11
_TOKEN_WIDTH = 24
_BAR_WIDTH = 10
_LISTED_WORDS = 6
_FOR_SENTENCES = "sentence's sources, use --preset cite"
_FOR_WORDS = "word's sources, add --preset explain or --preset abnar"


def render(
    analysis: SentenceFlows, index: int, width: int, task: str | None = None
) -> Iterator[RenderableType]:
    """Every head's value, then the head at `index` token by token. `task` is as in `Provenance`."""
    settings, has_tokens = analysis.settings, analysis.spec.has_tokens
    yield Text(
        printable(f"{model_name(settings)}, {settings.direction}, {len(analysis.tokens)} tokens")
    )
    if analysis.prediction is not None:
        yield Text(printable(verdict(analysis)))
    yield from (Text(printable(line)) for line in particulars(analysis))
    if analysis.images:
        yield from map(Text, image_lines(analysis, index))
    if settings.of_patches:  # `--json` has each patch's numbers.
        yield _heads_table(analysis)
        yield from [Text(CHAINS)] * settings.chained
        yield from _real_heads(analysis, width)
        return
    if analysis.answer_span_scores:
        yield from map(Text, citation_lines(analysis, index))
        if not has_tokens:
            return
    yield from _explanation(analysis, index)
    yield from _spans(analysis, index)
    if analysis.answer_scores:  # `--json` has the whole answer's network and scores.
        yield from map(Text, source_lines(analysis, index))
        return
    if settings.answers:
        more = _FOR_WORDS if has_tokens else _FOR_SENTENCES
        yield Text(f"For each answer {more}.")
    elif settings.chat and not has_tokens:
        yield Text("This is for the next token alone. For citations, add --answer or --generate N.")
    conserved = settings.weighting.conserved
    yield Text() if conserved and len(analysis.heads) == 1 else _heads_table(analysis)
    if settings.chained:
        yield Text(CHAINS + "\n")
    yield from _real_heads(analysis, width)
    if not conserved:  # For relevance, only `--json` and `--plot` show the levels.
        yield from _levels(analysis, index, width)
    yield from _scores(analysis, index, width)
    if not settings.weighting.explains:
        yield Text(how_to_explain(task))


def _levels(analysis: SentenceFlows, index: int, width: int) -> Iterator[RenderableType]:
    settings = analysis.settings
    head = head_name(settings, analysis.heads[index]).capitalize()
    raw = capacity_name(settings)
    solver = "" if settings.solver == "closest" else "Dinic's "
    yield Text(
        f"{head}: each {analysis.spec.kind.unit}'s share of a level's {raw} and {solver}flow, in %"
    )
    tokens = [printable(token) for token in analysis.labels]
    room = _room(tokens, width)
    n_levels, step = analysis.flow.nodes.shape[1], max(room // _LEVEL_WIDTH, 1)
    for start in range(0, n_levels, step):
        yield _levels_table(analysis, index, tokens, range(start, min(start + step, n_levels)))


def _explanation(analysis: SentenceFlows, index: int) -> Iterator[RenderableType]:
    if pieces := shaded_text(analysis, index):
        yield Padding(Text.assemble(*map(_styled, pieces)), (1, 2), expand=False)
        # In words too: a pipe or a screen reader has no colours.
        for side, sign in zip(sides(analysis), (1, -1), strict=True):
            words = sorted(
                (piece for piece in pieces if sign * (piece.score or 0) > 0),
                key=lambda piece: -piece.depth,
            )
            listed = ", ".join(
                f"{short(word.text, 40)} {word.score:+.2g}" for word in words[:_LISTED_WORDS]
            )
            key = (printable(side), f"#000000 on {Piece('', sign, 1).colour}")
            yield Text.assemble("  ", key, printable(f": {listed or 'no word'}"))
    if analysis.settings.weighting.explains and (routes := route_lines(analysis, index)):
        name = head_name(analysis.settings, analysis.heads[index])
        yield Text(f"\nThe route in {name}: shares of the flow, with ─layer→ of each move")
        for share, line in routes:
            bar = "█" * max(1, round(_BAR_WIDTH * share / routes[0][0]))
            yield Text(printable(f"  {share:5.1%} {bar:{_BAR_WIDTH}} {line}"))


def _styled(piece: Piece) -> tuple[str, str]:
    text = "\n".join(map(printable, piece.text.split("\n")))
    if piece.unread:  # In words too, for a pipe.
        return f"[not read: {text}]", UNREAD
    return text, "" if piece.score is None else f"#000000 on {piece.colour}"


def _scores(analysis: SentenceFlows, index: int, width: int) -> Iterator[RenderableType]:
    if analysis.spec.word_scores:
        head = head_name(analysis.settings, analysis.heads[index]).capitalize()
        arrows = any(scores.targets is not None for scores in analysis.scores.values())
        yield Text(
            f"{head}: each input token's scores" + "; → gives the target's position" * arrows
        )
        tokens = [printable(token) for token in analysis.labels]
        for columns in _fitted(_score_columns(analysis, index), _room(tokens, width)):
            yield _scores_table(tokens, columns)
        if others := [name for name in analysis.scores if name not in _shown_scores(analysis)]:
            yield Text(f"--json also has {', '.join(others)}.")


def _shown_scores(analysis: SentenceFlows) -> Sequence[str]:
    """Of the scores that --preset explain stores, only the recommended one."""
    scores = analysis.settings.scores
    return scores[:1] if scores == PRESETS["explain"]["scores"] else scores


def _spans(analysis: SentenceFlows, index: int) -> Iterator[RenderableType]:
    if not analysis.spans:
        return
    means = mean_span_scores(analysis)
    columns = {method: means[method][index] for method in _shown_scores(analysis)}
    columns["flow share"] = shares(analysis.span_flows[index, 0])
    table = Table("span", *(Column(name, justify="right") for name in columns), box=box.SIMPLE_HEAD)
    with_tokens = {*analysis.encoding["span"].tolist()}
    for n, label in enumerate(span_labels(analysis.text, analysis.spans)):
        is_unread = analysis.truncated and analysis.spans[n].end and n not in with_tokens
        cells = ("not read" if is_unread else _decimal(each[n]) for each in columns.values())
        table.add_row(Text(printable(label)), *cells)
    yield table


def _room(tokens: list[str], width: int) -> int:
    return width - min(max(5, *map(cell_len, tokens)), _TOKEN_WIDTH) - 3


def _heads_table(analysis: SentenceFlows) -> Table:
    network = network_kind(analysis.settings)
    names = (network, "max flow", "per token", "bottleneck layer", "its share of the cut")
    table = Table(*(Column(name, justify="right") for name in names), box=box.SIMPLE_HEAD)
    flow = analysis.flow
    for head, value, layer, cut in zip(
        analysis.heads, flow.value, flow.bottleneck_layer, flow.cut_shares, strict=True
    ):
        bottleneck = (str(layer), f"{cut[layer]:.0%}") if layer >= 0 else ("", "")
        name = head_label(analysis.settings, head)
        table.add_row(name, f"{value:.5f}", f"{value / len(analysis.tokens):.4f}", *bottleneck)
    return table


def _real_heads(analysis: SentenceFlows, width: int) -> Iterator[RenderableType]:
    step = max((width - 8) // 5, 1)
    for title, parts in head_maps(analysis).items():
        yield Text(f"Each real head's {title}, in %")
        for start in range(0, parts.shape[1], step):
            yield _map_table(parts, range(start, min(start + step, parts.shape[1])))
    yield from map(Text, signed_heads(analysis))
    if analysis.settings.joint and (note := how_to_read(analysis.settings)):
        yield Text(note + "\n")


def _map_table(parts: Floats, heads: range) -> Table:
    """Shaded in proportion to the largest."""
    names = ("\nlayer", *(f"head\n{head}" for head in heads))
    columns = (Column(name, justify="right") for name in names)
    table = Table(*columns, box=box.SIMPLE_HEAD, padding=0)
    largest = float(np.nan_to_num(parts).max()) or 1
    for layer, row in enumerate(parts[:, heads]):
        cells = (Text(_percent(part), _shade((part / largest) ** 2)) for part in row)
        table.add_row(str(layer), *cells)
    return table


def _token_table(headings: Iterator[str]) -> Table:
    tokens = Column("token", max_width=_TOKEN_WIDTH, no_wrap=True)
    columns = (Column(heading, justify="right") for heading in headings)
    return Table(tokens, *columns, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))


def _levels_table(analysis: SentenceFlows, index: int, tokens: list[str], levels: range) -> Table:
    attention, flow = (
        shares(analysis.flows.node_attention[index]),
        shares(analysis.flow.nodes[index]),
    )
    table = _token_table(f"level {level}\nattn flow" for level in levels)
    for position, token in enumerate(tokens):
        cells = (
            Text.assemble(_shaded(attention[level, position]), " ", _shaded(flow[level, position]))
            for level in levels
        )
        table.add_row(Text.assemble((token, _shade(flow[levels[0], position]))), *cells)
    return table


def _score_columns(analysis: SentenceFlows, index: int) -> Iterator[list[str]]:
    """For each method and target, a heading and then a cell for each token."""
    for method in _shown_scores(analysis):
        scores = analysis.scores[method]
        by_target = scores.series()[index].T.reshape(-1, len(analysis.labels), 4)
        for rows in by_target:
            target, sampled = rows[0, 1], (rows[:, 3] > 0).any()
            yield [
                method if np.isnan(target) else f"{method} →{target:.0f}",
                *(_decimal(s) + (f" ± {_decimal(e)}" if sampled else "") for s, e in rows[:, 2:]),
            ]


def _fitted(columns: Iterator[list[str]], room: int) -> Iterator[list[list[str]]]:
    """As many columns at a time as fit side by side."""
    fitting: list[list[str]] = []
    for column in columns:
        if fitting and sum(max(map(len, cells)) + 2 for cells in (*fitting, column)) > room:
            yield fitting
            fitting = []
        fitting.append(column)
    yield fitting


def _scores_table(tokens: list[str], columns: list[list[str]]) -> Table:
    table = _token_table(column[0] for column in columns)
    for row, token in enumerate(tokens, 1):
        table.add_row(Text(token), *(column[row] for column in columns))
    return table


def _decimal(score: float) -> str:
    return "-" if np.isnan(score) else f"{score:.1e}" if 0 < abs(score) < 5e-5 else f"{score:.4f}"


def _shaded(share: float) -> tuple[str, str]:
    return _percent(share), _shade(share)


def _shade(share: float) -> str:
    """From white to the flow's colour. Both colours are set, so that it reads on any background."""
    depth = np.sqrt(np.clip(np.nan_to_num(share), 0, 1))
    return f"{'#ffffff' if depth > 0.8 else '#000000'} on {tint(FLOW, depth)}"


def _percent(share: float) -> str:
    return "   -" if np.isnan(share) else " 100" if share > 0.9995 else f"{100 * share:4.1f}"
