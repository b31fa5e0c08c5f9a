"""The names of the classes that a Hugging Face dataset stores as numbers (its `ClassLabel`s).

A field such as `label` keeps its number, and the name goes in another field, `label_name`.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from attnflow.errors import SettingsError

if TYPE_CHECKING:
    from attnflow.attention.checkpoints.task import Task

SUFFIX = "_name"
_LISTED = 8


def classes_in(feature: Any) -> Any:
    """The lists of class names in a dataset's features (as JSON), nested like its fields.

    >>> classes_in({"n": {"_type": "Value"}, "tags": [{"_type": "ClassLabel", "names": ["O"]}]})
    {'tags': ['O']}
    """
    if isinstance(feature, list):
        return classes_in(feature[0]) if feature else {}
    if not isinstance(feature, dict):
        return {}
    if feature.get("_type") == "ClassLabel":
        return [str(name) for name in feature.get("names") or ()]
    if isinstance(feature.get("_type"), str):  # A list's feature describes its items.
        return classes_in(feature.get("feature"))
    return {name: found for name, each in feature.items() if (found := classes_in(each))}


def name_classes(value: Any, classes: Sequence[str] | Mapping[str, Any]) -> Any:
    """Replace class numbers with their names. The -1 of a test set becomes None.

    >>> name_classes([1, -1], ["neg", "pos"])
    ['pos', None]
    """
    if isinstance(value, list):
        return [name_classes(item, classes) for item in value]
    if isinstance(classes, Mapping):
        if not isinstance(value, dict):
            return None
        return {name: name_classes(value.get(name), each) for name, each in classes.items()}
    return classes[value] if isinstance(value, int) and 0 <= value < len(classes) else None


class ClassField(NamedTuple):
    """A field of classes that was given as --label-field or --versus-field."""

    flag: str
    numbers: str  # The field with the class numbers.
    names: str  # The field with the class names.
    classes: tuple[str, ...]
    by_name: bool  # Whether the flag named `names` rather than `numbers`.

    def check(self, task: "Task", model: str, *, literal: bool) -> None:
        """Refuse values that would mean another class to the model than to the corpus. Numbers
        whose meaning cannot be checked are refused too, unless they are `literal`.
        """
        labels = [label.casefold() for label in task.labels]
        classes = [name.casefold() for name in self.classes]
        # A name such as "1" may match by chance, unless the model has exactly the same names.
        known = [
            name in labels and (not name.isdecimal() or {*classes} == {*labels}) for name in classes
        ]
        both = (
            f"The corpus numbers the classes of {self.numbers} as {_listed(self.classes)}, and "
            f"{model} has {_listed(task.labels) or 'no classes'}."
        )
        if self.by_name:
            for number, name in enumerate(classes):
                if labels and name.isdecimal() and name != str(number) and not known[number]:
                    raise SettingsError(
                        f"{both} The name {name} would be taken for a number of the model's; give "
                        f"{self.flag} {self.numbers} if the two orders agree."
                    )
            return
        for number, name in enumerate(classes):
            meant = str(number) if str(number) in labels else "".join(labels[number : number + 1])
            if known[number] and meant != name:
                raise SettingsError(
                    f"{both} The number {number} would mean another class; give {self.flag} "
                    f"{self.names} to match the classes by name."
                )
        if not (all(known) or literal):
            meaning = "mean the same to both" if labels else "are the words to explain"
            raise SettingsError(
                f"{both} Give {self.flag} {self.names} to pass on the names, or --literal-labels "
                f"if the numbers {meaning}."
            )


class NumberField(NamedTuple):
    """A --label-field or --versus-field whose first records hold only whole numbers."""

    flag: str
    name: str
    example: str


def _listed(names: Sequence[str]) -> str:
    more = ", ..." if len(names) > _LISTED else ""
    return ", ".join(f"{number} = {name}" for number, name in enumerate(names[:_LISTED])) + more
