"""A model and its tokenizer for one call. The quick checks come before torch is imported."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from os import PathLike
from typing import TYPE_CHECKING, Any

from attnflow.attention.hub import Pin, pin_for
from attnflow.core.settings import Settings
from attnflow.errors import ModelError

if TYPE_CHECKING:
    from attnflow.attention.loading import Checkpoint
    from attnflow.attention.model import Model
    from attnflow.attention.tokenizer import Tokenizer


@contextmanager
def prepared(
    model: Any, tokenizer: Any, device: str, options: dict[str, Any]
) -> Iterator[tuple["Tokenizer", "Model"]]:
    """A tokenizer with checked settings and a model ready to run, from `analyze`'s arguments."""
    if isinstance(model, tuple) and len(model) == 2:
        model, tokenizer = model
    if isinstance(model, str | PathLike):
        if tokenizer is not None:
            raise ModelError(
                "A model given by name brings its own tokenizer; leave out `tokenizer`."
            )
        settings = Settings.from_options(model=model, **options)
        pinned = pin_for(settings)
        from attnflow.attention.tokenizer import Tokenizer

        reader = Tokenizer.load(pinned, settings)
        yield reader, cached_checkpoint(pinned, device, settings.dtype).for_weights(settings)
        return
    from attnflow.attention.loading import borrow_model
    from attnflow.attention.tokenizer import Tokenizer

    settings = Settings.from_options(
        model=getattr(model, "name_or_path", "") or type(model).__name__, **options
    )
    with borrow_model(model, tokenizer, settings) as network:
        yield Tokenizer(tokenizer, network.info, settings), network


@lru_cache(maxsize=1)
def cached_checkpoint(pinned: Pin, device: str, dtype: str) -> "Checkpoint":
    from attnflow.attention.loading import Checkpoint

    return Checkpoint(pinned, device, dtype)
