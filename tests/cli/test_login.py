"""`midturn login` on the real Codex. A device code comes from a stand-in for OpenAI's server."""

import json

import anyio
import pytest

from harness.cli import login
from tests.cli.terminals import in_terminal, midturn
from tests.conformance.cli import invoke
from tests.runtimes.codex.logins import CODE_ENTERED, model_with_login
from tests.watching import script

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.parametrize("anyio_backend", ["asyncio"]),
    pytest.mark.slow,
]

KEY = "made-up-key"
QUOTES_THE_KEY = f"""read line; echo "{KEY} is not allowed here" >&2; exit 1"""


@pytest.fixture
async def model(monkeypatch):
    async with model_with_login(monkeypatch) as model:
        yield model


@pytest.fixture
def home(model):
    return model.home


def stored_key(home):
    return json.loads((home / "auth.json").read_text())["OPENAI_API_KEY"]


async def by_device_code(model):
    return await anyio.to_thread.run_sync(invoke, login.command, "--home", model.home)


async def test_a_key_from_stdin_is_stored_in_the_configured_home_and_never_shown(home, tmp_path):
    config = tmp_path / "midturn.toml"
    config.write_text(f'codex.home = "{home}"')
    args = ("login", "--config", config, "--log-level", "debug")
    assert midturn(*args, "--status") == (1, "", "midturn login: Codex is not logged in\n")
    status, out, err = midturn(*args, "--api-key", input=f"{KEY}\n".encode())
    assert (status, stored_key(home)) == (0, KEY)
    assert out.startswith("Logged in with an API key")
    assert KEY not in out + err
    assert midturn(*args, "--status")[:2] == (0, out)


async def test_a_terminal_asks_for_the_key_and_does_not_echo_it(home):
    async with in_terminal("login", "--api-key", "--home", home) as screen:
        await screen.shows("API key:")
        screen.type(f"{KEY}\n")
        await screen.shows("Logged in")
        assert await screen.status() == 0
    assert stored_key(home) == KEY
    assert KEY not in screen.text


@pytest.mark.parametrize(
    ("args", "input"),
    [([KEY], b""), ([], b""), ([], f"{KEY}\nmore".encode()), ([], KEY.encode() + b"\xff")],
    ids=["argument", "empty", "two-lines", "not-text"],
)
async def test_what_is_no_key_on_stdin_is_refused_and_not_repeated(args, input, tmp_path):
    flags = "--codex", tmp_path / "none", "--api-key"
    status, out, err = midturn("login", *flags, *args, input=input)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert "stdin" in err and KEY not in err


async def test_a_failure_that_quotes_the_key_is_shown_without_it(tmp_path):
    flags = "--codex", script(tmp_path, QUOTES_THE_KEY), "--home", tmp_path, "--api-key"
    status, _, err = midturn("login", *flags, input=KEY.encode())
    assert status == 1
    assert "[redacted] is not allowed here" in err and KEY not in err


async def test_a_device_code_is_shown_and_then_who_has_logged_in(model):
    result = await by_device_code(model)
    assert result.stdout.splitlines() == [
        f"Open {model.issuer.url}/codex/device and enter AB-12",
        r"Logged in as a\x1b@example.com, on the plus plan.",
    ], result.stderr
    assert result.exit_code == 0
    assert "made-up-token" in (model.home / "auth.json").read_text()


@pytest.mark.parametrize(
    ("status", "wait_s", "says"), [(400, 30, "the login failed: "), (403, 0, "not entered in time")]
)
async def test_a_device_login_that_fails_says_why(model, status, wait_s, says, monkeypatch):
    monkeypatch.setattr(login, "CODE_WAIT_S", wait_s)
    model.issuer.answers[CODE_ENTERED] = status, {}
    result = await by_device_code(model)
    assert result.exit_code == 1
    assert says in result.stderr
    assert not (model.home / "auth.json").exists()
