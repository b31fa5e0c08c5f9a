"""Work that would take minutes ends when it is told to. No test here times it."""

import os
import signal
import threading

import numpy as np
import pytest

import attnflow
from attnflow.attention.checkpoints.hub import pin
from attnflow.attention.loading import Checkpoint
from attnflow.core.halt import Halt, Halted
from attnflow.flow.warmup import warm_up, warm_up_scores

# The test's own time limit is far below what any of these takes whole.
pytestmark = pytest.mark.timeout(60, func_only=True)


@pytest.fixture(scope="module")
def endless():
    warm_up(), warm_up_scores()
    logits = 30 * np.random.default_rng(0).standard_normal((40, 1000, 1000), np.float32)
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True)).mT


@pytest.mark.parametrize("solve", [attnflow.max_flow, attnflow.pair_flows])
@pytest.mark.slow
def test_a_halt_ends_a_solve(endless, solve):
    threading.Timer(2, (halt := Halt()).set).start()
    with pytest.raises(Halted):
        halt.run(solve, endless)


@pytest.mark.slow
def test_ctrl_c_ends_a_solve_and_leaves_no_thread(endless):
    before, handler = (
        threading.active_count(),
        signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    (timer := threading.Timer(2, os.kill, [os.getpid(), signal.SIGINT])).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            attnflow.max_flow(endless)
    finally:
        timer.cancel(), timer.join(), signal.signal(signal.SIGINT, handler)
    assert threading.active_count() <= before


def test_a_halt_ends_a_forward_pass(tiny):
    model, halt = Checkpoint(pin(tiny, None), "cpu").attention, Halt()
    model.stack.embeddings.register_forward_hook(lambda *_: halt.set())
    with pytest.raises(Halted):
        halt.run(model.attend, [model.inputs.made_up()], [0])
