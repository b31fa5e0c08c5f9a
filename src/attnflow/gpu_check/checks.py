"""The checks. To add one, write a generator of findings, and list it at the end."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from typing import cast

import numpy as np

from attnflow.attention.checkpoints.task import require_task
from attnflow.attention.circuits.edge_patching import EdgePatcher
from attnflow.attention.explaining.experiments import Experiments
from attnflow.attention.explaining.model import GradientModel
from attnflow.attention.explaining.patching import Contrast, estimate, patched
from attnflow.attention.forward.model import Model
from attnflow.attention.trials import conditions
from attnflow.attention.trials.random_models import plain_attention, random_sentences
from attnflow.core.arrays import Floats
from attnflow.core.network.removal import EVERY_HEAD, EVERY_POSITION, MLP, Removal
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.options.settings import Settings
from attnflow.core.options.values import ANSWER_TARGET, DTYPES, MEAN_HEAD
from attnflow.core.text.answers import append_answer
from attnflow.core.text.objective import Choice, Objective
from attnflow.core.text.records import Encoding
from attnflow.errors import SentenceError
from attnflow.flow.stage import solve_sentence
from attnflow.flow.steps import Steps
from attnflow.gpu_check.bench import FULL_SIZE, SMALL, Bench, Finding
from attnflow.gpu_check.whole_run import run
from attnflow.helpers.sizes import format_size

# They go in one pass, so most are padded.
_SENTENCES = random_sentences([3, 9, 9, 24, 61])
_SIGNED = Settings(weights="signed", residual=0.5, predictor="first")
# The largest relative L1 error that each dtype may have against the CPU's float32.
_ALLOWED = {"float32": 2e-5, "bfloat16": 0.05, "float16": 0.01}


def agreement(bench: Bench) -> Iterator[Finding]:
    """Every head's attention and maximum flow, in each dtype, against plain transformers."""
    for name in SMALL:
        expected = plain_attention(bench.pin(name), _SENTENCES)
        for dtype in DTYPES:
            found = _weights(bench.load(name, dtype).attention, Settings())
            yield _compare(f"{name}, {dtype}", found, expected, Settings(), _ALLOWED[dtype])


def gradients(bench: Bench) -> Iterator[Finding]:
    """Signed weights, relevance and their flows, in each dtype, against the CPU's."""
    for name, weights in product(SMALL, ("signed", "relevance")):
        reference = bench.load(name, device="cpu")
        task = require_task(reference.attention.info.task, name)
        settings = Settings(weights=weights, predictor=task.predictor)
        model = reference.for_weights(settings)
        expected, predicted = _weights(model, settings), _predictions(model, settings)
        for dtype in DTYPES:
            model = bench.load(name, dtype).for_weights(settings)
            found = _weights(model, settings)
            # Where rounding tips a near tie between two words, another prediction is explained.
            same = np.flatnonzero(np.equal(_predictions(model, settings), predicted))
            ours, theirs = ([each[n] for n in same] for each in (found, expected))
            subject = (
                f"{name}, {weights}, {dtype}, {len(same)} of {len(found)} predictions the same"
            )
            finding = _compare(subject, ours, theirs, _SIGNED, 4 * _ALLOWED[dtype])
            yield finding._replace(passed=finding.passed and 2 * len(same) > len(found))


def experiments(bench: Bench) -> Iterator[Finding]:
    """A knockout, hidden tokens and their gradients, against the CPU's, for a 2-token label."""
    tokens, objective = _SENTENCES[1], Objective(Choice("a", (5, 6)), Choice("b", (7,)))
    settings = Settings(heads="mean", weights="relevance", predictor="last")
    removal = Removal(np.array([[1, EVERY_HEAD, 8, 3]]), np.array([[0, 1]]))
    shown = 1 - np.eye(len(tokens)) / 2

    def compute(model: GradientModel) -> list[Floats]:
        trial = Experiments(model, tokens, objective, settings)
        weights, _ = model.edge_weights(model.info.network(settings), [tokens], [objective])
        score = np.array([trial.without([removal])[0].explained_score])
        return [weights, score, trial.hiding(shown)[0], trial.gradients(shown)]

    yield _beside_the_cpu(bench, settings, compute)


