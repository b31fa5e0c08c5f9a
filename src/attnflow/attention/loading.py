"""Getting a model ready to run: from its files, or borrowed from the caller."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from attnflow.attention.checkpoints.adapters import Adapter
from attnflow.attention.checkpoints.hub import Pin, loading, require_lora
from attnflow.attention.checkpoints.model_info import (
    attention_stack,
    info_of,
    network_class,
    read_config,
)
from attnflow.attention.checkpoints.quantised import (
    ask_to_unpack,
    check_quantised,
    quantisation_of,
    require_unpacked,
)
from attnflow.attention.checkpoints.task import (
    SIMILARITY,
    Task,
    require_generating,
    require_task,
    seq2seq_task,
    task_of,
)
from attnflow.attention.devices import (
    blaming_devices,
    choose_devices,
    placement,
    selected,
    trim_heap,
)
from attnflow.attention.explaining.model import GradientModel
from attnflow.attention.forward.model import Model
from attnflow.attention.forward.tuning import make_cancellable, speed_up
from attnflow.attention.modalities import Modality, modality_of, own_modality
from attnflow.core.options.settings import Settings
from attnflow.errors import ModelError


class Checkpoint:
    """A model that is loaded once, and serves every `--weights`. An encoder-decoder's decoder is
    guaranteed to be loaded only with `whole`.
    """

    def __init__(
        self, pin: Pin, device: str = "auto", dtype: str = "float32", whole: bool = False
    ) -> None:
        self._pin, self._devices, self._whole = pin, choose_devices(device), whole
        self.device = self._devices[0]
        self._explaining: dict[type[Modality], GradientModel] = {}
        pin.verify()
        with self._loading():
            self._network, self._untrained = _load(pin, dtype, self._devices, whole)
            self._network.eval().requires_grad_(False)
            info = info_of(self._network, pin.model)
            own = own_modality(info)
            self.attention = own.attending(self._network, pin.model, lambda: own.read_backend(pin))
            make_cancellable(self.attention)
            speed_up(self.attention)
            _copy_from_files(self._network, pin)
        trim_heap()

    def for_weights(self, settings: Settings, task_head: bool = False) -> Model:
        """An experiment needs the `task_head`, even if the settings alone would not."""
        info = self.attention.info
        modality = modality_of(
            info.under(settings) if settings.images else (self._whole and info.whole) or info,
            settings,
        )
        if not (task_head or settings.needs_task_head or modality.always_has_head):
            return self.attention
        if (kind := type(modality)) not in self._explaining:
            self._explaining[kind] = self._with_head(modality)
        self._explaining[kind].check_weighting(settings)
        return self._explaining[kind]

    def _with_head(self, modality: Modality) -> GradientModel:
        require_task(modality.info.task, name := self._pin.model)
        if self._untrained:
            raise ModelError(
                f"{name} has no trained head: its files lack {min(self._untrained)}, which would "
                "be random. Choose another --model, or --weights attention."
            )
        with self._loading():
            return modality.explaining(self._network, name, modality.read_backend(self._pin))

    @contextmanager
    def _loading(self) -> Iterator[None]:
        name = self._pin.model
        with blaming_devices(name, self._devices), loading(name), selected(self.device):
            yield


def _load(pin: Pin, dtype: str, devices: list[torch.device], whole: bool) -> tuple[Any, set[str]]:
    """A network with any trained head, and the names of the weights that no file supplied."""
    config, files, adapter = read_config(pin), pin.base or pin, pin.base and Adapter(pin)
    task = seq2seq_task(config) if whole else task_of(config)
    kind = task.network_class if task else network_class(config)
    if adapter:  # Its weights are named after the modules of exactly this class.
        kind = getattr(transformers, config.architectures[0])
    unpacking, source = ask_to_unpack(config), files.arguments()
    network, report = kind.from_pretrained(
        files.model,
        config=config,
        attn_implementation="eager",
        use_kernels=False,  # On a GPU it would fetch fused layers, which may have no gradient.
        dtype=getattr(torch, dtype),
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **placement(devices),
        **source,
        # The Auto classes look for an adapter by these alone.
        adapter_kwargs={"local_files_only": source.get("local_files_only", False)},
    )
    if unpacking:  # transformers forgets it, but the weights are still not the original's.
        network.config.quantization_config = unpacking
    if len(devices) > 1 and any(weight.is_meta for weight in network.parameters()):
        raise MemoryError  # What did not fit was left on the disk.
    if getattr(network, "peft_config", None):
        raise ModelError(f"{files.model} holds an adapter that was not pinned; start a new run.")
    untrained = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
    untrained -= {*adapter.weights} if adapter else set()
    # Marian does not save its position encodings, which follow from a formula.
    untrained -= {
        f"{name}.weight"
        for name, part in network.named_modules()
        if "Sinusoidal" in type(part).__name__
    }
    _refuse_random_weights(files.model, network, untrained)
    if task and task.kind == SIMILARITY:  # It has no head, and does not use BERT's pooler.
        untrained = set()
    if adapter:
        adapter.attach(network)
    return network, untrained


@contextmanager
def borrow_model(
    network: Any, tokenizer: Any, settings: Settings, *, task_head: bool = False
) -> Iterator[Model]:
    """Use a model that the caller loaded, where it is, and leave it as it was."""
    if settings.base_model or settings.base_revision:
        raise ModelError("A loaded model has its base already; leave out `base_model`.")
    if lora := getattr(network, "active_peft_config", None):
        require_lora(lora.to_dict(), settings.model)
        network = network.get_base_model()  # The adapter's layers are within it.
    if not isinstance(network, transformers.PreTrainedModel):
        raise ModelError(
            f"A model is a Hub id, a folder or a loaded model; not a {type(network).__name__}."
        )
    if tokenizer is None:
        raise ModelError(
            "A loaded model needs its tokenizer, or its processor; pass `tokenizer=...` too."
        )
    require_unpacked(network.config, settings.model)
    check_quantised(settings, quantisation_of(network.config), task_head)
    name, network = settings.model, _in_dtype(network, getattr(torch, settings.dtype))
    modes = {module: module.training for module in network.modules()}
    learning = [weight for weight in network.parameters() if weight.requires_grad]
    implementation = network.config._attn_implementation
    kernels = network.use_kernels
    try:
        with loading(name):
            if kernels:  # Fused layers from the Hub, which may have no gradient.
                network.use_kernels = False
            network.eval().requires_grad_(False).set_attn_implementation("eager")
        info = info_of(network, name).under(settings)
        modality = modality_of(info, settings)
        if task_head or settings.needs_task_head or modality.always_has_head:
            modality.info = info._replace(task=_trained_task(network, name, settings))
            (model := modality.explaining(network, name, tokenizer)).check_weighting(settings)
            yield model
        else:
            yield modality.attending(network, name, lambda: tokenizer)
    finally:
        network.set_attn_implementation(implementation)
        for module, training in modes.items():
            module.training = training
        if kernels:
            network.use_kernels = True
        for weight in learning:
            weight.requires_grad_()


def _in_dtype(network: Any, dtype: torch.dtype) -> Any:
    """The network itself if it is in `dtype`, and otherwise a converted copy."""
    found = {weight.dtype for weight in network.parameters() if weight.is_floating_point()}
    if dtype in found and found <= {dtype, torch.float32}:  # Some layers must stay float32.
        return network
    network = copy.deepcopy(network)
    if dtype == torch.float32:
        return torch.nn.Module.float(network)
    # Buffers stay in float32, as in `from_pretrained`: rounded rotary frequencies move positions.
    for weight in network.parameters():
        if weight.is_floating_point():  # Quantised weights are stored as whole numbers.
            weight.data = weight.data.to(dtype)
    return network


def _trained_task(network: Any, name: str, settings: Settings) -> Task:
    """A loaded model's task. Refuses a head that was not saved with it, which is random."""
    config, loaded = copy.copy(network.config), type(network).__name__
    config.architectures = config.architectures or [loaded]
    if settings.answers:
        task = require_generating(task_of(config) or seq2seq_task(config), name)
    else:
        task = require_task(task_of(config), name)
    if not isinstance(network, task.network_class):
        raise ModelError(
            f"{name} was saved as a {config.architectures[0]}, so as a {loaded} it has no trained "
            "head; load it as it was saved or, if you have trained it since, call save_pretrained."
        )
    return task


def _refuse_random_weights(name: str, network: Any, missing: set[str]) -> None:
    """transformers fills in missing weights at random, and only warns."""
    used = {id(weight) for weight in attention_stack(network).parameters()}
    weights = dict(network.named_parameters(remove_duplicate=False))
    needed = sorted(key for key in missing if id(weights.get(key)) in used and "pooler" not in key)
    if needed:
        raise ModelError(
            f"The files of {name} lack {len(needed)} of its weights, such as {needed[0]}, which "
            "would be random. Check the checkpoint, or choose another --model."
        )


def _copy_from_files(network: Any, pin: Pin) -> None:
    """Copy memory-mapped weights, which would change if their folder were overwritten."""
    if (pin.base or pin).is_folder:
        for weight in network.parameters():
            if weight.device.type == "cpu":
                weight.data = weight.data.clone()
    pin.verify()
