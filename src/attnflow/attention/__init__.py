"""Tokenizers and models: the only place that imports torch or transformers."""

import os
from contextlib import suppress
from pathlib import Path

# On a CPU, page faults in new T x T matrices take half of a long text's pass, so ask for huge
# pages. PyTorch reads this at its first tensor, and warns if Linux has no huge pages.
with suppress(OSError):
    if "[madvise]" in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
