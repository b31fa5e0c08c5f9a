"""Starting, resuming and replacing a run's search for a circuit."""

import logging
import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from dataclasses import replace as with_changes
from typing import Any, NoReturn

from attnflow.api.circuits import Circuits
from attnflow.api.counterfactuals import checked_field, differing, none_usable, with_counterfactuals
from attnflow.api.experiment import Experiment, choose_sentences
from attnflow.attention.checkpoints.hub import Pin
from attnflow.core.circuits.graph import Graph
from attnflow.core.circuits.relatives import families_of, held_out
from attnflow.core.circuits.search import MOST_PATCHED, Pruning, default_sizes
from attnflow.db import circuits as store
from attnflow.db import control
from attnflow.db.circuits import Request
from attnflow.db.read.circuits import count_halves
from attnflow.db.rounds import submitted_rounds
from attnflow.db.runs import RunSpec, lock_run
from attnflow.errors import RunConflictError, RunStoppedError, SentenceError, SettingsError
from attnflow.helpers.checks import whole_number
from attnflow.helpers.sizes import format_size
from attnflow.helpers.text import count, duration
from attnflow.workers.kinds import circuit as kind

log = logging.getLogger(__name__)

_MOST_SIZES = 50
# A pass with patched edges, forwards and backwards, in plain forward passes; measured on GPT-2.
_PASSES_TO_WEIGH, _PASSES_TO_SCORE = 4, 2


def checked_request(run: RunSpec, field: Any, edges: Any, sample: Any, seed: Any) -> Request:
    field, graph = checked_field(run, field), Graph(run.n_layers, run.n_heads)
    sizes = default_sizes(graph) if edges is None else _sizes(edges, len(graph.edges))
    sample = None if sample is None else whole_number("sample", sample, 2)
    return Request(field, sizes, sample, whole_number("seed", seed, 0))


def _sizes(given: Any, n_edges: int) -> tuple[int, ...]:
    listed = given.split(",") if isinstance(given, str) else given
    listed = listed if isinstance(listed, Iterable) else [listed]
    if isinstance(given, str) and re.search(r", *0\d", given):
        raise SettingsError(f"--edges has commas between sizes, and none within; not {given!r}.")
    sizes = sorted({whole_number("edges", each) for each in listed})
    if not 0 < len(sizes) <= _MOST_SIZES:
        raise SettingsError(f"--edges has from 1 to {_MOST_SIZES} sizes; not {len(sizes)}.")
    if sizes[-1] > n_edges:
        raise SettingsError(f"--edges is at most {n_edges:,}, all that this model has.")
    return tuple(sizes)


def _tell_time_left(seconds: float, options: dict[str, Any]) -> None:
    """From the time of the first round of pruning, by the measure of `_state_cost`."""
    passes = (options["n_rounds"] - 3) * (1 + _PASSES_TO_WEIGH) + _passes_to_test(options["sizes"])
    if (left := seconds * passes / (1 + _PASSES_TO_WEIGH)) > 60:
        log.info("At this rate, the search ends in about %s.", duration(left))


def _passes_to_test(sizes: Sequence[int]) -> int:
    return (len(sizes) + MOST_PATCHED) * _PASSES_TO_SCORE + _PASSES_TO_WEIGH


