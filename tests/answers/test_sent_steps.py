"""An answer's steps are solved by the CPU job, with the numbers that they have beside the model."""

from contextlib import ExitStack
from contextvars import ContextVar

import numpy as np
import pandas as pd
import pytest

import attnflow
from attnflow.core.network import spec
from attnflow.core.options.settings import Settings
from attnflow.core.text.records import TOKEN
from attnflow.db.queue.grouping import Limits, group_by_length
from attnflow.db.runs import RunSpec
from attnflow.flow import stage
from attnflow.workers.kinds import flows
from support.models import TEXTS

VIEWS = ("answer_scores", "answer_word_scores", "answer_tokens", "token_scores", "token_flows")
ROWS = [
    {"text": "Dogs bark!", "reply": "The cat sat"},
    {"text": "The cat sat on", "reply": "the mat"},
    {"text": "Hi", "reply": "Hi"},
    {"text": TEXTS[0], "reply": "Dogs purr, cat"},
]


@pytest.fixture
def solved_beside_model(monkeypatch):
    """The lengths of the networks that `on_model` solves."""
    lengths, on_model, solve = [], flows.on_model, stage.solve_heads
    inside = ContextVar("inside", default=False)

    def marked(*arguments):
        with ExitStack() as stack:
            stack.callback(inside.reset, inside.set(True))
            return on_model(*arguments)

    def counted(network, block, **options):
        lengths.extend([block.nodes.shape[1]] * inside.get())
        return solve(network, block, **options)

    monkeypatch.setattr(flows, "on_model", marked)
    monkeypatch.setattr(stage, "solve_heads", counted)
    return lengths


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("writer", {"preset": "explain", "top_scores": 3}),
        ("writer", {"preset": "explain", "heads": "joint", "drop": "first"}),
        ("writer", {"preset": "gradient", "heads": "1,3"}),
        ("writer", {"preset": "signed", "scores": "net-flow,solo"}),
        ("translator", {"preset": "explain", "heads": "joint"}),
    ],
)
def test_steps_are_solved_beside_the_model_only_if_they_are_too_large_to_send(
    request, monkeypatch, solved_beside_model, model, options
):
    options = {"model": request.getfixturevalue(model), "answer_field": "reply", **options}
    sent = attnflow.run(ROWS, "sent.db", **options)
    assert not solved_beside_model and sent.status().done == len(ROWS)
    steps = sent.to_pandas("answer_tokens")
    network = sent.analyze(0).spec
    sizes = [
        network.n_bytes([*each, max(each) + 1]) for _, each in steps.groupby("sentence").position
    ]
    for most in (0, sorted(sizes)[1]):
        solved_beside_model.clear()
        monkeypatch.setattr(spec, "_ANSWER_BYTES", most)
        kept = attnflow.run(ROWS, f"{most}.db", **options)
        too_large = steps[[sizes[n] > most for n in steps.sentence]]
        assert sorted(solved_beside_model) == sorted(too_large.position) != []
        for view in VIEWS:
            found, expected = (run.to_pandas(view).drop(columns="run") for run in (sent, kept))
            pd.testing.assert_frame_equal(found, expected, check_exact=True)


def test_a_step_that_cannot_be_solved_fails_its_sentence_alone(writer, monkeypatch):
    on_model = flows.on_model

    def spoiled(model, run, batch):
        output = on_model(model, run, batch)
        assert output.tensors.nbytes == run.tensor_bytes(batch.encodings)
        places = run.network.by_step(output.tensors.result(), batch.encodings)
        places[batch.sentences.index(1)][2][:] = np.nan
        return output

    monkeypatch.setattr(flows, "on_model", spoiled)
    run = attnflow.run(ROWS, model=writer, preset="explain", answer_field="reply")
    stored = run.to_pandas("sentences")
    assert stored.state.tolist() == ["done", "failed", "done", "done"]
    assert "NaN" in stored.error[1]
    assert set(run.to_pandas("answer_scores").sentence) == {0, 2, 3}


def answer_of_length(n_prompt, n_steps):
    encoding = np.zeros(n_prompt + n_steps, TOKEN)
    encoding["answer"][n_prompt:] = True
    return encoding


def large_run(n_steps):
    settings = Settings.from_options(preset="explain", generate=n_steps)
    return RunSpec(1, "run", settings, 30, 9, 1, triangular=True)


def test_a_long_answer_sends_only_its_own_weights():
    run = large_run(1000)
    assert run.tensor_bytes([answer_of_length(1000, 1000)]) == 30 * 4 * (2000 * 2001 // 2 + 2000)


@pytest.mark.parametrize("budget", [64 << 20, 1 << 30])
def test_a_batch_of_prompts_is_large_but_its_steps_fit_a_quarter_of_the_budget(budget):
    run, answer = large_run(16), answer_of_length(60, 16)
    lengths = dict.fromkeys(range(999), len(answer))
    largest = max(map(len, group_by_length(lengths, Limits.of(run, 16384, budget))))
    assert largest == budget // 4 // run.tensor_bytes([answer])
