"""Builds the OpenAPI document from the table that also routes the requests."""

import inspect
from collections.abc import Sequence
from http import HTTPStatus
from importlib.metadata import version
from typing import Any

import msgspec

from harness.events import Event
from harness.gateway.rights import Need
from harness.gateway.routing import Operation
from harness.gateway.shapes import Error, Key, Resume, Seq, Wait
from harness.gateway.streams import EVENT_STREAM

_REFERENCE = "#/components/schemas/{name}"
_EXAMPLES = {
    "session": "chat-42",
    "message_id": "m1",
    "lane": "cron",
    "name": "shop",
    "key": "0b7d2e489c1e5f3a5f3a9c1e2e480b7d",
    "request_id": "5f3a9c1e",
    "attachment_id": "9c1e5f3a0b7d2e48",
}


class _Document:
    def __init__(self) -> None:
        self.schemas: dict[str, Any] = {}

    def schema(self, shape: Any) -> dict[str, Any]:
        (schema,), parts = msgspec.json.schema_components([shape], ref_template=_REFERENCE)
        self.schemas |= parts
        return schema

    def operation(self, op: Operation) -> dict[str, Any]:
        parameters = self._parameters(op)
        errors = set(op.errors)
        security: list[dict[str, list[str]]] = []
        if op.needs is not Need.NO_TOKEN:
            errors |= {401, 403, 503}
            security.append({"token": []})
        if parameters or op.body:
            errors |= {400, 422}
        if op.body:
            errors |= {408, 413}
        answers = {**op.answers, **dict.fromkeys(sorted(errors), Error)}
        described: dict[str, Any] = {
            "operationId": op.handler.__name__.lstrip("_"),
            "summary": inspect.getdoc(op.handler),
            "parameters": parameters,
            "responses": {str(status): self._answer(status, answers[status]) for status in answers},
            "security": security,
        }
        if op.query is Wait:
            described["responses"]["200"]["content"][EVENT_STREAM] = {}
        if op.body:
            described["requestBody"] = {
                "required": any(field.required for field in msgspec.structs.fields(op.body)),
                "content": {"application/json": {"schema": self.schema(op.body)}},
            }
        return described

    def _parameters(self, op: Operation) -> list[dict[str, Any]]:
        key = {"in": "path", "required": True, "schema": self.schema(Key)}
        found = [{"name": n, **key, "example": _EXAMPLES[n]} for n in op.pattern.groupindex]
        if op.query:
            for field in msgspec.structs.fields(op.query):
                found.append({"name": field.name, "in": "query", "schema": self.schema(field.type)})
        if op.query is Resume:
            found.append({"name": "Last-Event-ID", "in": "header", "schema": self.schema(Seq)})
        return found

    def _answer(self, status: int, shape: Any) -> dict[str, Any]:
        answer: dict[str, Any] = {"description": HTTPStatus(status).phrase}
        if shape == EVENT_STREAM:
            self.schemas["Event"] = self.schema(Event)
            answer["description"] = "Server-sent events. Each `data` is an `Event` as JSON."
        if isinstance(shape, str):
            answer["content"] = {shape: {}}
        elif shape:
            answer["content"] = {"application/json": {"schema": self.schema(shape)}}
        return answer


def describe(operations: Sequence[Operation]) -> dict[str, Any]:
    """Return the OpenAPI document for `operations`."""
    document = _Document()
    paths: dict[str, dict[str, Any]] = {}
    for op in operations:
        paths.setdefault(op.path, {})[op.method.lower()] = document.operation(op)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Midturn", "version": version("midturn")},
        "paths": paths,
        "components": {
            "schemas": document.schemas,
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }
