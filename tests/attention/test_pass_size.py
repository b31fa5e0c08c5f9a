import numpy as np
import pytest
import torch

from attnflow.attention.checkpoints.hub import pin
from attnflow.attention.forward.inputs import TextInputs
from attnflow.attention.forward.pass_size import PassSize
from attnflow.attention.loading import Checkpoint
from attnflow.core.options.settings import Settings
from attnflow.core.text.records import TOKEN
from attnflow.errors import SentenceError


def counts(size, lengths, memory=1):
    return [some.stop - some.start for some in size.divide(lengths, memory, lambda *_: True)]


def test_passes_double_on_a_gpu_and_never_grow_again_after_a_memory_error():
    size = PassSize(72, on_cpu=False)
    assert counts(size, [32] * 1000) == [128, 256, 512, 104]
    next(size.divide([32] * 600, 1, lambda *_: True))
    assert size.shrink() and not size.shrink()
    assert counts(size, [32] * 1000) == [300, 300, 300, 100]


def test_a_backward_pass_takes_fewer_long_sentences_and_a_cpu_keeps_its_size():
    assert counts(PassSize(144, on_cpu=True), [128] * 17) == [8, 8, 1]
    assert counts(PassSize(144, on_cpu=True), [128] * 9, memory=4) == [3, 3, 3]


@pytest.mark.parametrize("weights", ["attention", "relevance"])
def test_a_batch_that_does_not_fit_gives_the_same_weights_in_smaller_passes(
    writer, monkeypatch, weights
):
    settings = Settings(
        weights=weights, heads="mean", **{"predictor": "last"} if weights != "attention" else {}
    )
    model = Checkpoint(pin(writer, None), "cpu", "float32").for_weights(settings)
    spec, inputs, sizes = model.info.network(settings), TextInputs.of, []
    batch = [np.zeros(length, TOKEN) for length in range(8, 20)]
    for tokens in batch:
        tokens["id"], tokens["kept"] = np.arange(len(tokens)) + 5, True
    expected, _ = model.edge_weights(spec, batch)

    def in_little_memory(self, encodings):
        if sum(map(len, encodings)) > 50:
            raise torch.OutOfMemoryError
        sizes.append(len(encodings))
        return inputs(self, encodings)

    monkeypatch.setattr(TextInputs, "of", in_little_memory)
    np.testing.assert_allclose(model.edge_weights(spec, batch)[0], expected, atol=1e-5)
    assert max(sizes) > 1
    with pytest.raises(SentenceError, match="out of memory"):
        model.edge_weights(spec, [np.resize(batch[0], 51)])