def patching(bench: Bench) -> Iterator[Finding]:
    """Every part's estimate, and exact patches of a head and an MLP, against the CPU's."""
    tokens, settings = _SENTENCES[1], Settings(weights="gradient", predictor="last")
    objective = Objective(counterfactual=tuple(tokens["id"][::-1].tolist()))

    def compute(model: GradientModel) -> list[Floats]:
        contrast = Contrast.of(model, tokens, objective, settings)
        (found,) = estimate(model, [contrast], steps=2)
        exact, _ = patched(model, contrast, [[(0, 1, EVERY_POSITION)], [(1, MLP, 8)]])
        return [found.falls, np.array([each.explained_score for each in exact])]

    yield _beside_the_cpu(bench, settings, compute)


def circuits(bench: Bench) -> Iterator[Finding]:
    """A circuit's score and its edges' slopes, against the CPU's."""
    tokens, settings = _SENTENCES[1], Settings(weights="gradient", predictor="last")
    objective = Objective(counterfactual=tuple(tokens["id"][::-1].tolist()))

    def compute(model: GradientModel) -> list[Floats]:
        contrasts, patcher = [Contrast.of(model, tokens, objective, settings)], EdgePatcher(model)
        edges = patcher.graph.edges[::2]
        return [patcher.scores(contrasts, [edges]), patcher.weigh(contrasts, edges)[0].slopes]

    yield _beside_the_cpu(bench, settings, compute)


def spans(bench: Bench) -> Iterator[Finding]:
    """Networks of spans against the CPU's, on a text so long that its layers are run again."""
    (tokens,) = random_sentences([600])
    tokens["span"], tokens["n_spans"] = np.arange(len(tokens)) // 50, 12
    for weights in ("attention", "relevance"):
        settings = Settings(heads="mean", weights=weights, predictor="last", nodes="spans")

        def compute(model: GradientModel, settings: Settings = settings) -> list[Floats]:
            with model.in_blocks(settings) as blockwise:
                if not blockwise:
                    raise SentenceError("blockwise attention differs from the model's own")
            return [model.edge_weights(model.info.network(settings), [tokens])[0]]

        yield _beside_the_cpu(bench, settings, compute)._replace(subject=f"llama, {weights}")


def answers(bench: Bench) -> Iterator[Finding]:
    """A decoder's own answer, and the relevance of each of its tokens, against the CPU's."""
    settings = Settings(heads="mean", weights="relevance", predictor="target", target=ANSWER_TARGET)
    settings = replace(settings, scores=("relevance", "relevance-flow"))

    def compute(model: GradientModel) -> list[Floats]:
        answer = model.generate(_SENTENCES, Settings(generate=4))[1]
        tokens, objective = append_answer(_SENTENCES[1], Objective(), answer)
        steps = Steps(spec := model.info.network(settings), tokens)
        _, (found,) = model.edge_weights(spec, [tokens], [objective], steps.add)
        assert found and found.probabilities is not None
        return [found.probabilities, *map(np.nan_to_num, steps.scores()[0].values())]

    yield _beside_the_cpu(bench, settings, compute)


def precision(bench: Bench) -> Iterator[Finding]:
    """The caller's TF32 and autocast must not reach the model."""
    model, expected = bench.load("bert").attention, plain_attention(bench.pin("bert"), _SENTENCES)
    with conditions.careless_precision(bench.device):
        found = _weights(model, Settings())
    yield _compare("under TF32 and autocast", found, expected, Settings(), _ALLOWED["float32"])


def memory(bench: Bench) -> Iterator[Finding]:
    """A batch that does not fit must say so, free what it took, and leave the model working. One
    that fits in smaller passes must give the usual numbers.
    """
    yield _in_smaller_passes(bench)
    checkpoint, too_many = bench.load("llama"), random_sentences([1024] * 32)
    for settings in (Settings(), Settings(weights="signed", predictor="last")):
        model, said = checkpoint.for_weights(settings), "the batch fitted"
        expected, held = _weights(model, settings), conditions.memory_in_use(bench.device)
        with conditions.scarce_memory(bench.device, 128 << 20):
            try:
                model.edge_weights(model.info.network(replace(settings, heads="mean")), too_many)
            except SentenceError as error:
                said = str(error)
            kept = conditions.memory_in_use(bench.device) - held
            error_after = _difference(_weights(model, settings), expected)
        yield Finding(
            f"{settings.weights} weights",
            f"{said}; {kept:,} bytes stayed taken; the next batch was off by {error_after:.1e}",
            "out of memory" in said and kept <= 0 and error_after <= _ALLOWED["float32"],
        )


