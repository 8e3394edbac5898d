import ast
import itertools

import mutations
import pytest
import tiny_checkpoints
import torch
import transformers


@pytest.mark.parametrize("port", mutations.PORTS)
def test_a_port_matches_transformers(port, tmp_path):
    folder = tiny_checkpoints.save(mutations.PORTS[port], tmp_path / "model")[1]
    ids = torch.randint(3, 500, (1, 24))
    with torch.no_grad():
        expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(ids).logits
        logits = mutations.built(port, folder, torch.float32, tmp_path)(ids)
    torch.testing.assert_close(logits, expected, atol=5e-5, rtol=0)
    assert mutations.runs(mutations.built(port, folder, torch.bfloat16, tmp_path), ids)


@pytest.mark.parametrize("port", mutations.PORTS)
def test_a_mutant_differs_from_its_port_in_exactly_its_line(port):
    source = mutations.source_of(port)
    slips = list(itertools.islice(mutations.slips(port, 0), 50))
    assert len({slip.source for slip in slips}) == 50
    for slip in slips:
        pairs = enumerate(zip(source.splitlines(), slip.source.splitlines(), strict=True), 1)
        changed = [(line, old.strip(), new.strip()) for line, (old, new) in pairs if old != new]
        assert changed == [(slip.line, slip.before, slip.after)]
        assert ast.dump(ast.parse(slip.source)) != ast.dump(ast.parse(source))
