"""The forward pass: tokens in, every head's attention out."""

import platform
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch

from attnflow.attention.checkpoints.model_info import ModelInfo, attention_stack
from attnflow.attention.devices import copy_to_host, may_fail
from attnflow.attention.forward.block_switch import BlockSwitch, in_trial_spans
from attnflow.attention.forward.blockwise import Blockwise, OnBlock
from attnflow.attention.forward.collector import Collector
from attnflow.attention.forward.guard import Guard, Result
from attnflow.attention.forward.inputs import Inputs, TextInputs
from attnflow.attention.forward.layers import ExpectedLayers, to_float32
from attnflow.attention.forward.norms import noting_norms
from attnflow.attention.forward.pass_size import PassSize
from attnflow.attention.forward.probes import attend_alone_and_padded, is_same_attention
from attnflow.attention.forward.summing_collector import SummingCollector
from attnflow.attention.forward.taps import Taps, find_taps, tapping
from attnflow.attention.speedups.unused import attention_only
from attnflow.core.arrays import Floats
from attnflow.core.arriving import Arriving
from attnflow.core.images.cells import CellMap
from attnflow.core.network.layout import Layout
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.options.settings import Settings
from attnflow.core.provenance import Provenance, software
from attnflow.core.text.answers import answered
from attnflow.core.text.context import SentenceChances
from attnflow.core.text.objective import Objective, Prediction
from attnflow.core.text.records import Answer, Encoding, Tokenized
from attnflow.errors import SentenceError

OnePass = Callable[[Sequence[Encoding], Collector], None]


class Explanation(NamedTuple):
    """What the task head gives for a sentence, besides the edge weights."""

    prediction: Prediction
    objective: Objective  # with its label filled in
    gradient_norms: Floats | None  # of each token's embedding
    probabilities: Floats | None = None  # of an answer's tokens
    cell_map: CellMap | None = None


OnStep = Callable[[Floats], None]  # Gets the weights of each of an answer's `NodeKind.steps`.


