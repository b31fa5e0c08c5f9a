"""Quantised checkpoints: what each kind computes in, so that a run's `--dtype` is true."""

from typing import Any, NamedTuple

from attnflow.attention.checkpoints.quirks import text_config
from attnflow.core.options.settings import Settings
from attnflow.errors import ModelError, SettingsError

# transformers runs these on kernels that have no gradient, or else unpacks them, by the GPU that it
# finds. attnflow always unpacks them, so that every worker gets the same numbers.
_UNPACKED = ("fp8", "mxfp4")
_FLOAT16_KERNELS = ("awq", "gptq")
_BITSANDBYTES = "bitsandbytes"


class Quantisation(NamedTuple):
    method: str
    dtype: str | None  # What it computes in, whatever is asked for. None if attnflow unpacks it.


def quantisation_of(config: Any) -> Quantisation | None:
    """Raises `ModelError` for a method whose arithmetic is not known."""
    if not (saved := _saved(config)):
        return None
    if saved.get("load_in_8bit"):
        return Quantisation(_BITSANDBYTES, "float16")
    if saved.get("load_in_4bit"):
        return Quantisation(_BITSANDBYTES, saved.get("bnb_4bit_compute_dtype") or "float32")
    method = saved.get("quant_method")
    method = str(getattr(method, "value", method))
    if method in _UNPACKED:
        return Quantisation(method, None)
    if method in _FLOAT16_KERNELS:
        return Quantisation(method, "float16")
    raise ModelError(
        f"The model is quantised with {method[:40]}, and attnflow cannot tell what that computes "
        f"in. Use the unquantised model, or one in {', '.join(_UNPACKED + _FLOAT16_KERNELS)} or "
        f"{_BITSANDBYTES}."
    )


def check_quantised(
    settings: Settings, quantised: Quantisation | None, experiment: bool = False
) -> None:
    if quantised is None:
        return
    what = f"{settings.model} is quantised with {quantised.method}"
    if quantised.method in _FLOAT16_KERNELS and (experiment or settings.weighting.explains):
        raise SettingsError(
            f"{what}, whose kernels may pass no gradient back. To explain, knock out or patch, "
            "use the unquantised model."
        )
    if quantised.dtype not in (None, settings.dtype):
        raise SettingsError(
            f"{what}, which computes in {quantised.dtype} whatever --dtype says; give --dtype "
            f"{quantised.dtype}, or use the unquantised model."
        )


def ask_to_unpack(config: Any) -> dict[str, Any] | None:
    """Make `from_pretrained` turn FP8 and MXFP4 weights into ordinary ones. Returns the request."""
    if not (quantised := quantisation_of(config)) or quantised.method not in _UNPACKED:
        return None
    config.quantization_config = request = _saved(config) | {"dequantize": True}
    return dict(request)


def require_unpacked(config: Any, name: str) -> None:
    """For a model that the caller loaded."""
    quantised = quantisation_of(config)
    if quantised and quantised.method in _UNPACKED and not _saved(config).get("dequantize"):
        raise ModelError(
            f"{name} runs on {quantised.method} kernels, which have no gradient and a precision of "
            "their own. Give its name instead, or load it with dequantize=True."
        )


def _saved(config: Any) -> dict[str, Any]:
    """A multimodal model may describe it with its language model."""
    saved = (
        getattr(config, "quantization_config", None)
        or getattr(text_config(config), "quantization_config", None)
        or {}
    )
    return saved if isinstance(saved, dict) else saved.to_dict()
