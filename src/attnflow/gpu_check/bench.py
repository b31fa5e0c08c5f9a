"""The device under test, and the models that the checks put on it."""

from pathlib import Path
from typing import Any, NamedTuple

from attnflow.attention.checkpoints.hub import Pin
from attnflow.attention.devices import choose_device
from attnflow.attention.loading import Checkpoint
from attnflow.attention.trials.conditions import describe
from attnflow.attention.trials.random_models import Shape, save_random_model

_GROUPED: dict[str, Any] = {"num_key_value_heads": 2}
SMALL = {
    "bert": Shape("bert", "SequenceClassification", 3, 4, 128, 256),
    "gpt2": Shape("gpt2", "CausalLM", 3, 4, 128, 256),
    "llama": Shape("llama", "CausalLM", 3, 4, 128, 256, _GROUPED),
    "lfm2": Shape("lfm2", "CausalLM", 4, 4, 128, 256, _GROUPED | {"full_attn_idxs": [1, 2]}),
}
# The layers of DistilBERT and of SmolLM2-135M.
FULL_SIZE = {
    "encoder of 6 x 12 heads": Shape("bert", "SequenceClassification", 6, 12, 768, 3072),
    "decoder of 30 x 9 heads": Shape(
        "llama", "CausalLM", 30, 9, 576, 1536, {"num_key_value_heads": 3}
    ),
}


class Finding(NamedTuple):
    subject: str
    text: str
    passed: bool = True


class Bench:
    def __init__(self, device: str, folder: Path) -> None:
        self.device, self.folder = choose_device(device), folder
        self.description = describe(self.device)
        self._pins: dict[str, Pin] = {}

    def pin(self, name: str) -> Pin:
        if name not in self._pins:
            self._pins[name] = save_random_model((SMALL | FULL_SIZE)[name], self.folder / name)
        return self._pins[name]

    def load(self, name: str, dtype: str = "float32", device: str | None = None) -> Checkpoint:
        return Checkpoint(self.pin(name), device or str(self.device), dtype)
