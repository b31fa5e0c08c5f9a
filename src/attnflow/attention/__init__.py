"""Tokenizers and models: the only place that imports torch or transformers."""

import os
from contextlib import suppress
from pathlib import Path

# On a CPU, half of a long text's pass went on page faults in fresh T x T matrices. With this,
# PyTorch asks for huge pages. It reads it at its first tensor, and warns where Linux has none.
with suppress(OSError):
    if "[madvise]" in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
