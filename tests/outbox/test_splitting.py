import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from harness import ConfigError, split_text

FAMILY = "👨\u200d👩\u200d👧\u200d👦"
CHARACTERS = [FAMILY, "🇳🇴", "👍🏽", "1\ufe0f\u20e3", "e\u0301", "\u1112\u1161\u11ab", "a"]
SIZES = {
    "utf-16": lambda text: len(text.encode("utf-16-le")) // 2,
    "code-points": len,
    "bytes": lambda text: len(text.encode()),
}
any_units = st.sampled_from(list(SIZES))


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
    with pytest.raises(ConfigError, match="at least 4"):
        split_text("😀", 3, units="bytes")


def test_unknown_units_are_refused():
    with pytest.raises(ConfigError, match="one of utf-16, code-points, bytes, not 'words'"):
        split_text("a", 10, units="words")


@pytest.mark.parametrize(
    ("units", "pieces"),
    [("utf-16", ["é😀é", "😀"]), ("code-points", ["é😀é😀"]), ("bytes", ["é", "😀", "é", "😀"])],
)
def test_the_limit_is_counted_in_the_products_units(units, pieces):
    assert split_text("é😀é😀", 4, units=units) == pieces


@given(st.lists(st.sampled_from(CHARACTERS), min_size=10), st.integers(25, 40), any_units)
def test_a_character_of_several_code_points_stays_whole(characters, limit, units):
    for piece in split_text("".join(characters), limit, units=units):
        assert SIZES[units](piece) <= limit
        while piece:
            assert piece.startswith(characters[0])
            piece = piece.removeprefix(characters.pop(0))
    assert not characters


def test_a_character_over_the_limit_is_cut_and_not_lost():
    assert split_text(FAMILY, 6) == [FAMILY[:4], FAMILY[4:]]
    assert split_text("\ud83d" * 3, 2) == ["\ud83d" * 2, "\ud83d"]


@pytest.mark.parametrize(
    ("text", "limit", "pieces"),
    [
        ("```py\na = 1\nb = 2\nc = 3\n```", 22, ["```py\na = 1\nb = 2\n```", "```py\nc = 3\n```"]),
        ("~~~\na = 1\nb = 2\n~~~\nok", 18, ["~~~\na = 1\n~~~", "~~~\nb = 2\n~~~\nok"]),
        (
            "````md\n```\nabcdefg\n```\nhijklm\n````",
            28,
            ["````md\n```\nabcdefg\n```\n````", "````md\nhijklm\n````"],
        ),
        (
            "10. Run\n    ```sh\n    make all\n    make install\n    ```",
            40,
            ["10. Run\n    ```sh\n    make all\n    ```", "```sh\nmake install\n```"],
        ),
        ("-```\nabcdefg\nhijklmn", 16, ["-```\nabcdefg\n", "hijklmn"]),
        ("```\nabcdefghijkl\n```", 16, ["```\nabcdefgh\n```", "```\nijkl\n```"]),
        ("```\na\nb c d e f g\n```", 20, ["```\na\n```", "```\nb c d e f g\n```"]),
        ("```\na = 1\nb = 2\nc = 3", 16, ["```\na = 1\n```", "```\nb = 2\nc = 3"]),
        ("Here it is:\n```\nabcdef\n```", 20, ["Here it is:\n", "```\nabcdef\n```"]),
        ("```a``` b\nccccc ddddd eeeee fffff", 26, ["```a``` b\nccccc ddddd ", "eeeee fffff"]),
        ("one two six ``` opens", 13, ["one two ", "six ``` opens"]),
        ("```py\na\nb\n```", 8, ["```py\na\n", "b\n```"]),
    ],
    ids=[
        "backticks",
        "tildes",
        "a fence in a longer one",
        "in a list",
        "no list without a space",
        "one long line",
        "a line that fits stays whole",
        "never closed",
        "no empty block",
        "code within a line",
        "marks within a line",
        "no room for fences",
    ],
)
def test_a_code_block_is_closed_and_reopened(text, limit, pieces):
    assert split_text(text, limit) == pieces


@st.composite
def code_blocks(draw):
    heading, lead, indentation = draw(
        st.sampled_from(
            [("", "", ""), ("", "  ", "  "), ("", "- ", "  "), ("10. Run\n", "    ", "    ")]
        )
    )
    marks = draw(st.sampled_from(["```", "~~~", "`````"]))
    language = draw(st.sampled_from(["", "py", "c++"]))
    lines = ["x = 1", "", "  y", "~~ ``", "z" * 150, "w " * 70, FAMILY, marks + "sh"]
    code = ["first", *draw(st.lists(st.sampled_from(lines), max_size=12)), marks]
    body = "".join(f"{indentation}{line}\n" for line in code)
    return f"{heading}{lead}{marks}{language}\n{body}"


def rendered(text):
    """Each visible character, with the language of its code block. `None` stands for prose."""
    seen = []
    for token in MarkdownIt().parse(text):
        language = None
        if token.type == "fence":
            language = token.info
        seen += [(character, language) for character in "".join(token.content.split())]
    return seen


@given(st.lists(code_blocks(), min_size=1, max_size=3), st.integers(70, 200), any_units)
def test_the_pieces_render_alone_as_the_whole_does(blocks, limit, units):
    text = "".join(f"Some words about it.\n\n{block}\n" for block in blocks)
    pieces = split_text(text, limit, units=units)
    assert max(map(SIZES[units], pieces)) <= limit
    assert [each for piece in pieces for each in rendered(piece)] == rendered(text)
    # A block that a piece left open would swallow what follows it.
    assert all(rendered(piece + "\n\n!")[-1] == ("!", None) for piece in pieces)


@given(
    st.lists(st.sampled_from(["```", "\n```\n", "~~~", "\n", "\r\n", "    ", "- ", "a", FAMILY])),
    st.integers(4, 40),
    any_units,
)
def test_broken_markdown_fits_and_loses_nothing(fragments, limit, units):
    text = "".join(fragments * 3)
    pieces = split_text(text, limit, units=units)
    assert all(piece.strip() and SIZES[units](piece) <= limit for piece in pieces)
    rest = iter("".join(pieces))
    assert all(character in rest for character in "".join(text.split()))


def test_the_unicode_tables_are_not_loaded_until_a_text_is_split():
    code = "import sys, harness; sys.exit('wcwidth' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
