"""The forward pass: tokens in, every head's attention out."""

import logging
import platform
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from threading import RLock
from typing import Any, NamedTuple, NoReturn, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch

from attnflow.attention.checkpoints.model_info import ModelInfo, attention_stack
from attnflow.attention.devices import (
    blaming_devices,
    copy_to_host,
    full_precision,
    is_broken,
    is_out_of_memory,
    may_fail,
    outputs_left_in_place,
    release_memory,
    selected,
)
from attnflow.attention.forward.blockwise import Blockwise, OnBlock
from attnflow.attention.forward.collector import Collector
from attnflow.attention.forward.pass_size import PassSize
from attnflow.attention.forward.summing_collector import SummingCollector
from attnflow.attention.forward.taps import Taps, find_taps, tapping
from attnflow.attention.speedups.onednn import pack_linear_layers
from attnflow.attention.speedups.unused import attention_only, drop_unused_layers
from attnflow.core.arrays import Floats
from attnflow.core.arriving import Arriving
from attnflow.core.halt import check_halt
from attnflow.core.network.layout import Layout
from attnflow.core.network.spec import NetworkSpec
from attnflow.core.options.settings import Settings
from attnflow.core.provenance import Provenance, software
from attnflow.core.text.answers import answered
from attnflow.core.text.objective import Objective, Prediction
from attnflow.core.text.records import TOKEN, Answer, Encoding, Tokenized
from attnflow.errors import AttnflowError, DeviceError, ModelError, SentenceError, first_line

log = logging.getLogger(__name__)

Result = TypeVar("Result")
OnePass = Callable[[Sequence[Encoding], Collector], None]
# A network's attention is switched for some passes, so only one thread at a time may run it.
_LOCKS: WeakKeyDictionary[Any, RLock] = WeakKeyDictionary()


class Explanation(NamedTuple):
    """What the task head gives for a sentence, besides the edge weights."""

    prediction: Prediction
    objective: Objective  # with its label filled in
    gradient_norms: Floats | None  # of each token's embedding
    probabilities: Floats | None = None  # of an answer's tokens


OnStep = Callable[[Floats], None]  # Gets the weights of each of an answer's `NodeKind.steps`.


