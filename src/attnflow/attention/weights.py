"""Getting a model ready to run: from its files, or borrowed from the caller."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from attnflow.attention.devices import choose_device
from attnflow.attention.hub import Pin, loading
from attnflow.attention.model import Model
from attnflow.attention.onednn import pack_linear_layers
from attnflow.attention.shape import network_class, self_attending, shape_of
from attnflow.errors import ModelError


def load_model(pin: Pin, device: str = "auto", weights: str = "attention") -> Model:
    chosen = choose_device(device)
    pin.verify()
    with loading(pin.model):
        config = transformers.AutoConfig.from_pretrained(pin.model, **pin.arguments())
        network, report = network_class(config).from_pretrained(
            pin.model,
            attn_implementation="eager",
            dtype=torch.float32,
            output_loading_info=True,
            **pin.arguments(),
        )
        shape = shape_of(network, pin.model)
        _refuse_random_weights(pin.model, network, report["missing_keys"])
        self_attending(network).to(chosen).eval()
        if chosen.type == "cpu":
            pack_linear_layers(self_attending(network))
        _copy_from_files(self_attending(network), pin)
        return Model(network, shape, pin.model)


@contextmanager
def borrow_model(network: Any, name: str) -> Iterator[Model]:
    """Use a model that the caller loaded, where it is, and leave it as it was."""
    if not isinstance(network, transformers.PreTrainedModel):
        raise ModelError(
            f"A model is a Hub id, a folder or a loaded model; not a {type(network).__name__}."
        )
    if any(parameter.dtype != torch.float32 for parameter in network.parameters()):
        network = torch.nn.Module.float(copy.deepcopy(network))
    modes = {module: module.training for module in network.modules()}
    implementation = network.config._attn_implementation
    try:
        with loading(name):
            network.eval().set_attn_implementation("eager")
        yield Model(network, shape_of(network, name), name)
    finally:
        network.set_attn_implementation(implementation)
        for module, training in modes.items():
            module.training = training


def _refuse_random_weights(name: str, network: Any, missing: set[str]) -> None:
    """transformers fills in missing weights at random, and only warns."""
    used = {id(weight) for weight in self_attending(network).parameters()}
    weights = dict(network.named_parameters(remove_duplicate=False))
    needed = sorted(key for key in missing if id(weights.get(key)) in used and "pooler" not in key)
    if needed:
        raise ModelError(
            f"The files of {name} lack {len(needed)} of its weights, such as {needed[0]}, which "
            "would be random. Check the checkpoint, or choose another --model."
        )


def _copy_from_files(network: Any, pin: Pin) -> None:
    """Weights may be mapped from their files, and would change if a folder were saved over."""
    if pin.is_folder:
        for weight in network.parameters():
            if weight.device.type == "cpu":
                weight.data = weight.data.clone()
        pin.verify()
