"""Getting the kernels compiled, or loaded from their cache, before they are needed."""

import logging
from functools import cache

import numpy as np
from numba.core import event

from attnflow.flow.solve import max_flow

log = logging.getLogger(__name__)


class _Notice(event.Listener):  # type: ignore[misc]
    given = False

    def on_start(self, compilation: object) -> None:
        if not self.given:
            self.given = True
            log.info("Compiling the solver. This takes half a minute, and is cached for next time.")

    def on_end(self, compilation: object) -> None:
        pass


@cache
def warm_up() -> None:
    with event.install_listener("numba:compile", _Notice()):
        max_flow(np.ones((1, 1, 1)))
