"""No state, fallback or kind of request lacks its words, in any of the places that show it."""

import json
import re
from importlib.resources import files
from typing import get_args, get_type_hints

import pytest

from harness import Fallback, Mode, State, Via, events, wording
from harness.cli.display import Page
from harness.cli.transcript import Transcript
from harness.gateway.pages import console_page
from harness.queue.model import RunKind
from harness.sessions.status import Why

KEYS = {
    "MODES": Mode,
    "WHY_WAITING": get_args(Why),
    "FALLBACKS": Fallback,
    "VIA_LABELS": Via,
    "VIA_PHRASES": Via,
    "UNANSWERED": {state for state in State if state.final} - {State.ANSWERED, State.HANDLED},
    "RUN_ACTIVITIES": RunKind,
    "DURING_RUN": RunKind,
    "RUN_ENDINGS": get_args(get_type_hints(events.RunEnded)["status"]),
    "TOOL_STATUSES": get_args(events.ToolStatus),
    "REQUEST_TITLES": get_args(get_type_hints(events.ApprovalRequested)["kind"]),
    "REQUEST_OUTCOMES": get_args(events.Outcome),
}
TABLES = {
    name: table for name, table in vars(wording).items() if re.fullmatch("[A-Z][A-Z_]+", name)
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_has_every_value_of_its_type(name):
    assert set(TABLES[name]) == set(KEYS[name])


def test_the_console_is_served_each_table_that_it_imports():
    module = console_page("/console/wording.js").body.decode()
    served = {name: json.loads(text) for name, text in re.findall(r"const (\w+) = (.*);", module)}
    imported = set()
    for file in (files("harness.gateway") / "console").iterdir():
        for names in re.findall(r'import {([^}]*)} from "./wording.js"', file.read_text()):
            imported.update(re.findall(r"\w+", names))
    assert "FALLBACKS" in imported
    assert served == {name: TABLES[name] for name in imported}


@pytest.mark.parametrize("fallback", Fallback)
def test_the_terminal_explains_each_fallback_while_waiting_and_at_the_end(fallback):
    lines = []
    transcript = Transcript(Page(), lambda text: lines.append(text.plain))
    transcript.show(events.ReceiptChanged(id="m", state=State.QUEUED, fallback=fallback))
    transcript.show(
        events.ReceiptChanged(id="m", state=State.ANSWERED, via=Via.FOLLOWUP, fallback=fallback)
    )
    why = wording.FALLBACKS[fallback]
    assert lines[1:] == [
        f"· m waits for the next run: {why}",
        f"✓ m answered as a followup, because {why}",
    ]
