"""Whole runs on stand-in GPUs must equal the CPU's. `test_stand_in.py` starts these."""

from functools import cache

import numpy as np
import pytest
import torch
import transformers

import attnflow
from attnflow.attention import loading, sources
from attnflow.attention.checkpoints.hub import pin
from attnflow.attention.devices import placement, release_memory
from attnflow.attention.explaining.backward import Backward
from attnflow.attention.forward import tuning
from attnflow.core.halt import Halt, Halted, check_halt
from attnflow.core.options.settings import Settings
from attnflow.gpu_check import bench, whole_run
from attnflow.workers.local import tasks
from support import stand_in
from support.corpora import sentences
from support.models import TEXTS
from support.results import RESULT_VIEWS, assert_same_rows

ONE, TWO = "sim:1", "sim:0,sim:1"
PLAIN = sentences(12, longest=9)
PAIRS = [
    {"text": "The cat sat on the mat", "other": "The mat sat on the cat"},
    {"text": "The cat", "other": "The mat"},
]
PASSAGES = ["The cat sat on the mat. Dogs bark! Birds sing.", "Birds sing. The mat sat."]
EXPLAIN = {"preset": "explain", "heads": "joint"}

# name: the model's fixture, the corpus, the run's options, and an experiment on the run
KINDS = {
    "plain": ("tiny", PLAIN, {"store": "edges"}, None),
    "joint": ("writer", PLAIN, {"heads": "joint"}, None),
    "signed": ("reviewer", PLAIN[:4], {"preset": "signed"}, None),
    "explain": ("writer", PLAIN[:4], EXPLAIN | {"label": "Dogs bark", "versus": "mat"}, None),
    "generate": ("writer", PLAIN[:3], EXPLAIN | {"generate": 3}, None),
    "translate": ("translator", PLAIN[:2], EXPLAIN | {"generate": 2}, None),
    "spans": ("writer", PASSAGES, {"nodes": "spans"}, None),
    "cite": ("writer", PASSAGES, {"preset": "cite", "answer": "Dogs bark!"}, None),
    "knockout": ("reviewer", PLAIN[:3], EXPLAIN, lambda run, **on: run.knockout("cut", **on)),
    "patch": ("writer", PAIRS, EXPLAIN, lambda run, **on: run.patch("other", exact=2, **on)),
}


def halves(network):
    """The first layer of each stack, and the embeddings, on one device. The rest on the other."""
    whole, places = set(network._no_split_modules), {}
    for name, module in network.named_modules():
        if any(name.startswith(f"{outer}.") for outer in places):
            continue
        if type(module).__name__ in whole or not [*module.children()]:
            first = name.endswith(".0") or "emb" in name or name == "shared"
            tied = name == "lm_head" and network.config.tie_word_embeddings
            places[name] = "sim:0" if first or tied else "sim:1"
    return places


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    """Only the choice of devices is replaced, and accelerate's guess of what fits on each."""
    sources.cached_checkpoint.cache_clear()
    monkeypatch.setattr(
        loading, "choose_devices", lambda names: [*map(torch.device, names.split(","))]
    )
    monkeypatch.setattr(
        loading,
        "placement",
        lambda some: {"device_map": "balanced"} if some[1:] else placement(some),
    )
    monkeypatch.setattr(
        transformers.modeling_utils,
        "_get_device_map",
        lambda network, given, *_: halves(network) if given == "balanced" else given,
    )
    # Several tasks for each batch, whose tensors are then slices of the batch's.
    monkeypatch.setattr(tasks, "_TASK_EDGES", 3000)
    stand_in.contexts.clear(), stand_in.late_copies.clear()


@pytest.fixture(scope="module")
def run_of(request, tmp_path_factory):
    @cache
    def run(kind, device):
        model, corpus, options, experiment = KINDS[kind]
        db, model = tmp_path_factory.mktemp(kind) / "flows.db", request.getfixturevalue(model)
        done = attnflow.run(corpus, db, model=model, device=device, **options)
        assert done.status().done == len(corpus)
        if experiment:
            experiment(done, device=device)
            assert len(done.to_pandas({"knockout": "knockouts", "patch": "patches"}[kind]))
        return done

    return run


@pytest.mark.parametrize("device", [ONE, TWO])
@pytest.mark.parametrize("kind", KINDS)
def test_a_whole_run_stores_what_the_cpu_does(run_of, kind, device):
    found = run_of(kind, device)
    assert stand_in.contexts == {int(name[-1]) for name in device.split(",")}
    assert stand_in.late_copies
    assert_same_rows(found, run_of(kind, "cpu"), RESULT_VIEWS)


def test_a_divided_model_of_the_callers_is_explained_and_left_as_it_was(writer):
    network = transformers.AutoModelForCausalLM.from_pretrained(
        writer, device_map="balanced", use_kernels=False
    )
    own = network, transformers.AutoTokenizer.from_pretrained(writer)
    found, expected = (
        attnflow.analyze(TEXTS[0], model, preset="explain", device="cpu") for model in (own, writer)
    )
    np.testing.assert_allclose(found.signed_weights, expected.signed_weights, atol=1e-5)
    assert network._hf_hook.io_same_device


def test_weights_are_read_straight_onto_the_device(writer, monkeypatch):
    read, seen = transformers.PreTrainedModel.from_pretrained.__func__, set()

    def noting(*arguments, **options):
        network, report = read(*arguments, **options)
        seen.update(str(weight.device) for weight in network.parameters())
        return network, report

    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(noting))
    release_memory(loading.Checkpoint(pin(writer, None), ONE).device)
    assert (seen, stand_in.contexts) == ({ONE}, {1})


def test_a_backward_pass_sees_that_its_job_was_cancelled(writer, monkeypatch):
    halt, collect, seen = Halt(), Backward.collect, []

    def look():
        try:
            check_halt()
        except Halted:  # Raised from here, it would abort the process.
            seen.append(True)

    def cancelled_meanwhile(backward, *arguments, **options):
        halt.set()
        return collect(backward, *arguments, **options)

    settings = Settings(writer, weights="relevance", predictor="last", heads="mean")
    model = loading.Checkpoint(pin(writer, None), "sim:0").for_weights(settings)
    monkeypatch.setattr(tuning, "check_halt", lambda *_: look())
    monkeypatch.setattr(Backward, "collect", cancelled_meanwhile)
    halt.run(model.edge_weights, model.info.network(settings), [model.trial_sentence()[0]])
    assert len(seen) == model.info.n_layers


def test_gpu_check_fails_a_device_whose_copies_are_read_early(tmp_path, monkeypatch):
    def forgetting_batches(event, synchronize=stand_in._Event.synchronize):
        event.copies = [copy for copy in event.copies if copy[0].numel() < 10_000]
        synchronize(event)

    monkeypatch.setattr(bench, "choose_device", torch.device)
    device = bench.Bench(ONE, tmp_path)
    assert [finding.passed for finding in whole_run.whole_runs(device, ["joint"])] == [True]
    monkeypatch.setattr(stand_in._Event, "synchronize", forgetting_batches)
    assert [finding.passed for finding in whole_run.whole_runs(device, ["joint"])] == [False]
