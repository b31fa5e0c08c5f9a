import numpy as np
import pytest

import attnflow
from attnflow.attention.checkpoints.hub import pin
from attnflow.attention.loading import Checkpoint
from attnflow.attention.tokenizing.tokenizer import Tokenizer
from attnflow.core.options.settings import Settings
from attnflow.core.text.records import Record
from support import oracles
from support.models import DECODERS, FAMILIES, TEXTS

every_family = pytest.mark.parametrize("family", FAMILIES)


def load_tokenizer(folder):
    return Tokenizer.load(pin(folder, None), Settings())


@every_family
def test_batched_attention_is_what_transformers_gives_each_sentence_alone(model_of, family):
    folder = model_of(family)
    tokenized = load_tokenizer(folder).tokenize([Record(text) for text in TEXTS])
    order = sorted(range(len(TEXTS)), key=lambda index: len(tokenized[index].tokens))
    tensors = Checkpoint(pin(folder, None), "cpu").attention.attend(
        [tokenized[i].encoding for i in order], [0, 3]
    )
    alone = [oracles.plain_attention(folder, TEXTS[index]) for index in order]
    expected = [
        np.concatenate([attention[:, head].ravel() for attention in alone]) for head in (0, 3)
    ]
    assert tensors.dtype == np.float32
    np.testing.assert_allclose(tensors, expected, atol=2e-5)


@every_family
def test_the_layers_after_the_last_attention_are_left_out(model_of, family):
    stack = Checkpoint(pin(model_of(family), None), "cpu").attention.stack
    unused = [
        name
        for name, layer in stack.named_modules()
        if type(layer).__name__ == "_Unused" and "pooler" not in name
    ]
    # The values, the output and the feed-forward; GPT-2 finds its values with its queries.
    # ALBERT's layers are all one.
    assert len(unused) == {"albert": 0, "gpt2": 3, "llama": 5, "sliding": 5}.get(family, 4)
    assert all(".2." in name for name in unused)


@every_family
def test_a_sentences_flows_are_the_same_alone_and_in_a_batch(model_of, family):
    nodes = attnflow.run(TEXTS, model=model_of(family)).to_pandas("token_flows")
    for index, text in enumerate(TEXTS):
        alone = attnflow.analyze(text, model_of(family)).token_flows
        np.testing.assert_allclose(
            nodes[nodes.sentence == index].flow, alone.ravel(), rtol=0, atol=1e-4
        )


@every_family
def test_only_a_decoder_has_no_edge_whose_key_follows_its_query(model_of, family):
    edges = attnflow.run(TEXTS[:3], model=model_of(family), store="edges").to_pandas("edge_flows")
    behind = edges.query_position - edges.key_position
    assert (
        (behind.min() == 0) == (family in DECODERS) == load_tokenizer(model_of(family)).info.causal
    )
    assert (behind.max() == 3) == (family == "sliding")


@every_family
def test_the_longest_allowed_input_works_and_keeps_its_start(model_of, family):
    analysis = attnflow.analyze("Dogs" + " cat" * 600, model_of(family), heads=0)
    limit = {"roberta": 94, "xlm-roberta": 94, "mpnet": 94, "t5": 512}.get(family, 96)
    assert (len(analysis.tokens), analysis.truncated) == (limit, True)
    assert "Dogs" in analysis.tokens[:2]
    assert analysis.max_flow[0] >= 1 - 1e-5


@every_family
def test_tokens_are_readable_and_offsets_point_at_them(model_of, family):
    text = "The café 🙂 sat über 猫坐 mat."
    (pieces,) = load_tokenizer(model_of(family)).tokenize([Record(text)])
    covered = set()
    for token, span, special in zip(
        pieces.tokens, pieces.spans, pieces.encoding["special"], strict=True
    ):
        assert special == (span is None)
        if span:
            covered |= set(range(*span))
            assert (
                token in ("[UNK]", "<unk>", " ") or token.removeprefix("##") == text[slice(*span)]
            )
    assert covered >= {index for index, character in enumerate(text) if character != " "}
