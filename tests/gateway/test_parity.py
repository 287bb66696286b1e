"""Whatever `Harness` can do, HTTP can. A new method or argument fails here until it has a route."""

import inspect
import re

import msgspec
import pytest

from harness import Harness, Post
from harness.gateway import Gateway
from harness.outbox.outboxes import Outboxes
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
    "sync": ["sync"],
    "publish": ["publish"],
    "worktree": ["get_worktree"],
    "diff": ["get_diff"],
    "events": ["session_events", "all_events"],
    "status": ["get_status"],
    "receipt": ["get_receipt"],
    "history": ["get_history"],
    "usage": ["get_usage"],
    "total_usage": ["get_total_usage"],
    "attachment": ["get_attachment"],
    "sessions": ["list_sessions"],
    "load": ["get_load"],
    "outbox": ["fetch"],
    "posts": ["get_posts"],
    "outboxes.backlogs": ["list_outboxes"],
    "outboxes.given_up": ["list_given_up"],
    "outboxes.resend": ["resend"],
    "outboxes.remove": ["remove_outbox"],
    "post.ack": ["ack_post"],
    "post.retry": ["retry_post"],
    "post.give_up": ["give_up_post"],
    "post.advance": ["advance_post"],
}
OWNERS = {"": Harness, "outboxes": Outboxes, "post": Post}
WITHOUT_AN_OPERATION = {
    "reload": "rights come from the config file, which SIGHUP has the server read again",
    "restrict": "it is part of that reload",
    "hide": "its paths are those of the program that embeds the harness",
    "store_id": "it is the header Midturn-Store-Id of every event stream",
    "notes": "a client of the API has storage of its own",
    "duty": "it is a block of the caller's code, which the loss of a lease cancels",
}


def fields_of(operation):
    shapes = [shape for shape in (operation.query, operation.body) if shape]
    fields = {field.name for shape in shapes for field in msgspec.structs.fields(shape)}
    return fields | set(operation.pattern.groupindex)


def test_every_public_name_has_an_operation_or_a_reason():
    public = {name for name in dir(Harness) if not name.startswith("_")}
    public |= {f"post.{name}" for name in dir(Post) if not name.startswith("_")}
    listed = {re.sub(r"^outboxes\..*", "outboxes", name) for name in OPERATIONS}
    assert public == listed | WITHOUT_AN_OPERATION.keys()


@pytest.mark.parametrize("method", OPERATIONS)
def test_every_argument_is_a_field_of_its_operation(method):
    gateway = Gateway(Harness(Toy()), token="unused")
    by_name = {operation.handler.__name__: operation for operation in gateway._operations}
    fields = set().union(*(fields_of(by_name[name]) for name in OPERATIONS[method]))
    owner, _, name = method.rpartition(".")
    arguments = set(inspect.signature(getattr(OWNERS[owner], name)).parameters) - {"self"}
    assert arguments - fields == set()
