"""A stand-in for Slack's Web API and Socket Mode on loopback, with the published errors and limits.

Like Slack, it grants the scopes and sends the events that the app's manifest names, and no others.
"""

import itertools
import json
import time
from contextlib import asynccontextmanager
from decimal import Decimal

import anyio
from aiohttp import web

from harness.connectors.slack.bot import MANIFEST
from tests.connectors.loopback import serving
from tests.watching import eventually

TOKEN, APP_TOKEN, BOT = "xoxb-not-real", "xapp-not-real", "UBOT"
KINDS = {"C": "channels", "G": "groups", "D": "im", "M": "mpim"}
"""By the first letter of a room's id."""
_TYPES = {"public_channel": "C", "private_channel": "G", "im": "D", "mpim": "M"}
_SCOPES = {
    "assistant.threads.setStatus": "chat:write",
    "chat.postMessage": "chat:write",
    "chat.update": "chat:write",
    "conversations.history": "{kind}:history",
    "conversations.info": "{kind}:read",
    "conversations.replies": "{kind}:history",
    "files.completeUploadExternal": "files:write",
    "files.getUploadURLExternal": "files:write",
    "files.info": "files:read",
    "users.info": "users:read",
    "reactions.add": "reactions:write",
    "reactions.remove": "reactions:write",
}


class Refusal(Exception):
    def __init__(self, code, status=200, **headers):
        self.response = web.json_response({"ok": False, "error": code}, status=status)
        self.response.headers.update(headers)


def limited(seconds):
    return Refusal("ratelimited", 429, **{"Retry-After": str(seconds)})


