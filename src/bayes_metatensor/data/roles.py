"""The role of each column in a model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from bayes_metatensor.families import check_family_options


@dataclass(frozen=True)
class Roles:
    """The columns that a model uses, and the family of its response. `MetaTensor` documents each field.

    Lists are stored as tuples. An entry of ``groups`` is a name, or a tuple of two or more names.
    """

    response: str
    task: str
    features: Sequence[str] = ()
    task_features: Sequence[str] = ()
    family: str | None = field(default=None, kw_only=True)
    trials: str | None = field(default=None, kw_only=True)
    exposure: str | None = field(default=None, kw_only=True)
    weights: str | None = field(default=None, kw_only=True)
    shared_features: Sequence[str] = field(default=(), kw_only=True)
    smooth: Sequence[str] = field(default=(), kw_only=True)
    groups: Sequence[str | Sequence[str]] = field(default=(), kw_only=True)
    time: str | Literal[False] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if isinstance(self.task, list | tuple) and len(self.task) > 1:
            first, *others = self.task
            raise TypeError(
                f"task must be one column, not {self.task!r}. Name the column whose values have their own "
                f"slopes, and list the others in groups: task={first!r}, groups={others!r}. For one task per "
                "combination, join the columns into one."
            )
        if self.time is True:
            raise TypeError(
                "time must be a column name, None to detect serial correlation, or False; not True."
            )
        for role in ("response", "task"):
            object.__setattr__(self, role, _parse_name(role, getattr(self, role)))
        for role in ("trials", "exposure", "weights", "time"):
            if (name := getattr(self, role)) is not None and not (role == "time" and name is False):
                object.__setattr__(self, role, _parse_name(role, name))
        for role in ("features", "task_features", "shared_features", "smooth"):
            object.__setattr__(self, role, _parse_names(role, getattr(self, role)))
        object.__setattr__(self, "groups", tuple(map(_parse_group, _parse_list("groups", self.groups))))
        self._check_conflicts()
        check_family_options(self.family, self.family_columns)

    @property
    def group_columns(self) -> tuple[tuple[str, ...], ...]:
        """The columns of each entry of ``groups``."""
        return tuple((group,) if isinstance(group, str) else tuple(group) for group in self.groups)

    @property
    def family_columns(self) -> dict[str, str]:
        """The columns given for ``trials``, ``exposure`` and ``weights``, by role."""
        columns = {"trials": self.trials, "exposure": self.exposure, "weights": self.weights}
        return {role: name for role, name in columns.items() if name is not None}

    @property
    def row_features_and_time(self) -> tuple[str, ...]:
        """The features, the shared features and the time column, each once."""
        return tuple(
            dict.fromkeys([*self.features, *self.shared_features, *([self.time] if self.time else [])])
        )

    @property
    def row_columns(self) -> tuple[str, ...]:
        """The columns that any rows must have, besides the task id."""
        return (*self.row_features_and_time, *self.family_columns.values())

    def _check_conflicts(self) -> None:
        exclusive = {
            "response": [self.response],
            "task": [self.task],
            "features": self.features,
            "task_features": self.task_features,
            "shared_features": self.shared_features,
        }
        role_by_name: dict[str, str] = {}
        for role, names in exclusive.items():
            for name in names:
                if name in role_by_name:
                    raise _make_conflict_error(name, role_by_name[name], role)
                role_by_name[name] = role

        # The remaining roles may reuse a feature: a time is usually a feature too.
        forbidden: list[tuple] = [(*item, ("response", "task")) for item in self.family_columns.items()]
        forbidden.append(("time", self.time, ("response", "task", "task_features")))
        for columns in self.group_columns:
            others = ("response",) if len(columns) > 1 else ("response", "task")
            forbidden += [("groups", name, others) for name in columns]
        for role, name, other_roles in forbidden:
            if role_by_name.get(name) in other_roles:
                raise _make_conflict_error(name, role_by_name[name], role)
        for name in self.smooth:
            if not role_by_name.get(name, "").endswith("features"):
                raise ValueError(
                    f"smooth has {name!r}, which is not a feature. Also list it in features, shared_features "
                    "or task_features."
                )
        if len(set(map(frozenset, self.group_columns))) < len(self.groups):
            raise ValueError(f"groups={list(self.groups)!r} has the same grouping twice. List each once.")


def _make_conflict_error(name: str, first_role: str, second_role: str) -> ValueError:
    roles = f"twice in {first_role}" if first_role == second_role else f"as {first_role} and {second_role}"
    return ValueError(f"Column {name!r} is given {roles}. Give each column one role, once.")


def _parse_name(role: str, name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(
            f"{role} has {name!r} where a column's name, as a string, is needed. If the frame's columns are "
            "not named by strings, rename them: rows.rename(columns=str)."
        )
    return str(name)


def _parse_list(role: str, value: object) -> tuple:
    if isinstance(value, str):
        raise TypeError(f"{role} must be a list of column names, not one string: write {role}=[{value!r}].")
    if not isinstance(value, Iterable):
        raise TypeError(f"{role} must be a list of column names, not {value!r}. For none, write {role}=[].")
    # A set's order changes from process to process, and the draws would change with it.
    return tuple(sorted(value, key=str) if isinstance(value, set | frozenset) else value)


def _parse_names(role: str, value: object) -> tuple[str, ...]:
    names = tuple(_parse_name(role, name) for name in _parse_list(role, value))
    if len(set(names)) < len(names):
        raise _make_conflict_error(max(names, key=names.count), role, role)
    return names


def _parse_group(group: object) -> str | tuple[str, ...]:
    if isinstance(group, str) or not isinstance(group, Iterable):
        return _parse_name("groups", group)
    names = _parse_names("groups", group)
    if not names:
        raise ValueError("groups has an empty list. An interaction lists two or more columns.")
    return names if len(names) > 1 else names[0]
