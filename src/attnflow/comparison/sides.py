"""The two sides of a comparison: which sentences they hold, and which belong together."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import zip_longest
from typing import NamedTuple, TypeVar

from attnflow.comparison.corpora import first_difference
from attnflow.db.database import Database
from attnflow.db.read.deletion import unless_deleted
from attnflow.db.read.groups import Member, count_sentences, finished, members, splits_records
from attnflow.db.runs import RunSpec
from attnflow.errors import ComparisonError, SettingsError
from attnflow.helpers.text import count

_LISTED = 8
Item = TypeVar("Item")


class Side(NamedTuple):
    label: str
    database: Database
    run: RunSpec
    sentences: Sequence[tuple[int, int]] = ()  # Each one's index and length.

    def unless_deleted(self) -> AbstractContextManager[None]:
        return unless_deleted(self.database, self.run)


class Sides(NamedTuple):
    a: Side
    b: Side
    paired: bool  # If so, the sentences at the same place in both lists are a pair.
    of: int  # How many pairs or sentences there were to sample from, at most.
    notes: list[str]
    by: str | None = None
    pair_by: str | None = None


def two_runs(a: Side, b: Side, sample: int | None, seed: int) -> Sides:
    """Sentences with the same index are a pair. All texts must match, even outside the sample."""
    if (a.database.uuid, a.run.id) == (b.database.uuid, b.run.id):
        raise ComparisonError(f"Both runs are {a.label}; name another, or two groups with --by.")
    for name in ("direction", "weights"):
        if (mine := getattr(a.run.settings, name)) != (theirs := getattr(b.run.settings, name)):
            raise ComparisonError(
                f"{a.label} has --{name} {mine}, and {b.label} {theirs}, so their flows measure "
                f"different things; run both with one --{name}."
            )
    if difference := first_difference((a.database, a.run), (b.database, b.run)):
        raise different_corpora(a, b, *difference)
    (total, done), (other_total, other_done) = (count_sentences(s.database, s.run) for s in (a, b))
    common, least, drawn = min(total, other_total), min(done, other_done), None
    if sample and 2 * sample < least:  # Drawn by index, so that the rest is never read.
        drawn = random.Random(seed).sample(range(common), min(2 * sample * common // least, common))
    left, right = (finished(side.database, side.run, drawn) for side in (a, b))
    both = sorted(left.keys() & right.keys())
    if not both:
        raise ComparisonError(
            f"No sentence is finished in both {a.label} and {b.label}; see `attnflow status`."
        )
    notes = []
    if total != other_total:
        notes.append(
            f"The runs have {total:,} and {other_total:,} sentences; the first are paired."
        )
    for side, all_, some in ((a, total, done), (b, other_total, other_done)):
        if some < all_:
            notes.append(f"Left out: {all_ - some:,} failed or pending in {side.label}.")
    chosen = _drawn(both, sample, seed)
    a, b = (
        side._replace(sentences=[(n, lengths[n]) for n in chosen])
        for side, lengths in ((a, left), (b, right))
    )
    return Sides(a, b, True, least if drawn else len(both), notes)


def different_corpora(a: Side, b: Side, index: int, mine: str, theirs: str) -> ComparisonError:
    """The error quotes both texts from a little before their first difference."""
    parting = next(n for n, (x, y) in enumerate(zip_longest(mine, theirs)) if x != y)
    start = max(parting - 25, 0)
    mine, theirs = ("..." * (start > 0) + text[start : start + 40] for text in (mine, theirs))
    return ComparisonError(
        f"The runs have different corpora: sentence {index} is {mine!r} in {a.label}, and "
        f"{theirs!r} in {b.label}. Run both on the same file, with the same --sample."
    )


def two_groups(
    whole: Side,
    by: str,
    groups: str | Sequence[object] | None,
    pair_by: str | None,
    sample: int | None,
    seed: int,
) -> Sides:
    """Split one run by a field. Two texts of one record are paired even without `pair_by`."""
    pair_by = pair_by or ("record" if splits_records(whole.database, whole.run, by) else None)
    found = defaultdict(list)
    for member in members(whole.database, whole.run, by, pair_by):
        found[member.group].append(member)
    names = _choose(whole.label, by, groups, Counter({k: len(v) for k, v in found.items()}))
    notes, (left, right) = [], (found[name] for name in names)
    if pair_by:
        mine, theirs = (_by_key(found[name], pair_by, f"{by} is {name}") for name in names)
        keys = [key for key in mine if key in theirs]
        if not keys:
            raise ComparisonError(
                f"No value of {pair_by!r} is in both groups; check --pair-by, or leave it out."
            )
        if alone := len(left) + len(right) - 2 * len(keys):
            notes.append(f"Left out: {count(alone, 'sentence')} with no finished partner.")
        of, keys = len(keys), _drawn(keys, sample, seed)
        left, right = ([side[key] for key in keys] for side in (mine, theirs))
    else:
        of = len(left) + len(right)
        left, right = _drawn(left, sample, seed), _drawn(right, sample, seed + 1)
    a, b = (
        whole._replace(label=name, sentences=[(each.sentence, each.n_tokens) for each in side])
        for name, side in zip(names, (left, right), strict=True)
    )
    return Sides(a, b, bool(pair_by), of, notes, by, pair_by)


def _choose(
    run: str, by: str, groups: str | Sequence[object] | None, sizes: Counter[str]
) -> list[str]:
    known = ", ".join(f"{name[:40]!r} ({size:,})" for name, size in sizes.most_common(_LISTED))
    known += ", ..." * (len(sizes) > _LISTED)
    if groups is None:
        if len(sizes) != 2:
            fix = "name two with --groups A,B" if len(sizes) > 2 else "choose another --by"
            raise ComparisonError(f"In {run}, {by!r} has the values {known}; {fix}.")
        return sorted(sizes)
    parts = groups.split(",") if isinstance(groups, str) else groups
    names = [str(each).lower() if isinstance(each, bool) else str(each).strip() for each in parts]
    if len({*names}) != 2 or len(names) != 2:
        raise SettingsError(f"--groups is two different values, as A,B; not {groups!r}.")
    for name in names:
        if name not in sizes:
            raise ComparisonError(f"In {run}, {by!r} is never {name!r}; its values are {known}.")
    return names


def _by_key(group: list[Member], pair_by: str, which: str) -> dict[str, Member]:
    keyed: dict[str, Member] = {}
    for member in group:
        if member.key is not None and keyed.setdefault(member.key, member) is not member:
            raise ComparisonError(
                f"Where {which}, {pair_by!r} is {member.key[:40]!r} more than once; give "
                "--pair-by a field that names each pair."
            )
    return keyed


def _drawn(items: list[Item], sample: int | None, seed: int) -> list[Item]:
    if not sample or sample >= len(items):
        return items
    return [items[n] for n in sorted(random.Random(seed).sample(range(len(items)), sample))]
