"""An encoder-decoder, as one model over source and decoder tokens. `Sides` maps its layers."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from attnflow.attention.checkpoints.model_info import ModelInfo
from attnflow.attention.explaining.backward import Trace
from attnflow.attention.explaining.model import GradientModel
from attnflow.attention.explaining.pass_inputs import PassInputs
from attnflow.core.network.sides import Sides
from attnflow.core.text.records import Encoding


def with_head(network: Any, info: ModelInfo, name: str, tokenizer: Any) -> GradientModel:
    return (TwoSidedModel if info.encoder_layers else GradientModel)(network, info, name, tokenizer)


class TwoSidedModel(GradientModel):
    """The rows of a pass are variants of one sentence, so none is padded."""

    def trace(
        self,
        rows: PassInputs,
        edit: Callable[[Tensor], Tensor] = Tensor.clone,
        *,
        layers: bool = False,
    ) -> Trace:
        source, decoded = self._ids(rows.encodings)
        tables = [self.stack.get_input_embeddings(), self.network.get_decoder().embed_tokens]
        embedded = torch.cat([tables[0](source), tables[1](decoded).to(self.device)], 1).detach()
        edited = edit(embedded.requires_grad_(torch.is_grad_enabled()))
        parts = iter([edited[:, : source.shape[1]].clone(), edited[:, source.shape[1] :].clone()])
        predicting = rows.predicting[:, source.shape[1] :]
        with ExitStack() as stack:
            for table in set(tables):
                stack.enter_context(table.register_forward_hook(lambda *_: next(parts)))
            narrowed = stack.enter_context(self.head.only_logits(predicting))
            found = self._run_both_sides(source, decoded, layers)
        outputs = rows.by_sentence(self.head.by_row(found, rows, narrowed=True))
        if not layers:
            return Trace(outputs, embedded, (), (), {}, self.layer_spans(rows))
        encoder_states = found.encoder_hidden_states[1:]
        decoder_states = found.decoder_hidden_states[1:]
        after = dict(enumerate(encoder_states))
        after |= {len(encoder_states) + 2 * n + 1: x for n, x in enumerate(decoder_states)}
        attention = self._attention_blocks(found, rows.encodings)
        return Trace(outputs, embedded, attention, (), after, self.layer_spans(rows), *narrowed)

    def layer_spans(self, rows: PassInputs) -> list[tuple[range, range]]:
        return self._spans_of(rows.encodings[0])

    def _spans_of(self, encoding: Encoding) -> list[tuple[range, range]]:
        n_source = int((~encoding["decoded"]).sum())
        positions = {False: range(n_source), True: range(n_source, len(encoding))}
        sides = Sides.of(self.info.n_layers, self.info.encoder_layers or 0)
        return [(positions[queries], positions[keys]) for queries, keys in zip(*sides, strict=True)]

    @torch.inference_mode()
    def _run(self, encodings: Sequence[Encoding]) -> Sequence[Tensor]:
        blocks = self._attention_blocks(
            self._run_both_sides(*self._ids(encodings), layers=True), encodings
        )
        length, squares = len(encodings[0]), []
        for block, (queries, keys) in zip(blocks, self._spans_of(encodings[0]), strict=True):
            squares.append(block.new_zeros((*block.shape[:2], length, length)))
            squares[-1][..., queries.start : queries.stop, keys.start : keys.stop] = block
        return squares

    def _ids(self, encodings: Sequence[Encoding]) -> tuple[Tensor, Tensor]:
        ids, decoded = self.inputs.of(encodings)["input_ids"], torch.tensor(encodings[0]["decoded"])
        return ids[:, ~decoded], ids[:, decoded]

    def _run_both_sides(self, source: Tensor, decoded: Tensor, layers: bool) -> Any:
        wanted = {"output_attentions": layers, "output_hidden_states": layers}
        return self.network(
            input_ids=source, decoder_input_ids=decoded, **wanted, use_cache=False, return_dict=True
        )

    def _attention_blocks(self, found: Any, encodings: Sequence[Encoding]) -> list[Tensor]:
        pairs = zip(found.decoder_attentions, found.cross_attentions, strict=True)
        blocks = [*found.encoder_attentions, *chain.from_iterable(pairs)]
        expected = [(self.info.n_heads, len(q), len(k)) for q, k in self._spans_of(encodings[0])]
        if [block.shape[1:] for block in blocks] != expected:
            self._expected.refuse("attention of other shapes than an encoder's and a decoder's")
        return blocks
