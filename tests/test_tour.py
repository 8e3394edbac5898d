"""The short tour asks only for what the notebooks take, and its few texts still show the running sum."""

import planted
import pytest
from support import ROOT

import numdrift as nd
from numdrift.notebook.choosing import few_of
from numdrift.notebook.definitions import find_notebooks
from numdrift.protocol.inputs import as_given, as_inputs


@pytest.mark.parametrize("notebook", find_notebooks([]), ids=lambda notebook: notebook.name)
def test_its_parameters_are_the_notebooks_own(notebook):
    values = notebook.on_tour
    assert notebook.own(values) == values and "engines" not in values  # a named engine would turn the control off
    assert notebook.parameters.checked(values).model_dump(include=set(values)) == values


@pytest.mark.engine
def test_its_texts_reveal_a_planted_running_sum():
    model, texts = "intfloat/e5-small-v2", as_given(few_of(as_inputs(nd.read_texts(ROOT / "data" / "texts.jsonl"))))
    vectors, lab = planted.embed(model, texts, "bfloat16", {"running_sum": (10**6, False)}), nd.Lab(model)
    assert lab.compare(lab.capture(vectors, texts, dtype="bfloat16")).verdict == "defect"
