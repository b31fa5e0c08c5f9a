"""A model with its trained head: what it predicts or writes, and the weights that explain that."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnflow.attention.checkpoints.generation_config import generation_of, stop_ids
from attnflow.attention.checkpoints.model_info import ModelInfo
from attnflow.attention.checkpoints.task import ANSWER, TAGGER, require_task
from attnflow.attention.devices import full_precision
from attnflow.attention.explaining.backward import Backward, Trace
from attnflow.attention.explaining.centring import CentredHead
from attnflow.attention.explaining.embeddings import Embeddings
from attnflow.attention.explaining.generation import as_answer, write_greedily
from attnflow.attention.explaining.linear import Linearised
from attnflow.attention.explaining.pass_inputs import PassInputs
from attnflow.attention.explaining.question import Question
from attnflow.attention.explaining.widening import widened
from attnflow.attention.forward.collector import Collector
from attnflow.attention.forward.model import Explanation, Model, ScoreStep
from attnflow.attention.tokenizing.token_texts import TokenTexts
from attnflow.core.arrays import Floats
from attnflow.core.halt import check_halt
from attnflow.core.network.predictors import predictors
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.options.settings import Settings
from attnflow.core.text.answers import up_to_step
from attnflow.core.text.objective import Choice, Objective
from attnflow.core.text.records import Answer, Encoding
from attnflow.errors import ModelError, SentenceError, first_line

# An operation that mixes tokens without conserving relevance hardly shows in a few of them.
_TRIAL_TOKENS = 24


class GradientModel(Model):
    """A network with its trained head. None of its weights may ask for a gradient."""

    def __init__(self, network: Any, info: ModelInfo, name: str, tokenizer: Any) -> None:
        super().__init__(network, info, name)
        self.network, self._token_texts = network, TokenTexts(tokenizer)
        self.task = require_task(info.task, name)
        self.embedded = Embeddings(self._stack, network.config, tokenizer.mask_token_id)
        self._stops = stop_ids(generation_of(network), tokenizer)
        self._centred: CentredHead | None = None
        # These read the last token, or all of them, and would find that among the padding.
        self._pads &= not self.task.pooled or self.task.predictor == "first"
        self._proven: set[bool] = set()

    def trial_sentence(self) -> tuple[Encoding, Objective]:
        """A made-up input, for finding out what the model can do before any sentence is blamed."""
        tokens = self._probe_tokens(_TRIAL_TOKENS)
        tokens["kept"] = tokens["mask"][-1] = tokens["target"][-1] = True
        return tokens, Objective(context=("",) * len(tokens) * (self.task.kind == ANSWER))

    def prove(self, settings: Settings) -> None:
        """Try these weights on a short input. Relevance must add up to the score there."""
        conserved = settings.weighting.conserved
        if conserved in self._proven or not settings.weighting.explains:
            return
        tokens, objective = self.trial_sentence()
        trial = Settings(
            self.name, heads="mean", weights=settings.weights, predictor=self.task.predictor
        )
        narrow = conserved and self.dtype != torch.float32  # Its rounding would hide a fault.
        try:
            with full_precision(self.device):
                if self.task.writes and not self._proven:
                    self._centre(PassInputs([self.ask(tokens, objective, trial)]))
                with widened() if narrow else nullcontext():
                    self._weigh(self.info.network(trial), [tokens], [objective], None)
        except ModelError:
            raise
        except Exception as error:
            what, fix = ("relevance", "signed") if conserved else ("gradients", "attention")
            raise ModelError(
                f"{self.name} gives no usable {what} on {self.device}: {first_line(error)}. "
                f"Choose another --model, or --weights {fix}."
            ) from error
        self._proven.add(conserved)

    def weigh(
        self,
        spec: NetworkSpec,
        encodings: Sequence[Encoding],
        objectives: Sequence[Objective] = (),
        score_step: ScoreStep | None = None,
    ) -> tuple[Floats, list[Explanation | None]]:
        """Unscaled. A sentence with nothing to predict has zeros."""
        if not spec.settings.needs_outputs:
            return super().weigh(spec, encodings)
        objectives = objectives or [Objective()] * len(encodings)
        return self.guarded(lambda: self._weigh(spec, encodings, objectives, score_step))

    def write(self, prompt: Encoding, settings: Settings) -> Answer:
        most = settings.generate or 0
        stops = self._stops if settings.stop_tokens is None else settings.stop_tokens

        @torch.inference_mode()
        def work() -> list[int]:
            with self._only_logits(lambda states: states[:, -1:]):
                # One token more tells an answer that is cut off from one that just fits.
                return write_greedily(*self._reading(prompt), most + 1, stops)

        ids = self.guarded(work)
        answer = as_answer(ids[:most], self._token_texts, stops)
        return answer._replace(truncated=ids[-1] not in stops)

    def ask(self, encoding: Encoding, objective: Objective, settings: Settings) -> Question:
        if settings.label and self.task.pooled and not objective.label:  # As format 1 stored it.
            number = self.task.class_number(settings.label)
            objective = objective._replace(label=Choice(self.task.labels[number], (number,)))
        flags = predictors(encoding, settings)
        return Question(self.task, encoding, flags, objective, self._token_texts)

    def trace(
        self,
        rows: PassInputs,
        edit: Callable[[Tensor], Tensor] = Tensor.clone,
        *,
        layers: bool = False,
    ) -> Trace:
        """`edit` gives the embeddings to use."""
        if not self._pads and min(map(len, rows.encodings)) < rows.width:
            raise SentenceError("padding changes this model, so its labels must be single tokens")
        with ExitStack() as stack:
            stack.enter_context(self._any_batch())
            embedded = stack.enter_context(self.embedded.editing(edit))
            narrowed = stack.enter_context(self._only_logits(lambda x: x[rows.predicting][None]))
            wanted = {"output_attentions": layers, "output_hidden_states": layers}
            found = self.network(**self._inputs(rows.encodings), **wanted, return_dict=True)
        outputs = rows.by_sentence(self._by_row(found, rows, bool(narrowed)))
        attention = self._layers(found, rows.encodings) if layers else ()
        states = getattr(found, "hidden_states", None) or ()
        numbers = self.info.layers or range(self.info.n_layers)
        after = {layer: states[1 + n] for layer, n in enumerate(numbers) if n + 1 < len(states)}
        return Trace(outputs, embedded[0], attention, states, after, self.places(rows))

    def needs_own_pass(self, encoding: Encoding) -> bool:
        """Each step of an answer goes back through its pass, and two sides cannot be padded."""
        return bool(encoding["answer"].any() or self.info.encoder_layers)

    def places(self, rows: PassInputs) -> list[tuple[range, range]]:
        """The positions of each layer's queries and keys."""
        return [(range(rows.width), range(rows.width))] * self.info.n_layers

    def is_attention(self, rows: PassInputs, weights: Tensor) -> bool:
        """Whether a softmax gave attention, perhaps with a column for a sink."""
        return weights.ndim > 2 and any(
            weights.shape[-2] == len(queries)
            and weights.shape[-1] >= len(keys)
            and weights.shape[:-2].numel() == len(rows.encodings) * self.info.n_heads
            for queries, keys in set(self.places(rows))
        )

    def _reading(self, prompt: Encoding) -> tuple[Callable[..., Any], Tensor]:
        """What `write_greedily` needs."""
        return self.network, self._inputs([prompt])["input_ids"]

    @contextmanager
    def _only_logits(self, choose: Callable[[Tensor], Tensor]) -> Iterator[list[bool]]:
        """A whole vocabulary of logits at every position would cost more than the layers.

        The list is filled if the model's head lets its states be chosen.
        """
        chosen: list[bool] = []

        def narrow(module: Any, inputs: Any) -> Any:
            chosen.append(True)
            return (choose(inputs[0]), *inputs[1:])

        head = self.task.writes and self.network.get_output_embeddings()
        centred = torch.is_grad_enabled() and self._centred
        with (
            head.register_forward_pre_hook(narrow) if head else nullcontext(),
            centred.in_use() if centred else nullcontext(),
        ):
            yield chosen

    @torch.inference_mode(False)
    @torch.no_grad()
    def _centre(self, trial: PassInputs) -> None:
        head = self.network.get_output_embeddings()
        self._centred = CentredHead.of(head, lambda: self.trace(trial).outputs[0][0])

    def _by_row(self, found: Any, rows: PassInputs, narrowed: bool) -> Sequence[Tensor]:
        """In float64, on the host: a large vocabulary's softmax needs the digits."""
        if self.task.kind == ANSWER:
            ends = torch.stack([found.start_logits, found.end_logits], 1).cpu().double()
            return [each[:, : len(row)] for each, row in zip(ends, rows.encodings, strict=True)]
        if self.task.pooled:
            return found.logits.cpu().double()[:, None].unbind()  # type: ignore[no-any-return]
        assert self.task.writes or self.task.kind == TAGGER
        logits = found.logits[0] if narrowed else found.logits[rows.predicting]
        if rows.encodings[0]["answer"].any():  # With a row for each token, they would fill memory.
            return logits.float().view(len(rows.encodings), -1, logits.shape[-1]).unbind()  # type: ignore[no-any-return]
        return torch.split(logits.cpu().double(), rows.predicting.sum(-1).tolist())

    def _passes(self, encodings: Sequence[Encoding]) -> Iterator[Sequence[Encoding]]:
        if self.needs_own_pass(encodings[0]):
            return ([encoding] for encoding in encodings)
        return super()._passes(encodings)

    def _weigh(
        self,
        spec: NetworkSpec,
        encodings: Sequence[Encoding],
        objectives: Sequence[Objective],
        score_step: ScoreStep | None,
    ) -> tuple[Floats, list[Explanation | None]]:
        settings, explanations = spec.settings, list[Explanation | None]()

        def one_pass(together: Sequence[Encoding], collector: Collector) -> None:
            asked = zip(together, objectives[len(explanations) :], strict=False)
            rows = PassInputs([self.ask(*each, settings) for each in asked])
            if not settings.weighting.explains:
                explanations.append(self._listen(rows, collector))
                return
            with torch.enable_grad():
                backward, steps = self._prepare(rows, settings), {}
                if score_step and settings.answers and settings.scores:
                    steps = self._score_steps(spec, backward, score_step)
                explanations.extend(self._explain(backward, collector, steps))

        return self._collect(encodings, spec.tensor_heads, spec.layout, one_pass), explanations

    def _listen(self, rows: PassInputs, collector: Collector) -> Explanation:
        """An answer's plain attention."""
        outputs: list[Tensor] = []

        def run() -> Iterator[Tensor]:
            trace = self.trace(rows, layers=True)
            outputs.extend(trace.outputs[0])
            return (trace.spread(*layer) for layer in enumerate(trace.attention))

        self._forward(rows.encodings, collector, run)
        (asked,) = rows.questions
        return Explanation(asked.describe(outputs), asked.objective, None, asked.chances(outputs))

    def _prepare(self, rows: PassInputs, settings: Settings) -> Backward:
        linear = Linearised(partial(self.is_attention, rows), self.device)
        with linear.running(self.network) if settings.weighting.conserved else nullcontext():
            trace = self.trace(rows, layers=True)
        check = partial(self._check_predictors, rows.predicting)
        return Backward(trace, rows, settings.weighting, linear, check)

    def _score_steps(
        self, spec: NetworkSpec, backward: Backward, score_step: ScoreStep
    ) -> dict[str, Floats]:
        """Each step's weights are scored and dropped, so that memory holds only one's."""
        (question,), (outputs,) = backward.rows.questions, backward.trace.outputs
        encoding = question.sentence.encoding
        found: dict[str, list[Floats]] = defaultdict(list)
        for step in range(len(outputs[0])):
            check_halt()
            read, score = up_to_step(encoding, step), question.step_score(outputs, step)

            def one_pass(_: Any, collector: Collector, score: Tensor = score) -> None:
                backward.weigh([score], collector, again=True)

            later = ((0, 0), (0, len(encoding) - len(read)))
            tensors = self._collect([read], spec.tensor_heads, spec.layout, one_pass)
            for method, values in score_step(spec, tensors, read).items():
                found[method].append(np.pad(values, later, constant_values=np.nan))
        return {method: np.stack(steps, 1) for method, steps in found.items()}

    def _explain(
        self, backward: Backward, collector: Collector, steps: dict[str, Floats]
    ) -> list[Explanation | None]:
        rows = backward.rows
        answered = list(zip(rows.questions, backward.trace.outputs, strict=True))
        # No sentence sees another, so the sum's gradient holds each one's own.
        scores = [q.score(out) if len(out[0]) else out[0].sum() for q, out in answered]
        to_inputs = backward.weigh(scores, collector, again=False)
        with torch.no_grad():
            norms = rows.fold_nodes(to_inputs.float() * rows.own[..., None].to(to_inputs.device))
            return [
                Explanation(
                    q.describe(out),
                    q.objective,
                    norm[: len(q.sentence.encoding)],
                    q.chances(out),
                    steps,
                )
                if len(out[0])
                else None
                for (q, out), norm in zip(answered, norms.norm(dim=-1).cpu().numpy(), strict=True)
            ]

    def _check_predictors(self, predicting: Tensor, last_slope: Tensor) -> None:
        if not self.info.hybrid and (last_slope.abs().amax((1, 3)).cpu()[~predicting] > 0).any():
            raise SentenceError(
                f"{self.name} does not predict from its {self.task.predictor} token, as attnflow "
                "expects of it"
            )

    @contextmanager
    def _any_batch(self) -> Iterator[None]:
        """A decoder's classifier refuses a batch unless some id means padding, even with none."""
        config = self.network.config
        padding = getattr(config, "pad_token_id", None)
        config.pad_token_id = -1 if padding is None else padding
        try:
            yield
        finally:
            config.pad_token_id = padding
