"""Comparing two runs of one corpus, or two groups within one run."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields
from functools import partial
from typing import TYPE_CHECKING, Any, overload

from attnflow.api.run import Run, load
from attnflow.comparison.findings import PARTS, Findings
from attnflow.comparison.sides import Side, Sides, two_groups, two_runs
from attnflow.comparison.trend import PARTS as TREND_PARTS
from attnflow.comparison.trend import TrendFindings
from attnflow.db.backends.address import Address
from attnflow.errors import SettingsError
from attnflow.figures.pages import trends
from attnflow.figures.pages.comparison import as_page, as_text
from attnflow.figures.pages.saving import Saving, Size, for_notebook
from attnflow.figures.pages.sections import Page
from attnflow.figures.terminal.progress import Progress
from attnflow.helpers.atomic import Place, replacing
from attnflow.helpers.checks import one_of, whole_number

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Findings):
    """Differences are B minus A. Printing it gives the tables of `attnflow compare`."""

    def __repr__(self) -> str:
        return f"<attnflow.Comparison of {self.a!r} and {self.b!r}>"

    def __str__(self) -> str:
        return as_text(self)

    def to_dict(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def to_pandas(self, part: str = "heads") -> "pandas.DataFrame":
        import pandas

        return pandas.DataFrame(getattr(self, one_of("part", part, PARTS)))

    def report(self, path: Place, *, section: str | None = None, size: Size = None) -> None:
        """Write one HTML page, or one `section` of it, as `Run.report` does."""
        saving = Saving.checked(path, section, size)
        with replacing(path) as draft:
            saving.write(as_page(self), draft)

    def _repr_html_(self) -> str:
        return _overall_first(as_page(self))


@dataclass(frozen=True, eq=False, repr=False)
class Trend(TrendFindings):
    """Heads, layers and words over runs in order. Printing it gives the command's tables."""

    def __repr__(self) -> str:
        return f"<attnflow.Trend of {', '.join(self.runs)}>"

    def __str__(self) -> str:
        return trends.as_text(self)

    def to_dict(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def to_pandas(self, part: str = "heads") -> "pandas.DataFrame":
        import pandas

        return pandas.DataFrame(getattr(self, one_of("part", part, [*TREND_PARTS.values()])))

    def report(self, path: Place, *, section: str | None = None, size: Size = None) -> None:
        """Write one HTML page, or one `section` of it, as `Run.report` does."""
        saving = Saving.checked(path, section, size)
        with replacing(path) as draft:
            saving.write(trends.as_page(self), draft)

    def _repr_html_(self) -> str:
        return _overall_first(trends.as_page(self))


def _overall_first(page: Page) -> str:
    for section in page.sections:
        section.minor = not section.name.startswith(("overall", "agreement"))
    return for_notebook(page)


@overload
def compare(
    a: Run | str, b: Run | str | None = None, db: Address = None, **how: Any
) -> Comparison: ...
@overload
def compare(a: list[Any] | tuple[Any, ...], *, db: Address = None, **how: Any) -> Trend: ...
def compare(  # type: ignore[misc]
    a: Run | str | Sequence[Run | str],
    b: Run | str | None = None,
    db: Address = None,
    *,
    by: str | None = None,
    groups: str | Sequence[object] | None = None,
    pair_by: str | None = None,
    sample: int | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Comparison | Trend:
    """Two runs, or the two `groups` that the field `by` makes of one. A name is looked up in `db`.

    With `pair_by`, sentences that agree in that field are a pair. A list of runs gives their
    `Trend`.
    """
    listed = [a] if isinstance(a, Run | str) else list(a)
    runs = [
        load(run, db) if isinstance(run, str) else run for run in (*listed, b) if run is not None
    ]
    wholes = [Side(run.name, run._database, run._spec) for run in runs]
    with ExitStack() as stack:
        shown = stack.enter_context(Progress(progress))
        for side in wholes:
            stack.enter_context(side.database)
        if not isinstance(a, Run | str):
            if len(wholes) < 2 or by or groups or pair_by:
                raise SettingsError(
                    "A trend follows several whole runs; leave out --by and its options."
                )
            drawing = (
                None if sample is None else whole_number("sample", sample),
                whole_number("seed", seed, 0),
            )
            return Trend.of(wholes, *drawing, partial(shown.counting, "Compared"))
        sides = choose_sides(wholes, by, groups, pair_by, sample, seed)
        return Comparison.of(sides, partial(shown.counting, "Compared"))


def choose_sides(
    runs: Sequence[Side],
    by: str | None,
    groups: str | Sequence[object] | None,
    pair_by: str | None,
    sample: int | None,
    seed: int,
) -> Sides:
    sample = None if sample is None else whole_number("sample", sample)
    seed = whole_number("seed", seed, 0)
    if len(runs) != 2 - bool(by):
        raise SettingsError("Give two runs, or one run with --by FIELD.")
    if not by and (groups is not None or pair_by is not None):
        raise SettingsError("--groups and --pair-by are for one run with --by FIELD.")
    with runs[0].unless_deleted(), runs[-1].unless_deleted():
        if by:
            return two_groups(runs[0], by, groups, pair_by, sample, seed)
        return two_runs(runs[0], runs[1], sample, seed)
