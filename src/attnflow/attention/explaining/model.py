"""A model with its task head, run backwards: what each attention edge adds to a prediction."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnflow.attention.checkpoints.model_info import ModelInfo
from attnflow.attention.explaining.backward import Backward
from attnflow.attention.explaining.linear import Linearised
from attnflow.attention.explaining.pass_inputs import PassInputs
from attnflow.attention.explaining.predicting import PredictingModel
from attnflow.attention.explaining.recompute import checkpointing
from attnflow.attention.explaining.scorer import PredictionScorer
from attnflow.attention.explaining.widening import widened
from attnflow.attention.forward.block_switch import in_trial_spans
from attnflow.attention.forward.collector import Collector
from attnflow.attention.forward.inputs import Inputs
from attnflow.attention.forward.model import Explanation, OnStep
from attnflow.core.arrays import Floats
from attnflow.core.halt import check_halt
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.options.settings import Settings
from attnflow.core.text.objective import Objective
from attnflow.core.text.records import Encoding
from attnflow.errors import ModelError, SentenceError, first_line

# Between spans, a longer text's layers are run again in the backward pass, instead of being kept.
_KEPT_TOKENS = 512


class GradientModel(PredictingModel):
    always_has_head = False  # Its `Modality` sets it.

    def __init__(
        self, network: Any, info: ModelInfo, name: str, tokenizer: Any, inputs: Inputs | None = None
    ) -> None:
        super().__init__(network, info, name, tokenizer, inputs)
        self._checked: set[bool] = set()  # By whether the weights are relevance.
        self._kept_tokens = _KEPT_TOKENS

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
                    rows = PassInputs([self.scorer_for(tokens, objective, trial)])
                    self.head.centre(lambda: self.trace(rows).outputs[0][0])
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
        if not (spec.settings.needs_task_head or self.always_has_head):
            return super().edge_weights(spec, encodings)
        objectives = objectives or [Objective()] * len(encodings)
        return self.run_or_diagnose(lambda: self._weigh(spec, encodings, objectives, on_step))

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

    def _weigh_a_trial(self, conserved: bool) -> Floats:
        if not conserved:
            return super()._weigh_a_trial(conserved)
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
    ) -> Explanation | None:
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
        return explanation_of(scorer, outputs, None)

    def _prepare(self, rows: PassInputs, settings: Settings) -> Backward:
        linear = Linearised(partial(self.is_attention, rows), self.device)
        with ExitStack() as stack:
            if self._blocks.in_use and rows.width > self._kept_tokens:
                stack.enter_context(checkpointing(self.stack, linear.running))
            if settings.weighting.conserved:
                stack.enter_context(linear.running(self.network))
            trace = self.trace(rows, layers=True)
        check = partial(self._check_predictors, rows.predicting)
        return Backward(trace, rows, settings.weighting, linear, check, self._blocks.in_use)

    def _weigh_steps(self, spec: NetworkSpec, backward: Backward, on_step: OnStep) -> None:
        """Attribute each step of an answer in turn. Memory holds one step's weights at a time."""
        encoding = backward.rows.scorers[0].sentence.encoding
        backward, scores = backward.for_steps(spec.kind.of_answer(encoding).groups)
        for read, score in zip(spec.kind.steps(encoding), scores, strict=False):
            check_halt()

            def one_pass(_: object, collector: Collector, score: Tensor = score) -> None:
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
                explanation_of(scorer, out, norm) if len(out[0]) else None
                for (scorer, out), norm in zip(answered, norms, strict=True)
            ]

    def _check_predictors(self, predicting: Tensor, last_gradient: Tensor) -> None:
        if not self.info.hybrid and (last_gradient.abs().amax((1, 3)).cpu()[~predicting] > 0).any():
            raise SentenceError(
                f"{self.name} does not predict from its {self.task.predictor} token, as attnflow "
                "expects of it"
            )


def explanation_of(
    scorer: PredictionScorer, outputs: list[Tensor], norms: Floats | None
) -> Explanation:
    prediction = scorer.describe(outputs)
    norms = None if norms is None else norms[: len(scorer.sentence.encoding)]
    return Explanation(prediction, scorer.objective, norms, scorer.token_probabilities(outputs))
