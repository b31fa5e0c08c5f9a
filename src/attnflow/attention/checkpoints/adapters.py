"""Reading a LoRA adapter, and attaching it to its base model."""

import warnings
from functools import cached_property
from importlib.util import find_spec
from typing import Any, NoReturn

import torch
import transformers
from safetensors.torch import load_file

from attnflow.attention.checkpoints.hub import Pin, read_adapter_config
from attnflow.attention.devices import is_out_of_memory
from attnflow.errors import ModelError

_PREFIX = "base_model.model."
# peft's tasks, and the classes that transformers has for them.
_CLASSES = {
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "SEQ_2_SEQ_LM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
}
_HEADS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")
# Initialisations that leave the base model unchanged, or always change it in the same way.
_REPEATABLE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora", "pissa", "olora")
# With a larger vocabulary, peft saves a replaced module's weights under these names as well.
_COPIES = (".modules_to_save.", ".original_module.")


class Adapter:
    def __init__(self, pin: Pin) -> None:
        self._pin, self._saved = pin, read_adapter_config(pin)
        if (start := str(self._saved.get("init_lora_weights", True))).lower() not in _REPEATABLE:
            raise ModelError(
                f"The adapter {pin.model} was initialised with {start[:40]!r}, which may have "
                "changed its base in a way that cannot be repeated. Save the merged model, or save "
                "the adapter with peft's path_initial_model_for_weight_conversion."
            )

    def fit(self, config: Any) -> None:
        """Give the base's `config` the model class and label count the adapter was trained with."""
        named = (self._saved.get("auto_mapping") or {}).get("base_model_class", "")
        classes = _CLASSES.get(self._saved.get("task_type", ""), "MODEL_MAPPING")
        kind = getattr(transformers, named, None) or getattr(transformers, classes)[type(config)]
        config.architectures = [kind.__name__]
        for head in _HEADS:
            if head in self.weights and len(self.weights[head]) != config.num_labels:
                config.num_labels = len(self.weights[head])

    @cached_property
    def weights(self) -> dict[str, torch.Tensor]:
        """The adapter's weights by module name: LoRA matrices, and any that replace the base's."""
        if file := self._pin.file("adapter_model.safetensors"):
            saved = load_file(file)
        elif file := self._pin.file("adapter_model.bin"):
            saved = torch.load(file, "cpu", weights_only=True)
        else:
            raise ModelError(
                f"The adapter {self._pin.model} has no adapter_model.safetensors; save it again "
                "with save_pretrained."
            )
        return {name.removeprefix(_PREFIX): weight for name, weight in saved.items()}

    def attach(self, network: Any) -> None:
        """Attach in place, without merging: in half precision a merge rounds small changes away."""
        if find_spec("peft") is None:
            raise ModelError(f"{self._pin.model} is an adapter; run `pip install peft`.")
        import peft

        self._grow_vocabulary(network)
        weights = {_PREFIX + name: weight for name, weight in self.weights.items()}
        with warnings.catch_warnings(action="ignore"):
            try:
                config = peft.PeftConfig.from_peft_type(**self._saved)
                wrapped = peft.get_peft_model(network, config)
                result: Any = peft.set_peft_model_state_dict(wrapped, weights)
            except (ValueError, KeyError, RuntimeError) as error:
                if is_out_of_memory(error):
                    raise
                self._refuse(str(error).strip().rpartition("\n")[2].strip(" \t."))
        # peft only warns of unmatched weights, which would disable all or part of the adapter.
        lacking = [name for name in result.missing_keys if ".lora_" in name]
        extra = [name for name in result.unexpected_keys if not any(c in name for c in _COPIES)]
        if unmatched := [*extra, *lacking]:
            self._refuse(f"only one of them has {unmatched[0].removeprefix(_PREFIX)}")

    def _refuse(self, reason: str) -> NoReturn:
        assert self._pin.base
        raise ModelError(
            f"The adapter {self._pin.model} does not fit {self._pin.base.model}: {reason}. Name "
            "its base with --base-model."
        )

    def _grow_vocabulary(self, network: Any) -> None:
        """An adapter that was trained with new tokens brings a whole table of embeddings."""
        table = network.get_input_embeddings()
        name = next(name for name, module in network.named_modules() if module is table)
        saved = self.weights.get(f"{name}.weight", self.weights.get(f"{name}.base_layer.weight"))
        if saved is not None and len(saved) != len(table.weight):
            network.resize_token_embeddings(len(saved), mean_resizing=False)