class SlackApi(anyio.AsyncContextManagerMixin):
    """`faults(method, room)` may raise a `Refusal`. With no socket open, events are lost."""

    def __init__(self):
        self.scopes = set(MANIFEST["oauth_config"]["scopes"]["bot"])
        self.events = set(MANIFEST["settings"]["event_subscriptions"]["bot_events"])
        self.used = set()
        """The scopes that calls have needed, and the events that were acknowledged."""
        self.faults = lambda method, room: None
        self.loses_answer = lambda message: False
        """Whether a post that has been made is answered with an error."""
        self.rooms = {"C1": [], "C2": [], "D1": []}
        self.sent, self.uploads, self.statuses = [], [], []
        self.reactions, self.files, self.unacknowledged = {}, {}, {}
        self.socket = None
        self.sockets_opened = 0
        self._ids = itertools.count(1)
        self._tickets = set()

    async def write(self, user, text, room="D1", thread=None, **fields):
        """Returns the message, as the room's history keeps it."""
        message = {"type": "message", "ts": self._now(), "user": user, "text": text, **fields}
        if thread:
            root = self._find(room, thread)
            root |= {"thread_ts": thread, "latest_reply": message["ts"]}
            message |= {"thread_ts": thread, "parent_user_id": root.get("user")}
        self.rooms.setdefault(room, []).append(message)
        await self.deliver(room, message)
        return message

    async def change(self, room, message, **fields):
        before = dict(message)
        message |= fields
        await self._hidden(room, "message_changed", message=message, previous_message=before)

    async def delete(self, room, message):
        self.rooms[room].remove(message)
        deleted = {"deleted_ts": message["ts"], "previous_message": message}
        await self._hidden(room, "message_deleted", **deleted)

    async def invite(self, room, is_shown=True):
        event = {"type": "member_joined_channel", "user": BOT, "channel": room}
        await self._event(event["type"], event | {"event_ts": self._now()})
        if is_shown:
            await self.write(BOT, f"<@{BOT}> has joined", room, subtype="channel_join")

    async def share(self, room):
        """A private channel is shared with another company. Returns its new id."""
        new = f"C{room[1:]}"
        self.rooms[new] = self.rooms.pop(room)
        event = {"type": "channel_id_changed", "old_channel_id": room, "new_channel_id": new}
        await self._event(event["type"], event | {"event_ts": self._now()})
        return new

    async def press(self, user, message, label):
        buttons = message["blocks"][1]["elements"]
        [button] = [each for each in buttons if each["text"]["text"] == label]
        payload = {"type": "block_actions", "user": {"id": user}, "message": message}
        payload["channel"] = {"id": message["channel"]}
        await self._push(
            "interactive", payload | {"actions": [button | {"action_ts": self._now()}]}
        )

    async def deliver(self, room, event):
        if f"<@{BOT}>" in event.get("text", "") and room[0] != "D" and "subtype" not in event:
            await self.mention(room, event)
        await self._event(f"message.{KINDS[room[0]]}", event | {"channel": room})

    async def mention(self, room, message):
        mention = {"type": "app_mention", "channel": room, "event_ts": message["ts"]}
        await self._event("app_mention", message | mention)
        if "app_mention" in self.events:
            self._need("app_mentions:read")

    async def said(self, text):
        return await eventually(lambda: next((m for m in self.sent if text in m["text"]), None))

    async def reacted(self, message, name):
        await eventually(lambda: self.reactions.get(message["ts"]) == {name})

    async def acknowledged(self):
        await eventually(lambda: not self.unacknowledged)

    @asynccontextmanager
    async def __asynccontextmanager__(self):
        routes = [web.route("*", "/api/{method}", self._call), web.get("/link", self._link)]
        routes += [web.get("/files/{id}", self._file), web.post("/upload/{id}", self._upload)]
        async with serving(routes) as self.origin:
            self.url = f"{self.origin}/api/"
            yield self

    def _now(self):
        return f"{time.time():.6f}"

    def _find(self, room, ts, error="message_not_found"):
        found = [message for message in self.rooms[room] if message["ts"] == ts]
        _require(found, error)
        return found[0]

    async def _hidden(self, room, subtype, **fields):
        event = {"type": "message", "subtype": subtype, "hidden": True, "ts": self._now()}
        await self.deliver(room, event | fields)

    async def _event(self, name, event):
        if name in self.events:
            await self._push("events_api", {"type": "event_callback", "event": event}, name)

    async def _push(self, type, payload, name=None):
        if self.socket is not None and not self.socket.closed:
            id = str(next(self._ids))
            self.unacknowledged[id] = name
            await self.socket.send_json({"type": type, "envelope_id": id, "payload": payload})

    async def _link(self, request):
        self._tickets.remove(request.query["ticket"])
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        await socket.send_json({"type": "hello", "num_connections": 1})
        self.socket = socket
        self.sockets_opened += 1
        try:
            async for message in socket:
                self.used.add(self.unacknowledged.pop(message.json()["envelope_id"]))
        finally:
            if self.socket is socket:
                self.socket = None
        return socket

    async def _file(self, request):
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            raise web.HTTPFound("/sign-in")
        file = self.files[request.match_info["id"]]
        if "moved_to" in file:
            raise web.HTTPFound(file["moved_to"])
        return web.Response(body=file["data"])

    async def _upload(self, request):
        self.files[request.match_info["id"]]["data"] = await request.read()
        return web.Response(text="OK")

    async def _call(self, request):
        method, fields = request.match_info["method"], {**request.query, **await request.post()}
        if request.content_type == "application/json" and request.body_exists:
            fields |= await request.json()
        room = fields.get("channel") or fields.get("channel_id")
        token = APP_TOKEN if method == "apps.connections.open" else TOKEN
        try:
            _require(request.headers.get("Authorization") == f"Bearer {token}", "invalid_auth")
            self.faults(method, room)
            _require(room is None or room in self.rooms, "channel_not_found")
            if method in _SCOPES:
                self._need(_SCOPES[method].format(kind=KINDS.get((room or "?")[0])))
            result = await self._result(method, room, fields)
        except Refusal as refusal:
            return refusal.response
        headers = {"x-oauth-scopes": ",".join(self.scopes)}
        return web.json_response({"ok": True, **(result or {})}, headers=headers)

    def _need(self, scope):
        _require(scope in self.scopes, "missing_scope")
        self.used.add(scope)

    async def _result(self, method, room, fields):
        match method:
            case "auth.test":
                return {"user_id": BOT, "bot_id": "B1"}
            case "apps.connections.open":
                self._tickets.add(ticket := f"ticket-{next(self._ids)}")
                return {"url": f"{self.origin.replace('http', 'ws')}/link?ticket={ticket}"}
            case "users.conversations":
                letters = [_TYPES[each] for each in fields["types"].split(",")]
                for letter in letters:
                    self._need(f"{KINDS[letter]}:read")
                return _page("channels", [{"id": r} for r in self.rooms if r[0] in letters], fields)
            case "users.info":
                profile = {"display_name": "", "real_name": fields["user"][1:].title()}
                return {"user": {"id": fields["user"], "profile": profile}}
            case "conversations.info":
                return {"channel": {"id": room}}
            case "conversations.history":
                roots = [m for m in self.rooms[room] if m.get("thread_ts", m["ts"]) == m["ts"]]
                return _page("messages", roots[::-1], fields)
            case "conversations.replies":
                root = self._find(room, fields["ts"], "thread_not_found")
                thread = [m for m in self.rooms[room] if m.get("thread_ts") == root["ts"]]
                oldest, latest = (
                    Decimal(fields.get("oldest", 0)),
                    Decimal(fields.get("latest", "inf")),
                )
                replies = [m for m in thread[1:] if oldest < Decimal(m["ts"]) < latest]
                return _page("messages", [root, *replies], fields)
            case "chat.postMessage":
                content = _content(fields) | {"bot_id": "B1", "channel": room, "request": fields}
                sent = await self.write(BOT, room=room, thread=fields.get("thread_ts"), **content)
                self.sent.append(sent)
                if self.loses_answer(sent):
                    raise Refusal("", 503)
                return {"ts": sent["ts"], "channel": room}
            case "chat.update":
                await self.change(room, self._find(room, fields["ts"]), **_content(fields))
            case "reactions.add" | "reactions.remove":
                names = self.reactions.setdefault(
                    self._find(room, fields["timestamp"])["ts"], set()
                )
                _require(
                    method != "reactions.add" or fields["name"] not in names, "already_reacted"
                )
                _require(method == "reactions.add" or fields["name"] in names, "no_reaction")
                names ^= {fields["name"]}
            case "assistant.threads.setStatus":
                self.statuses.append((fields["thread_ts"], fields["status"]))
            case "files.info":
                _require(fields["file"] in self.files, "file_not_found")
                info = self.files[fields["file"]].get("info", {})
                url = self.files[fields["file"]].get("url", f"{self.origin}/files/{fields['file']}")
                return {"file": {"id": fields["file"], "url_private": url} | info}
            case "files.getUploadURLExternal":
                self.files[id := f"F{next(self._ids)}"] = {"name": fields["filename"]}
                return {"file_id": id, "upload_url": f"{self.origin}/upload/{id}"}
            case "files.completeUploadExternal":
                [shared] = json.loads(fields["files"])
                self.uploads.append((room, fields.get("thread_ts"), self.files[shared["id"]]))
                return {"files": [shared]}
            case _:
                raise Refusal("unknown_method")
        return None


def _require(condition, code):
    if not condition:
        raise Refusal(code)


def _page(key, items, fields):
    start = int(fields.get("cursor", 0))
    end = start + int(fields["limit"])
    cursor = str(end) if items[end:] else ""
    if fields.get("include_all_metadata") not in ("1", "true"):
        items = [{k: v for k, v in item.items() if k != "metadata"} for item in items]
    return {key: items[start:end], "response_metadata": {"next_cursor": cursor}}


def _content(fields):
    _require(fields["text"], "no_text")
    _require(len(fields["text"]) <= 4000, "msg_too_long")
    for block in fields.get("blocks", ()):
        _require(len(block.get("text", {}).get("text", "")) <= 3000, "invalid_blocks")
        ids = [button["action_id"] for button in block.get("elements", ())]
        _require(len(ids) == len(set(ids)), "invalid_blocks")
    return {key: fields[key] for key in ("text", "blocks", "metadata") if key in fields}
