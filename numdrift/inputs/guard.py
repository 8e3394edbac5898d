"""In a live kernel, keep results that belong to earlier parameters from being shown as new ones.

A variable counts as a result if the cell that read the parameters set it, or a cell that used another result.
"""

from __future__ import annotations

import ast
import copy
import difflib
import os
import re
import sys
from collections.abc import Collection, Mapping
from typing import Any

from numdrift.records.errors import InputError
from numdrift.records.wording import listing

ASSIGNMENT = re.compile(r"^(\w+)\s*=(?!=)", re.MULTILINE)  # also in a cell that does not parse
PLAIN_VALUES = (str, int, float, list, tuple, dict, os.PathLike, type(None))
RUN_ALL = "Run all cells again, from the top."


def _names(tree: ast.AST, context: type[ast.expr_context]) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, context)}


def _shown(names: Collection[str]) -> str:
    return listing([f"`{name}`" for name in sorted(names)])


class Guard:
    """IPython calls `visit` before each cell, and `after_cell` behind it."""

    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self.namespace, self.strict = namespace, False
        self.parameters: dict[str, Any] = {}  # as they were last read
        self.unset: set[str] = set()  # parameters whose cell failed
        self.current: set[str] = set()  # results of those parameters
        self.outdated: set[str] = set()  # results of earlier ones
        self.set_up: set[str] = set()  # what the cell that reads the parameters assigns
        self.set_up_failed = False
        self.reads: set[str] = set()
        self.writes: set[str] = set()

    def start(self, names: Collection[str], strict: bool) -> None:
        self.parameters = {name: copy.deepcopy(self.namespace[name]) for name in names if name in self.namespace}
        self.strict, self.set_up = strict, self.writes
        self.outdated |= self.current
        self.current = set()

    def _changed(self) -> set[str]:
        """A name that now holds a result, or something like a loaded model, was reused and not changed."""
        now = {name: self.namespace.get(name) for name in self.parameters.keys() - self.current}
        return {
            name for name, value in now.items() if isinstance(value, PLAIN_VALUES) and value != self.parameters[name]
        }

    def visit(self, tree: ast.Module) -> ast.Module:
        self.writes = _names(tree, ast.Store)
        self.reads = _names(tree, ast.Load) - self.writes
        outdated, changed = self.reads & self.outdated, self._changed() - self.reads
        if outdated and self.set_up_failed:
            self._stop(f"The set-up cell failed, so the results in {_shown(outdated)} are old. Fix its error first.")
        elif changed and self.reads & self.current:
            problem = (
                f"You changed {_shown(changed)}, and the results in {_shown(self.reads & self.current)} are older."
            )
            self._stop(f"{problem} {RUN_ALL}", only_warn=not self.strict)
        elif outdated:  # looking at old results is fine, but they must stay out of the new report
            problem = f"The results in {_shown(outdated)} are from before the set-up cell last ran."
            self._stop(f"{problem} {RUN_ALL}", only_warn=not (self.strict and "report" in self.reads))
        return tree

    def _stop(self, message: str, only_warn: bool = False) -> None:
        from IPython.core.error import InputRejected

        class OutdatedResults(InputError, InputRejected):
            pass

        if not only_warn:
            raise OutdatedResults(message)
        print(f"Warning: {message}", file=sys.stderr)

    def after_cell(self, result: Any) -> None:
        assigned = set(ASSIGNMENT.findall(result.info.raw_cell)) & self.parameters.keys()
        self.unset = self.unset - assigned if result.success else self.unset | assigned
        if self.set_up and self.set_up <= self.writes:
            self.set_up_failed = not result.success
            self.outdated |= self.current
            self.current = set(self.writes) if result.success else set()
            self.outdated -= self.current
        elif result.error_before_exec is None:
            self._note_writes()
        self.reads, self.writes = set(), set()

    def _note_writes(self) -> None:
        is_outdated, is_current = self.reads & self.outdated, self.reads & self.current
        self.outdated, self.current = self.outdated - self.writes, self.current - self.writes
        if is_outdated:
            self.outdated |= self.writes
        elif is_current:
            self.current |= self.writes


def _guard_of(namespace: Mapping[str, Any]) -> Guard:
    shell = namespace["get_ipython"]()
    guard = next((known for known in shell.ast_transformers if isinstance(known, Guard)), None)
    if guard is None:
        guard = Guard(namespace)
        # This cell is running already, so the guard has not seen it.
        guard.writes = _names(ast.parse(namespace["In"][-1]), ast.Store)
        shell.ast_transformers.append(guard)
        shell.events.register("post_run_cell", guard.after_cell)
    return guard


def check_parameter_cell(namespace: Mapping[str, Any], names: Collection[str], strict: bool) -> None:
    """Refuse a parameters cell that failed, or that sets a name such as `engine`, which nothing would read."""
    if unset := _guard_of(namespace).unset:
        raise InputError(
            f"The cell that sets {_shown(unset)} failed, so old values would be used. Fix its error first."
        )
    cells = [ASSIGNMENT.findall(cell) for cell in namespace["In"]]
    whole = [assigned for assigned in cells if 2 * len(set(assigned) & set(names)) > len(names)]
    for name in whole[-1] if whole else []:
        if name not in names and (nearest := difflib.get_close_matches(name, names, 1, 0.8)):
            message = f"`{name}` in the parameters cell is not a parameter. Did you mean `{nearest[0]}`?"
            if strict:
                raise InputError(message)
            print(f"Warning: {message}", file=sys.stderr)


def watch(namespace: Mapping[str, Any], names: Collection[str], strict: bool) -> None:
    """From now on, results belong to the parameters as they are."""
    _guard_of(namespace).start(names, strict)
