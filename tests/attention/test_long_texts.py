"""Attention is reduced as it is made, and a decoder's travels as a triangle."""

import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from sqlalchemy import update

import attnflow
from attnflow.attention.checkpoints.hub import pin
from attnflow.attention.loading import Checkpoint
from attnflow.attention.trials.random_models import random_sentences
from attnflow.core.network.layout import Layout
from attnflow.core.options.settings import Settings
from attnflow.core.options.values import MEAN_HEAD
from attnflow.db.database import Database
from attnflow.db.schema.tables import runs
from attnflow.workers.kinds import flows
from support.marks import sqlite_only
from support.models import DECODERS, FAMILIES, TEXTS, save_model
from support.results import assert_same_rows

SENTENCES = random_sentences([1, 5, 5, 12])
for _tokens in SENTENCES:
    _tokens["id"] = _tokens["id"] % 50 + 5


def load(folder):
    return Checkpoint(pin(folder, None), "cpu")


@pytest.mark.parametrize("weights", ["attention", "signed"])
@pytest.mark.parametrize("heads", [[MEAN_HEAD], [1, 2], range(4)])
@pytest.mark.parametrize("family", DECODERS)
def test_a_triangle_holds_the_rows_of_the_whole_matrix(model_of, family, heads, weights):
    settings = Settings(weights=weights, predictor="last")
    model = load(model_of(family, "AutoModelForCausalLM")).for_weights(settings)
    assert model.info.layout == Layout(3, triangular=True)
    spec = model.info.network(replace(settings, heads="mean" if MEAN_HEAD in heads else (*heads,)))
    square = replace(spec, causal=False)
    whole = square.layout.sentences(model.edge_weights(square, SENTENCES)[0], SENTENCES)
    packed, _ = model.edge_weights(spec, SENTENCES)
    rows = [each[..., np.tri(each.shape[-1], dtype=bool)].reshape(len(heads), -1) for each in whole]
    assert packed.shape == (len(heads), 3 * (1 + 15 + 15 + 78))
    np.testing.assert_array_equal(packed, np.hstack(rows))
    for found, expected in zip(model.info.layout.sentences(packed, SENTENCES), whole, strict=True):
        np.testing.assert_array_equal(found, expected)


def test_attention_above_the_diagonal_is_never_dropped_in_silence(tiny):
    model = load(tiny).attention
    assert not model.info.layout.triangular
    with pytest.raises(attnflow.SentenceError, match="attends to later tokens"):
        model.attend(SENTENCES, [0], Layout(3, triangular=True))


def test_nan_in_a_decoder_fails_its_sentence_alone(tmp_path):
    def poison(model, tokenizer):
        model.get_input_embeddings().weight[tokenizer("Dogs").input_ids[0]] = torch.nan

    run = attnflow.run(TEXTS, model=save_model(tmp_path / "model", "llama", edit=poison))
    assert [(f.sentence, "NaN" in f.error) for f in run.status().failures] == [(1, True)]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_layers_attention_is_freed_before_the_next_is_made(model_of, family):
    model, made, alive = load(model_of(family)).attention, [], []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if getattr(function, "__name__", "") == "softmax":
                alive.append(sum(storage() is not None for storage in made))
                made.append(weakref.ref(result.untyped_storage()))
            return result

    with Watch():
        model.attend(SENTENCES[-1:], [MEAN_HEAD])
    assert alive == [0, 0, 0]


def test_a_model_that_reads_its_own_attention_keeps_it(model_of, monkeypatch):
    folder, layer = model_of("llama"), transformers.models.llama.modeling_llama.LlamaDecoderLayer
    expected = load(folder).attention.attend(SENTENCES, [0])

    def forward(self, states, **options):
        change, attention = self.self_attn(self.input_layernorm(states), **options)
        states = states + change + 0 * attention.sum()
        return states + self.mlp(self.post_attention_layernorm(states))

    monkeypatch.setattr(layer, "forward", forward)
    np.testing.assert_array_equal(load(folder).attention.attend(SENTENCES, [0]), expected)


def test_logits_are_computed_only_where_a_prediction_is_explained(model_of):
    checkpoint, shapes = load(model_of("llama", "AutoModelForCausalLM")), []
    settings = Settings(weights="gradient", predictor="last")
    model = checkpoint.for_weights(settings)
    head = model.network.get_output_embeddings()
    head.register_forward_hook(lambda _, __, logits: shapes.append(logits.shape[:-1]))
    model.head.centred = None  # It would take the place of the watched layer.
    checkpoint.attention.attend(SENTENCES, [0])
    model.edge_weights(model.info.network(settings), SENTENCES)
    assert shapes == [(1, 4)]


def test_the_budget_counts_the_triangle(model_of):
    options = {"model": model_of("gpt2"), "max_tokens": 40, "heads": "mean"}
    for budget, failed in ((4 * 3 * 820, 0), (4 * 3 * 820 - 1, 1)):
        run = attnflow.run(["cat " * 50], f"{budget}.db", tensor_budget=budget, **options)
        assert run.status().failed == failed


@sqlite_only
def test_a_run_that_began_with_whole_matrices_is_finished_with_them(model_of, db, monkeypatch):
    options, sizes, solve = {"model": model_of("gpt2"), "store": "edges"}, [], flows.on_cpu
    reference = attnflow.run(TEXTS, "reference.db", **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(flows, "attend", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        attnflow.run(TEXTS, db, **options)
    with Database(db) as database, database.open().write() as connection:
        connection.execute(update(runs).values(triangular=None))
    monkeypatch.setattr(
        flows, "on_cpu", lambda *given: sizes.append(given[3].size) or solve(*given)
    )
    assert_same_rows(attnflow.run(TEXTS, db, **options), reference)
    assert sum(sizes) == 4 * 3 * (reference.to_pandas("sentences").n_tokens ** 2).sum()
