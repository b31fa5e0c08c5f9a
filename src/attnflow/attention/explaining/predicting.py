"""A model with its task head, run forwards: its predictions and its answers."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnflow.attention.checkpoints.model_info import ModelInfo
from attnflow.attention.checkpoints.task import EXTRACTIVE_QA, SIMILARITY, require_task
from attnflow.attention.explaining.backward import Trace
from attnflow.attention.explaining.embeddings import Embedded, Embeddings
from attnflow.attention.explaining.generation import GreedyWriter, as_answer
from attnflow.attention.explaining.head import Head
from attnflow.attention.explaining.pass_inputs import PassInputs
from attnflow.attention.explaining.scorer import PredictionScorer
from attnflow.attention.explaining.similarity import SimilarityScorer
from attnflow.attention.forward.inputs import Inputs, TextInputs
from attnflow.attention.forward.model import Explanation, Model
from attnflow.attention.tokenizing.token_texts import TokenTexts
from attnflow.core.arrays import Floats
from attnflow.core.network.predictors import predictors
from attnflow.core.options.settings import Settings
from attnflow.core.text.context import (
    SentenceChances,
    logarithms,
    sentence_probabilities,
    sum_by_sentence,
    without,
)
from attnflow.core.text.objective import Objective
from attnflow.core.text.records import Answer, Encoding
from attnflow.errors import SentenceError

# With fewer tokens, an operation that mixes them without conserving relevance would hardly show.
_TRIAL_TOKENS = 24


class PredictingModel(Model):
    """A Hugging Face model (`network`) with its output head, and `requires_grad` off."""

    def __init__(
        self, network: Any, info: ModelInfo, name: str, tokenizer: Any, inputs: Inputs | None = None
    ) -> None:
        super().__init__(network, info, name, inputs)
        self.task = require_task(info.task, name)
        self.head = Head(network, self.task, info.embedder)
        self._tokenizer = tokenizer
        if self.task.pooled and self.task.predictor != "first":
            self._can_pad = False  # Pooling the last token, or all tokens, would read the padding.

    @cached_property
    def embedded(self) -> Embedded:
        return Embeddings(self.stack, self.network.config, self._tokenizer.mask_token_id)

    @cached_property
    def _token_texts(self) -> TokenTexts:
        return TokenTexts(self._tokenizer)

    @cached_property
    def _writer(self) -> GreedyWriter:
        assert isinstance(self.inputs, TextInputs)
        return GreedyWriter(self.network, self.inputs, self.dtype, self.info.rope_switch)

    def trial_sentence(self) -> tuple[Encoding, Objective]:
        """A made-up input, so that a model's limits are not blamed on a real sentence."""
        tokens = self.inputs.made_up(_TRIAL_TOKENS)
        tokens["kept"] = tokens["mask"][-1] = tokens["target"][-1] = True
        if self.task.kind == SIMILARITY:
            tokens["segment"][len(tokens) // 2 :] = 1
        context = ("",) * len(tokens) if self.task.kind == EXTRACTIVE_QA else ()
        return tokens, Objective(context=context)

    def generate(self, prompts: Sequence[Encoding], settings: Settings) -> list[Answer]:
        most, stops = settings.generate or 0, settings.stop_tokens or ()

        @torch.inference_mode()
        def work() -> list[list[int]]:
            with self.in_blocks(settings):
                # One extra token distinguishes a truncated answer from one that just fits.
                return self._writer.write(prompts, most + 1, stops)

        return [
            as_answer(ids[:most], self._token_texts, stops)._replace(truncated=ids[-1] not in stops)
            for ids in self.run_or_diagnose(work)
        ]

    def log_probabilities(
        self, encoding: Encoding, objective: Objective, settings: Settings
    ) -> Floats:
        """Of each token of an answer."""
        rows = PassInputs([self.scorer_for(encoding, objective, settings)])
        ids = torch.from_numpy(encoding["id"][encoding["answer"]].astype(np.int64))

        @torch.inference_mode()
        def work() -> Floats:
            with self.in_blocks(settings):
                logits = self.trace(rows).outputs[0][0].cpu().double()
            return logits.log_softmax(-1)[range(len(ids)), ids].numpy()

        return self.run_or_diagnose(work)

    def measure_context(
        self, encoding: Encoding, found: Explanation, settings: Settings
    ) -> SentenceChances | None:
        if found.probabilities is None or not settings.spans:
            return None
        with_context = logarithms(found.probabilities)
        has_context = encoding["context"].any()
        if settings.context_field and not has_context:  # The field is empty.
            others = with_context
        elif not has_context or (shorter := without(encoding, encoding["context"])) is None:
            others = np.full_like(with_context, np.nan)
        else:
            others = self.log_probabilities(shorter, found.objective, settings)
            if not np.isfinite(others).all():
                raise SentenceError("without the context, the model's output is NaN or infinite")
        falls = sum_by_sentence(encoding, with_context - others)
        return SentenceChances(sentence_probabilities(encoding, found.probabilities), falls)

    def scorer_for(
        self, encoding: Encoding, objective: Objective, settings: Settings
    ) -> PredictionScorer:
        if self.head.embedder:
            return SimilarityScorer(encoding, self.head.embedder, settings.weighting.conserved)
        if settings.label and self.task.pooled and not objective.label:
            raise SentenceError("its run did not store the class that is explained; repeat the run")
        flags = predictors(encoding, settings)
        return PredictionScorer(self.task, encoding, flags, objective, self._token_texts)

    def trace(
        self,
        rows: PassInputs,
        edit: Callable[[Tensor], Tensor] = Tensor.clone,
        *,
        layers: bool = False,
    ) -> Trace:
        """Run a forward pass on `edit(embeddings)`. `layers` keeps attention and hidden states."""
        if not self._can_pad and min(map(len, rows.encodings)) < rows.width:
            raise SentenceError("this model cannot be padded, so its labels must be single tokens")
        wanted = {"output_attentions": layers, "output_hidden_states": layers}
        if self._blocks.in_use:  # It hands its attention over itself.
            wanted |= {"output_attentions": False, "use_cache": False}
        with (
            self.head.taking_batches(),
            self.embedded.editing(edit) as embedded,
            self.head.only_logits(rows.predicting) as narrowed,
        ):
            found = self._call(**self.inputs.of(rows.encodings), **wanted, return_dict=True)
        outputs = rows.by_sentence(self.head.by_row(found, rows, bool(narrowed)))
        attention: Sequence[Tensor] = ()
        if wanted["output_attentions"]:
            attention = self._expected.within(found, rows.encodings)
        states = getattr(found, "hidden_states", None) or ()
        numbers = self.info.layers or range(self.info.n_layers)
        after = {layer: states[1 + n] for layer, n in enumerate(numbers) if n + 1 < len(states)}
        spans = self.layer_spans(rows)
        return Trace(outputs, embedded[0], attention, states, after, spans, *narrowed)

    def _call(self, **inputs: Any) -> Any:
        return self.network(**inputs)

    def needs_own_pass(self, encoding: Encoding) -> bool:
        """Answers need a backward pass per step, and encoder-decoders cannot be padded."""
        return bool(encoding["answer"].any() or self.info.encoder_layers)

    def layer_spans(self, rows: PassInputs) -> list[tuple[range, range]]:
        """The positions of each layer's queries and keys."""
        return [(range(rows.width), range(rows.width))] * self.info.n_layers

    def is_attention(self, rows: PassInputs, weights: Tensor) -> bool:
        """Whether a softmax's output is attention, perhaps with an extra column for a sink."""
        return weights.ndim > 2 and any(
            weights.shape[-2] == len(queries)
            and weights.shape[-1] >= len(keys)
            and weights.shape[:-2].numel() == len(rows.encodings) * self.info.n_heads
            for queries, keys in set(self.layer_spans(rows))
        )

    def _passes(self, encodings: Sequence[Encoding], memory: int) -> Iterator[Sequence[Encoding]]:
        if self.needs_own_pass(encodings[0]):
            return ([encoding] for encoding in encodings)
        return super()._passes(encodings, memory)
