"""Running an image model, whose tokens are the patches of one image."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnflow.attention.explaining.model import GradientModel
from attnflow.attention.images.geometry import ruler
from attnflow.attention.images.processor import Options, Processor
from attnflow.core.images.picture import SHOWN, Picture
from attnflow.core.text.records import TOKEN, Encoding

_MADE_UP = (224, 224)


class PatchInputs:
    pads = False

    def __init__(self, stack: Any, processor: Processor) -> None:
        self._processor, self._weight = processor, next(stack.parameters())
        # Without this, some models refuse any other size than the one that they were trained on.
        resizes = "interpolate_pos_encoding" in inspect.signature(stack.forward).parameters
        self._more = {"interpolate_pos_encoding": True} if resizes else {}
        self._pixels = lru_cache(16)(self._process)  # An experiment shows an image many times.

    def of(self, encodings: Sequence[Encoding]) -> dict[str, Any]:
        pictures, options = SHOWN.get()
        keys = (int(encoding["id"][0]) for encoding in encodings)
        found = [
            self._pixels(pictures[key], options) if key else self._pixels(None, ()) for key in keys
        ]
        return {"pixel_values": torch.cat(found).to(self._weight), **self._more}

    def made_up(self, length: int = 7) -> Encoding:
        cells, _ = self._processor.patches(_MADE_UP, ())
        tokens = np.zeros(len(self._processor.vision.leading) + len(cells), TOKEN)
        tokens["image"][-len(cells) :] = True
        return tokens

    @torch.inference_mode(False)
    def _process(self, picture: Picture | None, options: Options) -> Tensor:
        image = picture.pixels() if picture else ruler(*_MADE_UP)
        found: Tensor = self._processor.pixels(image, options)["pixel_values"]
        return found


class PatchEmbeddings:
    """Each patch's projection and position, and the model's own tokens."""

    def __init__(self, stack: Any) -> None:
        self._module = stack.embeddings
        self._embed_grey: Callable[[], Tensor] = Tensor

    @property
    def baseline(self) -> Tensor:
        """Those of the image that is being read, if it were all of the processor's mean colour."""
        return self._embed_grey()

    @contextmanager
    def editing(self, edit: Callable[[Tensor], Tensor]) -> Iterator[list[Tensor]]:
        embedded: list[Tensor] = []

        def replace(module: Any, given: Any, named: Any, output: Tensor) -> Tensor:
            self._embed_grey = lambda: module.forward(torch.zeros_like(given[0][:1]), **named)[0]
            embedded.append(output.detach().requires_grad_(torch.is_grad_enabled()))
            return edit(embedded[-1])

        with self._module.register_forward_hook(replace, with_kwargs=True):
            yield embedded


class PatchModel(GradientModel):
    @cached_property
    def embedded(self) -> PatchEmbeddings:
        return PatchEmbeddings(self.stack)
