"""The methods of a `Run` that change its model, and measure what that does."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from attnflow.core.circuits.faithfulness import Faithfulness
from attnflow.core.circuits.graph import Graph
from attnflow.core.circuits.naming import along_path, own_circuit
from attnflow.core.provenance import describe_call
from attnflow.db.database import Database
from attnflow.db.runs import RunSpec
from attnflow.helpers.intervals import Estimate

if TYPE_CHECKING:
    from attnflow.api.circuits import Circuits
    from attnflow.api.knockouts import Knockouts
    from attnflow.api.own_circuits import Measuring
    from attnflow.api.patches import Patches
    from attnflow.workers.cluster.broker import Broker


class Interventions:
    def __init__(self, database: Database, spec: RunSpec, broker: str | None = None) -> None:
        self._database, self._spec, self._broker_url = database, spec, broker

    def knockout(
        self,
        what: str = "route",
        *,
        top: int | None = None,
        sample: int | None = None,
        seed: int = 0,
        replace: bool = False,
        device: str = "auto",
        progress: bool | None = None,
        submit: bool = False,
        heads: str | Iterable[Any] | None = None,
    ) -> "Knockouts":
        """Remove each sentence's `route`, `cut`, `heads` or `spans` from the model, and store what
        that does. `heads="9.9,10.7"` tests each of those in every sentence. It resumes.

        With `submit`, the cluster does the work and this returns at once, with what is stored so
        far. After `wait`, the same call gives it all.
        """
        from attnflow.api.knockout import KnockingOut, Request

        request = Request.checked(self._spec, what, top, heads)
        asked = {"top": request.top, "heads": request.heads or None, "sample": sample, "seed": seed}
        call = describe_call("knockout", what, asked, of=f"attnflow.load({self._spec.name!r})")
        experiment = KnockingOut(
            request=request, call=call, **self._setting(device, progress, submit)
        )
        with self._database:
            return experiment.knock_out(sample, seed, replace=replace)

    def patch(
        self,
        counterfactual_field: str,
        *,
        steps: int = 1,
        exact: int = 15,
        heads: str | Iterable[Any] | None = None,
        sample: int | None = None,
        seed: int = 0,
        replace: bool = False,
        device: str = "auto",
        progress: bool | None = None,
        submit: bool = False,
    ) -> "Patches":
        """Activation patching: for each head and MLP, store the fall in the explained score when
        its output is replaced by its output on the other text, which that field holds.

        MLPs are patched for real. Heads are estimated from a gradient, averaged over `steps`
        points. The `exact` heads with the largest means, and any `heads="9.9,10.7"`, are then
        patched for real in every sentence. It resumes, and takes `submit`, as `knockout` does.
        """
        from attnflow.api.patch import Patching, Request

        request = Request.checked(self._spec, counterfactual_field, steps, exact, heads)
        asked = {
            "steps": request.steps,
            "exact": request.n_exact,
            "heads": request.named_heads or None,
            "sample": sample,
            "seed": seed,
        }
        call = describe_call(
            "patch", request.field, asked, of=f"attnflow.load({self._spec.name!r})"
        )
        experiment = Patching(request=request, call=call, **self._setting(device, progress, submit))
        with self._database:
            return experiment.patch(sample, seed, replace=replace)

    def circuit(
        self,
        counterfactual_field: str,
        *,
        edges: int | str | Iterable[int] | None = None,
        sample: int | None = None,
        seed: int = 0,
        replace: bool = False,
        device: str = "auto",
        progress: bool | None = None,
        submit: bool = False,
    ) -> "Circuits":
        """Find nested circuits with these numbers of `edges` on half of the sentences, and measure
        their faithfulness on the others. It resumes, and takes `submit`, as `knockout` does.
        """
        from attnflow.api.circuit import Searching, checked_request

        request = checked_request(self._spec, counterfactual_field, edges, sample, seed)
        asked = {"edges": request.sizes, "sample": request.sample, "seed": request.seed}
        call = describe_call(
            "circuit", request.field, asked, of=f"attnflow.load({self._spec.name!r})"
        )
        experiment = Searching(
            request=request, call=call, **self._setting(device, progress, submit)
        )
        with self._database:
            return experiment.find(replace=replace)

    def measure_circuit(
        self,
        counterfactual_field: str,
        edges: Iterable[Any] | None = None,
        *,
        parts: Iterable[str] | None = None,
        sample: int | None = None,
        seed: int = 0,
        device: str = "auto",
    ) -> Faithfulness:
        """The faithfulness of a circuit of your own: its `edges`, such as `("7.9", "9.9", "q")`,
        and all edges among its `parts`, such as `["9.9", "mlp 0"]`, the input and the logits.

        Sentences that `circuit` used to find this run's circuits are left out.
        """
        own = own_circuit(Graph(self._spec.n_layers, self._spec.n_heads), edges, parts)
        with self._database:
            return self._measuring(counterfactual_field, sample, seed, device).circuit(own)

    def patch_path(
        self,
        counterfactual_field: str,
        *path: str,
        sample: int | None = None,
        seed: int = 0,
        device: str = "auto",
    ) -> Estimate:
        """`Analysis.patch_path` for each sentence: the `mean` fall, and its 95% `interval`."""
        edges = along_path(Graph(self._spec.n_layers, self._spec.n_heads), path)
        with self._database:
            return self._measuring(counterfactual_field, sample, seed, device).path(edges)

    def _measuring(self, field: str, sample: int | None, seed: int, device: str) -> "Measuring":
        from attnflow.api.counterfactuals import checked_field
        from attnflow.api.own_circuits import Measuring

        return Measuring(
            counterfactual_field=checked_field(self._spec, field),
            sample=sample,
            seed=seed,
            **self._setting(device, progress=False, submit=False),
        )

    def _setting(self, device: str, progress: bool | None, submit: bool) -> dict[str, Any]:
        """The arguments of any `Experiment`."""
        where = {"device": device, "progress": progress, "broker": self._broker if submit else None}
        return {"database": self._database, "run": self._spec} | where

    @cached_property
    def _broker(self) -> "Broker":
        from attnflow.workers.cluster.broker import Broker

        return Broker(self._broker_url)