def _in_smaller_passes(bench: Bench) -> Finding:
    model, sentences = bench.load("llama").attention, random_sentences([256] * 64)
    expected = bench.load("llama").attention.attend(sentences, [0], model.info.layout)
    with conditions.scarce_memory(bench.device, 96 << 20):
        error = _difference([model.attend(sentences, [0], model.info.layout)], [expected])
    return Finding("in little memory", f"off by {error:.1e}", error <= _ALLOWED["float32"])


def speed(bench: Bench) -> Iterator[Finding]:
    """The attention stage, from tokens to tensors in the host's memory. A CPU gets small work."""
    on_cpu = bench.device.type == "cpu"
    short = random_sentences([32] * (4 if on_cpu else 128))
    long = random_sentences([128 if on_cpu else 2048])
    for name, dtype in product(["llama"] if on_cpu else FULL_SIZE, DTYPES):
        model = bench.load(name, dtype).attention
        rate = len(short) / _seconds(model, short, list(range(model.info.n_heads)))
        conditions.take_peak_memory(bench.device)
        seconds = _seconds(model, long, [MEAN_HEAD])
        peak = conditions.take_peak_memory(bench.device)
        yield Finding(
            f"{name}, {dtype}",
            f"{rate:,.0f} sentences a second (32 tokens, each head); {1000 * seconds:,.0f} ms"
            + f" and {format_size(peak)}" * bool(peak)
            + f" for {len(long[0]):,} tokens (mean)",
        )


def _beside_the_cpu(
    bench: Bench, settings: Settings, compute: Callable[[GradientModel], list[Floats]]
) -> Finding:
    checkpoints = bench.load("llama"), bench.load("llama", device="cpu")
    results = (compute(cast(GradientModel, each.for_weights(settings))) for each in checkpoints)
    error, allowed = _difference(*results), 10 * _ALLOWED["float32"]
    return Finding("llama", f"off by {error:.1e} (allowed: {allowed:.0e})", error <= allowed)


def _seconds(model: Model, sentences: list[Encoding], heads: list[int]) -> float:
    times = []
    for _ in range(4):
        began = time.perf_counter()
        model.attend(sentences, heads, model.info.layout)
        times.append(time.perf_counter() - began)
    return min(times)


def _weights(model: Model, settings: Settings) -> list[Floats]:
    """Each sentence's (head, layer, query, key)."""
    spec = model.info.network(settings)
    return spec.layout.sentences(model.edge_weights(spec, _SENTENCES)[0], _SENTENCES)


def _predictions(model: Model, settings: Settings) -> list[str]:
    _, explanations = model.edge_weights(
        model.info.network(replace(settings, heads="mean")), _SENTENCES
    )
    return [each.prediction.prediction if each else "" for each in explanations]


def _max_flows(weights: Floats, settings: Settings) -> Floats:
    (tokens,) = random_sentences([weights.shape[-1]])
    spec = NetworkSpec(settings, n_layers=weights.shape[1], n_heads=len(weights))
    return np.asarray(solve_sentence(spec, weights.ravel(), tokens).flows.flow.value)


def _difference(found: list[Floats], expected: list[Floats]) -> float:
    """The largest relative L1 error of any sentence; NaN if any is NaN."""
    pairs = zip(found, expected, strict=True)
    return float(np.max([abs(a - b).sum() / abs(b).sum() for a, b in pairs]))


def _compare(
    subject: str, found: list[Floats], expected: list[Floats], settings: Settings, allowed: float
) -> Finding:
    weights = _difference(found, expected)
    flows = _difference(*([_max_flows(w, settings) for w in each] for each in (found, expected)))
    return Finding(
        subject,
        f"weights off by {weights:.1e}, maximum flows by {flows:.1e} (allowed: {allowed:.0e})",
        weights <= allowed and flows <= allowed,
    )


CHECKS: dict[str, Callable[[Bench], Iterator[Finding]]] = {
    check.__name__: check
    for check in (
        *(agreement, gradients, experiments, patching, circuits, spans, answers),
        *(precision, memory, speed, run),
    )
}
