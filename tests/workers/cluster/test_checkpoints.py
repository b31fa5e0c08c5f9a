"""Other models make room before a model or a sentence is blamed for memory."""

import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import BertModel

from attnflow.attention.checkpoints.hub import pin
from attnflow.core.options.settings import Settings
from attnflow.db.runs import RunSpec
from attnflow.workers.cluster.checkpoints import Checkpoints
from attnflow.workers.cluster.gpu import GpuHandler


@pytest.fixture
def crowded(model_of, tiny, monkeypatch):
    """A device on which a BERT runs only once a GPT-2 has gone, from the moment of the call."""
    gpt2, bert = (Settings(*pin(folder, None)) for folder in (model_of("gpt2"), tiny))
    checkpoints, forward = Checkpoints(), BertModel.forward
    other = weakref.ref(checkpoints.model_for(gpt2)._stack)

    def needing_room(self, **inputs):
        if other():
            raise torch.OutOfMemoryError
        return forward(self, **inputs)

    return checkpoints, bert, lambda: monkeypatch.setattr(BertModel, "forward", needing_room)


def test_for_a_model(crowded):
    checkpoints, bert, crowd = crowded
    crowd()
    assert checkpoints.model_for(bert).info.n_heads == 4
    assert not checkpoints.make_room(bert)


def test_for_a_sentence(crowded):
    checkpoints, bert, crowd = crowded
    model = checkpoints.model_for(bert)
    run = RunSpec(1, "run", replace(bert, heads=(0,)), n_layers=3, n_heads=4, maths_version=2)
    batch = SimpleNamespace(objectives=(), sentences=[0], encodings=[model._probe_tokens()])
    crowd()
    handler = SimpleNamespace(_checkpoints=checkpoints)
    assert GpuHandler._on_model(handler, run, batch).tensors.shape == (1, 3 * 7 * 7)
