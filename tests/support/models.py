"""Tiny random models of each family, with tokenizers of the real kinds."""

import string
from copy import deepcopy

TEXTS = [
    "The cat sat on the mat.",
    "Dogs bark!",
    "A much longer sentence, with a comma and several more words in it.",
    "Hi",
    "Birds sing.",
    "The mat sat on the cat.",
]

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}: {{ m.content | trim }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)

_SMALL = {
    "hidden_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "intermediate_size": 32,
    "max_position_embeddings": 96,
    "initializer_range": 0.3,
}
_SHAPED = {key: value for key, value in _SMALL.items() if key != "intermediate_size"}
_GROUPED = {**_SMALL, "num_key_value_heads": 2}
_ROBERTA = {**_SMALL, "type_vocab_size": 1}
_BART = {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "decoder_layers": 1, "init_std": 0.3}

# name: model type, tokenizer, configuration
FAMILIES = {
    "bert": ("bert", "wordpiece", _SMALL),
    "distilbert": ("distilbert", "wordpiece", {**_SHAPED, "hidden_dim": 32}),
    "albert": ("albert", "wordpiece", {**_SMALL, "embedding_size": 8}),
    "roberta": ("roberta", "bytes", _ROBERTA),
    "xlm-roberta": ("xlm-roberta", "unigram", _ROBERTA),
    "mpnet": ("mpnet", "bytes", _SMALL),
    "gpt2": ("gpt2", "bare bytes", _SHAPED),
    "llama": ("llama", "bare bytes", _GROUPED),
    "sliding": ("mistral", "bare bytes", {**_GROUPED, "sliding_window": 4}),
    "t5": (
        "t5",
        "unigram",
        {"d_model": 24, "d_kv": 6, "d_ff": 32, "num_layers": 3, "num_heads": 4},
    ),
    "bart": ("bart", "bytes", {**_SHAPED, **_BART, "decoder_attention_heads": 2}),
}
_HYBRID = {**_GROUPED, "num_hidden_layers": 5}
_KINDS = ["other", "full_attention", "other", "full_attention", "other"]
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1}
# In each, only layers 1 and 3 have an attention matrix.
HYBRIDS = {
    "lfm2": {**_HYBRID, "layer_types": [kind.replace("other", "conv") for kind in _KINDS]},
    "jamba": {**_HYBRID, **_EXPERTS, "attn_layer_period": 2, "attn_layer_offset": 1}
    | {"expert_layer_offset": 0, "mamba_d_state": 4},
    "qwen3_next": {**_HYBRID, **_EXPERTS, "head_dim": 8}
    | {"layer_types": [kind.replace("other", "linear_attention") for kind in _KINDS]}
    | dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 8)
    | dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 4)
    | dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
_PER_LAYER = {"vocab_size_per_layer_input": 400, "hidden_size_per_layer_input": 4, "head_dim": 8}
_PER_LAYER |= {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 3, "long_factor": [4.0] * 3}
_ROUTED = {"num_local_experts": 4, "num_experts_per_tok": 2}
# Decoders that each do something that the families above do not.
UNUSUAL = {
    "gemma2": {**_GROUPED, "head_dim": 8, "final_logit_softcapping": 5.0},
    "gemma3n_text": {**_GROUPED, **_PER_LAYER, "num_kv_shared_layers": 0, "laurel_rank": 4}
    | {"activation_sparsity_pattern": [0.0] * 3},
    "gemma4_text": {**_GROUPED, **_PER_LAYER, "global_head_dim": 8},
    "gpt_oss": {**_GROUPED, "head_dim": 8, "num_local_experts": 2, "num_experts_per_tok": 1},
    "llama4_text": {**_GROUPED, **_ROUTED, "head_dim": 8, "intermediate_size_mlp": 32},
    "olmo": {**_GROUPED, "clip_qkv": 1.0},
    "phimoe": {**_GROUPED, **_ROUTED},
    "phi3": {**_GROUPED, "original_max_position_embeddings": 8, "rope_parameters": _LONG_ROPE},
    "qwen3_5_text": {
        key: value for key, value in HYBRIDS["qwen3_next"].items() if "exp" not in key
    },
}
DECODERS = ("gpt2", "llama", "sliding")


def _wordpiece():
    from transformers import BertTokenizer

    letters = string.ascii_letters + string.digits + "éü猫坐"
    words = sorted({word.strip(".,!") for text in TEXTS for word in text.split()} - set(letters))
    vocabulary = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *words,
        *string.punctuation,
        *letters,
    ]
    vocabulary += [f"##{letter}" for letter in letters]
    return BertTokenizer(
        {token: index for index, token in enumerate(vocabulary)}, do_lower_case=False
    )


def _bytes(bare):
    import json

    from tokenizers import ByteLevelBPETokenizer
    from transformers import GPT2Tokenizer, RobertaTokenizer

    special = ["<|endoftext|>"] if bare else ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    trainer = ByteLevelBPETokenizer()
    trainer.train_from_iterator(
        TEXTS, 400, min_frequency=1, special_tokens=special, show_progress=False
    )
    learned = json.loads(trainer.to_str())["model"]
    merges = [tuple(merge) for merge in learned["merges"]]
    if bare:  # Llama and Gemma pad on the left, which must not matter.
        return GPT2Tokenizer(learned["vocab"], merges, padding_side="left", truncation_side="left")
    return RobertaTokenizer(learned["vocab"], merges)


def _unigram():
    from transformers import XLMRobertaTokenizer

    words = sorted({"▁" + word.strip(".,!") for text in TEXTS for word in text.split()})
    pieces = [
        "<s>",
        "<pad>",
        "</s>",
        "<unk>",
        "▁",
        *words,
        *string.ascii_letters,
        *".,!éü猫坐",
        "<mask>",
    ]
    return XLMRobertaTokenizer([(piece, -1.0) for piece in pieces])


def make_tokenizer(kind):
    return (
        _wordpiece()
        if kind == "wordpiece"
        else _unigram()
        if kind == "unigram"
        else _bytes(kind == "bare bytes")
    )


def save_model(folder, family="bert", seed=0, task="AutoModel", edit=None, **changes):
    """`edit` may change the model's weights before they are saved."""
    import torch
    import transformers

    others = HYBRIDS | UNUSUAL
    model_type, kind, sizes = FAMILIES.get(family) or (family, "bare bytes", others[family])
    tokenizer = make_tokenizer(kind)
    ids = {
        f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "bos", "eos")
    }
    config = transformers.AutoConfig.for_model(
        model_type, **{"vocab_size": len(tokenizer), **ids, **deepcopy(sizes), **changes}
    )
    torch.manual_seed(seed)
    model = getattr(transformers, task).from_config(config)
    if edit:
        with torch.no_grad():
            edit(model, tokenizer)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def unsettle(model, tokenizer):
    """An `edit`: a fresh model's biases are 0 and its norms' gains 1, which would hide faults."""
    import torch

    for weight in model.parameters():
        if weight.ndim == 1:
            weight.add_(0.2 * torch.randn_like(weight))


def enlarge_logits(model, tokenizer):
    """An `edit` of GPT-2: as in the real one, all logits lie near -100 and differ by little."""
    unsettle(model, tokenizer)
    model.transformer.ln_f.weight[0], model.transformer.ln_f.bias[0] = 2, -20
    model.lm_head.weight[:, 0] = 5 + 0.01 * model.lm_head.weight[:, 0]
