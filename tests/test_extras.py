"""Without an extra, the message names it. The other extras are tested with their parts."""

import subprocess
import sys

import pytest

STORE = "postgresql://127.0.0.1:1/none"


def last_words(folder, missing, program, *arguments):
    hidden = f"import sys; sys.modules[{missing!r}] = None; {program}"
    done = subprocess.run(
        [sys.executable, "-c", hidden, *arguments],
        cwd=folder,
        input="",
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    return done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("extra", "missing", "arguments"),
    [
        ("serve", "starlette", ["token", "list", "--state-dir", "state"]),
        ("postgres", "psycopg", ["store", "copy", "state", STORE]),
        ("postgres", "psycopg_pool", ["chat", "--scripted", "--store", STORE]),
    ],
)
def test_a_command_names_its_extra(tmp_path, extra, missing, arguments):
    said = last_words(tmp_path, missing, "from harness.cli import main; main()", *arguments)
    assert said.startswith(f"midturn {arguments[0]}: {missing}")
    assert said.endswith(f"install Midturn's `{extra}` extra")


def test_importing_the_gateway_names_its_extra(tmp_path):
    said = last_words(tmp_path, "starlette", "import harness.gateway")
    assert said.endswith("install Midturn's `serve` extra")
