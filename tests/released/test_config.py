"""A config file that was written for the release means the same today."""

import tomllib
from pathlib import Path

import msgspec
import pytest

from harness import Harness, load_config

CONFIG = Path(__file__).parent / "config"
# What the loader turns into something else. Each other key must come out as it is written.
CONVERTED = {
    "state_dir": str(CONFIG / "state"),
    "openclaw": str(CONFIG / "openclaw.json"),
    "codex.home": str(CONFIG / "codex-home"),
    "codex.cwd": str(CONFIG / "my-repo"),
    "queue.debounce_ms": 750,
    "queue.max_wait_ms": 3000,
}
FROM_OPENCLAW = {
    "queue.cap": 7,
    "queue.drop": "old",
    "channels.discord.mode": "collect",
    "channels.slack.debounce_ms": 1500,
}


def flat(table, prefix=""):
    found = {}
    for key, value in table.items():
        if isinstance(value, dict):
            found |= flat(value, f"{prefix}{key}.")
        else:
            found[prefix + key] = value
    return found


@pytest.mark.parametrize(
    ("name", "otherwise"),
    [("codex.toml", CONVERTED | FROM_OPENCLAW), ("remote.toml", {}), ("loop.toml", {})],
)
def test_every_key_keeps_its_value(name, otherwise):
    expected = flat(tomllib.loads((CONFIG / name).read_text())) | otherwise
    config = load_config(CONFIG / name)
    assert flat(msgspec.to_builtins(config)).items() >= expected.items()
    assert isinstance(config.make_harness(), Harness)


def test_an_openclaw_file_is_read_by_itself():
    expected = FROM_OPENCLAW | {"queue.mode": "steer", "queue.debounce_ms": 1000}
    config = load_config(CONFIG / "openclaw.json")
    assert flat(msgspec.to_builtins(config)).items() >= expected.items()
