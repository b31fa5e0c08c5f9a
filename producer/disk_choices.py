"""What a run would take on disk under each choice of `--store` and `--files`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from attnflow.core.network.spec import NetworkSpec
from attnflow.core.options.options import STORES
from attnflow.core.text.records import Record, Tokenized
from attnflow.helpers.sizes import format_size
from attnflow.producer.disk_size import disk_bytes

LARGE_BYTES = 4 << 30  # A run that will pass this says what it could take instead.
_SAMPLED = 64


class DiskChoices:
    """Estimates from a sample of each window of sentences. Only smaller choices are compared."""

    def __init__(self, spec: NetworkSpec, kind: str) -> None:
        """`kind` is the run's own kind of store: "sqlite", "postgresql" or "files"."""
        stores = STORES[STORES.index(spec.settings.store) :: -1]
        self._specs = {
            store: replace(spec, settings=replace(spec.settings, store=store)) for store in stores
        }
        self._own = spec.settings.store, kind
        self._bytes = {(store, each): 0.0 for each in (kind, "files") for store in stores}
        self._count = 0

    def add(self, records: Sequence[Record], pieces: Sequence[Tokenized]) -> None:
        sample = [*zip(records, pieces, strict=True)][:: 1 + len(records) // _SAMPLED]
        self._count += len(records)
        for store, kind in self._bytes:
            sizes = (disk_bytes(self._specs[store], *each, kind) for each in sample)
            self._bytes[store, kind] += sum(sizes) * len(records) / len(sample)

    def for_sentences(self, count: int) -> float:
        """The bytes that so many would take under the run's own options."""
        return self._bytes[self._own] * count / self._count

    def others(self, own_bytes: float) -> dict[str, int]:
        """By their options, the bytes of the other choices if the run's own takes `own_bytes`."""
        scale = own_bytes / self._bytes[self._own]
        return {
            " ".join(self._options(*choice)): round(size * scale)
            for choice, size in self._bytes.items()
            if choice != self._own
        }

    def _options(self, store: str, kind: str) -> Iterator[str]:
        if kind != self._own[1]:
            yield "--files DIR"
        if store != self._own[0]:
            yield f"--store {store}"


def describe_choices(choices: dict[str, int]) -> str:
    """
    >>> describe_choices({"--store heads": 2048})
    'It would take 2 KiB with --store heads.'
    """
    listed = "; ".join(f"{format_size(size)} with {options}" for options, size in choices.items())
    return f"It would take {listed}." if choices else ""
