"""Getting a model ready to run: from its files, or borrowed from the caller."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from attnflow.attention.devices import choose_device
from attnflow.attention.gradients import GradientModel
from attnflow.attention.hub import Pin, loading
from attnflow.attention.model import Model
from attnflow.attention.model_info import (
    info_of,
    is_causal,
    network_class,
    read_config,
    self_attending,
)
from attnflow.attention.speedups.onednn import pack_linear_layers
from attnflow.attention.task import Task, require_task, task_of
from attnflow.errors import ModelError


def load_model(pin: Pin, device: str = "auto", gradients: bool = False) -> Model:
    """With `gradients`, this is a `GradientModel`."""
    chosen = choose_device(device)
    pin.verify()
    with loading(pin.model):
        config = read_config(pin)
        task = require_task(task_of(config, is_causal(config)), pin.model) if gradients else None
        network, report = (task.network_class if task else network_class(config)).from_pretrained(
            pin.model,
            attn_implementation="eager",
            dtype=torch.float32,
            output_loading_info=True,
            **pin.arguments(),
        )
        info = info_of(network, pin.model)
        _refuse_random_weights(pin.model, network, report["missing_keys"], gradients)
        used = (network if gradients else self_attending(network)).to(chosen).eval()
        if gradients:
            if chosen.type == "cpu":
                pack_linear_layers(self_attending(network), gradients=True)
            tokenizer = transformers.AutoTokenizer.from_pretrained(pin.model, **pin.arguments())
            model: Model = GradientModel(network, info, pin.model, tokenizer)
        else:
            (model := Model(network, info, pin.model)).speed_up()
        _copy_from_files(used, pin)
        return model


@contextmanager
def borrow_model(network: Any, name: str, tokenizer: Any, gradients: bool) -> Iterator[Model]:
    """Use a model that the caller loaded, where it is, and leave it as it was."""
    if not isinstance(network, transformers.PreTrainedModel):
        raise ModelError(
            f"A model is a Hub id, a folder or a loaded model; not a {type(network).__name__}."
        )
    if tokenizer is None:
        raise ModelError("A loaded model needs its tokenizer; pass `tokenizer=...` too.")
    if any(parameter.dtype != torch.float32 for parameter in network.parameters()):
        network = torch.nn.Module.float(copy.deepcopy(network))
    modes = {module: module.training for module in network.modules()}
    implementation = network.config._attn_implementation
    try:
        with loading(name):
            network.eval().set_attn_implementation("eager")
        info = info_of(network, name)
        if gradients:
            info = info._replace(task=_own_task(network, name))
            yield GradientModel(network, info, name, tokenizer)
        else:
            yield Model(network, info, name)
    finally:
        network.set_attn_implementation(implementation)
        for module, training in modes.items():
            module.training = training


def _own_task(network: Any, name: str) -> Task:
    """A head other than the one that the checkpoint was saved with has been made up at random."""
    config, loaded = copy.copy(network.config), type(network).__name__
    config.architectures = config.architectures or [loaded]
    task = require_task(task_of(config, is_causal(config)), name)
    if not isinstance(network, task.network_class):
        raise ModelError(
            f"{name} was saved as a {config.architectures[0]}, so as a {loaded} it has no trained "
            "head; load it as it was saved or, if you have trained it since, call save_pretrained."
        )
    return task


def _refuse_random_weights(name: str, network: Any, missing: set[str], with_head: bool) -> None:
    """transformers fills in missing weights at random, and only warns."""
    used = {id(weight) for weight in self_attending(network).parameters()}
    weights = dict(network.named_parameters(remove_duplicate=False))
    needed = sorted(key for key in missing if id(weights.get(key)) in used and "pooler" not in key)
    if with_head and missing and not needed:
        raise ModelError(
            f"{name} has no trained head: its files lack {min(missing)}, which would be random. "
            "Choose another --model, or --weights attention."
        )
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