class Model:
    """A network in evaluation mode, with eager attention. Its results are in float32."""

    def __init__(self, network: Any, info: ModelInfo, name: str) -> None:
        self.network, self._stack = network, attention_stack(network)
        self.info, self.name = info, name
        self.embeddings = self._stack.get_input_embeddings()
        self.device: torch.device = self.embeddings.weight.device
        self._devices = {weight.device for weight in self._stack.parameters() if not weight.is_meta}
        self.dtype: torch.dtype = self.embeddings.weight.dtype
        self._can_pad, self._taps = True, Taps()
        self._lock = _LOCKS.setdefault(self._stack, RLock())
        self._blocks_agree: dict[bool, bool] = {}  # By whether the weights are relevance.
        self._blockwise: Blockwise | None = None  # While it is installed.
        self._pass_size = PassSize(info.n_layers * info.n_heads, self.device.type == "cpu")
        with self.in_trial():
            self._can_pad = self._probe()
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
                if not blockwise:
                    return self._forward(together, collector)
                self._stack(**self._inputs(together), use_cache=False)
            return None

        tensors = self.run_or_diagnose(lambda: self._collect_for(spec, encodings, one_pass))
        return tensors, [None] * len(encodings)

    @contextmanager
    def in_blocks(
        self, settings: Settings, on_weights: OnBlock | None = None, *, possible: bool = True
    ) -> Iterator[Blockwise | None]:
        """Under `--nodes spans`, attend a block of queries at a time, if this model can."""
        if not (
            possible and self.info.network(settings).kind.summed and self._can_use_blocks(settings)
        ):
            yield None
            return
        self._blockwise = Blockwise(on_weights)
        try:
            with self._blockwise.installed(self._stack):
                yield self._blockwise
        finally:
            self._blockwise = None

    def with_answers(self, prompts: Sequence[Tokenized], settings: Settings) -> list[Tokenized]:
        """Under `--generate`, add the model's own answer to each prompt that has none yet."""
        found = list(prompts)
        waiting = [n for n, prompt in enumerate(prompts) if not (prompt.answer or prompt.error)]
        if settings.generate and waiting:
            answers = self.generate([prompts[n].encoding for n in waiting], settings)
            for n, answer in zip(waiting, answers, strict=True):
                found[n] = answered(prompts[n], answer)
        return found

    def generate(self, prompts: Sequence[Encoding], settings: Settings) -> list[Answer]:
        """The model's own answers, under `--generate`. It raises as `attend` does."""
        raise NotImplementedError

    def speed_up(self) -> None:
        """Optimise the network in place. Its attention, outputs and gradients stay the same."""
        for layers in self._stack.modules():
            for layer in layers if isinstance(layers, torch.nn.ModuleList) else ():
                layer.register_forward_pre_hook(_heed_halt)
        probe, heads = [self._probe_tokens()], range(self.info.n_heads)
        with self.in_trial():
            drop_unused_layers(self._stack, lambda: self._collect(probe, heads))
            if self.device.type == "cpu" and self.dtype == torch.float32:
                pack_linear_layers(self._stack, lambda: self._collect(probe, heads))
            self._probe()

    @contextmanager
    def in_trial(self) -> Iterator[None]:
        """For running a made-up input. Raises `NoRoomError` if memory is too short even for that,
        so that a worker unloads its other models.
        """
        with blaming_devices(self.name, self._devices), self._running():
            yield

    @contextmanager
    def _running(self) -> Iterator[None]:
        with (
            self._lock,
            selected(self.device),
            full_precision(self.device),
            outputs_left_in_place(self.network),
        ):
            yield

    def run_or_diagnose(self, work: Callable[[], Result]) -> Result:
        """Run `work` at full precision, again in smaller passes if memory runs out. If it fails,
        blame the device, model or sentences.
        """
        while True:
            try:
                with self._running():
                    return work()
            except Exception as error:
                if no_memory := is_out_of_memory(error):
                    reason = f"{self.device} ran out of memory"
                elif isinstance(error, AttnflowError):
                    reason = first_line(error)
                else:
                    reason = f"the model raised {type(error).__name__}: {first_line(error)}"
            # Outside `except`, the traceback no longer keeps the tensors alive.
            release_memory(self.device)
            if any(map(is_broken, self._devices)):
                raise DeviceError(f"{self.device} no longer works in this process: {reason}.")
            if not (no_memory and self._pass_size.shrink()):
                with self.in_trial():
                    self._probe()
                raise SentenceError(reason) from (MemoryError() if no_memory else None)

    def _can_use_blocks(self, settings: Settings) -> bool:
        """Whether blockwise attention gives what the model's own gives, on a short input."""
        if (conserved := settings.weighting.conserved) in self._blocks_agree:
            return self._blocks_agree[conserved]
        agrees, allowed = False, max(1e-3, 16 * torch.finfo(self.dtype).eps)
        try:
            self._blocks_agree[conserved] = False
            expected = self._pool_a_trial(conserved)
            self._blocks_agree[conserved] = True
            with may_fail():
                error = abs(self._pool_a_trial(conserved) - expected).max()
                agrees = bool(error <= allowed * abs(expected).max())
        finally:
            del self._blocks_agree[conserved]
        if not agrees:
            log.warning(
                "%s computes attention in a way of its own, so it holds whole T x T matrices even "
                "with --nodes spans. A long text may run out of memory.",
                self.name,
            )
        return self._blocks_agree.setdefault(conserved, agrees)

    def _pool_a_trial(self, conserved: bool) -> Floats:
        spec = self.info.network(Settings(self.name, nodes="spans"))
        return Model.edge_weights(self, spec, [in_trial_spans(self._probe_tokens(24))])[0]

    @torch.inference_mode(False)
    def _collect_for(
        self, spec: NetworkSpec, encodings: Sequence[Encoding], one_pass: OnePass
    ) -> Floats:
        """Where tokens are summed, each text has a pass of its own."""
        if not spec.kind.summed:
            memory = spec.settings.weighting.memory
            return self._collect(encodings, spec.tensor_heads, spec.layout, one_pass, memory)
        tensors = []
        for encoding in encodings:
            one_pass([encoding], collector := SummingCollector(spec, encoding, self.device))
            tensors.append(collector.result())
        return np.concatenate(tensors, -1) if tensors[1:] else tensors[0]

    def _collect(self, *arguments: Any, **options: Any) -> Floats:
        return self._start_collecting(*arguments, **options).result()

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
            self._check_shape(attention, encodings)
            collector.add(next(numbers), _to_float32(attention))

        with tapping(self._taps, take):
            layers = run() if run else self._run(encodings)
        for attention in () if self._taps else layers:
            take(attention)

    @torch.inference_mode()
    def _run(self, encodings: Sequence[Encoding]) -> Sequence[torch.Tensor]:
        """Each layer's attention (sentence, head, query, key), padded on the right."""
        inputs = self._inputs(encodings)
        with attention_only():
            outputs = self._stack(
                **inputs, output_attentions=True, use_cache=False, return_dict=True
            )
        return self._layers(outputs, encodings)

    def _inputs(self, encodings: Sequence[Encoding]) -> dict[str, torch.Tensor]:
        lengths = np.array([len(encoding) for encoding in encodings])
        present = np.arange(lengths.max()) < lengths[:, None]
        tokens = np.zeros(present.shape, TOKEN)
        tokens["id"] = getattr(self.embeddings, "padding_idx", None) or 0
        tokens[present] = np.frombuffer(b"".join(map(np.ndarray.tobytes, encodings)), TOKEN)
        # On a GPU, an index out of range would break the device for every later sentence.
        if tokens["id"].max() >= len(self.embeddings.weight):
            raise IndexError("the tokenizer knows tokens that the model does not")
        inputs = {"input_ids": tokens["id"], "attention_mask": present}
        if tokens["segment"].any() and getattr(self._stack.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = tokens["segment"]
        on_cuda = self.device.type == "cuda"
        return {
            name: torch.from_numpy(value.astype(np.int64)).to(self.device, non_blocking=on_cuda)
            for name, value in inputs.items()
        }

    def _layers(self, outputs: Any, encodings: Sequence[Encoding]) -> Sequence[torch.Tensor]:
        attentions = getattr(outputs, "attentions", None) or ()
        layers = [layer for layer in attentions if layer is not None]
        if len(layers) != self.info.n_layers:
            self._refuse(f"attention for {len(layers)} of its {self.info.n_layers} layers")
        for layer in layers:
            self._check_shape(layer, encodings)
        return layers

    def _check_shape(self, attention: torch.Tensor, encodings: Sequence[Encoding]) -> None:
        longest = max(map(len, encodings))
        if attention.shape != (expected := (len(encodings), self.info.n_heads, longest, longest)):
            self._refuse(f"attention of shape {tuple(attention.shape)}, not {expected}")

    def _refuse(self, problem: str) -> NoReturn:
        raise ModelError(
            f"{self.name} returns {problem}. Flows need every layer's T x T attention; choose "
            "another --model."
        )

    def _tap_layers(self) -> None:
        """Take attention by hooks, unless that changes it, as when a layer reads another's."""
        probe, heads = [self._probe_tokens()], range(self.info.n_heads)
        expected = self._collect(probe, heads)
        self._taps = find_taps(self._stack, lambda: self._run(probe))
        with may_fail():
            if np.allclose(self._collect(probe, heads), expected, rtol=0, atol=self._tolerance):
                return
        self._taps = {}

    @property
    def _tolerance(self) -> float:
        return max(2e-5, 4 * torch.finfo(self.dtype).eps)

    def _probe_tokens(self, length: int = 7) -> Encoding:
        limits = (length, self.info.positions, self.info.rope_switch)
        tokens = np.zeros(min(filter(None, limits)), TOKEN)
        tokens["id"] = np.linspace(0.3, 0.7, len(tokens)) * len(self.embeddings.weight)
        return tokens

    def _probe(self) -> bool:
        """Try the model on two short inputs. Returns whether padding leaves attention unchanged."""
        tokens, heads = self._probe_tokens(), range(self.info.n_heads)
        try:
            alone = self._collect([tokens[:3]], heads)
            padded = self._collect([tokens[:3], tokens], heads)
        except ModelError:
            raise
        except Exception as error:
            raise ModelError(
                f"{self.name} does not run on {self.device}: {first_line(error)}. Choose another "
                "--model or --device."
            ) from error
        # No softmax gives such values, but a banded matrix that happens to be square might.
        if (alone < 0).any() or (alone.reshape(-1, 3).sum(-1) > 1.001).any():
            raise ModelError(
                f"{self.name} returns attention that is not a distribution; choose another --model."
            )
        return bool(np.allclose(alone, padded[:, : alone.shape[1]], rtol=0, atol=self._tolerance))


def _heed_halt(layer: torch.nn.Module, inputs: tuple[Any, ...]) -> None:
    """Let a cancelled job stop at any layer, on the way forward or back."""
    check_halt()
    if inputs and isinstance(inputs[0], torch.Tensor) and inputs[0].requires_grad:
        inputs[0].register_hook(check_halt)  # type: ignore[no-untyped-call]


def in_trial_spans(tokens: Encoding) -> Encoding:
    tokens["span"], tokens["n_spans"], tokens["kept"] = np.arange(len(tokens)) // 4, 6, True
    return tokens


def _to_float32(attention: torch.Tensor) -> torch.Tensor:
    """Convert to float32. A row that sums to 1 within rounding is scaled to exactly 1, or else
    rounding errors would choose between minimum cuts that tie.
    """
    if attention.dtype == torch.float32:
        return attention
    wide = attention.float()
    sums = wide.sum(-1, keepdim=True)
    return wide.div_(sums.where((sums - 1).abs() <= torch.finfo(attention.dtype).eps, 1))
