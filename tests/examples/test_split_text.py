import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import ConfigError, split_text


@pytest.mark.parametrize(
    ("text", "limit", "pieces"),
    [
        ("", 10, []),
        ("just fits.", 10, ["just fits."]),
        ("one two\n\nx\ny z end", 14, ["one two\n\n", "x\ny z end"]),
        ("one two\nx y end", 12, ["one two\n", "x y end"]),
        ("one two three", 10, ["one two ", "three"]),
        ("a bcdefghijkl", 10, ["a bcdefghi", "jkl"]),
        ("😀😀😀", 5, ["😀😀", "😀"]),
        ("a" + "\n" * 12 + "b", 4, ["a\n\n\n", "\nb"]),
    ],
)
def test_cuts_fall_at_the_best_break(text, limit, pieces):
    assert split_text(text, limit) == pieces


@given(st.text("aé😀 \n"), st.integers(2, 12))
def test_every_piece_fits_and_no_word_is_lost(text, limit):
    pieces = split_text(text, limit)
    assert all(piece.strip() and len(piece.encode("utf-16-le")) <= 2 * limit for piece in pieces)
    assert "".join("".join(pieces).split()) == "".join(text.split())


def test_a_limit_that_nothing_could_fit_is_refused():
    with pytest.raises(ConfigError, match="at least 2"):
        split_text("😀", 1)
