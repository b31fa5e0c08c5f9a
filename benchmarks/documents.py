"""`--preset cite` on long documents: its time beside a fused forward pass, and its memory."""

import sys
import time
from pathlib import Path

import attnflow
from benchmarks.common import report
from benchmarks.processes import python, scratch
from support.models import save_model

_MODEL, _TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 8000
_LENGTHS = (4000, 8000, 16_000, 32_000)
_FACT, _QUESTION = "The keeper's code is 7413.", "What is the keeper's code?"


def main(lines: list[str]) -> None:
    with scratch() as folder:
        file = _document(folder, lines, _MODEL, _TOKENS)
        fused = float(python("benchmarks.eager", _MODEL, file, _TOKENS, "sdpa").output)
        done = python("benchmarks.documents", _MODEL, file)
        n_tokens, n_spans, seconds, *first = done.output.split()
        assert " ".join(first) == _FACT, first
        report(
            f"{n_tokens} tokens and {n_spans} spans through {_MODEL}",
            ["fused pass, s", "cite, s", "fused passes", "peak GiB"],
            [[fused, float(seconds), float(seconds) / fused, done.peak_mib / 1024]],
        )
        sizes = {"hidden_size": 128, "intermediate_size": 512, "max_position_embeddings": 1 << 16}
        small = save_model(folder / "m", "llama", task="AutoModelForCausalLM", **sizes)
        rows = []
        for length in _LENGTHS:
            done = python("benchmarks.documents", small, _document(folder, lines, small, length))
            n_tokens, n_spans, seconds, *_ = done.output.split()
            rows.append([n_tokens, n_spans, float(seconds), done.peak_mib])
        report("A random Llama of 3 layers", ["tokens", "spans", "seconds", "peak MiB"], rows)


def _document(folder: Path, lines: list[str], model: str, n_tokens: int) -> Path:
    """The corpus's sentences, with a fact in their middle and a question about it at the end."""
    from transformers import AutoTokenizer

    reader, taken, room = AutoTokenizer.from_pretrained(model), [], n_tokens - 40
    for line in lines * n_tokens:
        if (room := room - len(reader.encode(f"{line}\n"))) < 0:
            break
        taken.append(line[0].upper() + line[1:])
    taken.insert(len(taken) // 2, _FACT)
    (file := folder / "document.txt").write_text("\n".join([*taken, _QUESTION, "It is"]), "utf-8")
    return file


if __name__ == "__main__":
    name, path = sys.argv[1:]
    options = {"preset": "cite", "answer": "7413", "device": "cpu"}
    attnflow.analyze("Load the model. And the solver.", name, **options)
    began = time.perf_counter()
    found = attnflow.analyze(Path(path).read_text("utf-8"), name, **options)
    sources = [source.text for source in found.citations()[0].sources]
    print(len(found.tokens), len(found.spans), time.perf_counter() - began, *sources[:1])
