"""Attention flows of every head, for a whole corpus, in SQL."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from attnflow.errors import (
    AttnflowError,
    BrokerError,
    CapacityError,
    CorpusError,
    DatabaseError,
    InputError,
    ModelError,
    QueryError,
    RunConflictError,
    RunStoppedError,
    SentenceError,
    SettingsError,
    SolverError,
    UnknownRunError,
    WaitTimeoutError,
)
from attnflow.version import VERSION as __version__

if TYPE_CHECKING:
    from attnflow.analysis import Analysis, analyze
    from attnflow.db.status import Status
    from attnflow.evaluation.evaluate import evaluate
    from attnflow.evaluation.results import Evaluation
    from attnflow.flow.scores.pairs import pair_flows
    from attnflow.flow.scores.shapley import Shapley, shapley
    from attnflow.flow.solve import Flow, max_flow, max_flow_value
    from attnflow.launch import preview, run, submit
    from attnflow.stored import Run, list_runs, load

# Each is imported at its first use, so that `import attnflow` costs next to nothing.
_HOMES = {
    "analysis": ("Analysis", "analyze"),
    "db.status": ("Status",),
    "evaluation.evaluate": ("evaluate",),
    "evaluation.results": ("Evaluation",),
    "flow.scores.pairs": ("pair_flows",),
    "flow.scores.shapley": ("Shapley", "shapley"),
    "flow.solve": ("Flow", "max_flow", "max_flow_value"),
    "launch": ("preview", "run", "submit"),
    "stored": ("Run", "list_runs", "load"),
}

__all__ = [
    "Analysis",
    "AttnflowError",
    "BrokerError",
    "CapacityError",
    "CorpusError",
    "DatabaseError",
    "Evaluation",
    "Flow",
    "InputError",
    "ModelError",
    "QueryError",
    "Run",
    "RunConflictError",
    "RunStoppedError",
    "SentenceError",
    "SettingsError",
    "Shapley",
    "SolverError",
    "Status",
    "UnknownRunError",
    "WaitTimeoutError",
    "__version__",
    "analyze",
    "evaluate",
    "list_runs",
    "load",
    "max_flow",
    "max_flow_value",
    "pair_flows",
    "preview",
    "run",
    "shapley",
    "submit",
]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            value = globals()[name] = getattr(import_module(f"attnflow.{module}"), name)
            return value
    raise AttributeError(f"module 'attnflow' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
