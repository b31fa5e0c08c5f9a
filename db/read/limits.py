"""Which stage limits a run's speed, and what the user can change about it."""

import json
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Row

from attnflow.core.stages import Stage

_FEWER_NETWORKS = "solve fewer networks, as with --heads mean or fewer --scores"
# By stage: the remedy on one machine, and on a cluster.
_REMEDIES = {
    Stage.READING: (
        "use a faster source or format, or `submit` parts of the corpus at once with --append",
        "use a faster source or format, or `submit` parts of the corpus at once with --append",
    ),
    Stage.MODEL: (
        "use a GPU; on one, try --dtype bfloat16, or `submit` to several GPUs",
        "start `attnflow worker gpu` on more GPUs, or try --dtype bfloat16",
    ),
    Stage.SOLVER: (
        f"use more cores, or {_FEWER_NETWORKS}",
        "start more `attnflow worker cpu`, and raise --tensor-budget if some are idle; or "
        + _FEWER_NETWORKS,
    ),
}
_DATABASE_REMEDIES = {
    "sqlite": "put it on a fast local disk, or repeat the run with --files or --store inputs",
    "postgresql": "give its server more cores or a faster disk, or repeat the run with --files or "
    "--store inputs",
    "files": "put it and its files on a fast disk, or repeat the run with --store inputs",
}


@dataclass(frozen=True)
class Limit:
    stage: str
    """reading, model, solver or database"""
    share: float
    """Of about the last ten minutes of work, the part in which that stage was the slowest."""
    remedy: str


def read_limit(run: Row[Any], dialect: str) -> Limit | None:
    """None until a batch has finished."""
    seconds: dict[str, float] = json.loads(run.limits or "{}")
    if not sum(seconds.values()):
        return None
    stage = Stage(max(seconds, key=seconds.__getitem__))
    remedies = _REMEDIES.get(stage)
    remedy = (
        remedies[run.on_cluster]
        if remedies
        else _DATABASE_REMEDIES["files" if run.in_files else dialect]
    )
    return Limit(stage.value, seconds[stage] / sum(seconds.values()), remedy)
