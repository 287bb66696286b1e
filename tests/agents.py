"""The other agents on a scripted model, for the tests and trials that run them."""

import json
import os
from pathlib import Path

from harness import AcpRuntime, PiRuntime
from harness.testing import Call, shell

VARIABLE = "MIDTURN_TEST_AGENTS"


class Agents:
    """The folder that `.ci/install-agents` has filled."""

    def __init__(self):
        if not os.environ.get(VARIABLE):
            raise RuntimeError(f"run `.ci/install-agents FOLDER`, and set {VARIABLE}=FOLDER")
        self.folder = Path(os.environ[VARIABLE]).resolve()
        self.path = f"{self.folder / 'node/bin'}{os.pathsep}{os.environ['PATH']}"
        """A `PATH` with a Node that is recent enough."""

    def program(self, name):
        program = self.folder / "node_modules/.bin" / name
        if not program.exists():
            raise RuntimeError(f"{name} is missing: run `.ci/install-agents {self.folder}`")
        return str(program)


def _apart(model):
    """An environment in which an agent finds nothing of the user's, and uses no proxy."""
    folders = {f"XDG_{name}_HOME": name.lower() for name in ("CACHE", "CONFIG", "DATA", "STATE")}
    return {name: str(model.home / folder) for name, folder in folders.items()} | {
        "HOME": str(model.home),
        "PATH": Agents().path,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def codex_acp_on(model, mode="agent-full-access", record=None, env=()):
    model.is_aside = lambda prompt: prompt.count("generate a very short title")
    env = {
        "CODEX_HOME": str(model.home),
        "INITIAL_AGENT_MODE": mode,
        "NO_BROWSER": "1",
        **dict(env),
    }
    command = [Agents().program("codex-acp")]
    return AcpRuntime(command, cwd=model.cwd, env=_apart(model) | env, record=record)


def opencode_on(model, record=None, **settings):
    provider = {
        "npm": "@ai-sdk/openai",
        "options": {"baseURL": model.base_url, "apiKey": "x"},
        "models": {"scripted": {"modalities": {"input": ["text", "image"], "output": ["text"]}}},
    }
    config = {
        "provider": {"local": provider},
        "enabled_providers": ["local"],
        "model": "local/scripted",
        "agent": {"title": {"disable": True}},
        "share": "disabled",
        **dict.fromkeys(["autoupdate", "snapshot", "lsp", "formatter"], False),
    }
    off = ["AUTOUPDATE", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "MODELS_FETCH", "PROJECT_CONFIG"]
    env = {f"OPENCODE_DISABLE_{name}": "1" for name in off} | {
        "OPENCODE_CONFIG_CONTENT": json.dumps(config | settings),
        "OPENCODE_PURE": "1",
        "npm_config_offline": "true",  # It installs a package for plugins into a new home.
    }
    command = [Agents().program("opencode"), "acp"]
    return AcpRuntime(command, cwd=model.cwd, env=_apart(model) | env, record=record)


def pi_on(model, record=None, **settings):
    home = model.home / "pi"
    home.mkdir(exist_ok=True)
    provider = {"baseUrl": model.base_url, "api": "openai-responses", "apiKey": "x"}
    provider["models"] = [
        {"id": "scripted", "input": ["text", "image"]},
        {"id": "other", "input": ["text"], "reasoning": True},
    ]
    (home / "models.json").write_text(json.dumps({"providers": {"local": provider}}))
    usual = {
        "enableInstallTelemetry": False,
        "retry": {"enabled": False},
        "compaction": {"keepRecentTokens": 1},
    }
    (home / "settings.json").write_text(json.dumps(usual | settings))
    return PiRuntime(
        binary=Agents().program("pi"),
        cwd=model.cwd,
        provider="local",
        model="scripted",
        home=home,
        env=_apart(model) | {"PI_OFFLINE": "1", "PI_TELEMETRY": "0"},
        record=record,
    )


MAKERS = {"pi": pi_on, "codex-acp": codex_acp_on, "opencode": opencode_on}


def run_command(line, **for_codex):
    """A response that calls the shell tool of whichever agent asks."""

    def respond(prompt):
        if any(tool.get("name") == "bash" for tool in prompt.body["tools"]):
            return Call("bash", {"command": line, "description": "Run it."})
        return shell(line, yield_time_ms=30_000, **for_codex)

    return respond


def hold(prompt):
    """`tests.watching.HOLD`, under the name that the agent has given the tool."""
    return prompt.call("hold")
