"""What can be known of a model without its weights."""

import json
import warnings
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import transformers

from attnflow.attention.checkpoints.adapters import Adapter
from attnflow.attention.checkpoints.causality import fill_with_zeros, is_causal
from attnflow.attention.checkpoints.embedders import Embedder, read_embedder
from attnflow.attention.checkpoints.hub import Pin, loading
from attnflow.attention.checkpoints.hybrids import attention_layers, hybrid_caveat
from attnflow.attention.checkpoints.quantised import Quantisation, check_quantised, quantisation_of
from attnflow.attention.checkpoints.quirks import SINKS_CAVEAT, has_sinks, rope_switch, text_config
from attnflow.attention.checkpoints.task import (
    EMBEDDER,
    MATCHING,
    Task,
    embedder_of,
    fit_to_task,
    is_listed_as_decoder,
    require_generating,
    require_task,
    seq2seq_task,
    task_of,
)
from attnflow.core.images.families import IMAGE_MODELS, SUPPORTED, VISION_LANGUAGE_MODELS
from attnflow.core.network.layout import Layout
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.options.scores import SCORES
from attnflow.core.options.settings import Settings
from attnflow.core.options.values import END_TARGET
from attnflow.errors import ModelError, SettingsError

_TEXT_SIDE = "Only its text side runs, with no image or sound."
_MATCHING = (
    "Its prediction is the cosine similarity of the image and the text. Only the image's side is "
    "in the network."
)


class Vision(NamedTuple):
    """How a model reads images."""

    family: str
    leading: tuple[str, ...] = ()  # In an image model: the tokens before the patches,
    patch: int = 0  # and the side of a patch, in the processor's pixels.
    cell_id: int = 0  # In a vision-language model: the token that stands for a cell.


class ModelInfo(NamedTuple):
    n_layers: int  # with an attention matrix
    n_heads: int
    positions: int | None  # the longest input, where the architecture has one
    causal: bool
    task: Task | None
    end: str  # Which token sums up a text, `first` or `last`.
    caveat: str | None  # What its flows leave out.
    layout: Layout  # How a new run's tensors lie in memory.
    hybrid: bool  # It also mixes tokens by other means than attention.
    layers: tuple[int, ...] | None  # The layers with an attention matrix; None if all have one.
    whole: "ModelInfo | None" = None  # If this is an encoder: the info of encoder plus decoder.
    encoder_layers: int | None = None  # Set only in `whole`.
    start_id: int = 0  # In `whole`: the token that the decoder starts from.
    sinks: bool = False  # It has learned attention sinks, so rows of attention sum to less than 1.
    rope_switch: int | None = None  # Longer inputs get another position encoding.
    quantised: Quantisation | None = None
    embedder: Embedder | None = None
    vision: Vision | None = None

    @property
    def parks_attention(self) -> bool:
        """Whether its first token is an attention sink. Learned sinks take that token's place."""
        return self.causal and not self.sinks

    def network(self, settings: Settings) -> NetworkSpec:
        return NetworkSpec(settings, self.n_layers, self.n_heads, self.layout.triangular)

    def under(self, settings: Settings) -> "ModelInfo":
        """The info for these settings: an encoder-decoder's decoder runs only for an answer."""
        if settings.images and self.caveat:
            return self._replace(caveat=self.caveat.replace(_TEXT_SIDE, "").strip() or None)
        return (settings.answers and self.whole) or self


def read_config(pin: Pin) -> Any:
    if pin.base:
        config = read_config(pin._replace(base=None) if pin.file("config.json") else pin.base)
        Adapter(pin).fit(config)
        return config
    saved, _ = transformers.PreTrainedConfig.get_config_dict(pin.model, **pin.arguments())
    if "auto_map" in saved and saved.get("model_type") not in transformers.CONFIG_MAPPING:
        raise ModelError(
            f"{pin.model} needs code of its own, which attnflow never runs; choose another --model."
        )
    config = transformers.AutoConfig.from_pretrained(pin.model, **pin.arguments())
    task = task_of(config)
    # An embedding model's config may still name the language model that it was trained from.
    is_text = config.model_type not in IMAGE_MODELS
    if is_text and (not task or task.predicts_tokens) and (embedder := read_embedder(pin)):
        setattr(config, EMBEDDER, embedder)
    return config


