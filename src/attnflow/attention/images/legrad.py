"""LeGrad (Bousselham et al. 2025), a rival map for `evaluate`.

Each layer's output goes straight to the model's head. That score's gradient for the layer's own
attention is cut off at 0, and averaged over heads and queries, and then over layers.
"""

from contextlib import ExitStack
from typing import Any

import torch

from attnflow.attention.explaining.backward import gradients_of
from attnflow.attention.explaining.model import GradientModel
from attnflow.attention.explaining.pass_inputs import PassInputs
from attnflow.attention.explaining.scorer import PredictionScorer
from attnflow.attention.forward.norms import layers_of
from attnflow.core.arrays import Floats


def legrad(model: GradientModel, scorer: PredictionScorer) -> Floats:
    """(token,)"""
    rows, layers = PassInputs([scorer]), layers_of(model.stack)

    def score_from(output: Any) -> torch.Tensor:
        with ExitStack() as undo:
            for layer in layers:
                layer.forward = lambda *given, **named: output
                undo.callback(delattr, layer, "forward")
            return scorer.score(model.trace(rows).outputs[0])

    @torch.inference_mode(False)
    @torch.enable_grad()
    def work() -> Floats:
        outputs: list[Any] = []
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(
                    layer.register_forward_hook(lambda *call: outputs.append(call[2]))
                )
            attention = model.trace(rows, layers=True).attention
        slopes = (
            gradients_of(score_from(output), [own], again=True)[0]
            for output, own in zip(outputs, attention, strict=True)
        )
        return (
            torch.cat([each.relu().mean((1, 2)) for each in slopes]).mean(0).float().cpu().numpy()
        )

    return model.run_or_diagnose(work)
