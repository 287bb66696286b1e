"""The page for contributors names only files and trials that exist."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "CONTRIBUTING.md").read_text()


def test_every_file_that_the_page_names_exists():
    names = re.findall(r"`([\w/]+(?:\.py|/))`", PAGE)
    places = [ROOT / folder for folder in ("", "harness", "harness/runtimes/codex")]
    assert len(names) > 20
    assert [name for name in names if not any((at / name).exists() for at in places)] == []


def test_the_table_of_trials_is_whole():
    listed = set(re.findall(r"^\| `(\w+)", PAGE.partition("## Trials")[2], re.M))
    programs = {
        path.stem for path in ROOT.glob("tests/trials/*.py") if "__main__" in path.read_text()
    }
    assert listed == {name for name in programs if not name.endswith("_host")}
