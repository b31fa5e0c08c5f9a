"""The paper's way, as a program: one sentence at a time, SciPy for each head, nothing stored.

It prints each sentence's values as JSON. Its edges run from key to query, to match `run`'s.
"""

import json
import sys
from pathlib import Path

import torch
import transformers

from benchmarks.peers import scipy_dinic


def main(name: str, corpus: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager")
    for line in filter(str.strip, corpus.read_text(encoding="utf-8").split("\n")):
        inputs = tokenizer(line, return_tensors="pt", truncation=True)
        with torch.inference_mode():
            attention = torch.cat(model(**inputs, output_attentions=True).attentions)
        heads = attention.permute(1, 0, 3, 2).numpy()
        print(json.dumps([scipy_dinic(network)() for network in heads]))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
