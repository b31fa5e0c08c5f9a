"""Prompts with images, against transformers alone."""

import numpy as np
import pytest
import torch
import transformers

import attnflow
from attnflow.attention.checkpoints.hub import pin
from attnflow.attention.checkpoints.model_info import read_info
from attnflow.attention.images.processor import Processor
from attnflow.core.images.cells import corners
from support.images import VISION_LANGUAGE, photo, planted

IMAGES = [photo(1), photo(2, (30, 70))]
BLOCKS = [{"type": "image"}, {"type": "text", "text": "The cat"}, {"type": "image"}]
MESSAGES = [{"role": "user", "content": [*BLOCKS, {"type": "text", "text": "sat?"}]}]


def by_hand(folder, family, images=IMAGES, messages=MESSAGES):
    """The model, and its keywords for the conversation."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, attn_implementation="eager"
    )
    if not family.startswith("qwen"):
        processor = transformers.AutoProcessor.from_pretrained(folder)
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = dict(
            processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt")
        )
        return model, inputs
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder
    )  # Its processor needs torchvision.
    inputs = dict(
        transformers.AutoImageProcessor.from_pretrained(folder)(images, return_tensors="pt")
    )
    first, *rest = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    ).split("<image>")
    sizes = (inputs["image_grid_thw"].prod(1) // 4).tolist()
    text = first + "".join("<image>" * n + after for n, after in zip(sizes, rest, strict=True))
    inputs |= tokenizer(text, return_tensors="pt")
    return model, inputs | {
        "mm_token_type_ids": (inputs["input_ids"] == model.config.image_token_id).long()
    }


def with_answer(inputs, ids):
    added = {"input_ids": ids, "attention_mask": [1] * len(ids)}
    added |= dict.fromkeys(["token_type_ids", "mm_token_type_ids"], [0] * len(ids))
    return {
        name: torch.cat([each, torch.tensor([added[name]])], 1) if name in added else each
        for name, each in inputs.items()
    }


@pytest.mark.parametrize("family", VISION_LANGUAGE)
def test_the_answer_its_probabilities_and_the_attention_are_the_models_own(family, seeing):
    model, inputs = by_hand(folder := seeing(family), family)
    n_prompt = inputs["input_ids"].shape[1]
    written = model.generate(**inputs, max_new_tokens=3, do_sample=False)[0, n_prompt:].tolist()
    options = {"image": IMAGES, "drop": "none", "heads": "mean"}
    assert attnflow.analyze(MESSAGES, folder, generate=3, **options).written.ids == written

    found = attnflow.analyze(MESSAGES, folder, answer="Dogs bark", **options)
    inputs = with_answer(inputs, ids := list(found.written.ids))
    with torch.no_grad():
        outputs = model(**inputs, output_attentions=True)
    chances = outputs.logits[0, n_prompt - 1 : -1].softmax(-1)[range(len(ids)), ids]
    np.testing.assert_allclose(found.answer_probabilities, chances, rtol=1e-3)
    attention = torch.cat(outputs.attentions).mean(1).numpy()
    is_cell = (inputs["input_ids"][0] == model.config.image_token_id).numpy()
    steps = attention[:, n_prompt - 1 : -1][..., is_cell].mean(0)
    np.testing.assert_allclose(found.cell_map.steps, steps, atol=1e-5)
    np.testing.assert_allclose(found.attention[0].sum(-1), 1, atol=1e-4)
    np.testing.assert_allclose(found.attention[0, :, -1, -3:], attention[:, -1, -3:], atol=1e-5)


@pytest.mark.parametrize("family", VISION_LANGUAGE)
@pytest.mark.parametrize("answer", ["Dogs bark", "The cat sat on the mat"])
def test_the_cells_relevance_is_that_of_whole_matrices(family, answer, seeing):
    from attnflow.attention.explaining.linear import Linearised

    model, inputs = by_hand(folder := seeing(family), family)
    found = attnflow.analyze(MESSAGES, folder, image=IMAGES, preset="explain", answer=answer)
    n_prompt, embedded = inputs["input_ids"].shape[1], []
    inputs = with_answer(inputs, ids := list(found.written.ids))

    def start(module, given, named):
        embedded.append(named["inputs_embeds"].detach().requires_grad_())
        return given, named | {"inputs_embeds": embedded[0]}

    model.requires_grad_(False).get_decoder().register_forward_pre_hook(start, with_kwargs=True)
    with Linearised(lambda weights: True, torch.device("cpu")).running(model):
        outputs = model(**inputs, output_attentions=True)
    is_cell, expected, read = inputs["input_ids"][0] == model.config.image_token_id, [], []
    for logits, id_ in zip(outputs.logits[0, n_prompt - 1 : -1], ids, strict=True):
        live = [*embedded, *outputs.attentions]
        slopes = torch.autograd.grad(logits.softmax(-1)[id_].logit(), live, retain_graph=True)
        tokens, *layers = (a.detach() * b for a, b in zip(live, slopes, strict=True))
        expected.append(tokens[0].sum(-1)[is_cell].numpy())
        read.append(torch.cat(layers).sum((0, 1, 2))[is_cell].numpy())
    usual = np.median([abs(step) / abs(step).sum() for step in expected], 0)
    damped = np.array(expected) * usual.mean() / (usual + usual.mean())
    np.testing.assert_allclose(
        found.cell_map.steps, damped if len(ids) > 4 else expected, atol=2e-4
    )
    by_word = found.answer_image_scores["saliency"]
    np.testing.assert_allclose(by_word.sum(0), found.image_scores["saliency"][0], atol=2e-4)
    if family != "idefics3":  # Its image also has the marks between the tiles.
        as_for_text = np.mean([expected, read], 0)
        of_images = [as_for_text[:, found.cells["image"] == n].sum(1) for n in (0, 1)]
        words = [n for n, word in enumerate(found.words) if word.form == "<image>"]
        own = found.answer_word_scores["relevance"][0][:, words]
        np.testing.assert_allclose(own.T, of_images, atol=2e-4)


@pytest.mark.parametrize("family", VISION_LANGUAGE)
def test_a_planted_square_changes_the_patches_of_the_cells_that_hold_it(family, seeing):
    """In the second of two images, in every tile that has it."""
    size, box = (240, 150), (196, 100, 226, 128)
    images = [photo(), planted(size, box)]
    cells = attnflow.analyze(MESSAGES, folder := seeing(family), image=images).cells
    with_square, without = (
        by_hand(folder, family, [images[0], each])[1]["pixel_values"]
        for each in (images[1], planted(size, (0, 0, 0, 0)))
    )
    change = (with_square - without).abs()
    if family.startswith("qwen"):
        by_cell = change.reshape(len(cells), -1).mean(1)
    else:
        side = 4 if family == "llava" else 2
        by_cell = torch.nn.functional.adaptive_avg_pool2d(change.reshape(-1, 3, 32, 32), side)
        by_cell = by_cell.mean(1).ravel()
    shares = shares_within(box, cells) * (cells["image"] == 1)
    assert np.corrcoef(shares, by_cell)[0, 1] > 0.97 and shares.argmax() == by_cell.argmax()


def shares_within(box, cells):
    x0, y0, x1, y1 = corners(cells).T
    overlap = (np.minimum(x1, box[2]) - np.maximum(x0, box[0])).clip(0)
    overlap *= (np.minimum(y1, box[3]) - np.maximum(y0, box[1])).clip(0)
    return overlap / np.maximum((x1 - x0) * (y1 - y0), 1)


@pytest.mark.download
@pytest.mark.parametrize(("size", "n_tiles"), [((900, 600), 13), ((800, 830), 17)])
def test_a_planted_square_lands_on_its_cells_in_smolvlms_own_tiles(size, n_tiles):
    name, box = "HuggingFaceTB/SmolVLM-256M-Instruct", (540, 380, 760, 560)
    pinned = pin(name, None)
    cells = Processor.load(pinned, read_info(pinned).vision).unrolled(size, ()).cells
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    pixels = processor([[planted(size, box)]], do_normalize=False, return_tensors="pt").pixel_values
    brightness = torch.nn.functional.adaptive_avg_pool2d(pixels[0], 8).mean(1).ravel()
    assert len(cells) == 64 * n_tiles
    np.testing.assert_allclose(shares_within(box, cells), brightness, atol=0.02)


def test_an_image_is_a_span_and_the_context(seeing, monkeypatch):
    model, inputs = by_hand(folder := seeing("llava"), "llava")
    found = attnflow.analyze(MESSAGES, folder, image=IMAGES, preset="cite", answer="Dogs bark")
    assert [span.name for span in found.spans[:4]] == ["image", "sentence", "image", "sentence"]
    inputs = with_answer(inputs, ids := list(found.written.ids))
    is_text = inputs["input_ids"] != model.config.image_token_id
    blind = {"input_ids": inputs["input_ids"][is_text][None]}
    seen, unseen = (
        model(**each)
        .logits[0, -len(ids) - 1 : -1]
        .log_softmax(-1)[range(len(ids)), ids]
        .sum()
        .item()
        for each in (inputs, blind)
    )
    assert found.citations()[0].context_effect == pytest.approx(seen - unseen, abs=1e-3)
    (removed,) = found.knockout(spans=[0]).answer_span_probabilities
    first = (~is_text[0]).nonzero()[: (~is_text).sum() // 2, 0]
    softmax = torch.nn.functional.softmax

    def unread(scores, *given, **named):
        weights = softmax(scores, *given, **named)
        return weights.index_fill(-1, first, 0) if scores.shape[-1] == is_text.numel() else weights

    monkeypatch.setattr(torch.nn.functional, "softmax", unread)
    by_hook = model(**inputs).logits[0, -len(ids) - 1 : -1].log_softmax(-1)[range(len(ids)), ids]
    assert np.log(removed) == pytest.approx(by_hook.sum().item(), abs=1e-4)
    assert abs(np.log(removed) - seen) > 1e-2


def test_every_way_to_place_images_gives_the_same_tokens(seeing):
    for n, image in enumerate(IMAGES):
        image.save(f"{n}.png")
    own = [{"type": "image", "path": "0.png"}, BLOCKS[1], {"type": "image", "image": IMAGES[1]}]
    folder, both = seeing("idefics3"), ["0.png", "1.png"]
    expected = attnflow.analyze(MESSAGES, folder, image=IMAGES).max_flow
    for number, (row, options) in enumerate(
        [
            ({"text": "<image>\nThe cat<image>sat?", "images": both}, {}),
            ({"messages": MESSAGES, "images": both}, {"chat": True}),
            (
                {"messages": [{"role": "user", "content": [*own, MESSAGES[0]["content"][-1]]}]},
                {"chat": True},
            ),
            ({"a": both[0], "b": both[1]}, {"prompt": "The cat{b}sat?", "image_field": ["a", "b"]}),
        ]
    ):
        run = attnflow.run([row], model=folder, name=str(number), **options)
        np.testing.assert_allclose(run.to_pandas("head_flows").max_flow, expected, rtol=1e-4)
    rows = [{"text": "<image><image>", "image": both[0]}, {"text": "No image"}]
    failure, *others = attnflow.run(rows, model=folder).status().failures
    assert "more places for images" in failure.error and not others
