"""Image models, against transformers alone."""

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import attnflow
from attnflow.core.images.cells import corners
from support.images import IMAGE_MODELS, photo, planted
from support.oracles import lp_value


def by_hand(folder, name, image):
    """The model, and its keywords for the image."""
    kind = getattr(transformers, IMAGE_MODELS[name][0])
    pixels = transformers.AutoImageProcessor.from_pretrained(folder)(image, return_tensors="pt")
    return kind.from_pretrained(folder, attn_implementation="eager"), dict(pixels)


@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_attention_flows_and_the_explained_score_are_the_models_own(name, seeing):
    model, inputs = by_hand(folder := seeing(name), name, image := photo())
    stack = getattr(model, "vision_model", model.base_model)
    with torch.no_grad():
        attention = torch.cat(stack(**inputs, output_attentions=True).attentions).transpose(0, 1)
    found = attnflow.analyze(model=folder, image=image)
    np.testing.assert_allclose(found.attention, attention, atol=1e-5)
    every = np.ones(len(found.tokens), bool)
    assert found.max_flow[1] == pytest.approx(lp_value(attention[1].mT.numpy(), every), 1e-4)
    assert [found.tokens[n] for n in found.cells["position"][[0, 4]]] == ["r0c0", "r1c0"]
    if name == "dinov2":
        with pytest.raises(attnflow.ModelError, match="no trained head"):
            attnflow.analyze(model=folder, image=image, preset="explain")
        return
    if name in ("clip", "siglip"):
        padding = {"padding": "max_length", "max_length": 16} if name == "siglip" else {}
        text = transformers.AutoTokenizer.from_pretrained(folder)(["The cat"], **padding)
        both = model(**inputs, input_ids=torch.tensor(text.input_ids))
        label, score = "The cat", (both.text_embeds @ both.image_embeds.T).item()
    else:
        label, score = "tabby", model(**inputs).logits[0].softmax(-1)[0].logit().item()
    # Relevance checks for itself that its parts add up to the score.
    found = attnflow.analyze(model=folder, image=image, preset="explain", label=label)
    assert found.explained_score == pytest.approx(score, abs=1e-4)
    assert found.image_scores["saliency"].shape == (1, 16)


def test_a_knockout_equals_a_head_whose_values_are_zero(seeing):
    model, inputs = by_hand(folder := seeing("vit"), "vit", image := photo())
    values = [part for name, part in model.named_modules() if name.endswith("v_proj")][1]
    with torch.no_grad():
        values.weight[8:], values.bias[8:] = 0, 0
        score = model(**inputs).logits[0].softmax(-1)[1].logit().item()
    found = attnflow.analyze(model=folder, image=image, preset="explain", label="dog")
    assert found.knockout(heads=[(1, 1)]).score == pytest.approx(score, abs=1e-4)


def test_a_sink_is_found_by_its_norm_and_gets_the_median_saliency(seeing):
    model, _ = by_hand(folder := seeing("vit"), "vit", image := photo())
    with torch.no_grad():
        model.vit.embeddings.position_embeddings[0, 6, 0] = 500
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    found = attnflow.analyze(model=(model, processor), image=image, heads="mean")
    maps, flows = found.image_scores, found.token_flows[0, :-1, 1:].mean(0)
    assert np.flatnonzero(maps["sink"][0]).tolist() == [5]
    flows[5] = np.median(flows)
    np.testing.assert_allclose(maps["saliency"][0], flows)
    side = found.flow.source_side[0]
    cut = (found.attention[0].mT * (side[:-1, :, None] & ~side[1:, None])).sum((0, 2))
    np.testing.assert_allclose(maps["cut-share"][0], cut[1:] / found.max_flow[0], atol=1e-5)


@pytest.mark.parametrize("size", [(300, 200), (64, 500)])
@pytest.mark.parametrize("name", ["vit", "clip"])
def test_a_square_planted_on_a_cell_lands_on_that_patch(name, size, seeing):
    folder = seeing(name)
    boxes = corners(attnflow.analyze(model=folder, image=photo(0, size)).cells)
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    for cell in (0, 6, 15):
        image = planted(size, boxes[cell].round().astype(int).tolist())
        pixels = processor(image, do_normalize=False, return_tensors="pt").pixel_values
        brightness = torch.nn.functional.avg_pool2d(pixels[0, :1], 8).ravel()
        assert brightness[cell] > 0.85 and brightness.sum() - brightness[cell] < 0.2
    assert (boxes[0, :2].tolist() == [0, 0]) == (name == "vit")  # CLIP crops.


