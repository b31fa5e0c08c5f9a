"""A model with its task head: its predictions, its answers, and the attributions for them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnflow.attention.checkpoints.model_info import ModelInfo
from attnflow.attention.checkpoints.task import EXTRACTIVE_QA, SIMILARITY, TAGGER, require_task
from attnflow.attention.devices import in_float64
from attnflow.attention.explaining.backward import Backward, Trace
from attnflow.attention.explaining.centring import CentredHead
from attnflow.attention.explaining.embeddings import Embeddings
from attnflow.attention.explaining.generation import GreedyWriter, as_answer
from attnflow.attention.explaining.linear import Linearised
from attnflow.attention.explaining.pass_inputs import PassInputs
from attnflow.attention.explaining.recompute import checkpointing
from attnflow.attention.explaining.scorer import PredictionScorer
from attnflow.attention.explaining.similarity import SimilarityScorer, embed
from attnflow.attention.explaining.widening import widened
from attnflow.attention.forward.collector import Collector
from attnflow.attention.forward.model import Explanation, Model, OnStep, in_trial_spans
from attnflow.attention.tokenizing.token_texts import TokenTexts
from attnflow.core.arrays import Floats
from attnflow.core.halt import check_halt
from attnflow.core.network.predictors import predictors
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.options.settings import Settings
from attnflow.core.text.objective import Objective
from attnflow.core.text.records import Answer, Encoding
from attnflow.errors import ModelError, SentenceError, first_line

# With fewer tokens, an operation that mixes them without conserving relevance would hardly show.
_TRIAL_TOKENS = 24
# Between spans, a longer text's layers are run again in the backward pass, instead of being kept.
_KEPT_TOKENS = 512


class GradientModel(Model):
    """A Hugging Face model (`network`) with its output head, and `requires_grad` off."""

    def __init__(self, network: Any, info: ModelInfo, name: str, tokenizer: Any) -> None:
        super().__init__(network, info, name)
        self._token_texts = TokenTexts(tokenizer)
        self.task = require_task(info.task, name)
        self.embedded = Embeddings(self._stack, network.config, tokenizer.mask_token_id)
        self._centred: CentredHead | None = None
        # A head that pools the last token, or all tokens, would read the padding.
        self._can_pad &= not self.task.pooled or self.task.predictor == "first"
        self._checked: set[bool] = set()
        self._kept_tokens = _KEPT_TOKENS

    def trial_sentence(self) -> tuple[Encoding, Objective]:
        """A made-up input, so that a model's limits are not blamed on a real sentence."""
        tokens = self._probe_tokens(_TRIAL_TOKENS)
        tokens["kept"] = tokens["mask"][-1] = tokens["target"][-1] = True
        tokens["segment"][len(tokens) // 2 :] = self.task.kind == SIMILARITY
        return tokens, Objective(context=("",) * len(tokens) * (self.task.kind == EXTRACTIVE_QA))

    def check_weighting(self, settings: Settings) -> None:
        """Try `settings.weights` once on a short input. Relevance must add up to the score."""
        conserved = settings.weighting.conserved
        if conserved in self._checked or not settings.weighting.explains:
            return
        tokens, objective = self.trial_sentence()
        trial = Settings(
            self.name, heads="mean", weights=settings.weights, predictor=self.task.predictor
        )
        widen = conserved and self.dtype != torch.float32  # 16-bit rounding would hide a fault.
        try:
            with self.in_trial():
                if self.task.predicts_tokens and not self._checked:
                    self._centre(PassInputs([self.scorer_for(tokens, objective, trial)]))
                with widened() if widen else nullcontext():
                    self._weigh(self.info.network(trial), [tokens], [objective], None)
        except ModelError:
            raise
        except Exception as error:
            what, fix = ("relevance", "signed") if conserved else ("gradients", "attention")
            raise ModelError(
                f"{self.name} gives no usable {what} on {self.device}: {first_line(error)}. "
                f"Choose another --model, or --weights {fix}."
            ) from error
        self._checked.add(conserved)

    def edge_weights(
        self,
        spec: NetworkSpec,
        encodings: Sequence[Encoding],
        objectives: Sequence[Objective] = (),
        on_step: OnStep | None = None,
    ) -> tuple[Floats, list[Explanation | None]]:
        """Unscaled edge weights. A sentence with nothing to predict gets zeros."""
        if not spec.settings.needs_task_head:
            return super().edge_weights(spec, encodings)
        objectives = objectives or [Objective()] * len(encodings)
        return self.run_or_diagnose(lambda: self._weigh(spec, encodings, objectives, on_step))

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

    def scorer_for(
        self, encoding: Encoding, objective: Objective, settings: Settings
    ) -> PredictionScorer:
        if self.task.embedder:
            return SimilarityScorer(encoding, self.task.embedder, settings.weighting.conserved)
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
        with ExitStack() as stack:
            stack.enter_context(self._with_pad_id())
            embedded = stack.enter_context(self.embedded.editing(edit))
            narrowed = stack.enter_context(self._only_logits(lambda x: x[rows.predicting][None]))
            wanted = {"output_attentions": layers, "output_hidden_states": layers}
            wanted |= {"output_attentions": False, "use_cache": False} if self._blockwise else {}
            found = self.network(**self._inputs(rows.encodings), **wanted, return_dict=True)
        outputs = rows.by_sentence(self._by_row(found, rows, bool(narrowed)))
        attention = self._layers(found, rows.encodings) if wanted["output_attentions"] else ()
        states = getattr(found, "hidden_states", None) or ()
        numbers = self.info.layers or range(self.info.n_layers)
        after = {layer: states[1 + n] for layer, n in enumerate(numbers) if n + 1 < len(states)}
        spans = self.layer_spans(rows)
        return Trace(outputs, embedded[0], attention, states, after, spans, *narrowed)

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

    @cached_property
    def _writer(self) -> GreedyWriter:
        probe, switch = self._probe_tokens(4), self.info.rope_switch
        return GreedyWriter(self.network, self._prompt_inputs, probe, self.dtype, switch)

    def _prompt_inputs(self, prompts: Sequence[Encoding]) -> dict[str, Tensor]:
        backwards = self._inputs([prompt[::-1] for prompt in prompts])  # To pad on the left.
        return {name: backwards[name].flip(1) for name in ("input_ids", "attention_mask")}

    @contextmanager
    def _only_logits(self, choose: Callable[[Tensor], Tensor]) -> Iterator[list[Tensor]]:
        """Compute logits only for the hidden states that `choose` picks: at every position, they
        would cost more than the layers.

        Afterwards the yielded list holds those hidden states, if `choose` was applied.
        """
        chosen: list[Tensor] = []

        def select(module: Any, inputs: Any) -> Any:
            chosen[:] = [choose(inputs[0])]
            return (*chosen, *inputs[1:])

        head = self.task.predicts_tokens and self.network.get_output_embeddings()
        centred = torch.is_grad_enabled() and self._centred
        with (
            head.register_forward_pre_hook(select) if head else nullcontext(),
            centred.in_use() if centred else nullcontext(),
        ):
            yield chosen

    @torch.inference_mode(False)
    @torch.no_grad()
    def _centre(self, trial: PassInputs) -> None:
        head = self.network.get_output_embeddings()
        self._centred = CentredHead.of(head, lambda: self.trace(trial).outputs[0][0])

    def _by_row(self, found: Any, rows: PassInputs, narrowed: bool) -> Sequence[Tensor]:
        """Each row's logits (prediction, class), in float64 for an exact softmax."""
        if embedder := self.task.embedder:  # In the place of logits, each text's embedding.
            texts = zip(in_float64(found.last_hidden_state), rows.encodings, strict=True)
            return [embed(states[: len(row)], row, embedder) for states, row in texts]
        if self.task.kind == EXTRACTIVE_QA:
            ends = in_float64(torch.stack([found.start_logits, found.end_logits], 1))
            return [each[:, : len(row)] for each, row in zip(ends, rows.encodings, strict=True)]
        if self.task.pooled:
            return in_float64(found.logits)[:, None].unbind()
        assert self.task.predicts_tokens or self.task.kind == TAGGER
        logits = found.logits[0] if narrowed else found.logits[rows.predicting]
        if rows.encodings[0]["answer"].any():  # An answer's logits would fill memory in float64.
            return logits.float().view(len(rows.encodings), -1, logits.shape[-1]).unbind()  # type: ignore[no-any-return]
        return torch.split(in_float64(logits), rows.predicting.sum(-1).tolist())

    def _passes(self, encodings: Sequence[Encoding], memory: int) -> Iterator[Sequence[Encoding]]:
        if self.needs_own_pass(encodings[0]):
            return ([encoding] for encoding in encodings)
        return super()._passes(encodings, memory)

    def _weigh(
        self,
        spec: NetworkSpec,
        encodings: Sequence[Encoding],
        objectives: Sequence[Objective],
        on_step: OnStep | None,
    ) -> tuple[Floats, list[Explanation | None]]:
        settings, explanations = spec.settings, list[Explanation | None]()

        def one_pass(together: Sequence[Encoding], collector: Collector) -> None:
            pairs = zip(together, objectives[len(explanations) :], strict=False)
            rows = PassInputs([self.scorer_for(*each, settings) for each in pairs])
            if not settings.weighting.explains:
                explanations.append(self._plain_attention(settings, rows, collector))
                return
            with self.in_blocks(settings, possible=rows.is_plain), torch.enable_grad():
                backward = self._prepare(rows, settings)
                if on_step and spec.weighs_steps:
                    self._weigh_steps(spec, backward, on_step)
                explanations.extend(self._explain(backward, collector))

        return self._collect_for(spec, encodings, one_pass), explanations

    def _pool_a_trial(self, conserved: bool) -> Floats:
        if not conserved:
            return super()._pool_a_trial(conserved)
        tokens, objective = self.trial_sentence()
        settings = Settings(self.name, weights="relevance", nodes="spans")
        spec = self.info.network(replace(settings, predictor=self.task.predictor))
        kept, self._kept_tokens = self._kept_tokens, 0
        try:
            return self._weigh(spec, [in_trial_spans(tokens)], [objective], None)[0]
        finally:
            self._kept_tokens = kept

    def _plain_attention(
        self, settings: Settings, rows: PassInputs, collector: Collector
    ) -> Explanation:
        """Collect the attention of a prompt and its answer, with no backward pass."""
        outputs: list[Tensor] = []

        @torch.inference_mode()
        def run() -> Iterator[Tensor]:
            trace = self.trace(rows, layers=True)
            outputs.extend(trace.outputs[0])
            return (trace.pad(*layer) for layer in enumerate(trace.attention))

        with self.in_blocks(settings, collector.add) as blockwise:
            if blockwise:
                run()
            else:
                self._forward(rows.encodings, collector, run)
        (scorer,) = rows.scorers
        return _explanation(scorer, outputs, None)

    def _prepare(self, rows: PassInputs, settings: Settings) -> Backward:
        linear = Linearised(partial(self.is_attention, rows), self.device)
        with ExitStack() as stack:
            if self._blockwise and rows.width > self._kept_tokens:
                stack.enter_context(checkpointing(self._stack, linear.running))
            if settings.weighting.conserved:
                stack.enter_context(linear.running(self.network))
            trace = self.trace(rows, layers=True)
        check = partial(self._check_predictors, rows.predicting)
        return Backward(trace, rows, settings.weighting, linear, check, self._blockwise)

    def _weigh_steps(self, spec: NetworkSpec, backward: Backward, on_step: OnStep) -> None:
        """Attribute each step of an answer in turn. Memory holds one step's weights at a time."""
        (encoding,) = backward.rows.encodings
        backward, scores = backward.for_steps(spec.kind.of_answer(encoding).groups)
        for read, score in zip(spec.kind.steps(encoding), scores, strict=False):
            check_halt()

            def one_pass(_: Any, collector: Collector, score: Tensor = score) -> None:
                backward.collect([score], collector, again=True)

            on_step(self._collect_for(spec, [read], one_pass))

    def _explain(self, backward: Backward, collector: Collector) -> list[Explanation | None]:
        rows = backward.rows
        answered = list(zip(rows.scorers, backward.trace.outputs, strict=True))
        # Sentences are independent, so one backward pass of their summed scores serves all.
        scores = [each.score(out) if len(out[0]) else out[0].sum() for each, out in answered]
        to_inputs = backward.collect(scores, collector, again=False)
        with torch.no_grad():
            original = to_inputs.float() * rows.own[..., None].to(to_inputs.device)
            norms = rows.fold_nodes(original).norm(dim=-1).cpu().numpy()
            return [
                _explanation(scorer, out, norm) if len(out[0]) else None
                for (scorer, out), norm in zip(answered, norms, strict=True)
            ]

    def _check_predictors(self, predicting: Tensor, last_gradient: Tensor) -> None:
        if not self.info.hybrid and (last_gradient.abs().amax((1, 3)).cpu()[~predicting] > 0).any():
            raise SentenceError(
                f"{self.name} does not predict from its {self.task.predictor} token, as attnflow "
                "expects of it"
            )

    @contextmanager
    def _with_pad_id(self) -> Iterator[None]:
        """A decoder's classifier refuses any batch, even unpadded, without a `pad_token_id`."""
        config = self.network.config
        padding = getattr(config, "pad_token_id", None)
        config.pad_token_id = -1 if padding is None else padding
        try:
            yield
        finally:
            config.pad_token_id = padding


def _explanation(
    scorer: PredictionScorer, outputs: list[Tensor], norms: Floats | None
) -> Explanation:
    prediction = scorer.describe(outputs)
    norms = None if norms is None else norms[: len(scorer.sentence.encoding)]
    return Explanation(prediction, scorer.objective, norms, scorer.token_probabilities(outputs))
