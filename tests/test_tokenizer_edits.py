import pytest
from support import MINILM

from numdrift.protocol.inputs import Input
from numdrift.protocol.recipe import ModelSource, Recipe
from numdrift.protocol.text_edits import TOKENIZER_EDITS

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def tokenizing():
    from numdrift.workers.huggingface.loading import load_tokenizer
    from numdrift.workers.huggingface.tokenizing import Tokenizing

    return Tokenizing(ModelSource(MINILM), load_tokenizer(ModelSource(MINILM)), 256)


@pytest.mark.parametrize(
    ("edit", "text", "expected"),
    [
        ("does not split words at punctuation", "yes, sir", "yes ##, sir"),
        ("does not split words at symbols such as $ and +", "$1, ok", "$ ##1 , ok"),
        ("splits words only at ASCII punctuation", "a—b,c", "a ##— ##b , c"),
        ("splits words at every symbol, emoji included", "tea🍵time", "tea [UNK] time"),
        ("keeps a run of punctuation together", "no!? yes", "no ! ##? yes"),
        ("does not split words at apostrophes", "it's, ok", "it ##' ##s , ok"),
        ("cuts non-ASCII punctuation after its first byte, which leaves unknown tokens", "a — b", "a [UNK] [UNK] b"),
        ("does not split CJK characters", "東京", "東 ##京"),
        ("does not decompose Hangul syllables", "내일 café", "[UNK] cafe"),
        ("reduces each character to the first of its decomposition, Hangul syllables too", "내일 café", "ᄂ ##ᄋ cafe"),
        ("splits Hangul into syllables", "내내", "ᄂ ##ᅢ ᄂ ##ᅢ"),
        ("splits kana into characters", "から", "か ら"),
        ("keeps control and format characters", "a\u200bb c", "[UNK] c"),
        ("turns control and format characters into spaces", "a\u200bb", "a b"),
        ("drops unknown words", "a 🦊 b", "a b"),
        ("merges unknown tokens that follow each other", "a 🦊 🦊 b b", "a [UNK] b b"),
        ("marks only the unknown characters of a word as unknown", "tea🍵s", "tea [UNK] ##s"),
        ("skips the unknown characters of a word", "tea🍵s", "tea ##s"),
        ("reads a special token's name in a text as plain text", "[SEP]", "[ sep ]"),
    ],
)
def test_an_edit_does_what_it_says_and_leaves_no_trace(tokenizing, edit, text, expected):
    def tokens(*edits):
        ids = tokenizing.ids(Recipe(text_edits=edits), Input.of(text))[1:-1]
        return " ".join(tokenizing.tokenizer.convert_ids_to_tokens(list(ids)))

    assert tokens(edit) == expected != tokens()
    assert tokens("splits very long words instead of marking them unknown") == tokens()


def test_every_edit_spares_plain_words(tokenizing):
    plain = tokenizing.ids(Recipe(), Input.of("plain words only"))
    assert {tokenizing.ids(Recipe(text_edits=(edit,)), Input.of("plain words only")) for edit in TOKENIZER_EDITS} == {
        plain
    }
