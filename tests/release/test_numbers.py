"""Every number of an analysis is the one that a release gave."""

import numpy as np
import pytest

from support.released_numbers import CHOICES, FILE, name_of, numbers_of
from support.releases import with_upgrade_steps


@pytest.mark.parametrize("choice", CHOICES, ids=lambda choice: name_of(*choice))
def test_every_choice_gives_the_released_numbers(choice):
    prefix = f"{name_of(*choice)}: "
    with np.load(FILE) as written:
        released = {key.removeprefix(prefix): written[key] for key in written if prefix in key}
    text, model, options = choice
    found = numbers_of(text, model, with_upgrade_steps(model, options))
    assert found.keys() == released.keys()
    for name, numbers in released.items():
        rounding = 1e-4 * np.nanmax(abs(numbers)) + 1e-7
        np.testing.assert_allclose(found[name], numbers, 0, rounding, err_msg=name, strict=True)
