"""Getting the kernels compiled, or loaded from their cache, before they are needed."""

import logging
from functools import cache

import numpy as np
from numba.core import event

from attnflow.flow.measures import measure_layers
from attnflow.flow.network import adjust
from attnflow.flow.scores.game import coalition_values
from attnflow.flow.solve import max_flow

log = logging.getLogger(__name__)


class _Notice(event.Listener):  # type: ignore[misc]
    def __init__(self, message: str) -> None:
        self._message, self._given = message, False

    def on_start(self, compilation: object) -> None:
        if not self._given:
            self._given = True
            log.info("%s, and is cached for next time.", self._message)

    def on_end(self, compilation: object) -> None:
        pass


@cache
def warm_up() -> None:
    notice = _Notice("Compiling the solver. This takes under a minute")
    with event.install_listener("numba:compile", notice):
        flags = np.ones((1, 1), np.bool_)
        network = adjust(np.ones((1, 1, 1, 1), np.float32), flags, 0, True)
        measure_layers(max_flow(network).edges, flags)


@cache
def warm_up_scores() -> None:
    """Separate from `warm_up`, so that only runs with scores wait for their kernel."""
    notice = _Notice("Compiling the scores. This takes some seconds")
    with event.install_listener("numba:compile", notice):
        coalition_values(np.ones((1, 1, 1, 1)), np.ones((1, 1), bool), np.ones((1, 1), bool))
