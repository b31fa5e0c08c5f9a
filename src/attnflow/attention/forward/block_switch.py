"""Switching a model to blockwise attention, if a trial shows that this gives the same weights."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from attnflow.attention.devices import may_fail
from attnflow.attention.forward.blockwise import Blockwise, OnBlock
from attnflow.core.arrays import Floats
from attnflow.core.text.records import Encoding

log = logging.getLogger(__name__)


class BlockSwitch:
    def __init__(self, stack: nn.Module, name: str, dtype: torch.dtype) -> None:
        self._stack, self._name = stack, name
        self._allowed_error = max(1e-3, 16 * torch.finfo(dtype).eps)
        self._agrees: dict[bool, bool] = {}  # By whether the weights are relevance.
        self.in_use: Blockwise | None = None

    @contextmanager
    def switched_on(self, on_weights: OnBlock | None) -> Iterator[Blockwise]:
        self.in_use = Blockwise(on_weights)
        try:
            with self.in_use.installed(self._stack):
                yield self.in_use
        finally:
            self.in_use = None

    def agrees(self, conserved: bool, weigh_a_trial: Callable[[bool], Floats]) -> bool:
        """`weigh_a_trial` runs the model in the usual way, and so asks this question too."""
        if conserved not in self._agrees:
            self._agrees[conserved] = self._try_both_ways(conserved, weigh_a_trial)
            if not self._agrees[conserved]:
                log.warning(
                    "%s computes attention in a way of its own, so it holds whole T x T matrices "
                    "even with --nodes spans. A long text may run out of memory.",
                    self._name,
                )
        return self._agrees[conserved]

    def _try_both_ways(self, conserved: bool, weigh_a_trial: Callable[[bool], Floats]) -> bool:
        def weigh(*, in_blocks: bool) -> Floats:
            self._agrees[conserved] = in_blocks
            try:
                return weigh_a_trial(conserved)
            finally:
                del self._agrees[conserved]

        expected = weigh(in_blocks=False)
        with may_fail():
            error = abs(weigh(in_blocks=True) - expected).max()
            return bool(error <= self._allowed_error * abs(expected).max())
        return False


def in_trial_spans(tokens: Encoding) -> Encoding:
    tokens["span"], tokens["n_spans"], tokens["kept"] = np.arange(len(tokens)) // 4, 6, True
    return tokens
