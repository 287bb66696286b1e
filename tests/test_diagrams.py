"""`python -m tests.test_diagrams` draws the diagrams of the architecture page from the tables."""

import re
from pathlib import Path

import pytest

from harness.queue import transitions, verdicts

PAGE = Path(__file__).parents[1] / "docs/reference/architecture.md"


def diagram(table):
    lines = ["```mermaid", "stateDiagram-v2", f"    [*] --> {next(iter(table))}"]
    for state, steps in table.items():
        lines += [f"    {state} --> {after}: {step}" for step, after in steps.items()]
    return "\n".join([*lines, "```"])


def grid(table):
    closes = list(verdicts.Close)
    rows = [["", *(close.name for close in closes)], ["---"] * (len(closes) + 1)]
    rows += [[row.name, *(table[row][close].name for close in closes)] for row in table]
    return "\n".join(f"| {' | '.join(row).lower().replace('_', ' ')} |" for row in rows)


DRAWINGS = {
    "MESSAGE_LIFE": diagram(transitions.MESSAGE_LIFE),
    "RUN_LIFE": diagram(transitions.RUN_LIFE),
    "VERDICTS": grid(verdicts.VERDICTS),
}


def framed(name):
    return f"<!-- drawn from {name} -->\n{DRAWINGS[name]}\n<!-- end -->"


@pytest.mark.parametrize("name", DRAWINGS)
def test_the_manual_shows_the_table_as_it_is(name):
    assert framed(name) in PAGE.read_text(), __doc__


def test_every_file_that_the_page_names_exists():
    names = re.findall(r"`([\w/]+(?:\.py|/))`", PAGE.read_text())
    places = [PAGE.parents[2] / folder for folder in ("", "harness", "harness/runtimes/codex")]
    assert len(names) > 20
    assert [name for name in names if not any((at / name).exists() for at in places)] == []


if __name__ == "__main__":
    drawn = r"<!-- drawn from (\w+) -->.*?<!-- end -->"
    PAGE.write_text(re.sub(drawn, lambda found: framed(found[1]), PAGE.read_text(), flags=re.S))
