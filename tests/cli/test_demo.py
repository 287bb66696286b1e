import re
from pathlib import Path

import pytest

from protocol import find_codex
from tests.cli.terminals import in_terminal, midturn

EXPECTED = Path(__file__).with_name("demo.txt")
README = Path(__file__).parents[2] / "README.md"


def timeless(text):
    return re.sub(r"[ \d]+\.\ds  |Codex [\d.]+\S*", "", text)


def wrapper(tmp_path, body):
    path = tmp_path / "codex"
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.mark.slow
def test_without_a_terminal_the_demo_prints_its_story_as_the_readme_shows(tmp_path):
    settings = {"MIDTURN_MODE": "interrupt", "MIDTURN_CONFIG": "none.toml", "HOME": str(tmp_path)}
    status, out, err = midturn("demo", "--codex", find_codex(), **settings)
    assert (status, err) == (0, "")
    assert timeless(out) == timeless(EXPECTED.read_text())
    [shown] = re.findall(r"```text\n(.*?)```", README.read_text(), re.DOTALL)
    assert timeless(shown) in timeless(out)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
@pytest.mark.anyio
async def test_on_the_loop_it_is_drawn_live_and_shows_an_unstarted_tool_being_skipped():
    async with in_terminal("demo", "--runtime", "loop") as screen:
        await screen.shows("Now try it yourself")
        assert await screen.status() == 0
    assert "#1 seen" in screen.text
    assert "`sh deploy.sh` is skipped" in screen.text
    assert "result     Skipped due to queued user message." in screen.text
    assert "ok     The first deploy was skipped" in screen.text
    assert "ok     The stop ended the deploy" in screen.text


@pytest.mark.slow
def test_it_fails_when_a_message_is_acknowledged_but_never_reaches_the_model(tmp_path):
    edit = "while IFS= read -r line; do printf '%s\\n' \"$line\" | sed 's/Staging is down/x/'; done"
    status, out, err = midturn(
        "demo", "--codex", wrapper(tmp_path, f"{edit} | '{find_codex()}' \"$@\"")
    )
    assert status == 1
    assert re.search(r"#3 +Staging is down +answered +steer +- +never", out)
    assert "WRONG  The model's next call held all four, in order" in out
    assert err.startswith("midturn demo: 2 of 6 checks failed")


@pytest.mark.parametrize(
    ("args", "status", "said"),
    [
        (["--codex", "/no/codex"], 1, "no Codex executable at '/no/codex': install"),
        (["--runtime", "lop"], 2, "--runtime: bad value 'lop'; give one of codex, loop"),
    ],
)
def test_what_cannot_start_gets_one_line(args, status, said):
    found, out, err = midturn("demo", *args)
    assert (found, out, err.count("\n")) == (status, "", 1)
    assert err.startswith(f"midturn demo: {said}")
