"""A model and its tokenizer for one call. The quick checks come before torch is imported."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

from attnflow.attention.checkpoints.hub import Pin, model_type_of, pin_for
from attnflow.core.options.settings import Settings
from attnflow.core.text.objective import Objective
from attnflow.core.text.records import Encoding
from attnflow.errors import ModelError

if TYPE_CHECKING:
    from attnflow.attention.explaining.experiments import Experiments
    from attnflow.attention.explaining.model import GradientModel
    from attnflow.attention.forward.model import Model
    from attnflow.attention.loading import Checkpoint
    from attnflow.attention.tokenizing.reader import Reader


class ModelSource(NamedTuple):
    """How to get a sentence's model again: load it by its pin, or borrow the caller's."""

    device: str = "auto"
    loaded: tuple[Any, Any] | None = None  # a model and its tokenizer

    @classmethod
    def of(cls, model: Any, tokenizer: Any, device: str) -> Self:
        model, tokenizer = _unpack_pair(model, tokenizer)
        return cls(device, None if isinstance(model, str | PathLike) else (model, tokenizer))

    def open(
        self, settings: Settings, *, task_head: bool = False
    ) -> AbstractContextManager["Model"]:
        """An experiment needs the `task_head`, even if the settings alone would not."""
        from attnflow.attention.loading import borrow_model

        if self.loaded:
            return borrow_model(*self.loaded, settings, task_head=task_head)
        return nullcontext(_cached_model(settings, self.device, task_head))

    def tokenizer(self, settings: Settings) -> "Reader":
        """For settings that a tokenizer has already completed."""
        from attnflow.attention.checkpoints.generation_config import generation_of
        from attnflow.attention.modalities import load_reader, modality_of

        if not self.loaded:
            return load_reader(Pin.of(settings), settings)
        with self.open(settings) as model:
            return modality_of(model.info, settings).reader(
                self.loaded[1], settings, generation_of(self.loaded[0])
            )

    @contextmanager
    def experiments(
        self, encoding: Encoding, objective: Objective, settings: Settings
    ) -> Iterator["Experiments"]:
        from attnflow.attention.checkpoints.task import tested_prediction
        from attnflow.attention.explaining.experiments import Experiments

        with self.open(settings, task_head=True) as opened:
            model = cast("GradientModel", opened)
            yield Experiments(model, encoding, objective, tested_prediction(settings, model.task))


@contextmanager
def open_model(
    model: Any, tokenizer: Any, device: str, options: dict[str, Any]
) -> Iterator[tuple["Reader", "Model"]]:
    """A tokenizer with checked settings and a model ready to run, from `analyze`'s arguments."""
    model, tokenizer = _unpack_pair(model, tokenizer)
    if isinstance(model, str | PathLike):
        if tokenizer is not None:
            raise ModelError(
                "A model given by name brings its own tokenizer; leave out `tokenizer`."
            )
        settings = Settings.from_options(model=model, **options)
        pinned = pin_for(settings)
        from attnflow.attention.modalities import load_reader

        reader = load_reader(pinned, settings)
        yield reader, _cached_model(reader.settings, device)
        return
    from attnflow.attention.checkpoints.generation_config import generation_of
    from attnflow.attention.loading import borrow_model
    from attnflow.attention.modalities import modality_of

    settings = Settings.from_options(
        model=getattr(model, "name_or_path", "") or type(model).__name__, **options
    )
    with borrow_model(model, tokenizer, settings) as network:
        yield (
            modality_of(network.info, settings).reader(tokenizer, settings, generation_of(model)),
            network,
        )


def family_of(model: Any, options: dict[str, Any]) -> str:
    """The `model_type` of a model as `analyze` takes it."""
    model, _ = _unpack_pair(model, None)
    if isinstance(model, str | PathLike):
        return model_type_of(pin_for(Settings.from_options(model=model, **options)))
    return getattr(getattr(model, "config", None), "model_type", "")


def _unpack_pair(model: Any, tokenizer: Any) -> tuple[Any, Any]:
    return model if isinstance(model, tuple) and len(model) == 2 else (model, tokenizer)


class CheckpointKey(NamedTuple):
    pin: Pin
    dtype: str
    whole: bool

    @classmethod
    def by(cls, settings: Settings) -> Self:
        return cls(Pin.of(settings), settings.dtype, settings.encoder_layers is not None)

    def load(self, device: str) -> "Checkpoint":
        from attnflow.attention.loading import Checkpoint

        return Checkpoint(self.pin, device, self.dtype, self.whole)


cached_checkpoint = lru_cache(maxsize=1)(CheckpointKey.load)


def _cached_model(settings: Settings, device: str, task_head: bool = False) -> "Model":
    return cached_checkpoint(CheckpointKey.by(settings), device).for_weights(settings, task_head)
