import numpy as np
import pytest
import torch

import attnflow
from support.cluster import Cluster
from support.corpora import sentences
from support.models import FAMILIES, TEXTS, save_model
from support.results import EVERYTHING, assert_same_rows

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("family", FAMILIES)
def test_a_gpu_stores_what_the_cpu_does(model_of, family):
    runs = [
        attnflow.run(sentences(60), f"{device}.db", model=model_of(family), device=device)
        for device in ("cuda", "cpu")
    ]
    assert_same_rows(*runs)


def test_gradients_agree_with_the_cpus(model_of):
    model = model_of("bert", "AutoModelForSequenceClassification")
    gpu, cpu = (
        attnflow.analyze(TEXTS[0], model, preset="gradient", device=device)
        for device in ("cuda", "cpu")
    )
    np.testing.assert_allclose(gpu.token_flows, cpu.token_flows, atol=1e-4)


def test_a_batch_that_exhausts_the_gpu_is_split_and_finishes(tmp_path):
    model = save_model(tmp_path / "model", max_position_embeddings=512)
    corpus, options = (
        ["cat " * 250] * 40,
        {"model": model, "heads": 0, "store": "heads", "batch_tokens": 100_000},
    )
    attnflow.run(corpus[:1], "warm.db", device="cuda", **options)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_stats()["num_ooms"]
    room = torch.cuda.memory_reserved() + (64 << 20)
    torch.cuda.set_per_process_memory_fraction(
        room / torch.cuda.get_device_properties(0).total_memory
    )
    try:
        status = attnflow.run(corpus, device="cuda", **options).status()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > before
    assert (status.done, status.failed) == (40, 0)


def test_tf32_and_autocast_change_no_flow(tmp_path):
    model = save_model(tmp_path / "model", hidden_size=256, initializer_range=0.1)
    expected = attnflow.analyze(TEXTS[2], model, device="cpu").attention
    torch.set_float32_matmul_precision("high")
    try:
        with torch.autocast("cuda"):
            found = attnflow.analyze(TEXTS[2], model, device="cuda").attention
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-5)


def test_a_worker_outlives_a_real_device_side_assert(tmp_path, tiny):
    corpus = sentences(40)
    with Cluster(tmp_path, tmp_path / "flows.db") as cluster:
        cluster.environment["ATTNFLOW_DEVICE"] = "cuda"
        cluster.warm_up(tiny)
        (tmp_path / "break-device").touch()
        run = cluster.submit(corpus, tiny, **EVERYTHING)
        cluster.assert_finishes(run, attnflow.run(corpus, model=tiny, device="cpu", **EVERYTHING))
        assert cluster.workers["gpu"].says("no longer works in this process")
