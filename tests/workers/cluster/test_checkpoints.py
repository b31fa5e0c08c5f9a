"""Other models make room before a model or a sentence is blamed for memory."""

import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import BertModel

from attnflow.attention.checkpoints.hub import pin
from attnflow.attention.explaining.backward import Backward
from attnflow.attention.forward.blockwise import Blockwise
from attnflow.core.options.settings import Settings
from attnflow.db.runs import RunSpec
from attnflow.errors import NoRoomError
from attnflow.workers.cluster.checkpoints import Checkpoints
from attnflow.workers.cluster.gpu import GpuHandler

NO_MEMORY = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB"),
    torch.AcceleratorError("CUDA error: out of memory"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
]


@pytest.fixture
def crowded(model_of, tiny, monkeypatch):
    """A device on which a BERT runs only once a GPT-2 has gone, from the moment of the call."""
    gpt2, bert = (Settings(*pin(folder, None)) for folder in (model_of("gpt2"), tiny))
    checkpoints, forward = Checkpoints(), BertModel.forward
    other = weakref.ref(checkpoints.model_for(gpt2).stack)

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
    batch = SimpleNamespace(objectives=(), sentences=[0], encodings=[model.inputs.made_up()])
    crowd()
    handler = SimpleNamespace(_checkpoints=checkpoints, database=None)
    assert GpuHandler._on_model(handler, run, batch).tensors.result().shape == (1, 3 * 7 * 7)


def short_of_memory(monkeypatch, owner, method, error, is_short):
    usual = getattr(owner, method)

    def needing_room(*arguments, **options):
        if is_short():
            raise type(error)(*error.args)
        return usual(*arguments, **options)

    monkeypatch.setattr(owner, method, needing_room)


@pytest.mark.parametrize("error", NO_MEMORY, ids=["allocator", "driver", "cublas"])
def test_for_the_trial_of_relevance(crowded, writer, monkeypatch, error):
    checkpoints, *_ = crowded
    llama = Settings(*pin(writer, None)[:2], weights="relevance", predictor="last")
    short_of_memory(monkeypatch, Backward, "collect", error, lambda: len(checkpoints._loaded) > 1)
    assert checkpoints.model_for(llama).task.predicts_tokens
    assert not checkpoints.make_room(llama)
    short_of_memory(monkeypatch, Backward, "collect", error, lambda: True)
    with pytest.raises(NoRoomError, match="does not fit in the free memory"):
        checkpoints.model_for(replace(llama, weights="signed"))


def test_for_the_check_that_a_kind_of_job_makes(crowded):
    checkpoints, bert, crowd = crowded
    checkpoints.model_for(bert), crowd()
    checkpoints.model_for(bert, lambda model: model._run([model.inputs.made_up()]))
    assert not checkpoints.make_room(bert)


def test_lack_of_memory_is_not_taken_for_attention_of_an_odd_kind(writer, monkeypatch):
    settings, short = Settings(*pin(writer, None)[:2], nodes="spans"), [True]
    model = Checkpoints().model_for(settings)
    short_of_memory(monkeypatch, Blockwise, "attend", NO_MEMORY[1], lambda: short)
    with pytest.raises(NoRoomError), model.in_trial(), model.in_blocks(settings):
        pass
    short.clear()
    with model.in_blocks(settings) as blockwise:
        assert blockwise