def test_evaluate_greys_the_top_patches_and_compares_with_a_mask(seeing):
    model, inputs = by_hand(folder := seeing("vit"), "vit", image := photo())
    image.save("a.png")
    planted(image.size, (15, 11, 45, 33)).save("mask.png")
    rows = [{"image": "a.png", "mask": "mask.png"}, {"image": "a.png", "mask": "gone.png"}]
    found = attnflow.evaluate(rows, folder, evidence_field="mask", label="dog")
    assert {"centre", "rollout", "gradient-rollout", "legrad", "occlusion"} < {*found.measures}
    assert found.names == ("comprehensiveness", "iou", "peak_on_object")
    assert "mask" in found.failures[1] and found.measures["centre"][0, 2] == 1
    saliency = attnflow.analyze(model=folder, image=image, preset="explain", label="dog")
    order, chances = np.argsort(-saliency.image_scores["saliency"][0], kind="stable"), []
    for n_hidden in (0, 2, 5):
        pixels = inputs["pixel_values"].clone()
        for row, column in (divmod(cell, 4) for cell in order[:n_hidden]):
            pixels[..., 8 * row : 8 * row + 8, 8 * column : 8 * column + 8] = 0
        chances.append(model(pixels).logits[0].softmax(-1)[1].item())
    fall = chances[0] - np.mean(chances[1:])
    assert found.measures["saliency"][0, 0] == pytest.approx(fall, abs=1e-5)


def test_legrad_takes_each_layers_own_score(seeing):
    from attnflow.attention.images.legrad import legrad
    from attnflow.core.images.picture import showing

    model, inputs = by_hand(folder := seeing("vit"), "vit", image := photo())
    states, maps = [], []
    for layer in model.vit.layers:
        layer.register_forward_hook(lambda *call: states.append(call[2]))
    attentions = model(**inputs, output_attentions=True).attentions
    for state, attention in zip(states, attentions, strict=True):
        score = model.classifier(model.vit.layernorm(state)[0, 0]).softmax(-1)[1].logit()
        maps.append(
            torch.autograd.grad(score, attention, retain_graph=True)[0].relu().mean((0, 1, 2))
        )
    found = attnflow.analyze(model=folder, image=image, preset="explain", label="dog")
    with showing(found.images, ()), found.origin.open(found.settings) as opened:
        scorer = opened.scorer_for(found.encoding, found.objective, found.settings)
        np.testing.assert_allclose(legrad(opened, scorer), torch.stack(maps).mean(0), atol=1e-5)


def test_what_does_not_fit_is_refused_with_its_cause(seeing, tiny):
    vit, image = seeing("vit"), photo()
    transformers.ResNetConfig(depths=[1], hidden_sizes=[4]).save_pretrained("resnet")
    for message, options in {
        "cannot read images": {"model": tiny, "text": "Hi"},
        "resnet model.*reads images with ViT": {"model": "./resnet"},
        "reads images, and there are none": {"text": "Hi", "image": None},
        "leave out the text": {"text": "Hi"},
        "--generate does not apply": {"generate": 3},
        "has no option 'sise'": {"processor_option": "sise=3"},
        "1 image, not 2": {"image": [image, photo(1)]},
        "none is fetched": {"image": "https://example.invalid/a.png"},
        "times as long as wide": {"image": Image.new("RGB", (900, 2))},
        "compares an image with a text": {"model": seeing("clip"), "preset": "explain"},
        "patches of an image model": {"model": tiny, "text": "Hi", "image": None, "scores": "sink"},
    }.items():
        with pytest.raises(attnflow.InputError, match=message):
            attnflow.analyze(**{"model": vit, "image": image} | options)
    larger = {"size": {"height": 48, "width": 40}}
    assert len(attnflow.analyze(model=vit, image=image, processor_option=larger).cells) == 30
