"""An embedder's hypotheses that come from its own files. Generators use the same, in their own search."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from numdrift.causes import config, modules
from numdrift.causes.edits import Edit, Hypothesis
from numdrift.causes.numbers import fitted
from numdrift.causes.probe import Probe
from numdrift.causes.screen import Screen
from numdrift.records.pacing import paced
from numdrift.records.wording import listing

LEAST_REMOVED = 0.6  # among so many changes, some lower any error a little
AS_WELL = 1.1
FLOAT32_NOISE = 3e-6  # relative


def _probe(screen: Screen) -> Probe:
    case, rows = screen.case, screen.rows[: screen.probed]

    def run(added: Hypothesis) -> np.ndarray | None:
        vectors = case.replay_all([(*screen.hypothesis, *added)], rows)[0]
        return None if vectors is None or vectors.shape[1] < case.vectors.shape[1] else case.directions(vectors).ravel()

    reported = case.directions(case.vectors[rows]).ravel()
    return Probe(reported, run, FLOAT32_NOISE * float(np.abs(reported).mean()))


def from_the_models_files(screen: Screen) -> Iterator[Edit]:
    """The best change to a config field, a module or a kind of tensor, if it removes most of the error."""
    case, probe = screen.case, _probe(screen)
    model = case.reference.cached("editable").body
    edits = [
        *config.known_differences(model, case.engine_config),
        *config.ignored_fields(model),
        *config.misread_fields(model),
        *modules.skipped_or_repeated(model),
        *modules.unloaded_vectors(case.facts["tensors"]),
        *filter(None, (fitted(probe, number) for number in paced(config.numbers(model, probe), "numbers fitted"))),
    ]
    tried = paced(edits, "changes to the config and the modules tried")
    helping = [item for item in tried if probe.misfit((item,)) < (1 - LEAST_REMOVED) * probe.misfit()]
    if not helping:
        return
    limit = max(AS_WELL * min(probe.misfit((item,)) for item in helping), probe.noise)
    best, *others = [item for item in helping if probe.misfit((item,)) <= limit]
    others = [item for item in others if not config.are_related(item, best)]
    is_alone = all(probe.have_one_effect(best, other) for other in others)
    best = config.with_value_in_its_place(best, case.reference, probe)
    if others:
        labels = listing([f"`{other.label}`" for other in others], 3)
        action = f"{best.action}. {'The same effect would come from' if is_alone else 'These fit as well'}: {labels}"
        best = replace(best, action=action, names=sum((other.names for other in others), best.names), provable=is_alone)
    yield best