@dataclass(kw_only=True)
class Searching(Experiment):
    request: Request

    def find(self, *, replace: bool) -> Circuits:
        """On the cluster, the result is empty until the last round is stored."""
        database, run = self.database, self.run
        if replace or not database.transact(store.read_search, run, write=False):
            self._begin(replace=replace)
        if not self._search().is_over:
            database.check_writable()
            self._state_cost()
            self._work()
        search = self._search()
        return Circuits.read(database, run, pending=search.last_round + 1 - search.round)

    def _search(self) -> Pruning:
        return self._of_this_request().search

    def _of_this_request(self) -> store.Stored:
        """The stored search. It is refused if it has other options."""
        stored: store.Stored | None = self.database.transact(
            store.read_search, self.run, write=False
        )
        if not stored:
            raise RunStoppedError("The run was deleted.")
        if not stored.request.is_same(self.request):
            raise RunConflictError(
                f"The run {self.run.name} has circuits with {stored.request}; use those, or "
                "--replace them."
            )
        return stored

    def _begin(self, *, replace: bool) -> None:
        """Store the sentences and their halves. Until all is checked, an earlier search stays."""
        database, run, request = self.database, self.run, self.request
        database.check_writable()
        chosen = choose_sentences(database, run, request.sample, request.seed, request.field)
        members = self._members(self._usable(chosen))
        if not self.broker:
            with self._model_for(with_changes(run, kind="circuit")):
                pass

        def begin(connection: Any) -> None:
            lock_run(connection, run.id)
            if replace or not store.read_search(connection, run):  # Another may have begun.
                store.begin_search(connection, run, request, members, self.failures)

        database.create().transact(begin)

    def _check_model(self) -> None:
        from attnflow.attention.checkpoints.model_info import read_info
        from attnflow.attention.circuits.layers import require_decoder

        settings = self.run.settings
        require_decoder(read_info(Pin.of(settings)), settings.model)
        super()._check_model()

    def _members(self, sentences: list[int]) -> list[store.Member]:
        """Those that cannot be used go to `failures` instead."""
        field, seed = self.request.field, self.request.seed
        paired = with_counterfactuals(self.database, self.run, field, sentences, self.failures)
        members = [
            store.Member(each.sentence, *each.keys(seed), each.objective.to_json())
            for each in differing(paired, self.failures)
        ]
        if not members:
            raise none_usable(self.database, self.run, next(iter(self.failures.values())))
        families = families_of([(each.text_key, each.other_key) for each in members])
        if not families.any():
            message = (
                "A circuit needs two unrelated sentences at least, one to find it and one to test "
                "it; 64 are usually enough."
            )
            if self.failures:
                left_out, first = (
                    count(len(self.failures), "sentence"),
                    next(iter(self.failures.values())),
                )
                message += f" Left out: {left_out}; of the first, {first}."
            raise SentenceError(message)
        halves = zip(members, families.tolist(), held_out(families).tolist(), strict=True)
        return [each._replace(family=family, held_out=half) for each, family, half in halves]

    def _state_cost(self) -> None:
        from attnflow.attention.checkpoints.model_info import read_config
        from attnflow.attention.checkpoints.quirks import text_config

        search = self._search()
        finding, testing = self.database.transact(count_halves, self.run.id, write=False)
        n_pruning = max(search.test_round - max(search.round, 1), 0)
        passes = finding * n_pruning * (1 + _PASSES_TO_WEIGH)
        passes += testing * _passes_to_test(search.sizes)
        width = text_config(read_config(Pin.of(self.run.settings))).hidden_size
        log.warning(
            "%s has %s. The search has %s to go, with %s to find the circuits and %s to test them. "
            "That is the work of about %s forward passes of one sentence, in %s for each token of "
            "a sentence.%s",
            self.run.settings.model,
            count(len(search.graph.edges), "edge"),
            count(search.last_round + 1 - max(search.round, 1), "round"),
            count(finding, "sentence"),
            f"{testing:,}",
            f"{passes:,}",
            format_size(search.graph.bytes_for_a_token(width)),
            " --sample 64 is usually enough." if finding + testing > 200 else "",
        )

    def _work(self) -> None:
        """On the cluster, it submits one round, and the workers start the others."""
        self._withdraw_those_of_no_use()
        options: dict[str, Any] = {}
        self.failures = {}
        while work := kind.next_round(self.database, self.run, options, self.failures):
            self._of_this_request()  # Another command may have replaced the search.
            if self.failures and work.options["round"] == options["round"]:
                self._give_up()
            options, self.failures = work.options, {}
            began = time.monotonic()
            self._start(work)
            if options["round"] == 1 and not self.broker:
                _tell_time_left(time.monotonic() - began, options)
            if self.broker and len(self.failures) < len(work.sentences):
                return

    def _withdraw_those_of_no_use(self) -> None:
        """The submitted rounds that were cancelled, or belong to a search that was replaced."""
        rounds = self.database.transact(submitted_rounds, self.run.id, "circuit", write=False)
        token = self._of_this_request().token
        for child in rounds:
            if child.cancelled or RunSpec.from_row(child).options["token"] != token:
                control.delete_run(self.database, child.id)

    def _give_up(self) -> NoReturn:
        again = "`attnflow retry`" if self.broker else "the same command, without --replace,"
        raise SentenceError(
            "All the sentences that find the circuits, or all that test them, have failed; of the "
            f"first, {next(iter(self.failures.values()))}. The finished rounds are stored, and "
            f"{again} tries these again."
        )
