"""A figure draws nothing private unnoticed."""

import pytest
from matplotlib.text import Text

from numdrift.figures import style
from numdrift.records.sentences import OutsideText, Private, Public, UserText, say

SECRET = "a-secret"


def as_title(sentence):
    return style.Chart(sentence, [], 1)


def as_remark(sentence):
    return style.Chart(say("A title"), [sentence], 1)


def as_panel_title(sentence):
    figure = style.Chart(say("A title"), [], 1)
    style.panel_title(figure.subplots(), sentence)
    return figure


@pytest.mark.parametrize("draw", [as_title, as_remark, as_panel_title])
@pytest.mark.parametrize(
    ("mark", "is_drawn", "is_private"),
    [
        (Public, True, False),
        (UserText, True, True),
        (Private, False, False),
        (OutsideText, False, False),
        (str, False, False),
    ],
)
def test_the_users_text_makes_it_private_and_other_private_parts_are_left_out(draw, mark, is_drawn, is_private):
    figure = draw(say("It holds {}", mark(SECRET)))
    written = " ".join([figure.get_label(), *(text.get_text() for text in figure.findobj(Text))])
    assert "It holds" in written and (SECRET in written, figure.is_private) == (is_drawn, is_private)


def test_a_name_in_a_legend_is_public_and_keeps_its_end():
    name = say("{} of a rather long name {}", UserText(SECRET), Public("(float32)"))
    assert style.shortened(name, 33) == "<left out> …r long name (float32)"
