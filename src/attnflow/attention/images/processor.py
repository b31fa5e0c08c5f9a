"""A model's own image processor, with any tokenizer that belongs to it."""

from collections.abc import Sequence
from functools import lru_cache
from math import isqrt
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import transformers

from attnflow.attention.checkpoints.hub import Pin, loading
from attnflow.attention.checkpoints.model_info import Vision, read_tokenizer
from attnflow.attention.images.geometry import cells_of, extents, ruler
from attnflow.core.images.cells import Cells
from attnflow.core.images.families import IMAGE_MODELS, MATCHING_MODELS
from attnflow.core.options.template_options import template_variables
from attnflow.errors import ModelError, SentenceError, SettingsError, first_line

if TYPE_CHECKING:
    from PIL import Image

_UNSCALED = {"do_rescale": False, "do_normalize": False}
_NOT_OPTIONS = {"return_tensors", "device", "data_format", "input_data_format"}
# Their processors cannot be loaded without torchvision, and only repeat the cell's token.
_QWEN = ("qwen2_vl", "qwen2_5_vl")
_MOST_ASPECT = 30  # In a thinner image, the ruler's 256 shades cannot tell where a crop lies.

Options = tuple[str, ...]


class Unrolled(NamedTuple):
    """What a vision-language model reads in the place of an image."""

    before: str
    ids: Sequence[int]  # From the first cell to the last, with any marks between the tiles.
    after: str
    cells: Cells


class Processor:
    def __init__(self, vision: Vision, images: Any, tokenizer: Any, whole: Any = None) -> None:
        self.vision, self.tokenizer, self._images, self._whole = vision, tokenizer, images, whole
        self.patches = lru_cache(256)(self._patches)
        self.unrolled = lru_cache(256)(self._unrolled)

    @classmethod
    @lru_cache(maxsize=2)
    def load(cls, pin: Pin, vision: Vision) -> Self:
        files = pin.base or pin
        with loading(files.model):
            if vision.family not in (*IMAGE_MODELS, *_QWEN):
                whole = transformers.AutoProcessor.from_pretrained(files.model, **files.arguments())  # type: ignore[no-untyped-call]
                return cls.of(whole, vision)
            images = transformers.AutoImageProcessor.from_pretrained(
                files.model, **files.arguments()
            )
            has_text = vision.family in (*MATCHING_MODELS, *_QWEN)
            return cls(vision, images, read_tokenizer(pin, chat=True) if has_text else None)

    @classmethod
    def of(cls, given: Any, vision: Vision) -> Self:
        """From a processor that the caller has loaded."""
        if isinstance(given, cls):
            return given
        images, tokenizer = (
            getattr(given, "image_processor", given),
            getattr(given, "tokenizer", None),
        )
        needs_text = vision.family in MATCHING_MODELS or vision.cell_id
        if not isinstance(images, transformers.BaseImageProcessor) or (
            needs_text and not tokenizer
        ):
            raise ModelError("With images, pass the model's processor as `tokenizer`.")
        if tokenizer and (template := getattr(given, "chat_template", None)):
            tokenizer.chat_template = template
        return cls(vision, images, tokenizer, None if vision.family in _QWEN else given)

    @property
    def placeholder(self) -> str:
        """What a chat template writes for an image."""
        return str(self._whole.image_token) if self._whole else self.cell_token

    @property
    def cell_token(self) -> str:
        return str(self.tokenizer.convert_ids_to_tokens(self.vision.cell_id))

    def check(self, options: Options) -> None:
        """Refuse options that the processor would ignore, or that it fails on."""
        known = {*self._images.valid_kwargs.__annotations__} - _NOT_OPTIONS
        if unknown := template_variables(options).keys() - known:
            raise SettingsError(
                f"The image processor has no option {min(unknown)!r}; it has "
                f"{', '.join(sorted(known))}."
            )
        try:
            (self.unrolled if self.vision.cell_id else self.patches)((320, 240), options)
        except SentenceError as error:
            raise SettingsError(
                f"No image can be read: {error}. Check --processor-option."
            ) from None

    def pixels(self, image: "Image.Image", options: Options, **more: bool) -> dict[str, Any]:
        """The model's keywords for one image. In a prompt, its `input_ids` are among them."""
        if max(image.size) > _MOST_ASPECT * min(image.size):
            raise SentenceError(f"its image is over {_MOST_ASPECT} times as long as wide; crop it")
        chosen = template_variables(options) | more | {"return_tensors": "pt"}
        chosen["input_data_format"] = "channels_last"  # Or 3 rows might be taken for the colours.
        try:
            if not (self._whole and self.vision.cell_id):
                return dict(self._images(images=[np.asarray(image)], **chosen))
            prompt = {"text": [self.placeholder], "add_special_tokens": False}
            return dict(self._whole(images=[[np.asarray(image)]], **prompt, **chosen))
        except Exception as error:
            raise SentenceError(f"the image processor fails: {first_line(error)}") from None

    def _patches(self, size: tuple[int, int], options: Options) -> tuple[Cells, int]:
        """An image model's cells, and how many are in a row."""
        seen = self.pixels(ruler(*size), options, **_UNSCALED)["pixel_values"].numpy()
        rows, columns = (side // self.vision.patch for side in seen.shape[-2:])
        if not rows * columns:
            raise SentenceError("its image is smaller than one patch")
        whole = seen[..., : rows * self.vision.patch, : columns * self.vision.patch]
        return cells_of(extents(whole), rows, columns, size), columns

    def _unrolled(self, size: tuple[int, int], options: Options) -> Unrolled:
        found, cell = self.pixels(ruler(*size), options, **_UNSCALED), self.vision.cell_id
        if not self._whole:  # Qwen-VL only scales an image, and merges squares of patches.
            _, rows, columns = (found["image_grid_thw"][0] // self._images.merge_size).tolist()
            cells = cells_of(np.array([[0.0, 0, 1, 1]]), rows, columns, size)
            return Unrolled("", [cell] * len(cells), "", cells)
        ids, seen = found["input_ids"][0].tolist(), found["pixel_values"]
        tiles = seen.reshape(-1, *seen.shape[-3:]).numpy()
        side = isqrt(ids.count(cell) // len(tiles))
        if not side or len(tiles) * side**2 != ids.count(cell):
            raise SentenceError("the model's tokens for an image do not make a square grid")
        first, stop = ids.index(cell), len(ids) - ids[::-1].index(cell)
        before, after = (
            self.tokenizer.decode(part, clean_up_tokenization_spaces=False)
            for part in (ids[:first], ids[stop:])
        )
        return Unrolled(before, ids[first:stop], after, cells_of(extents(tiles), side, side, size))
