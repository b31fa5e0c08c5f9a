import functools

import pytest

from support.images import IMAGE_MODELS, save_image_model, save_vision_language


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """A model's folder, by its name."""

    @functools.cache
    def folder(name):
        save = save_image_model if name in IMAGE_MODELS else save_vision_language
        return save(tmp_path_factory.mktemp(name), name)

    return folder
