"""Where two causes fit equally well, each keeps its own remedy."""

from unittest import mock

from numdrift.causes import proof
from numdrift.causes.edits import edit


def test_both_causes_keep_their_remedies(monkeypatch):
    item = edit("weights", "loads other weights", remedy="Load the current ones.")
    rival = edit("pooling", "takes the maximum", remedy="Take the mean.")
    monkeypatch.setattr(proof, "rivals_of", lambda *_: [rival])
    effect = mock.Mock(affected=[0, 1], before=0.1, after=1e-7)
    found = proof._proven(mock.Mock(), mock.Mock(hypothesis=(item,)), item, effect, "The engine loads other weights.")
    assert [each.remedy for each in found] == [item.remedy, rival.remedy]