def read_tokenizer(pin: Pin, chat: bool = False) -> Any:
    """An adapter uses its base's tokenizer, unless it has its own. A multimodal model may keep its
    `chat` template in a file that transformers reads only for the processor.
    """
    if pin.base and not (pin.file("tokenizer_config.json") or pin.file("tokenizer.json")):
        pin = pin.base
    config = {"config": read_config(pin)} if pin.base else {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*sacremoses")  # Marian asks for it, and never uses it.
        backend = transformers.AutoTokenizer.from_pretrained(pin.model, **config, **pin.arguments())
    if chat and not backend.chat_template and (file := pin.file("chat_template.json")):
        backend.chat_template = json.loads(file.read_bytes())["chat_template"]
    return backend


@lru_cache(maxsize=16)
def read_info(pin: Pin) -> ModelInfo:
    """Remembered, since it builds the network and runs it. A pin's files never change."""
    with loading(pin.model), torch.random.fork_rng([]):
        config = read_config(pin)
        with torch.device("meta"):
            network = network_class(config).from_config(
                config,
                trust_remote_code=False,
                attn_implementation="eager",
                experts_implementation="eager",  # The grouped kind refuses weights with no memory.
                dtype=torch.float32,
            )
        fill_with_zeros(network.eval())
        return info_of(network, pin.model)


def fit_to_model(settings: Settings, info: ModelInfo) -> Settings:
    """Fill in the settings that depend on the model, and refuse any that it cannot serve."""
    settings.head_ids(info.n_heads)
    if not settings.of_patches and (own := [s for s in settings.scores if SCORES[s].needs_patches]):
        raise SettingsError(
            f"The score {own[0]} is for the patches of an image model; choose other --scores."
        )
    if settings.processor_option and not settings.images:
        raise SettingsError("--processor-option is for images, and there are none; leave it out.")
    check_quantised(settings, info.quantised)
    if settings.dtype == "float16" and settings.drops:
        has_choice = not (info.quantised and info.quantised.dtype)
        fix = "--dtype bfloat16, or --drop none" if has_choice else "--drop none"
        raise SettingsError(
            "float16 rounds attention below 3e-8 to 0, and that may be all that is left of a row "
            f"under --drop {settings.drop}; give {fix}."
        )
    if info.sinks and settings.drops and not settings.weighting.explains:
        raise SettingsError(
            f"{settings.model} has learned attention sinks, which --drop would scale away. They "
            "take the attention that other decoders park on the first token; leave out --drop."
        )
    if settings.start_token and not info.causal:
        raise SettingsError(f"--start-token is for decoders; {settings.model} is not one.")
    if settings.target == END_TARGET:
        settings = settings.with_options(target=info.end)
    if not info.causal and (corrected := [s for s in settings.scores if SCORES[s].needs_decoder]):
        raise SettingsError(
            f"The score {corrected[0]} is for decoders, and {settings.model} is not one; "
            "choose other --scores."
        )
    if settings.answers:
        require_generating(info.task, settings.model)
        if info.encoder_layers and settings.nodes != "tokens":
            raise SettingsError(
                "An encoder-decoder has no network of spans; use --preset explain with --spans."
            )
        return settings.with_options(predictor="target", encoder_layers=info.encoder_layers)
    if settings.weighting.explains:
        return fit_to_task(settings, require_task(info.task, settings.model))
    return settings


def network_class(config: Any) -> Any:
    """The Auto class to load with. T5 and the like can be loaded without their decoder."""
    if type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING and hasattr(
        config, "num_decoder_layers"
    ):
        return transformers.AutoModelForTextEncoding
    return transformers.AutoModel


def attention_stack(network: Any) -> Any:
    """The part of a network whose layers attend to the input: no task head, and no decoder."""
    if network.config.is_encoder_decoder:
        return network.get_encoder()
    if network.config.model_type in IMAGE_MODELS:
        return getattr(network, "vision_model", network.base_model)
    return network.base_model


def info_of(network: Any, name: str) -> ModelInfo:
    whole, stack = network.config, attention_stack(network)
    if whole.model_type in IMAGE_MODELS:
        return _info_of_image_model(whole)
    config = text_config(whole)
    depth = getattr(config, "num_hidden_layers", None)
    n_heads = getattr(config, "num_attention_heads", None)
    layers = attention_layers(config) if isinstance(depth, int) else ()
    # Models such as CLIP have a text and a vision tower, and do not run without an image.
    reads_text = stack.main_input_name == "input_ids" and not hasattr(stack, "get_text_features")
    if not (reads_text and layers and isinstance(n_heads, int)):
        raise ModelError(
            f"{name} is a {whole.model_type} model, not one stack of attention layers over text; "
            f"choose another --model. {SUPPORTED}."
        )
    positions = getattr(config, "max_position_embeddings", None)
    if not isinstance(positions, int) or positions <= 0:
        positions = None
    else:  # Models such as RoBERTa number positions from the padding index + 1.
        table = getattr(getattr(stack, "embeddings", None), "position_embeddings", None)
        padding = getattr(table, "padding_idx", None)
        positions -= 0 if padding is None else padding + 1
    seen_causal = is_causal(stack)
    causal = is_listed_as_decoder(whole) if seen_causal is None else seen_causal
    layout = Layout(len(layers), triangular=bool(seen_causal))
    end = "last" if causal or getattr(config, "summary_type", None) == "last" else "first"
    info = ModelInfo(
        n_layers=len(layers),
        n_heads=n_heads,
        positions=positions,
        causal=causal,
        task=task_of(whole),
        end=end,
        caveat=_caveat(whole, has_sinks(stack)),
        layout=layout,
        hybrid=hybrid_caveat(config) is not None,
        layers=None if len(layers) == depth else layers,
        sinks=has_sinks(stack),
        rope_switch=rope_switch(config),
        quantised=quantisation_of(whole),
        embedder=embedder_of(whole),
    )
    if whole.model_type in VISION_LANGUAGE_MODELS:
        info = info._replace(vision=Vision(whole.model_type, cell_id=whole.image_token_id))
    return info._replace(whole=_with_decoder(info, whole))


def _info_of_image_model(whole: Any) -> ModelInfo:
    config, task = getattr(whole, "vision_config", whole), task_of(whole)
    registers = ("[REG]",) * getattr(config, "num_register_tokens", 0)
    leading, depth = IMAGE_MODELS[whole.model_type] + registers, config.num_hidden_layers
    return ModelInfo(
        n_layers=depth,
        n_heads=config.num_attention_heads,
        positions=getattr(text_config(whole), "max_position_embeddings", None),  # Of its texts.
        causal=False,
        task=task,
        end="first" if leading else "all",
        caveat=_MATCHING if task and task.kind == MATCHING else None,
        layout=Layout(depth),
        hybrid=False,
        layers=None,
        quantised=quantisation_of(whole),
        vision=Vision(whole.model_type, leading, int(config.patch_size)),
    )


def _with_decoder(encoder: ModelInfo, config: Any) -> ModelInfo | None:
    depth = getattr(config, "num_decoder_layers", None) or getattr(config, "decoder_layers", None)
    alike = getattr(config, "decoder_attention_heads", encoder.n_heads) == encoder.n_heads
    if not (depth and alike and (task := seq2seq_task(config))):
        return None
    start = getattr(config, "decoder_start_token_id", None)
    return encoder._replace(
        n_layers=encoder.n_layers + 2 * depth,
        task=task,
        caveat=None,
        layout=Layout(encoder.n_layers + 2 * depth),
        encoder_layers=encoder.n_layers,
        start_id=config.pad_token_id if start is None else start,
    )


def _caveat(config: Any, sinks: bool) -> str | None:
    # T5's encoder, once loaded alone, no longer says that it has a decoder.
    writes = config.is_encoder_decoder or hasattr(config, "num_decoder_layers")
    caveats = [
        writes and "Only its encoder runs: these are not the flows into what it writes.",
        text_config(config) is not config and _TEXT_SIDE,
        hybrid_caveat(text_config(config)),
        sinks and SINKS_CAVEAT,
        quantisation_of(config)
        and "Its weights are quantised, so these are not the original's flows.",
    ]
    return " ".join(caveat for caveat in caveats if caveat) or None
