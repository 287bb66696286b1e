"""A config file that was written for a release means the same today."""

import tomllib
from pathlib import Path

import msgspec
import pytest

from harness import Harness, load_config

HERE = Path(__file__).parent
# What the loader turns into something else. Each other key must come out as it is written.
PATHS = [
    "state_dir",
    "openclaw",
    "codex.home",
    "codex.cwd",
    "profiles.review.cwd",
    "acp.cwd",
    "pi.home",
    "pi.cwd",
]
TIMES = {"queue.debounce_ms": 750, "queue.max_wait_ms": 3000}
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
    [
        ("0.1.0/config/codex.toml", FROM_OPENCLAW | TIMES),
        ("0.1.0/config/remote.toml", {}),
        ("0.1.0/config/loop.toml", {}),
        ("0.2.0/config/team.toml", TIMES | {"channels.discord.mode": "collect"}),
        ("0.2.0/config/hosts.toml", {}),
        ("0.2.0/config/runtimes.toml", {}),
    ],
)
def test_every_key_keeps_its_value(name, otherwise):
    path = HERE / name
    expected = flat(tomllib.loads(path.read_text())) | otherwise
    expected |= {key: str(path.parent / expected[key]) for key in PATHS if key in expected}
    config = load_config(path)
    assert flat(msgspec.to_builtins(config)).items() >= expected.items()
    assert isinstance(config.make_harness(), Harness)


def test_an_openclaw_file_is_read_by_itself():
    expected = FROM_OPENCLAW | {"queue.mode": "steer", "queue.debounce_ms": 1000}
    config = load_config(HERE / "0.1.0/config/openclaw.json")
    assert flat(msgspec.to_builtins(config)).items() >= expected.items()
