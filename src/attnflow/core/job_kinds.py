"""What each kind of job needs. Its work is in the module of that name, in `workers/kinds/`.

The two are separate so that the queue can plan a batch without the model or the solver.
"""

from typing import NamedTuple


class Needs(NamedTuple):
    cpu_jobs: bool  # After the model's job, a batch has a CPU job for each of the run's heads.
    task_head: bool  # The model must predict, even where the run's flows are of plain attention.


FLOWS = "flows"
JOB_KINDS = {
    FLOWS: Needs(cpu_jobs=True, task_head=False),
    "knockout": Needs(cpu_jobs=False, task_head=True),
    "patch": Needs(cpu_jobs=False, task_head=True),
    "circuit": Needs(cpu_jobs=False, task_head=True),
}
