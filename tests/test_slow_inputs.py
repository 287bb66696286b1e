"""Work on users' and models' text follows its length. No test here reads a clock.

`tests/trials/slow_inputs.py` searches for longer, and `benchmarks/stalls.py` has the times.
"""

import difflib
import json
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from harness import Route, split_text
from harness.connectors.markdown import PLAIN, render_markdown
from harness.events import Answered, Reply
from harness.gateway import bodies
from harness.markdown.parser import BoundedParser
from harness.outbox.dispatch import draft
from harness.queue.prompt import defuse
from harness.runtimes.acp import tools
from harness.runtimes.commands import Process, describe
from tests.fuzzing import PARSERS, Pump, random_pump, steps

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", PARSERS)
def test_a_random_text_crashes_no_parser_and_its_steps_follow_its_length(name):
    chance, parse = random.Random(name), PARSERS[name]
    for _ in range(12):
        pump = random_pump(chance)
        parse(pump.text(20))
        short, long = (steps(parse, pump.text(size)) for size in (400, 1200))
        assert long < min(5 * short + 10_000, 1500 * 1200), pump


@pytest.mark.parametrize("name", ["console", "matrix"])
@pytest.mark.parametrize(
    "pump",
    [
        Pump("", "![", "", "", ""),
        Pump("", "[", "a", "]", ""),
        Pump(">" * 16 + "a\n", "b\n", "", "", ""),
    ],
    ids=["images", "brackets", "lazy quotes"],
)
def test_markdown_that_is_read_over_and_over_is_given_up(name, pump):
    assert steps(PARSERS[name], pump.text(2000)) < 300 * 2000


@pytest.mark.parametrize(
    "text",
    [
        ", ".join(f"[{number}, {number + 1})" for number in range(300)),
        "\\[ x \\in [0, 1) \\]\n" * 40,
        "[32mPASS[0m test.py\n" * 40,
        json.dumps([[[1, 2]] * 3] * 100),
    ],
    ids=["intervals", "formulas", "a log", "nested lists"],
)
def test_an_everyday_answer_with_many_brackets_is_rendered(text):
    rendered = render_markdown(PLAIN, f"**First** {text} and [last](https://example.org)")
    assert rendered.startswith("First ")
    assert rendered.endswith("and last (https://example.org)")


@settings(max_examples=300, derandomize=True)
@given(st.lists(st.sampled_from([*"[[]]`*a\n\\", "![", "](b)", "[r]", "<a:]>"]), max_size=14))
def test_the_bounded_parser_reads_links_as_the_plain_one_does(fragments):
    text = "".join(fragments) + "\n\n[r]: c"
    assert BoundedParser(MarkdownIt("js-default")).parse(text) == MarkdownIt("js-default").parse(
        text
    )


def test_what_lies_past_the_parsers_deepest_level_is_not_lost():
    assert "deep" in render_markdown(PLAIN, "first\n\n" + "> " * 150 + "deep")
    assert "deep" in repr(PARSERS["console"]("first\n\n" + "- " * 15 + "deep"))


def test_one_long_cell_does_not_lengthen_every_row():
    table = "a" * 5000 + "|b\n-|-\n" + "c|d\n" * 1000
    assert len(render_markdown(PLAIN, table)) < 20 * len(table)


def test_a_long_fence_is_not_read_again_for_each_line_within_it():
    text = "\t" * 500_000 + "````\n" + "```\n" * 100_000
    assert "".join(split_text(text, 4000)).count("`") == text.count("`")


def test_cutting_a_text_takes_few_steps_for_each_character():
    split_text("Loads the tables.", 10)
    assert steps(split_text, "Some words of a reply.\n\n" * 1000, 4000) < 24_000


@given(st.lists(st.sampled_from("abc")), st.lists(st.sampled_from("abc")), st.integers(0, 300))
def test_a_diff_is_true_however_few_steps_it_gets(old, new, allowed):
    edit = {"path": "f", "oldText": "\n".join(old), "newText": "\n".join(new)}
    patched, read = [], 0
    for line in tools._diff(edit, allowed).splitlines()[2:]:
        if line.startswith("@@"):
            first, _, count = line.split()[1][1:].partition(",")
            start = int(first) - (count != "0")
            patched, read = patched + old[read:start], start
            continue
        if line[0] != "+":
            assert old[read] == line[1:]
            read += 1
        if line[0] != "-":
            patched.append(line[1:])
    assert patched + old[read:] == new