class Model:
    """A network in evaluation mode, with eager attention. Its results are in float32."""

    def __init__(
        self, network: Any, info: ModelInfo, name: str, inputs: Inputs | None = None
    ) -> None:
        self.network, self.stack = network, attention_stack(network)
        self.info, self.name = info, name
        table = self.stack.get_input_embeddings()  # An image model's is a convolution.
        weight = next(table.parameters())
        self.device: torch.device = weight.device
        self.dtype: torch.dtype = weight.dtype
        self.inputs = inputs or TextInputs(self.stack, info)
        self._expected = ExpectedLayers(name, info)
        self._guard = Guard(network, self.stack, self.device, name)
        self._blocks = BlockSwitch(self.stack, name, self.dtype)
        self._pass_size = PassSize(info.n_layers * info.n_heads, self.device.type == "cpu")
        self._can_pad, self._taps = True, Taps()
        with self.in_trial():
            self._can_pad = self.probe()
            self._tap_layers()

    @property
    def provenance(self) -> Provenance:
        on_cuda = self.device.type == "cuda"
        name = torch.cuda.get_device_name(self.device) if on_cuda else platform.machine()
        return Provenance(computed_with=(software(f"{self.device.type} ({name})"),))

    def attend(
        self, encodings: Sequence[Encoding], heads: Sequence[int], layout: Layout | None = None
    ) -> Floats:
        """Attention as (head, `layout`), by default in full matrices. Order inputs by length.

        Raises `SentenceError` if these sentences may be to blame, as when memory runs out, and
        `ModelError` if the model or its device no longer works.
        """
        return self.start_attending(encodings, heads, layout).result()

    def start_attending(
        self, encodings: Sequence[Encoding], heads: Sequence[int], layout: Layout | None = None
    ) -> Arriving:
        """`attend`, without waiting for a GPU to finish. Any thread may wait, and get its error."""
        return self.run_or_diagnose(lambda: self._start_collecting(encodings, heads, layout))

    def edge_weights(
        self,
        spec: NetworkSpec,
        encodings: Sequence[Encoding],
        objectives: Sequence[Objective] = (),
        on_step: OnStep | None = None,
    ) -> tuple[Floats, list[Explanation | None]]:
        """A run's edge weights, here plain attention. Layout and errors are as in `attend`."""
        if not spec.kind.summed:
            return self.attend(encodings, spec.tensor_heads, spec.layout), [None] * len(encodings)

        def one_pass(together: Sequence[Encoding], collector: Collector) -> None:
            with self.in_blocks(spec.settings, collector.add) as blockwise, torch.inference_mode():
                if blockwise:
                    self.stack(**self.inputs.of(together), use_cache=False)
                else:
                    self._forward(together, collector)

        tensors = self.run_or_diagnose(lambda: self._collect_for(spec, encodings, one_pass))
        return tensors, [None] * len(encodings)

    def in_blocks(
        self, settings: Settings, on_weights: OnBlock | None = None, *, possible: bool = True
    ) -> AbstractContextManager[Blockwise | None]:
        """Where tokens are summed, attend a block of queries at a time, if this model can."""
        is_wanted = possible and self.info.network(settings).kind.summed
        if is_wanted and self._blocks.agrees(settings.weighting.conserved, self._weigh_a_trial):
            return self._blocks.switched_on(on_weights)
        return nullcontext()

    def with_answers(self, prompts: Sequence[Tokenized], settings: Settings) -> list[Tokenized]:
        """Under `--generate`, add the model's own answer to each prompt that has none yet."""
        found = list(prompts)
        waiting = [n for n, prompt in enumerate(prompts) if not (prompt.answer or prompt.error)]
        if settings.generate and waiting:
            answers = self.generate([prompts[n].encoding for n in waiting], settings)
            for n, answer in zip(waiting, answers, strict=True):
                found[n] = answered(prompts[n], answer)
        return found

    def measure_context(
        self, encoding: Encoding, found: Explanation, settings: Settings
    ) -> SentenceChances | None:
        """For an answer that is divided into sentences. It takes one forward pass."""
        return None

    def generate(self, prompts: Sequence[Encoding], settings: Settings) -> list[Answer]:
        """The model's own answers, under `--generate`. It raises as `attend` does."""
        raise NotImplementedError

    def run_or_diagnose(self, work: Callable[[], Result]) -> Result:
        """Run `work` at full precision, again in smaller passes if memory runs out. If it fails,
        blame the device, model or sentences.
        """
        return self._guard.run(work, self._pass_size.shrink, self.probe)

    def in_trial(self) -> AbstractContextManager[None]:
        """For running a made-up input. Raises `NoRoomError` if memory is too short even for that,
        so that a worker unloads its other models.
        """
        return self._guard.in_trial()

    def attend_in_trial(self, encodings: Sequence[Encoding]) -> Floats:
        """Every head's attention. An error is raised as it is, and blamed on nothing."""
        return self._start_collecting(encodings, range(self.info.n_heads)).result()

    def probe(self) -> bool:
        """Raise if the model does not work. Returns whether padding leaves attention unchanged."""
        alone, padded = attend_alone_and_padded(
            self.attend_in_trial, self.inputs, self.name, self.device
        )
        return self.inputs.pads and is_same_attention(alone, padded, self.dtype)

    def _tap_layers(self) -> None:
        """Take attention by hooks, unless that changes it, as when a layer reads another's."""
        trial = [self.inputs.made_up()]
        expected = self.attend_in_trial(trial)
        self._taps = find_taps(self.stack, lambda: self._run(trial))
        with may_fail():
            if is_same_attention(self.attend_in_trial(trial), expected, self.dtype):
                return
        self._taps = {}

    def _weigh_a_trial(self, conserved: bool) -> Floats:
        spec = self.info.network(Settings(self.name, nodes="spans"))
        return Model.edge_weights(self, spec, [in_trial_spans(self.inputs.made_up(24))])[0]

    @torch.inference_mode(False)
    def _collect_for(
        self, spec: NetworkSpec, encodings: Sequence[Encoding], one_pass: OnePass
    ) -> Floats:
        """Where tokens are summed, each text has a pass of its own."""
        if not spec.kind.summed:
            heads, memory = spec.tensor_heads, spec.settings.weighting.memory
            return self._start_collecting(encodings, heads, spec.layout, one_pass, memory).result()
        tensors = []
        for encoding in encodings:
            one_pass([encoding], collector := SummingCollector(spec, encoding, self.device))
            tensors.append(collector.result())
        return np.concatenate(tensors, -1) if len(tensors) > 1 else tensors[0]

    @torch.inference_mode(False)  # A backward pass could not write to a tensor made in that mode.
    def _start_collecting(
        self,
        encodings: Sequence[Encoding],
        heads: Sequence[int],
        layout: Layout | None = None,
        one_pass: OnePass | None = None,
        memory: int = 1,
    ) -> Arriving:
        layout, start = layout or Layout(self.info.n_layers), 0
        size = layout.size([len(each) for each in encodings])
        out = torch.empty((len(heads), size), dtype=torch.float32, device=self.device)
        looks_ahead = torch.zeros((), dtype=torch.bool, device=self.device)
        for together in self._passes(encodings, memory):
            stop = start + layout.size([len(each) for each in together])
            collector = Collector(out[:, start:stop], together, heads, layout)
            with noting_norms(self.stack, layout, collector):
                (one_pass or self._forward)(together, collector)
            collector.check()
            looks_ahead, start = looks_ahead | collector.looks_ahead, stop
        flag, numbers = copy_to_host(looks_ahead), copy_to_host(out)

        def result() -> Floats:
            if flag.result():
                raise SentenceError(
                    "the model was taken for a decoder, but attends to later tokens"
                )
            return numbers.result()

        return Arriving(numbers.nbytes, result)

    def _passes(self, encodings: Sequence[Encoding], memory: int) -> Iterator[Sequence[Encoding]]:
        lengths = [len(each) for each in encodings]
        return (encodings[some] for some in self._pass_size.divide(lengths, memory, self.may_pad))

    def may_pad(self, length: int, width: int) -> bool:
        """Whether a sentence has the same attention when it is padded to that width."""
        switches = length <= (self.info.rope_switch or 0) < width
        return length == width or (self._can_pad and not switches)

    @torch.inference_mode()
    def _forward(
        self,
        encodings: Sequence[Encoding],
        collector: Collector,
        run: Callable[[], Iterable[torch.Tensor]] | None = None,
    ) -> None:
        numbers = count()

        def take(attention: torch.Tensor) -> None:
            self._expected.check(attention, encodings)
            collector.add(next(numbers), to_float32(attention))

        with tapping(self._taps, take):
            layers = run() if run else self._run(encodings)
        if not self._taps:
            for attention in layers:
                take(attention)

    @torch.inference_mode()
    def _run(self, encodings: Sequence[Encoding]) -> Sequence[torch.Tensor]:
        """Each layer's attention (sentence, head, query, key), padded on the right."""
        inputs = self.inputs.of(encodings)
        with attention_only():
            found = self.stack(**inputs, output_attentions=True, use_cache=False, return_dict=True)
        return self._expected.within(found, encodings)
