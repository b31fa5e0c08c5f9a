"""The two texts of a pair as an embedding model reads them: apart, each after its own prompt."""

import copy
from typing import Any, NamedTuple

from tokenizers import normalizers

from attnflow.attention.checkpoints.embedders import Embedder


class Apart(NamedTuple):
    """The members of the `tokenizers` library's encoding of a pair. Each text has its own special
    tokens, and the segment says which text a token is in. A prompt's tokens are in neither text.
    """

    ids: list[int]
    offsets: list[tuple[int, int]]
    sequence_ids: list[int | None]
    type_ids: list[int]
    unpooled: list[bool]


class PairEncoder:
    def __init__(self, backend: Any, embedder: Embedder, special_tokens: bool) -> None:
        self._prompts = embedder.query_prompt, embedder.document_prompt
        self._n_unpooled = [
            0 if embedder.pools_prompt else _prompt_length(backend, prompt, special_tokens)
            for prompt in self._prompts
        ]

    def with_prompts(self, pair: tuple[str, str]) -> list[str]:
        """A text that begins with its prompt already does not get it twice."""
        return [p + text.removeprefix(p) for p, text in zip(self._prompts, pair, strict=True)]

    def join(self, pair: tuple[str, str], encoded: list[Any]) -> Apart:
        """`encoded` has the tokens of `with_prompts(pair)`."""
        joined = Apart([], [], [], [], [])
        for side, (text, read) in enumerate(zip(pair, self.with_prompts(pair), strict=True)):
            tokens, added = encoded[side], len(read) - len(text)
            for sequence, (start, end) in zip(tokens.sequence_ids, tokens.offsets, strict=True):
                in_prompt = added > 0 and end <= added
                joined.sequence_ids.append(None if sequence is None or in_prompt else side)
                joined.offsets.append((max(start - added, 0), max(end - added, 0)))
            joined.ids.extend(tokens.ids)
            joined.type_ids.extend([side] * len(tokens))
            joined.unpooled.extend(n < self._n_unpooled[side] for n in range(len(tokens)))
        return joined


def lower_casing(backend: Any) -> Any:
    """A copy of a tokenizer that reads in lower case. Its offsets still count in the original."""
    backend = copy.deepcopy(backend)
    inner = backend.backend_tokenizer
    inner.normalizer = normalizers.Sequence(
        [normalizers.Lowercase(), *filter(None, [inner.normalizer])]
    )
    return backend


def _prompt_length(backend: Any, prompt: str, special_tokens: bool) -> int:
    """As sentence-transformers counts it: the prompt's tokens alone, without a closing one."""
    if not prompt:
        return 0
    ids = backend(prompt, add_special_tokens=special_tokens)["input_ids"]
    return len(ids) - (ids[-1] in backend.all_special_ids)
