"""Whatever `Harness` can do, HTTP can. A new method or argument fails here until it has a route."""

import inspect

import msgspec
import pytest

from harness import Harness
from harness.gateway import Gateway
from tests.sessions.toy import Toy

OPERATIONS = {
    "submit": ["send_message"],
    "review": ["review"],
    "compact": ["compact"],
    "report": ["report_result"],
    "retry": ["retry_message"],
    "edit": ["edit_message"],
    "promote": ["promote_message"],
    "cancel": ["cancel_message"],
    "stop": ["stop"],
    "clear_lane": ["clear_lane"],
    "drain": ["drain"],
    "approve": ["decide"],
    "deny": ["decide"],
    "answer": ["decide"],
    "configure": ["configure"],
    "fork": ["fork"],
    "attach": ["attach"],
    "forget": ["forget"],
    "undo": ["undo"],
    "diff": ["get_diff"],
    "events": ["session_events", "all_events"],
    "status": ["get_status"],
    "receipt": ["get_receipt"],
    "history": ["get_history"],
    "usage": ["get_usage"],
    "attachment": ["get_attachment"],
    "sessions": ["list_sessions"],
    "load": ["get_load"],
}
WITHOUT_AN_OPERATION = {
    "store_id": "it is the header Midturn-Store-Id of every event stream",
    "outbox": "the outbox has no routes yet",
    "outboxes": "the outbox has no routes yet",
    "posts": "the outbox has no routes yet",
}


def fields_of(operation):
    shapes = [shape for shape in (operation.query, operation.body) if shape]
    fields = {field.name for shape in shapes for field in msgspec.structs.fields(shape)}
    return fields | set(operation.pattern.groupindex)


def test_every_public_name_has_an_operation_or_a_reason():
    public = {name for name in dir(Harness) if not name.startswith("_")}
    assert public == OPERATIONS.keys() | WITHOUT_AN_OPERATION.keys()


@pytest.mark.parametrize("method", OPERATIONS)
def test_every_argument_is_a_field_of_its_operation(method):
    gateway = Gateway(Harness(Toy()), token="unused")
    by_name = {operation.handler.__name__: operation for operation in gateway._operations}
    fields = set().union(*(fields_of(by_name[name]) for name in OPERATIONS[method]))
    arguments = set(inspect.signature(getattr(Harness, method)).parameters) - {"self"}
    assert arguments - fields == set()
