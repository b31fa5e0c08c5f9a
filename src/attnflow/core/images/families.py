"""The kinds of model that read images, by their `model_type`. The order of their tokens is known.

An image model's network has a node for each patch. A vision-language model's has one for each
token of the prompt, and one for each whole image.
"""

PATCHES, PROMPTS = "patches", "prompts"
GIVEN = "given"  # A placeholder for either, until the model is known.

# With the names of the tokens that come before the patches. Any more are registers.
IMAGE_MODELS = {
    **dict.fromkeys(["vit", "beit", "dinov2", "dinov2_with_registers"], ("[CLS]",)),
    **dict.fromkeys(["clip", "clip_vision_model"], ("[CLS]",)),
    "deit": ("[CLS]", "[DIST]"),
    **dict.fromkeys(["siglip", "siglip_vision_model"], ()),
}
MATCHING_MODELS = ("clip", "siglip")  # They compare an image with a text.
VISION_LANGUAGE_MODELS = ("idefics3", "smolvlm", "llava", "gemma3", "qwen2_vl", "qwen2_5_vl")
SUPPORTED = (
    "attnflow reads images with ViT, DeiT, BEiT, DINOv2, CLIP and SigLIP, and with SmolVLM, "
    "Idefics3, LLaVA, Gemma 3, Qwen2-VL and Qwen2.5-VL"
)


def how_it_sees(model_type: str) -> str | None:
    if model_type in IMAGE_MODELS:
        return PATCHES
    return PROMPTS if model_type in VISION_LANGUAGE_MODELS else None
