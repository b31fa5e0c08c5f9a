"""Starting, resuming and replacing a run's search for a circuit."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from attnflow.api.circuits import Circuits
from attnflow.api.counterfactuals import checked_field, none_usable, with_counterfactuals
from attnflow.api.experiment import Experiment, choose_sentences
from attnflow.attention.checkpoints.hub import Pin
from attnflow.core.circuits.graph import Graph
from attnflow.core.circuits.search import Search, default_sizes
from attnflow.db import circuits as store
from attnflow.db.circuits import Request
from attnflow.db.read.circuits import count_halves, failed_sentences
from attnflow.db.rounds import Round
from attnflow.db.runs import RunSpec, lock_run
from attnflow.errors import RunConflictError, SentenceError, SettingsError
from attnflow.helpers.checks import whole_number
from attnflow.helpers.sizes import format_size
from attnflow.helpers.text import count
from attnflow.workers.kinds import circuit as kind

log = logging.getLogger(__name__)

_TOO_FEW = (
    "A circuit needs two unrelated sentences at least, one to find it and one to test it; 64 are "
    "usually enough."
)
_MOST_SIZES = 50
_AT_ONCE = 2000  # sentences
# A pass with patched edges, forwards and backwards, in plain forward passes; measured on GPT-2.
_PASSES_TO_WEIGH, _PASSES_TO_SCORE = 5, 2


def checked_request(run: RunSpec, field: Any, edges: Any, sample: Any, seed: Any) -> Request:
    field, graph = checked_field(run, field), Graph(run.n_layers, run.n_heads)
    sizes = default_sizes(graph) if edges is None else _sizes(edges, len(graph.edges))
    sample = None if sample is None else whole_number("sample", sample, 2)
    return Request(field, sizes, sample, whole_number("seed", seed, 0))


def _sizes(given: Any, n_edges: int) -> tuple[int, ...]:
    listed = given.split(",") if isinstance(given, str) else given
    listed = listed if isinstance(listed, Iterable) else [listed]
    sizes = sorted({whole_number("edges", each) for each in listed})
    if not 0 < len(sizes) <= _MOST_SIZES:
        raise SettingsError(f"--edges has from 1 to {_MOST_SIZES} sizes; not {len(sizes)}.")
    if sizes[-1] > n_edges:
        raise SettingsError(f"--edges is at most {n_edges:,}, all that this model has.")
    return tuple(sizes)


@dataclass(kw_only=True)
class Searching(Experiment):
    request: Request

    def find(self, *, replace: bool) -> Circuits:
        """On the cluster, the result is empty until the last round is stored."""
        database, run = self.database, self.run
        if replace or not self._stored():
            self._plan()
        if not self._search().is_over:
            database.check_writable()
            self._state_cost()
            self._work()
        return Circuits.read(database, run, self._rounds_left())

    def _stored(self) -> store.Stored | None:
        stored = self.database.transact(store.read_search, self.run, write=False)
        if stored and stored.request != self.request:
            raise RunConflictError(
                f"The run {self.run.name} has circuits with {stored.request}; use those, or "
                "--replace them."
            )
        return stored

    def _search(self) -> Search:
        if not (stored := self._stored()):
            raise RunConflictError(f"Another command is replacing the circuits of {self.run.name}.")
        return stored.search

    def _plan(self) -> None:
        """Store the sentences and their halves. Until all is checked, an earlier search stays."""
        database, run, request = self.database, self.run, self.request
        database.check_writable()
        chosen = choose_sentences(database, run, request.sample, request.seed, request.field)
        usable = self._usable(chosen)
        if not self.broker:
            with self._model_for(replace(run, kind="circuit")):
                pass
        self._require_two_unrelated(usable)
        Round(database, run, "circuit", run.settings, {}).withdraw()
        database.create().transact(self._forget)
        self._add(self._members(usable))
        self._add(store.Member(index, error=error) for index, error in self.failures.items())
        database.transact(store.begin_search, run, request)

    def _check_model(self) -> None:
        from attnflow.attention.checkpoints.model_info import read_info
        from attnflow.attention.circuits.layers import require_decoder

        settings = self.run.settings
        require_decoder(read_info(Pin.of(settings)), settings.model)
        super()._check_model()

    def _members(self, sentences: list[int]) -> Iterator[store.Member]:
        """Those that cannot be used go to `failures` instead."""
        field, seed = self.request.field, self.request.seed
        for each in with_counterfactuals(self.database, self.run, field, sentences, self.failures):
            own, other = each.keys(seed)
            if own == other:
                self.failures[each.sentence] = "its counterfactual is the same text"
            else:
                yield store.Member(each.sentence, own, other, each.objective.to_json())

    def _require_two_unrelated(self, sentences: list[int]) -> None:
        members = self._members(sentences)
        if not (first := next(members, None)):
            raise none_usable(self.database, self.run, next(iter(self.failures.values())))
        if all(each.text_key in (first.text_key, first.other_key) for each in members):
            raise SentenceError(_TOO_FEW)

    def _add(self, members: Iterator[store.Member]) -> None:
        while some := [*islice(members, _AT_ONCE)]:
            self.database.transact(store.add_sentences, self.run.id, some)

    def _forget(self, connection: Any) -> None:
        lock_run(connection, self.run.id)
        store.forget_search(connection, self.run.id)

    def _state_cost(self) -> None:
        from attnflow.attention.checkpoints.model_info import read_config
        from attnflow.attention.checkpoints.quirks import text_config

        search = self._search()
        finding, testing = self.database.transact(count_halves, self.run.id, write=False)
        n_pruning = search.last_round - max(search.round, 1)
        passes = finding * n_pruning * (1 + _PASSES_TO_WEIGH)
        passes += testing * (len(search.sizes) * _PASSES_TO_SCORE + _PASSES_TO_WEIGH)
        passes += 2 * (finding + testing) * (search.round == 0)
        width = text_config(read_config(Pin.of(self.run.settings))).hidden_size
        log.warning(
            "%s has %s. %s of pruning on %s, and a test on %s others, take the time of about %s "
            "forward passes of one sentence, and %s for each token of a sentence.%s",
            self.run.settings.model,
            count(len(search.graph.edges), "edge"),
            count(n_pruning, "more round" if search.round > 1 else "round"),
            count(finding, "sentence"),
            f"{testing:,}",
            f"{passes:,}",
            format_size(search.graph.bytes_for_a_token(width)),
            " --sample 64 is usually enough." if finding + testing > 200 else "",
        )

    def _work(self) -> None:
        """On the cluster, it submits one round, and the workers start the others."""
        Round(self.database, self.run, "circuit", self.run.settings, {}).withdraw_cancelled(())
        options: dict[str, Any] = {}
        self.failures = {}
        while work := kind.next_round(self.database, self.run, options, self.failures):
            self._stored()
            options, self.failures = work.options, {}
            self._start(work)
            if self.broker and len(self.failures) < len(work.sentences):
                return
        if not self._search().is_over:
            self._give_up()

    def _give_up(self) -> None:
        """The search is dropped, so that the same command tries those sentences again."""
        failures = self.database.transact(failed_sentences, self.run.id, write=False)
        self.database.transact(self._forget)
        if not failures:
            raise SentenceError(_TOO_FEW)
        raise SentenceError(
            "No sentence is left to find a circuit, or none to test it; of the first, "
            f"{next(iter(failures.values()))}."
        )

    def _rounds_left(self) -> int:
        search = self._search()
        return search.last_round + 1 - search.round
