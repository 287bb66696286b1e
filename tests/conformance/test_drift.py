"""Each change is made to the real binary's schemas."""

import json

import pytest

from harness.conformance.drift import find_deprecations, find_drift, says_deprecated
from protocol.strict import ProtocolSchema


def drift_after(change, target, find=find_drift):
    definitions = json.loads(json.dumps(target.schema.resolve("#/definitions")))
    change(definitions["v2"] | definitions)
    found = find(ProtocolSchema({"definitions": definitions}))
    return set(found) - set(find(target.schema))


def variant(union, tag, key="type"):
    return next(each for each in union["oneOf"] if each["properties"][key]["enum"] == [tag])


def drop(union, tag, key="type"):
    union["oneOf"].remove(variant(union, tag, key))


CHANGES = {
    "thread/revert: the method is gone": (
        lambda d: drop(d["ClientRequest"], "thread/revert", "method")
    ),
    "turn/steer: the method is gone": lambda d: drop(d["ClientRequest"], "turn/steer", "method"),
    "turn/steer params.clientUserMessageId: the field is gone": (
        lambda d: d["TurnSteerParams"]["properties"].pop("clientUserMessageId")
    ),
    "turn/steer params.reason: is now required": (
        lambda d: d["TurnSteerParams"]["required"].append("reason")
    ),
    "turn/start params.input[]: the type 'image' is gone": lambda d: drop(d["UserInput"], "image"),
    "turn/start result.turn: may now be left out": (
        lambda d: d["TurnStartResponse"]["required"].remove("turn")
    ),
    "item/completed params.item<userMessage>.clientId: the field is gone": (
        lambda d: variant(d["ThreadItem"], "userMessage")["properties"].pop("clientId")
    ),
    "turn/completed params.turn.status: the value 'interrupted' is gone": (
        lambda d: d["TurnStatus"]["enum"].remove("interrupted")
    ),
    "error params.error.codexErrorInfo: the value 'usageLimitExceeded' is gone": (
        lambda d: d["CodexErrorInfo"].update(oneOf=[{"enum": ["unauthorized"]}], anyOf=None)
    ),
    "item/agentMessage/delta params.delta: is now null or string, not string": (
        lambda d: d["AgentMessageDeltaNotification"]["properties"]["delta"].update(
            type=["string", "null"]
        )
    ),
    "turn/interrupt params.turnId: is now integer, not string": (
        lambda d: d["TurnInterruptParams"]["properties"]["turnId"].update(type="integer")
    ),
    "item/fileChange/requestApproval result.decision: the value 'decline' is gone": (
        lambda d: d["FileChangeApprovalDecision"].update(oneOf=[{"enum": ["accept"]}])
    ),
}


@pytest.mark.parametrize("line", CHANGES)
def test_a_loss_or_a_change_is_named(line, target):
    assert line in drift_after(CHANGES[line], target)


def test_additions_and_changes_to_what_midturn_ignores_are_no_drift(target):
    def change(d):
        d["TurnStatus"]["enum"].append("paused")
        d["TurnSteerParams"]["properties"]["reason"] = {"type": "string"}
        d["TurnSteerParams"]["required"].remove("expectedTurnId")
        d["TurnInterruptParams"]["properties"]["turnId"]["type"] = ["string", "null"]
        d["ThreadItem"]["oneOf"].append({"type": "object", "properties": {"type": {"enum": ["x"]}}})
        d["Thread"]["properties"].pop("cliVersion")
        drop(d["ClientRequest"], "feedback/upload", "method")

    assert drift_after(change, target) == set()


def deprecate(schema):
    schema["description"] = "@deprecated Use another."


DEPRECATIONS = {
    "turn/steer": lambda d: variant(d["ClientRequest"], "turn/steer", "method"),
    "turn/diff/updated": lambda d: variant(d["ServerNotification"], "turn/diff/updated", "method"),
    "turn/interrupt params": lambda d: d["TurnInterruptParams"],
    "turn/steer params.expectedTurnId": (
        lambda d: d["TurnSteerParams"]["properties"]["expectedTurnId"]
    ),
    "turn/start result.turn": lambda d: d["TurnStartResponse"]["properties"]["turn"],
    "review/start params.target<custom>": lambda d: variant(d["ReviewTarget"], "custom"),
    "item/fileChange/requestApproval result.decision<decline>": lambda d: next(
        each for each in d["FileChangeApprovalDecision"]["oneOf"] if each["enum"] == ["decline"]
    ),
}


@pytest.mark.parametrize("name", DEPRECATIONS)
def test_a_deprecation_is_named_and_is_no_drift(name, target):
    def change(d):
        deprecate(DEPRECATIONS[name](d))

    assert drift_after(change, target, find_deprecations) == {f"{name}: @deprecated Use another."}
    assert drift_after(change, target) == set()


def test_json_schemas_own_keyword_marks_a_deprecation_too(target):
    def change(d):
        d["TurnInterruptParams"]["properties"]["turnId"] = {"type": "string", "deprecated": True}

    found = drift_after(change, target, find_deprecations)
    assert found == {"turn/interrupt params.turnId: Deprecated."}


def test_a_deprecation_of_what_midturn_does_not_use_is_not_reported(target):
    def change(d):
        deprecate(variant(d["ClientRequest"], "feedback/upload", "method"))
        deprecate(variant(d["ReviewTarget"], "commit"))
        deprecate(d["Thread"]["properties"]["cliVersion"])

    assert drift_after(change, target, find_deprecations) == set()
    assert find_deprecations(target.schema) == []


@pytest.mark.parametrize(
    ("description", "deprecated"),
    [
        ("Deprecated: use `serviceTiers` instead.", True),
        ("\n   DEPRECATED APIs below", True),
        ("Picks a style. Deprecated, and ignored.", True),
        ("[deprecated] Picks a style.", True),
        ("This field is deprecated.", True),
        ("Leaves the turns out. Full-history hydration is deprecated.", False),
        ("Concise summary of what is deprecated.", False),
    ],
)
def test_a_description_that_deprecates_something_else_does_not_count(description, deprecated):
    assert says_deprecated(description) is deprecated
