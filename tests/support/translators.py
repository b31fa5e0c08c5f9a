"""Tiny random translators, with tokenizers of their families' real kinds."""

import io
import json

import sentencepiece
import torch
import transformers

from support.models import TEXTS, unsettle

_SIZES = {"d_model": 24, "max_position_embeddings": 96, "init_std": 0.3, "scale_embedding": True}
_SIZES |= {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 4, "ffn_dim": 32}.items()
}
GERMAN = ["Die Katze saß auf der Matte.", "Hunde bellen!", "Vögel singen..."]


def _pieces(texts, path):
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts * 3),
        model_writer=written,
        vocab_size=70,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    path.write_bytes(written.getvalue())
    model = sentencepiece.SentencePieceProcessor(str(path))
    return [model.id_to_piece(n) for n in range(3, len(model))]


def _vocabulary(folder, tokens):
    numbered = {token: n for n, token in enumerate(dict.fromkeys(tokens))}
    (folder / "vocab.json").write_text(json.dumps(numbered))
    return str(folder / "vocab.json")


def _tokenizer(family, folder):
    source, target = folder / "source.spm", folder / "target.spm"
    pieces = _pieces(TEXTS, source) + _pieces(GERMAN, target)
    if family.startswith("marian"):
        codes = [">>deu<<", ">>fra<<"] * (family == "marian-multi")
        vocabulary = _vocabulary(folder, ["</s>", "<unk>", *codes, *pieces, "<pad>"])
        return transformers.MarianTokenizer(str(source), str(target), vocabulary, None, "en", "de")
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    if family == "m2m100":
        pieces = _pieces(TEXTS + GERMAN, source)
        return transformers.M2M100Tokenizer(_vocabulary(folder, special + pieces), str(source))
    if family == "nllb":
        letters = sorted({*"".join(pieces)})
        return transformers.NllbTokenizer({x: n for n, x in enumerate(special + letters)}, [])
    kind = {"mbart": transformers.MBartTokenizer, "mbart50": transformers.MBart50Tokenizer}[family]
    return kind(vocab=[(piece, -1.0) for piece in dict.fromkeys(special + pieces)])


def save_translator(folder, family):
    (scratch := folder / "scratch").mkdir(parents=True)
    tokenizer = _tokenizer(family, scratch)
    model_type = {"m2m100": "m2m_100", "nllb": "m2m_100", "mbart50": "mbart"}.get(family)
    start = tokenizer.pad_token_id if family.startswith("marian") else tokenizer.eos_token_id
    config = transformers.AutoConfig.for_model(
        model_type or family.removesuffix("-multi"),
        vocab_size=len(tokenizer) + 110 * (family == "m2m100"),
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
        decoder_start_token_id=start,
        forced_eos_token_id=None,
        **_SIZES,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    with torch.no_grad():
        unsettle(model, tokenizer)
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    return str(folder)
