import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import events
from harness.cli.display import Page, tool_label
from harness.cli.output import plain
from harness.cli.transcript import Transcript
from harness.queue.model import RunKind, State

NASTY = st.lists(
    st.sampled_from(["\x1b[2J", "\x9b", "\r", "\n", "\u202e", "\ud800", "[red]", "✓ #1", " ", "字"])
).map("".join)
STARTED = events.RunStarted(kind=RunKind.TURN)


def drawn(*happenings, width=None, then=lambda transcript: None):
    page, lines = Page(), []
    if width:
        page._force_terminal, page.size = True, (width, 24)
    transcript = Transcript(page, lambda text: lines.extend(text.plain.split("\n")))
    for event in happenings:
        transcript.show(event)
    then(transcript)
    return [line for line in lines if line]


def deltas(*pieces):
    return [events.TextDelta(text=piece) for piece in pieces]


def test_plain_spells_out_what_a_terminal_would_obey_and_keeps_the_rest():
    assert plain("a\x1b[0m\rb\r\n\t\u202e\udc80 é👩‍🎨") == "a\\x1b[0m\\rb\n\t\\u202e\\udc80 é👩‍🎨"


@given(NASTY)
def test_no_text_from_outside_reaches_the_terminal_as_a_control(text):
    def ask(transcript):
        transcript.typed(text)
        transcript.request(events.ApprovalRequested(kind="command", summary=text, detail=text))
        transcript.question(events.Question("q", text, (text,)))
        assert all(words.isprintable() for _, words in transcript.activity())

    lines = drawn(
        STARTED,
        *deltas(text),
        events.ReplySuperseded(text=text),
        events.Reply(text=text),
        events.ToolStarted(call="a", name=text, detail=text),
        events.ToolEnded(call="b", name=text, detail=text, output=text, status="failed"),
        events.PlanUpdated(steps=(events.PlanStep(text, text),)),
        events.Notice(code="c", text=text),
        events.OutsideMessage(id=text, text=text),
        events.ReceiptChanged(id=text, state=State.QUEUED, preview=text),
        events.ReceiptChanged(id="x", state=State.FAILED, reason=text, preview=text),
        then=ask,
    )
    assert not {unicodedata.category(char) for char in "".join(lines)} & {"Cc", "Cf", "Cs"}


def test_a_command_that_outlives_its_run_says_so():
    ended = events.ToolEnded(call="a", name="shell", detail="npm run dev", status="left_running")
    assert drawn(ended) == ["$ npm run dev  (left running)"]


@given(NASTY, st.sampled_from([None, 12, 80]))
def test_the_agent_never_writes_in_the_first_column(text, width):
    lines = drawn(STARTED, *deltas(text), events.Reply(text=text), width=width)
    assert all(line.startswith("  ") for line in lines)


@given(st.lists(st.text("ab \r\n", min_size=1), min_size=1))
def test_a_reply_reads_the_same_however_it_was_streamed(pieces):
    reply = events.Reply(text="".join(pieces))
    assert drawn(STARTED, *deltas(*pieces), reply) == drawn(STARTED, reply)


def test_a_reply_that_differs_from_its_stream_is_shown_whole():
    assert drawn(STARTED, *deltas("a\nb"), events.Reply(text="c\nd")) == ["  a", "  c", "  d"]


def test_an_answer_that_is_cut_off_is_marked():
    ending = events.ReplySuperseded(text="a\nb ")
    lines = drawn(STARTED, *deltas("a\nb "), ending, events.Reply(text="a"))
    assert lines == ["  a", "  b [cut off]", "  a"]


def test_a_narrow_terminal_shows_the_whole_of_a_command_that_asks_for_approval():
    detail = "\n".join(["x" * 100, *["true"] * 11, "rm -r important"])
    request = events.ApprovalRequested(kind="command", summary="Run", detail=detail)
    lines = drawn(width=20, then=lambda transcript: transcript.request(request))
    assert max(map(len, lines)) <= 20
    assert "".join(line[2:] for line in lines if line[0] == "│") == detail.replace("\n", "")
    assert "Allow all 13 lines above?" in " ".join(" ".join(lines).split())


@pytest.mark.parametrize(
    ("name", "detail", "label"),
    [
        ("shell", "/bin/bash -lc 'ls -l'", "ls -l"),
        ("shell", "python -c 'ls'", "python -c 'ls'"),
        ("shell", "echo 'open", "echo 'open"),
        ("exec_command", '{"cmd": "ls"}', "ls"),
        ("exec_command", "{", "exec_command {"),
        ("edit", "a.txt", "edit a.txt"),
    ],
)
def test_a_tool_is_shown_as_a_person_would_type_it(name, detail, label):
    assert tool_label(events.ToolStarted(call="c", name=name, detail=detail)) == label
