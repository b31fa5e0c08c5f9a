"""Answers: explained at once beside a loop over their tokens, the memory, and generating them."""

import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import transformers

import attnflow
from attnflow.attention.checkpoints.hub import pin
from attnflow.attention.sources import open_model
from attnflow.core.text.records import Record
from benchmarks.common import long_texts, race, report
from benchmarks.processes import python

_MODEL, _PROMPT, _ANSWER = "HuggingFaceTB/SmolLM2-135M-Instruct", 100, 16
_WAYS: dict[str, dict[str, Any]] = {
    "explain": {"preset": "explain"},
    "explain, relevance alone": {"preset": "explain", "scores": "relevance"},
    "abnar": {"preset": "abnar"},
    "abnar, rollout alone": {"preset": "abnar", "scores": "rollout"},
}
_WHOLE, _ANSWERS = 200, (8, 32, 128)
_N_PROMPTS, _GENERATED = 24, 16


def main(lines: list[str]) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL)
    ids = tokenizer(long_texts(lines, _WHOLE, 1)[0]).input_ids[:_WHOLE]
    prompt = tokenizer.decode(ids[:_PROMPT])
    steps = [tokenizer.decode(id_) for id_ in ids[_PROMPT : _PROMPT + _ANSWER]]
    rows = []
    pinned = {"revision": pin(_MODEL, None).revision}  # Or each call would ask the Hub.
    for name, given in _WAYS.items():
        options = given | pinned
        at_once, afresh = (partial(way, prompt, steps, options) for way in (_at_once, _afresh))
        assert np.allclose(at_once(), afresh(), atol=1e-3)
        seconds = race({"at once": at_once, "afresh": afresh}, rounds=2)
        rows.append([name, *seconds.values(), seconds["afresh"] / seconds["at once"]])
    if find_spec("inseq"):
        (theirs,) = race({"": _inseq(prompt, "".join(steps))}, rounds=2).values()
        rows.append(["inseq's input x gradient, beside explain", None, theirs, theirs / rows[0][1]])
    title = f"{_ANSWER} tokens of an answer, after a prompt of {_PROMPT}"
    report(title, ["scores", "at once, s", "each afresh, s", "afresh / at once"], rows)
    peaks = [
        python("benchmarks.answers", *map(tokenizer.decode, (ids[:-n], ids[-n:]))).peak_mib
        for n in _ANSWERS
    ]
    rows = [[n, peak, peak / peaks[0]] for n, peak in zip(_ANSWERS, peaks, strict=True)]
    report(f"Explaining the end of {_WHOLE} tokens", ["answer tokens", "peak MiB", "ratio"], rows)
    _time_generation(lines)


def _time_generation(lines: list[str]) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL, padding_side="left")
    network: Any = transformers.AutoModelForCausalLM.from_pretrained(_MODEL, dtype="float32")
    texts = [line for line in lines if 5 <= len(line.split()) <= 20][:_N_PROMPTS]
    chats = [[{"role": "user", "content": text}] for text in texts]
    inputs: Any = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    options = {"chat": True, "generate": _GENERATED}
    with open_model(_MODEL, None, "cpu", options) as (reader, model):
        prompts = [each.encoding for each in reader.tokenize([Record(text) for text in texts])]
        generate = partial(model.generate, settings=reader.settings)
        ways: dict[str, Callable[[], object]] = {
            "transformers, in one batch": partial(
                network.generate, **inputs, max_new_tokens=_GENERATED, do_sample=False
            ),
            "attnflow, together": partial(generate, prompts),
            "attnflow, one at a time": lambda: [generate([prompt])[0] for prompt in prompts],
        }
        assert ways["attnflow, together"]() == ways["attnflow, one at a time"]()
        seconds = race(ways, rounds=2)
    rows = [[name, each, each / next(iter(seconds.values()))] for name, each in seconds.items()]
    title = f"Generating {len(texts)} answers of up to {_GENERATED} tokens"
    report(title, ["how", "seconds", "ratio"], rows)


def _at_once(prompt: str, steps: list[str], options: dict[str, Any]) -> Any:
    found = attnflow.analyze(prompt, _MODEL, answer="".join(steps), device="cpu", **options)
    return next(iter(found.answer_scores.values()))[0, :, :_PROMPT]


def _afresh(prompt: str, steps: list[str], options: dict[str, Any]) -> Any:
    rows = []
    for number, token in enumerate(steps):
        label = f"##{token}" if options["preset"] == "explain" else None
        text = prompt + "".join(steps[:number])
        found = attnflow.analyze(text, _MODEL, label=label, device="cpu", **options)
        values = next(iter(found.scores.values())).values[0, :_PROMPT]
        rows.append(values if label else values[:, -1])
    return rows


def _inseq(prompt: str, answer: str) -> Callable[[], object]:
    import inseq

    model = inseq.load_model(_MODEL, "input_x_gradient", model_kwargs={"dtype": "float32"})
    return partial(model.attribute, prompt, prompt + answer, show_progress=False)


if __name__ == "__main__":
    attnflow.analyze(sys.argv[1], _MODEL, answer=sys.argv[2], preset="explain", device="cpu")
