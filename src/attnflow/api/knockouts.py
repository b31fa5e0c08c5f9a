"""What `Run.knockout` returns."""

from dataclasses import dataclass

from attnflow.db.read.knocked_out import KnockoutMeans


@dataclass(frozen=True, eq=False, repr=False)
class Knockouts(KnockoutMeans):
    """The results of one kind of knockout, for the sentences that were asked for."""

    def __repr__(self) -> str:
        return f"<attnflow.Knockouts of {len(self._removals.sentence)} removals: {self.what}>"

    def _repr_html_(self) -> str:
        from attnflow.figures.pages.knockouts import means_section
        from attnflow.figures.pages.saving import for_notebook
        from attnflow.figures.pages.sections import Page

        section = means_section([self])
        return for_notebook(Page(section.title, [section]))
