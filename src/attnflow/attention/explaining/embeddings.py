"""Everything that a model looks up by token id, joined into one embedding for each token.

Most models have one table. Gemma 3n and Gemma 4 have a second, which feeds every layer. Relevance
must count it as the token's, and hiding a token must replace it too.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor


class Embedded(Protocol):
    """The input of a model's first layer. Relevance starts there, and tokens are hidden there."""

    @property
    def baseline(self) -> Tensor:
        """What takes the place of a hidden token."""

    def editing(self, edit: Callable[[Tensor], Tensor]) -> AbstractContextManager[list[Tensor]]:
        """See `Embeddings.editing`."""


class Embeddings:
    def __init__(self, stack: Any, config: Any, mask_id: int | None) -> None:
        extra_tables = [
            module
            for name, module in stack.named_modules()
            if name.rpartition(".")[2] == "embed_tokens_per_layer"
        ]
        self._tables = [stack.get_input_embeddings(), *extra_tables]
        # Gemma's and NLLB's tokenizers have a mask token too, which those models never learned.
        learned = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        self._mask_id = mask_id if learned and not getattr(config, "is_decoder", False) else None

    @cached_property
    def baseline(self) -> Tensor:
        """The baseline embedding that replaces a hidden token: the mask token's, in a model that
        was trained with one, and otherwise the mean of all embeddings.
        """
        first = self._tables[0].weight
        return torch.cat([self._baseline_of(table).to(first) for table in self._tables])

    @contextmanager
    def editing(self, edit: Callable[[Tensor], Tensor]) -> Iterator[list[Tensor]]:
        """Within the block, the model receives `edit(embeddings)`. The yielded list is filled with
        the unedited embeddings (row, position, width), as a leaf of the autograd graph.
        """
        main, *extra_tables = self._tables
        embedded: list[Tensor] = []
        parts: dict[Any, Tensor] = {}

        def look_up(module: Any, inputs: Any, output: Tensor) -> Tensor:
            if output.ndim < 3:  # A multimodal model also looks up its padding token.
                return output
            extra = (_look_up_rows(table, inputs[0]).to(output) for table in extra_tables)
            found = [output, *extra]
            embedded.append(torch.cat(found, -1).detach().requires_grad_(torch.is_grad_enabled()))
            edited = edit(embedded[-1]).split([part.shape[-1] for part in found], -1)  # type: ignore[no-untyped-call]
            parts.update(zip(self._tables, edited, strict=True))
            return parts[main].clone()  # Some models add to their embeddings in place.

        def replace(module: Any, inputs: Any, output: Tensor) -> Tensor:
            return parts[module].to(output)

        with ExitStack() as hooks:
            hooks.enter_context(main.register_forward_hook(look_up))
            for table in extra_tables:
                hooks.enter_context(table.register_forward_hook(replace))
            yield embedded

    def _baseline_of(self, table: Any) -> Tensor:
        mask_id = self._mask_id
        ids = torch.arange(len(table.weight)) if mask_id is None else torch.tensor([mask_id])
        sums = (_look_up_rows(table, part).float().sum(0) for part in ids.split(4096))  # type: ignore[no-untyped-call]
        return torch.stack(list(sums)).sum(0) / len(ids)


def _look_up_rows(table: Any, ids: Tensor) -> Any:
    """Look up ids, bypassing the table's hooks. As in Gemma 3n, ids out of range get row 0."""
    return table.forward(ids.where(ids < len(table.weight), 0).to(table.weight.device))
