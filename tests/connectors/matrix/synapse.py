"""A real Synapse on loopback, which talks to no other server, and people's clients for it."""

import hmac
import json
import os
import secrets
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import anyio
import httpx

from tests.watching import WAIT_S

_SECRET = "for-tests"
_NO_LIMIT = {"per_second": 10_000, "burst_count": 10_000}


class Synapse:
    def __init__(self, folder):
        binary = os.environ.get("MIDTURN_TEST_SYNAPSE")
        assert binary, "set MIDTURN_TEST_SYNAPSE, as CONTRIBUTING.md says"
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url, self._folder = f"http://127.0.0.1:{port}", Path(folder)
        self._command = [binary, "--config-path", "homeserver.yaml"]
        (self._folder / "homeserver.yaml").write_text(json.dumps(_settings(port)))
        (self._folder / "signing.key").write_text(f"ed25519 a_test {'A' * 43}\n")

    def start(self):
        with (self._folder / "synapse.log").open("a") as log:
            self._process = subprocess.Popen(self._command, cwd=self._folder, stderr=log)
        deadline = time.monotonic() + 2 * WAIT_S
        with httpx.Client(trust_env=False) as http:
            while self._process.poll() is None and time.monotonic() < deadline:
                with suppress(httpx.TransportError):
                    if http.get(f"{self.url}/_matrix/client/versions").is_success:
                        return
                time.sleep(0.1)
        raise RuntimeError((self._folder / "synapse.log").read_text()[-3000:])

    def stop(self):
        self._process.terminate()
        self._process.wait()

    @contextmanager
    def running(self):
        try:
            self.start()
            yield self
        finally:
            self._process.kill()
            self._process.wait()

    def client(self):
        return httpx.AsyncClient(base_url=self.url, trust_env=False, timeout=WAIT_S)


def _settings(port):
    listener = {"port": port, "bind_addresses": ["127.0.0.1"], "type": "http"}
    return {
        "server_name": "test.invalid",
        "listeners": [listener | {"resources": [{"names": ["client"]}]}],
        "federation_domain_whitelist": [],
        "send_federation": False,
        "trusted_key_servers": [],
        "report_stats": False,
        "presence": {"enabled": False},
        "database": {"name": "sqlite3", "args": {"database": "homeserver.db"}},
        "signing_key_path": "signing.key",
        "registration_shared_secret": _SECRET,
        "macaroon_secret_key": _SECRET,
        "bcrypt_rounds": 4,
        "rc_message": _NO_LIMIT,
        "rc_room_creation": _NO_LIMIT,
        "rc_joins": {"local": _NO_LIMIT},
        "rc_invites": dict.fromkeys(["per_room", "per_user", "per_issuer"], _NO_LIMIT),
    }


async def register(http, name):
    """A new account each time. All are administrators, so that any can set a rate limit."""
    name, path = f"{name}-{secrets.token_hex(3)}", "/_synapse/admin/v1/register"
    nonce = (await http.get(path)).json()["nonce"]
    signed = "\0".join([nonce, name, _SECRET, "admin"])
    mac = hmac.new(_SECRET.encode(), signed.encode(), "sha1").hexdigest()
    body = {"nonce": nonce, "username": name, "password": _SECRET, "admin": True, "mac": mac}
    account = (await http.post(path, json=body)).raise_for_status().json()
    return Person(http, account["user_id"], account["access_token"])


class Person:
    def __init__(self, http, id, token):
        self._http, self.id, self.token = http, id, token

    async def request(self, method, path, **options):
        """Like any client, it tries again while the server is away."""
        headers = {"Authorization": f"Bearer {self.token}"}
        with anyio.fail_after(2 * WAIT_S):
            while True:
                with suppress(httpx.TransportError):
                    response = await self._http.request(method, path, headers=headers, **options)
                    if not response.is_server_error:
                        return response.raise_for_status()
                await anyio.sleep(0.2)

    async def call(self, method, path, body=None, **query):
        path = f"/_matrix/client/v3/{path}"
        return (await self.request(method, path, json=body, params=query)).json()

    async def room(self, *members, **options):
        """The members have joined it."""
        body = {"invite": [each.id for each in members], "preset": "private_chat", **options}
        room = (await self.call("POST", "createRoom", body))["room_id"]
        for member in members:
            await member.call("POST", f"join/{room}", {})
        return room

    async def invite(self, room, person):
        await self.call("POST", f"rooms/{room}/invite", {"user_id": person.id})

    async def upgrade(self, room, *invited, version="12"):
        """Returns the new room. The server invites nobody to it; a client may."""
        body = {"new_version": version}
        new = (await self.call("POST", f"rooms/{room}/upgrade", body))["replacement_room"]
        for person in invited:
            await self.invite(new, person)
        return new

    async def until_joined(self, room, person):
        with anyio.fail_after(WAIT_S):
            while person.id not in await self.members(room):
                await anyio.sleep(0.1)

    async def members(self, room):
        return (await self.call("GET", f"rooms/{room}/joined_members"))["joined"]

    async def put(self, room, kind, content):
        path = f"rooms/{room}/send/{kind}/{secrets.token_hex(8)}"
        return (await self.call("PUT", path, content))["event_id"]

    async def say(self, room, text, *, thread=None, mention=None, reply_to=None, **more):
        content = {"msgtype": "m.text", "body": text, **more}
        if mention:
            content["m.mentions"] = {"user_ids": [mention.id]}
        if thread:
            content["m.relates_to"] = {"rel_type": "m.thread", "event_id": thread}
        if reply_to:
            content["m.relates_to"] = {"m.in_reply_to": {"event_id": reply_to}}
        return await self.put(room, "m.room.message", content)

    async def edit(self, room, id, text):
        content = {"msgtype": "m.text", "body": text}
        relation = {"rel_type": "m.replace", "event_id": id}
        changed = content | {"m.new_content": content, "m.relates_to": relation}
        await self.put(room, "m.room.message", changed)

    async def delete(self, room, id):
        await self.call("PUT", f"rooms/{room}/redact/{id}/{secrets.token_hex(8)}", {})

    async def upload(self, data):
        stored = await self.request("POST", "/_matrix/media/v3/upload", content=data)
        return stored.json()["content_uri"]

    async def download(self, url):
        path = f"/_matrix/client/v1/media/download/{url.removeprefix('mxc://')}"
        return (await self.request("GET", path)).content

    async def read(self, room, sender, count=0, kind="m.room.message"):
        """All of a sender's events of one kind, oldest first, once there are `count`."""
        wanted = json.dumps({"senders": [sender.id], "types": [kind]})
        query = {"dir": "f", "limit": 1000, "filter": wanted}
        with anyio.fail_after(WAIT_S):
            while True:
                events = (await self.call("GET", f"rooms/{room}/messages", **query))["chunk"]
                if len(events) >= count:
                    return events
                await anyio.sleep(0.1)


def relation(event):
    return event["content"].get("m.relates_to", {})


def thread_of(event):
    if relation(event).get("rel_type") == "m.thread":
        return relation(event)["event_id"]
    return None


def quoted_by(event):
    if relation(event).get("is_falling_back"):
        return None
    return relation(event).get("m.in_reply_to", {}).get("event_id")


def bodies(events):
    return [event["content"]["body"] for event in events]
