"""Sorts a notebook's results, which may be about one engine or about two."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numdrift.outputs.measurement import Measurement


def pairs_and_engines(results: Sequence[Measurement]) -> tuple[list[Any], list[Any]]:
    """The comparisons of two engines, and what was measured about each engine against the reference."""
    engines = {side.subject: side for result in results for side in result.by_engine}
    return [result for result in results if result.is_pair], list(engines.values())
