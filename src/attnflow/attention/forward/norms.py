"""The length of each token's hidden state, three quarters of the way through an image model.

By then a few patches have grown far longer than the rest: the sinks (Darcet et al. 2024).
"""

from contextlib import AbstractContextManager, nullcontext

from torch import Tensor, nn

from attnflow.attention.forward.collector import Collector
from attnflow.core.network.layout import Layout


def layers_of(stack: nn.Module) -> nn.ModuleList:
    return next(each for each in stack.modules() if isinstance(each, nn.ModuleList))


def noting_norms(
    stack: nn.Module, layout: Layout, collector: Collector
) -> AbstractContextManager[object]:
    """Within the block, `collector` gets the norms, if the layout has room for them."""

    def note(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        collector.add_norms(inputs[0].detach().float().norm(dim=-1))

    if not layout.with_norms:
        return nullcontext()
    following = min(layout.n_layers * 3 // 4 + 1, layout.n_layers - 1)
    return layers_of(stack)[following].register_forward_pre_hook(note)
