"""In a live kernel, keep the values of an earlier run from being shown as new ones, by clearing their names.

A value carries the runs that it came from, so that the guard can tell when it has become outdated.
"""

from __future__ import annotations

import contextlib
import difflib
import re
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from numdrift.records.errors import InputError
from numdrift.records.files import digest
from numdrift.records.wording import listing

if TYPE_CHECKING:
    from IPython.core.interactiveshell import ExecutionResult

ATTRIBUTE = "_numdrift_runs"
ASSIGNMENT = re.compile(r"^(\w+)\s*=(?!=)", re.MULTILINE)  # also in a cell that does not parse
GUARD = "_numdrift_guard"
RUN_ALL = "Run all cells again, from the top."


@dataclass(eq=False)
class GuardedRun:
    """A notebook's run from its set-up cell on, or within that, one measuring of one engine."""

    is_over: bool = False


def _own_values(value: Any) -> list[Any]:
    """numdrift's objects in `value`, which may be a list of them. A dict is left alone: there users keep things."""
    if isinstance(value, (list, tuple)):
        items = [item for part in value for item in (part if isinstance(part, (list, tuple)) else [part])]
    else:
        items = [value]
    return [item for item in items if is_own(item)]


def is_own(value: Any) -> bool:
    """Not a sentence: many are constants, which every run shares."""
    is_ours = str(type(value).__module__).startswith("numdrift.")
    return is_ours and hasattr(value, "__dict__") and not isinstance(value, str)


def runs_of(value: Any) -> set[GuardedRun]:
    return {run for own in _own_values(value) for run in vars(own).get(ATTRIBUTE, ())}


def mark(value: Any, runs: set[GuardedRun]) -> None:
    if not runs:
        return
    for own in _own_values(value):
        vars(own)[ATTRIBUTE] = runs_of(own) | runs  # most are frozen


def is_outdated(value: Any) -> bool:
    return any(run.is_over for run in runs_of(value))


def _shown(names: Collection[str]) -> str:
    return listing([f"`{name}`" for name in sorted(names)])


class Guard:
    """A kernel has one."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self.run = GuardedRun(is_over=True)
        self.measurings: dict[str, GuardedRun] = {}  # the latest of each subject
        self.measuring_now: set[GuardedRun] = set()
        self.parameters: dict[str, str] = {}  # digests, as the run has read them
        self.parameter_cell_failed = False
        self.is_setting_up = False
        self.loop_variables: dict[str, Any] = {}  # what engines' blocks have assigned
        self.cleared: dict[str, str] = {}  # by name, why

    def begin(self, names: Collection[str]) -> None:
        """End the run before, and begin one with the parameters `names` as they are now."""
        self._end("the set-up cell has run again")
        self.run, self.measurings, self.loop_variables = GuardedRun(), {}, {}
        self.parameters = {name: digest(self.namespace.get(name)) for name in names}
        self.is_setting_up = True
        self._check_parameter_cell()

    def _end(self, why: str) -> None:
        self.run.is_over = True
        self._clear_outdated(f"{why}. {RUN_ALL}")

    def _clear_outdated(self, why: str) -> None:
        self._clear([name for name, value in self._variables().items() if is_outdated(value)], why)

    def _clear(self, names: list[str], why: str) -> None:
        for name in names:
            del self.namespace[name]
            self.cleared[name] = why

    def _variables(self) -> dict[str, Any]:
        """Without IPython's own, such as `_` for the last output."""
        return {name: value for name, value in self.namespace.items() if not name.startswith("_")}

    def _changed(self) -> list[str]:
        return [name for name, read in self.parameters.items() if digest(self.namespace.get(name)) != read]

    def _is_parameter_cell(self, cell: str) -> bool:
        """A cell of the user's own may well set a `seed` or a `model`, but not most of the parameters."""
        return 2 * len(self.parameters.keys() & ASSIGNMENT.findall(cell)) > len(self.parameters)

    def _check_parameter_cell(self) -> None:
        """Refuse one that failed, or that sets a name such as `engine`, which nothing would read."""
        cell = next(filter(self._is_parameter_cell, reversed(self.namespace["In"])), "")
        assigned = set(ASSIGNMENT.findall(cell))
        if self.parameter_cell_failed or not assigned & self.parameters.keys() <= self.namespace.keys():
            raise InputError("The parameters cell failed, so old values would be used. Fix its error first.")
        for name in sorted(assigned - self.parameters.keys()):
            if nearest := difflib.get_close_matches(name, self.parameters, 1, 0.8):
                raise InputError(f"`{name}` in the parameters cell is not a parameter. Did you mean `{nearest[0]}`?")

    def after_cell(self, result: ExecutionResult) -> None:
        """IPython calls this."""
        if self.is_setting_up and not result.success:
            self._end("the set-up cell has failed")
        elif not self.is_setting_up and result.info and self._is_parameter_cell(result.info.raw_cell):
            self.parameter_cell_failed = not result.success
            if not result.success:
                self._end("the parameters cell has failed")
            elif changed := self._changed():
                self._end(f"you changed {_shown(changed)}")
        self.is_setting_up = False
        error = result.error_in_exec
        if isinstance(error, NameError) and error.name in self.cleared:
            print(f"`{error.name}` was cleared, since {self.cleared[error.name]}", file=sys.stderr)

    def adopt(self, *values: Any) -> None:
        """From now on `values` belong to this run. Refuses those of an earlier one."""
        if is_outdated(values):
            raise InputError(f"This comes from an earlier run, so it cannot go into the new report. {RUN_ALL}")
        mark(values, {self.run, *self.measuring_now})

    @contextlib.contextmanager
    def measuring(self, subject: str) -> Iterator[None]:
        """A block that measures an engine. It outdates what it gave before, and hides no failure behind another's."""
        if changed := self._changed():
            warning = f"Warning: This run keeps the {_shown(changed)} that the set-up cell read, and not the new value."
            print(warning, file=sys.stderr)
        if earlier := self.measurings.get(subject):
            earlier.is_over = True
            self._clear_outdated(f"{subject} was being measured again. Run that cell to its end.")
        self.measurings[subject] = GuardedRun()
        self.measuring_now, before = {self.measurings[subject]}, self._variables()
        try:
            yield
        except BaseException:
            of_others = [name for name, value in self.loop_variables.items() if self.namespace.get(name) is value]
            self._clear(of_others, f"{subject} did not get that far, and it held the value of another engine.")
            raise
        finally:
            assigned = {n: v for n, v in self._variables().items() if is_own(v) and v is not before.get(n)}
            mark(list(assigned.values()), {self.run, *self.measuring_now})
            self.loop_variables |= assigned
            self.measuring_now = set()


def guard_of(namespace: Any) -> Guard:
    """`namespace` is a notebook's `globals()`."""
    if GUARD not in namespace:
        namespace[GUARD] = Guard(namespace)
        namespace["get_ipython"]().events.register("post_run_cell", namespace[GUARD].after_cell)
    return namespace[GUARD]
