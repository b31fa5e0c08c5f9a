import numpy as np
import pytest
import torch

import attnflow
from support.corpora import sentences
from support.models import FAMILIES, TEXTS, save_model
from support.results import assert_same_rows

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
