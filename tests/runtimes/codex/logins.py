"""A scripted model that wants a login. Every address that Codex may use for one is on loopback."""

import base64
import json
from contextlib import asynccontextmanager, contextmanager
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import h11

from harness.testing import Fail, ScriptedModel
from tests.runtimes.codex.provider import configure

CODE_ENTERED = "/api/accounts/deviceauth/token"


def tokens(account, access_token, user="someone"):
    about = {"chatgpt_account_id": account, "chatgpt_plan_type": "plus"}
    claims = {"email": f"{user}@example.com", "https://api.openai.com/auth": about}
    payload = base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip("=")
    identity = f"e30.{payload}.c2ln"
    return {"id_token": identity, "access_token": access_token, "refresh_token": "made-up"}


def store_key(model, key):
    (model.home / "auth.json").write_text(json.dumps({"OPENAI_API_KEY": key}))


def store_account(model, account, access_token):
    stored = {"auth_mode": "chatgpt", "last_refresh": datetime.now(UTC).isoformat()}
    stored["tokens"] = tokens(account, access_token) | {"account_id": account}
    (model.home / "auth.json").write_text(json.dumps(stored))


class _Answering(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        status, answer = self.server.answers.get(self.path, (404, {}))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def _issuer():
    """Stands in for OpenAI's login server. It takes every code as entered, and renews no token."""
    code = {"device_auth_id": "device", "user_code": "AB-12", "interval": "1"}
    entered = dict.fromkeys(("authorization_code", "code_challenge", "code_verifier"), "made-up")
    with ThreadingHTTPServer(("127.0.0.1", 0), _Answering) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        routing = {"id": "account", "account_routing_override": "NO_CONSTRAINT"}
        routing["workspace_backend_origin"] = server.url.replace("http", "https")
        server.answers = {
            "/api/accounts/deviceauth/usercode": (200, code),
            CODE_ENTERED: (200, entered),
            "/oauth/token": (200, tokens("account", "made-up-token", user="a\x1b")),
            "/api/codex/accounts/check": (200, {"accounts": [routing]}),
            "/renew": (401, {"error": {"code": "refresh_token_expired"}}),
        }
        Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server
        finally:
            server.shutdown()


def _note_keys(monkeypatch):
    keys, next_event = [], h11.Connection.next_event

    def noting(connection):
        event = next_event(connection)
        if isinstance(event, h11.Request) and event.target.endswith(b"/responses"):
            header = dict(event.headers).get(b"authorization", b"")
            keys.append(header.decode().removeprefix("Bearer "))
        return event

    monkeypatch.setattr(h11.Connection, "next_event", noting)
    return keys


@asynccontextmanager
async def model_with_login(monkeypatch):
    """`.keys` gets the credential of each model call, and those in `.revoked` are refused."""

    def answer(_):
        if model.keys[-1] in model.revoked:
            return Fail(401, "this key has been revoked")
        return "OK"

    with _issuer() as issuer:
        monkeypatch.setenv("CODEX_APP_SERVER_LOGIN_ISSUER", issuer.url)
        monkeypatch.setenv("CODEX_REFRESH_TOKEN_URL_OVERRIDE", f"{issuer.url}/renew")
        monkeypatch.setenv("CODEX_REVOKE_TOKEN_URL_OVERRIDE", f"{issuer.url}/revoke")
        # A Codex that ignored those would find its way out closed.
        for name in ("HTTPS_PROXY", "https_proxy"):
            monkeypatch.setenv(name, issuer.url)
        async with ScriptedModel(default=answer) as model:
            model.issuer, model.keys, model.revoked = issuer, _note_keys(monkeypatch), set()
            configure(model, 'name = "local"', 'name = "local"\nrequires_openai_auth = true')
            private = f'cli_auth_credentials_store = "file"\nchatgpt_base_url = "{issuer.url}"\n'
            configure(model, "[analytics]", f"{private}[analytics]")
            yield model
