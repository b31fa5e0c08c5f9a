"""python -m benchmarks.eager MODEL FILE TOKENS [sdpa]: the seconds of transformers' own pass.

It keeps no attention and computes no logits, in a process that attnflow has not tuned.
"""

import os
import sys
import timeit
from pathlib import Path

if __name__ == "__main__":
    os.environ.pop("THP_MEM_ALLOC_ENABLE", None)
    import torch
    import transformers

    name, file, n_tokens, *fused = sys.argv[1:]
    ids = transformers.AutoTokenizer.from_pretrained(name)(Path(file).read_text("utf-8")).input_ids
    ids = torch.tensor([ids[: int(n_tokens)]])
    model = transformers.AutoModel.from_pretrained(
        name, attn_implementation=(*fused, "eager")[0], dtype="float32"
    )
    with torch.inference_mode():
        print(min(timeit.repeat(lambda: model(ids, use_cache=False), number=1, repeat=2)))
