"""One forward pass in which every receiver reads a residual stream of its own.

The residual stream is a sum of the senders' outputs. So a receiver's input is the stream of a
reference pass, plus `mask * (output - output in the reference)` for each earlier sender. An edge
with a mask of 0 carries the reference's output, and one with 1 carries that of this very pass.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from attnflow.attention.circuits.layers import Layer
from attnflow.core.arrays import Floats

# By module, each as (row, position, width): the input of each normalisation, the input of each
# layer's output projection, and the output of each MLP. Heads are kept before that projection,
# where together they are no larger than one MLP.
Reference = dict[nn.Module, Tensor]


@contextmanager
def recording(layers: Sequence[Layer], last_norm: nn.Module) -> Iterator[Reference]:
    found: Reference = {}

    def keep_input(module: nn.Module, inputs: Any) -> None:
        found[module] = inputs[0].detach().clone()

    def keep_output(module: nn.Module, inputs: Any, output: Any) -> None:
        found[module] = _states(output).detach().clone()

    with ExitStack() as hooks:
        hooks.enter_context(last_norm.register_forward_pre_hook(keep_input))
        for layer in layers:
            for module in (layer.attention_norm, layer.output, layer.mlp_norm):
                hooks.enter_context(module.register_forward_pre_hook(keep_input))
            hooks.enter_context(layer.mlp.register_forward_hook(keep_output))
        yield found


class PatchedStream:
    """Patches the one forward pass within its block. `mask` is (receiver, sender).

    A backward pass within the block fills `slopes` (row, receiver, sender) with the gradient by the
    mask: the sender's change, times the gradient at the receiver's input. Autograd could do that,
    but would keep a copy of the senders' changes for each layer.
    """

    def __init__(
        self, layers: Sequence[Layer], last_norm: nn.Module, reference: Reference, mask: Floats
    ) -> None:
        self._layers, self._last_norm, self._reference = layers, last_norm, reference
        self._mask = torch.from_numpy(mask)
        self.slopes = torch.zeros(len(reference[last_norm]), *mask.shape)
        self.changes = torch.empty(0)  # (row, sender so far, position x width)
        self._n_receivers = self._n_before_layer = 0
        self._projected: dict[nn.Module, Tensor] = {}
        self._hooks = ExitStack()

    def __enter__(self) -> Self:
        hook = self._hooks.enter_context
        hook(self._layers[0].attention_norm.register_forward_pre_hook(self._send_input))
        for layer in self._layers:
            hook(layer.ungrouped())
            hook(layer.attention_norm.register_forward_pre_hook(partial(self._to_heads, layer)))
            for linear in layer.linears:
                hook(linear.register_forward_pre_hook(_one_position))
                hook(linear.register_forward_hook(self._give_projected))
            hook(layer.output.register_forward_pre_hook(partial(self._send_heads, layer)))
            hook(layer.mlp_norm.register_forward_pre_hook(partial(self._to_mlp, layer)))
            hook(layer.mlp.register_forward_hook(self._send_mlp))
        hook(self._last_norm.register_forward_pre_hook(self._to_logits))
        return self

    def __exit__(self, *error: object) -> None:
        self._hooks.close()
        # The graph's hooks refer to this object, so these would keep the graph alive for good.
        self.changes, self._projected = torch.empty(0), {}

    def _send_input(self, norm: nn.Module, inputs: Any) -> None:
        self.changes = (inputs[0].float() - self._reference[norm]).flatten(1)[:, None]

    def _send_heads(self, layer: Layer, output: nn.Module, inputs: Any) -> None:
        self._send(layer.written_by_heads(inputs[0] - self._reference[output]))

    def _send_mlp(self, mlp: nn.Module, inputs: Any, output: Any) -> None:
        self._send((_states(output).float() - self._reference[mlp])[:, None])

    def _send(self, changes: Tensor) -> None:
        earlier = self.changes.to(changes.device)
        self.changes = torch.cat([earlier, changes.flatten(2).float()], 1)

    def _to_heads(self, layer: Layer, norm: nn.Module, inputs: Any) -> None:
        self._n_before_layer = self.changes.shape[1]
        residuals = self._receive(norm, 3 * layer.n_heads, self._n_before_layer)
        self._projected = dict(zip(layer.linears, layer.project(residuals), strict=True))

    def _give_projected(self, linear: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return self._projected.pop(linear)

    def _to_mlp(self, layer: Layer, norm: nn.Module, inputs: Any) -> Tensor:
        n_senders = self._n_before_layer if layer.is_parallel else self.changes.shape[1]
        return self._receive(norm, 1, n_senders)[:, 0]

    def _to_logits(self, norm: nn.Module, inputs: Any) -> Tensor:
        return self._receive(norm, 1, self.changes.shape[1])[:, 0]

    def _receive(self, norm: nn.Module, n_receivers: int, n_senders: int) -> Tensor:
        """The inputs of the next receivers, as (row, receiver, position, width)."""
        these = slice(self._n_receivers, self._n_receivers + n_receivers)
        self._n_receivers, reference = these.stop, self._reference[norm]
        mask = self._mask[these, :n_senders].to(reference.device).expand(len(reference), -1, -1)
        changes = self.changes.to(reference.device)
        if n_senders < changes.shape[1]:
            changes = changes[:, :n_senders]
        inputs = torch.baddbmm(reference.float().flatten(1)[:, None], mask, changes)

        def take_slopes(gradient: Tensor) -> None:
            sent = self.changes.detach()[:, :n_senders].to(gradient.device)
            self.slopes[:, these, :n_senders] = (gradient @ sent.mT).cpu()

        if inputs.requires_grad:
            inputs.register_hook(take_slopes)  # type: ignore[no-untyped-call]
        return inputs.view(len(inputs), n_receivers, *reference.shape[1:]).to(reference.dtype)


def _one_position(linear: nn.Module, inputs: Any) -> Any:
    """The layer's own output is not used, so it need not do its work."""
    return inputs[0][:1, :1].detach()


def _states(output: Any) -> Tensor:
    """A mixture of experts also returns its router's logits."""
    states: Tensor = output[0] if isinstance(output, tuple) else output
    return states
