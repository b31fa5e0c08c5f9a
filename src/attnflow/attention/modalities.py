"""The kinds of input. Each says how its records become tokens, and how a model runs on those.

Everything else sees only tokens. Another kind, such as sound, is one more class here.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from attnflow.attention.checkpoints.generation_config import Generation, read_generation
from attnflow.attention.checkpoints.hub import Pin
from attnflow.attention.checkpoints.model_info import (
    ModelInfo,
    attention_stack,
    read_info,
    read_tokenizer,
)
from attnflow.attention.checkpoints.task import MATCHING
from attnflow.attention.explaining.model import GradientModel
from attnflow.attention.explaining.two_sided import with_head
from attnflow.attention.forward.model import Model
from attnflow.attention.images.matching import MatchingModel
from attnflow.attention.images.patch_reader import PatchReader
from attnflow.attention.images.patches import PatchInputs, PatchModel
from attnflow.attention.images.processor import Processor
from attnflow.attention.images.prompt_reader import PromptReader
from attnflow.attention.images.vision_language import VisionLanguageModel
from attnflow.attention.tokenizing.reader import Reader
from attnflow.attention.tokenizing.tokenizer import Tokenizer
from attnflow.core.images.families import IMAGE_MODELS, SUPPORTED
from attnflow.core.options.settings import Settings
from attnflow.errors import ModelError


class Modality(ABC):
    """A `backend` is the model's own tokenizer or processor."""

    # Whether even plain attention runs in the model that `explaining` gives.
    always_has_head = False

    def __init__(self, info: ModelInfo) -> None:
        self.info = info

    @abstractmethod
    def read_backend(self, pin: Pin) -> Any: ...

    @abstractmethod
    def reader(self, backend: Any, settings: Settings, generation: Generation) -> Reader: ...

    @abstractmethod
    def explaining(self, network: Any, name: str, backend: Any) -> GradientModel:
        """The model with its task head."""

    def attending(self, network: Any, name: str, backend: Callable[[], Any]) -> Model:
        """The model for plain attention."""
        return Model(network, self.info, name)

    def load_reader(self, pin: Pin, settings: Settings) -> Reader:
        generation = read_generation(pin) if self.info.causal else {}
        return self.reader(self.read_backend(pin), pin.record_in(settings), generation)


class Text(Modality):
    def read_backend(self, pin: Pin) -> Any:
        return read_tokenizer(pin)

    def reader(self, backend: Any, settings: Settings, generation: Generation) -> Reader:
        return Tokenizer(backend, self.info, settings, generation)

    def explaining(self, network: Any, name: str, backend: Any) -> GradientModel:
        return with_head(network, self.info, name, backend)

    def load_reader(self, pin: Pin, settings: Settings) -> Reader:
        return Tokenizer.load(pin, settings)


class _WithImages(Modality):
    def read_backend(self, pin: Pin) -> Processor:
        assert self.info.vision
        return Processor.load(pin, self.info.vision)

    def _processor(self, backend: Any) -> Processor:
        assert self.info.vision
        return Processor.of(backend, self.info.vision)


class Patches(_WithImages):
    def reader(self, backend: Any, settings: Settings, generation: Generation) -> Reader:
        return PatchReader(self._processor(backend), self.info, settings)

    def attending(self, network: Any, name: str, backend: Callable[[], Any]) -> Model:
        inputs = PatchInputs(attention_stack(network), self._processor(backend()))
        return Model(network, self.info, name, inputs)

    def explaining(self, network: Any, name: str, backend: Any) -> GradientModel:
        processor, task = self._processor(backend), self.info.task
        kind = MatchingModel if task and task.kind == MATCHING else PatchModel
        inputs = PatchInputs(attention_stack(network), processor)
        return kind(network, self.info, name, processor.tokenizer, inputs)


class PromptsWithImages(_WithImages):
    always_has_head = True

    def reader(self, backend: Any, settings: Settings, generation: Generation) -> Reader:
        return PromptReader(self._processor(backend), self.info, settings, generation)

    def explaining(self, network: Any, name: str, backend: Any) -> GradientModel:
        model = VisionLanguageModel(network, self.info, name, self._processor(backend))
        model.always_has_head = self.always_has_head
        return model


def own_modality(info: ModelInfo) -> Modality:
    """What the model's attention layers were built to read."""
    return (Patches if info.vision and info.vision.family in IMAGE_MODELS else Text)(info)


def modality_of(info: ModelInfo, settings: Settings) -> Modality:
    """Refuses a model that cannot read the input."""
    own = own_modality(info)
    if isinstance(own, Patches):
        if not settings.images:
            raise ModelError(
                f"{settings.model} reads images, and there are none. Give --image to `show`; or a "
                "folder of images, or --image-field, for a corpus."
            )
        return own
    if settings.images and not info.vision:
        raise ModelError(
            f"{settings.model} cannot read images; choose another --model. {SUPPORTED}."
        )
    return PromptsWithImages(info) if settings.images else own


def load_reader(pin: Pin, settings: Settings) -> Reader:
    return modality_of(read_info(pin), settings).load_reader(pin, settings)