def test_an_everyday_diff_is_the_shortest_and_a_hard_one_is_bounded():
    def diff(old, new):
        edit = {"path": "f", "oldText": "\n".join(old), "newText": "\n".join(new)}
        return tools._diff(edit, tools._DIFF_STEPS)

    old = [f"line {number}" for number in range(100_000)]
    new = [*old[:500], "added", *old[500:900], *old[902:]]
    shortest = difflib.unified_diff(old[:1000], new[:999], "f", "f", lineterm="")
    assert diff(old, new).splitlines() == list(shortest)
    alternating = [line for each in old[:3000] for line in (each, f"{each}!")]
    assert steps(diff, old[:3000], alternating) < 20 * tools._DIFF_STEPS


@pytest.mark.parametrize("at", [0, 3, 5957, 5958, 100_000, 199_996, 199_999])
def test_only_the_lines_near_an_edit_of_a_long_file_are_split(at):
    old = [f"{number:010}\n" for number in range(200_000)]
    new = [*old[:at], "changed\n", *old[at + 1 :]]
    edit = {"path": "f", "oldText": "".join(old), "newText": "".join(new)}
    first = max(0, at - 3)
    near = difflib.unified_diff(old[first : at + 4], new[first : at + 4])
    lines = tools._diff(edit, tools._DIFF_STEPS).splitlines(keepends=True)
    assert lines[2].startswith(f"@@ -{first + 1},")
    assert lines[3:] == list(near)[3:]
    assert len(tools._without_equal_ends(edit["oldText"], edit["newText"])[1]) < 200_000


def test_a_change_that_is_too_large_to_show_says_so():
    edit = {"path": "f", "oldText": "a\n" * 200_000, "newText": "b\n" * 200_000}
    assert tools._diff(edit, tools._DIFF_STEPS) == (
        "--- f\n+++ f\n[Too large to show: 400,000 characters are replaced by 400,000.]\n"
    )


def test_a_reply_to_many_routes_is_drafted_in_linear_steps():
    messages = tuple(Answered(str(n), route=Route(to=str(n))) for n in range(300))
    reply = Reply(session="s", text="Done.", messages=messages)
    assert [post.content.messages for post in draft([reply], ())] == [(m.id,) for m in messages]
    assert steps(draft, [reply], ()) < 100 * len(messages)


def test_only_what_is_shown_of_a_long_command_is_redacted():
    redacted = []
    process = Process(2, 1, 2, 1, [], [b"word"] * 200_000)
    shown = describe("1", [process], lambda word: redacted.append(word) or word).command
    assert (len(shown), shown[:10], len(redacted)) == (1000, "word word ", 201)


@settings(max_examples=60)
@given(st.lists(st.text('a,"\\ué+😀\n')), st.booleans(), st.integers(1, 9))
def test_a_bodys_cost_is_counted_alike_wherever_it_is_sliced(texts, ensure_ascii, size):
    body = json.dumps(texts, ensure_ascii=ensure_ascii).replace("+", r"\u002B").encode() + b" " * 5
    whole, sliced = bodies._Scan(), bodies._Scan()
    whole.add(body)
    for start in range(0, len(body), size):
        sliced.add(body[start : start + size])
    assert vars(sliced) == vars(whole)
    assert whole.parts == max(1, 2 * len(texts))
    wide = sum(len(text) for text in texts if not text.isascii())
    assert wide <= whole.wide_bytes <= 4 * wide


@given(st.lists(st.sampled_from([*"\n\u2028 [a\\", "[" * 8, " " * 7, "midturn", "[MidTurn"])))
def test_labels_are_found_backwards_just_where_they_are_forwards(fragments):
    text = "".join(fragments)
    forwards = r"(?i)(?:\A|(?<=[\n\u2028]))(?=[^\w\n\u2028]{0,16}\[\s?midturn)"
    assert defuse(text) == re.sub(forwards, r"\\", text)
