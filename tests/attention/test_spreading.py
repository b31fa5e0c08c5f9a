"""One model over several GPUs. With none here, transformers is told to use the CPU instead."""

import numpy as np
import pytest
import torch

import attnflow
from attnflow.attention import devices, loading
from attnflow.attention.checkpoints.hub import pin
from attnflow.errors import NoRoomError
from attnflow.workers.processes.up import _devices
from support.models import TEXTS


@pytest.fixture
def three_gpus(monkeypatch):
    monkeypatch.setattr(devices, "available_devices", lambda: ["cuda:0", "cuda:1", "cuda:2", "cpu"])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (100 + device.index, 500))


def test_only_the_named_gpus_are_offered_to_one_worker(three_gpus):
    placement = devices.placement(devices.choose_devices("cuda:2, cuda:0"))
    assert placement == {"device_map": "balanced", "max_memory": {2: 102, 0: 100}}
    assert _devices("cuda:2, cuda:0") == ["cuda:2,cuda:0"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("cuda,cuda:0", "different GPUs"),
        ("cuda:0,cpu", "different GPUs"),
        ("cuda:0,cuda:3", "no device"),
    ],
)
def test_a_list_that_is_not_of_different_gpus_is_refused(three_gpus, names, message):
    with pytest.raises(attnflow.SettingsError, match=message):
        devices.choose_devices(names)


def test_a_model_that_the_gpus_cannot_hold_is_not_run_from_the_disk(model_of, monkeypatch):
    folder = model_of("llama", "AutoModelForCausalLM")
    monkeypatch.setattr(loading, "choose_devices", lambda _: [torch.device("cpu")] * 2)
    for room, fits in ((1 << 30, True), (60_000, False)):
        placement = {"device_map": "balanced", "max_memory": {"cpu": room}}
        monkeypatch.setattr(loading, "placement", lambda _, placement=placement: placement)
        if fits:
            assert loading.Checkpoint(pin(folder, None)).attention.info.n_layers == 3
        else:
            with pytest.raises(NoRoomError, match="does not fit"):
                loading.Checkpoint(pin(folder, None))


@pytest.mark.cuda
@pytest.mark.parametrize("preset", ["heads", "signed"])
def test_a_spread_model_gives_the_cpus_weights(model_of, preset):
    if torch.cuda.device_count() < 2:
        pytest.skip("one GPU")
    spread, cpu = (
        attnflow.analyze(
            TEXTS[2], model_of("llama", "AutoModelForCausalLM"), preset=preset, device=d
        )
        for d in ("cuda:0,cuda:1", "cpu")
    )
    np.testing.assert_allclose(spread.attention, cpu.attention, atol=1e-4)
