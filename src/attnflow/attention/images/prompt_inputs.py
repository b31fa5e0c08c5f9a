"""A vision-language model's inputs: each image's token unrolled into its cells, and their features.

The image encoder runs once for an image, with no gradient. Its output takes the place of the cells'
embeddings, so relevance starts at the language model's input.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from attnflow.attention.checkpoints.hub import loading
from attnflow.attention.checkpoints.model_info import ModelInfo
from attnflow.attention.explaining.scorer import InputRow
from attnflow.attention.forward.inputs import TextInputs
from attnflow.attention.images.processor import Options, Processor
from attnflow.core.images.picture import SHOWN, Picture
from attnflow.core.text.records import Encoding

_OF_PIXELS = ("pixel_values", "pixel_attention_mask", "image_grid_thw")


class _Features(NamedTuple):
    cells: Tensor  # (cell, width)
    grid: Tensor | None  # Qwen-VL numbers the cells by row and column.


class PromptInputs(TextInputs):
    """`of` and `embedding` take unrolled tokens, of which only the cells are flagged `image`."""

    def __init__(self, stack: Any, info: ModelInfo, processor: Processor) -> None:
        super().__init__(stack, info)
        self._stack, self._processor = stack, processor
        self._encode = lru_cache(16)(self._run_encoder)

    def unroll(self, row: InputRow) -> InputRow:
        if not len(places := np.flatnonzero(row.encoding["image"])):
            return row
        (pictures, options), repeats = SHOWN.get(), np.ones(len(row.encoding), int)
        shown = (pictures[key] for key in row.encoding["id"][places].tolist())
        sizes = ((each.width, each.height) for each in shown)
        inner = [np.array(self._processor.unrolled(size, options).ids) for size in sizes]
        repeats[places] = [*map(len, inner)]
        long, ids = np.repeat(row.encoding, repeats), np.concatenate(inner)
        positions, is_mark = np.flatnonzero(long["image"]), ids != self._processor.vision.cell_id
        long["id"][positions[is_mark]], long["image"][positions[is_mark]] = ids[is_mark], False
        continued = np.diff(np.arange(len(repeats)).repeat(repeats), prepend=-1) == 0
        predicting = row.predicting.repeat(repeats) & ~np.roll(continued, -1)
        return InputRow(long, predicting, row.added.repeat(repeats), continued=continued)

    def of(self, encodings: Sequence[Encoding]) -> dict[str, Tensor]:
        as_read = [each.copy() for each in encodings]
        for tokens in as_read:
            tokens["id"][tokens["image"]] = self._processor.vision.cell_id
        inputs = super().of(as_read)
        if not (features := [*self._features(encodings)]):
            return inputs
        is_cell = self._cells(encodings).long().to(self._device)
        if grids := [each.grid for each in features if each.grid is not None]:
            return inputs | {"image_grid_thw": torch.cat(grids), "mm_token_type_ids": is_cell}
        # In Gemma 3, the cells of an image all see each other.
        return inputs | (
            {"token_type_ids": is_cell} if self._processor.vision.family == "gemma3" else {}
        )

    def of_prompts(self, prompts: Sequence[Encoding]) -> dict[str, Tensor]:
        assert len(prompts) == 1
        return self.of(prompts)

    @contextmanager
    def embedding(self, encodings: Sequence[Encoding]) -> Iterator[None]:
        """Within the block, a pass over these tokens has the images' features at their cells."""
        features, cells = [each.cells for each in self._features(encodings)], self._cells(encodings)

        def insert(table: Any, inputs: Any, output: Tensor) -> Tensor:
            if (
                not features or output.shape[:-1] != cells.shape
            ):  # As for a token that is generated.
                return output
            return output.masked_scatter(
                cells[..., None].to(output.device), torch.cat(features).to(output)
            )

        with self._stack.get_input_embeddings().register_forward_hook(insert):
            yield

    def _cells(self, encodings: Sequence[Encoding]) -> Tensor:
        width = max(map(len, encodings))
        return torch.from_numpy(
            np.stack([np.pad(x["image"], (0, width - len(x))) for x in encodings])
        )

    def _features(self, encodings: Sequence[Encoding]) -> Iterator[_Features]:
        pictures, options = SHOWN.get()
        keys = np.concatenate([each["id"][each["image"]] for each in encodings]).tolist()
        while keys:
            yield (found := self._encode(pictures[keys[0]], options))
            keys = keys[len(found.cells) :]

    @torch.inference_mode(False)
    @torch.no_grad()
    def _run_encoder(self, picture: Picture, options: Options) -> _Features:
        """With fused attention, which holds no matrix of all patches by all patches."""
        found, weight = (
            self._processor.pixels(picture.pixels(), options),
            next(self._stack.parameters()),
        )
        inputs = {name: found[name].to(self._device) for name in _OF_PIXELS if name in found}
        inputs["pixel_values"] = inputs["pixel_values"].to(weight.dtype)
        before = self._stack.config._attn_implementation
        try:
            with loading(self._stack.name_or_path):
                self._stack.set_attn_implementation("sdpa")
            parts = self._stack.get_image_features(**inputs, return_dict=True).pooler_output
        finally:
            self._stack.set_attn_implementation(before)
        cells = torch.cat([each.reshape(-1, each.shape[-1]) for each in parts])
        return _Features(cells, inputs.get("image_grid_thw"))
