"""Tiny random models that read images, and images to give them."""

import numpy as np
from PIL import Image

from support.models import make_tokenizer, unsettle

SIZES = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
}
VISION = SIZES | {"image_size": 32, "patch_size": 8}
_SQUARE = {"size": {"height": 32, "width": 32}, "do_center_crop": False}
_CROPPED = {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}
# By name: the model's class, its processor's, and the options of each.
IMAGE_MODELS = {
    "vit": ("ViTForImageClassification", "ViT", {}, _SQUARE),
    "deit": ("DeiTForImageClassificationWithTeacher", "DeiT", {}, _SQUARE),
    "beit": ("BeitForImageClassification", "Beit", {"use_relative_position_bias": True}, _SQUARE),
    "dinov2": ("Dinov2Model", "Bit", {}, _CROPPED),
    "registers": ("Dinov2WithRegistersForImageClassification", "Bit", {}, _CROPPED),
    "clip": ("CLIPModel", "CLIP", {}, _CROPPED),
    "siglip": ("SiglipModel", "Siglip", {}, _SQUARE),
}
VISION_LANGUAGE = ("idefics3", "llava", "gemma3", "qwen2_vl", "qwen2_5_vl")
_TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n{% for part in m.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def photo(seed=0, size=(60, 44)):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR)


def planted(size, box):
    """Black, with a white square."""
    image = Image.new("RGB", size)
    image.paste("white", box)
    return image


def _saved(folder, kind, config, *others):
    import torch

    torch.manual_seed(0)
    model = kind(config)
    with torch.no_grad():
        unsettle(model, None)
        for weight in model.parameters():
            weight.add_(0.15 * torch.randn_like(weight) * (weight.ndim > 1))
    for each in (model, *others):
        each.save_pretrained(folder)
    return str(folder)


def save_image_model(folder, name):
    import transformers

    kind, processor, more, processing = IMAGE_MODELS[name]
    kind = getattr(transformers, kind)
    parts = [getattr(transformers, f"{processor}ImageProcessorPil")(**processing)]
    if name in ("clip", "siglip"):
        parts.append(tokenizer := make_tokenizer("bytes"))
        text = SIZES | {"vocab_size": len(tokenizer), "max_position_embeddings": 16}
        text |= {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": tokenizer.bos_token_id}
        config = kind.config_class(text_config=text, vision_config=VISION)
    else:
        labels = dict(enumerate(["cat, tabby", "dog", "bird"]))
        config = kind.config_class(**VISION, **more, id2label=labels)
    return _saved(folder, kind, config, *parts)


def save_vision_language(folder, family):
    import transformers as t

    tokenizer = make_tokenizer("bare bytes")
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    marks = ["<turn>", "<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    tokenizer.add_tokens([*marks, "<boi>", "<eoi>", "<video>", *tiles], special_tokens=True)
    cell, start, end, video = tokenizer.convert_tokens_to_ids(
        ["<image>", "<boi>", "<eoi>", "<video>"]
    )
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    text = SIZES | ids | {"vocab_size": len(tokenizer), "num_key_value_heads": 1}
    options, image = {"image_token_id": cell, "vision_config": VISION}, "<image>"
    if family == "idefics3":
        options |= {"scale_factor": 2, "pad_token_id": 0}
        images = t.Idefics3ImageProcessorPil(
            size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
        )
        parts = [t.Idefics3Processor(images, tokenizer, 4)]
    elif family == "llava":
        images = t.LlavaImageProcessorPil(size={"shortest_edge": 32}, crop_size=32, do_pad=True)
        parts = [t.LlavaProcessor(images, tokenizer, 8, "default", num_additional_image_tokens=1)]
    elif family == "gemma3":
        text |= {
            "head_dim": 8,
            "sliding_window": 12,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        }
        options |= {"mm_tokens_per_image": 4, "boi_token_id": start, "eoi_token_id": end}
        tokenizer.save_pretrained(folder)
        named = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image>"}
        tokenizer = t.AutoTokenizer.from_pretrained(folder, extra_special_tokens=named)
        images, image = t.Gemma3ImageProcessorPil(size=_SQUARE["size"]), "<boi>"
        parts = [t.Gemma3Processor(images, tokenizer, image_seq_length=4)]
    else:
        text["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 1, 1]}
        widths = (
            {"embed_dim": 16}
            if family == "qwen2_vl"
            else {
                "out_hidden_size": 16,
                "intermediate_size": 32,
                "window_size": 16,
                "fullatt_block_indexes": [1],
            }
        )
        options["vision_config"] = widths | {
            "depth": 2,
            "hidden_size": 16,
            "num_heads": 2,
            "patch_size": 4,
        }
        options |= {
            "vision_start_token_id": start,
            "vision_end_token_id": end,
            "video_token_id": video,
        }
        images = t.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=1024)
        parts, image = [images, tokenizer], "<boi><image><eoi>"
    parts[-1].chat_template = _TEMPLATE.replace("IMAGE", image)
    config = t.AutoConfig.for_model(family, text_config=text, **options)
    return _saved(folder, t.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)], config, *parts)
