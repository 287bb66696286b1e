"""The user's clean and smudge filters, such as those of Git LFS and git-crypt.

git starts a filter in the worktree, where even `python -m tool` would import the agent's files.
So ours start in an empty folder, and see the user's repository with that folder as its worktree.
There they find their keys and their storage, and no file that the agent can write.
"""

import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path

from harness.workspaces.git import WorktreeError, users_settings

LFS = "lfs"

_COMMAND = re.compile(r"filter\.(.+)\.(clean|smudge|process)")
_ENCRYPTING = re.compile(r"crypt|sops|secret|strongbox|vault|\bage", re.IGNORECASE)
_INTERPRETER = re.compile(r"(ba|da|z)?sh|python[\d.]*|node|perl|ruby")
_PRIVATE_VARIABLES = (
    "GIT_INDEX_FILE GIT_OBJECT_DIRECTORY GIT_CONFIG_GLOBAL GIT_CONFIG_NOSYSTEM GIT_ALLOW_PROTOCOL"
)


def defined_in(settings: Mapping[str, str]) -> set[str]:
    """The names of the filters that convert a file on its way into a commit."""
    matches = (_COMMAND.fullmatch(name) for name, value in settings.items() if value)
    return {match[1] for match in matches if match and match[2] != "smudge"}


def encrypts(name: str) -> bool:
    """Only its name can tell that of a filter which is not set up here."""
    return _ENCRYPTING.search(name) is not None


def without_keys(settings: Mapping[str, str]) -> dict[str, str]:
    """Settings with which git shows an encrypted file as it is stored, instead of dying."""
    found = {}
    for name in filter(encrypts, defined_in(settings)):
        if f"diff.{name}.textconv" in settings:
            found[f"diff.{name}.textconv"] = "cat"
            # A checkout must still fail, or the next save would encrypt its files twice.
            is_only_looking = 'test ! -e "$(git rev-parse --git-path index.lock)"'
            found[f"filter.{name}.smudge"] = f"{is_only_looking} && cat"
    return found


def naming_a_worktree(settings: Mapping[str, str], root: Path) -> list[str]:
    """The settings that point at a file which the agent can write."""
    return [n for n, value in settings.items() if f"{root}/" in value and n != "safe.directory"]


def may_name_a_helper(setting: str) -> bool:
    """Whether a fetch, ours or a filter's, could run what this setting names."""
    return not setting.startswith(("filter.", "diff.", "merge.", "core.hookspath"))


def confined(settings: Mapping[str, str], git_dir: Path, empty: Path, root: Path) -> dict[str, str]:
    """The filters among these settings, each made to start in the folder `empty`.

    A setup can install one from its worktree under `root`, after start-up. That one fails instead.
    """
    variables = {"GIT_DIR": str(git_dir), "GIT_WORK_TREE": str(empty)}
    for name in ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_NOSYSTEM"):
        if name in users_settings():
            variables[name] = os.environ[name]
    exports = shlex.join(f"{name}={value}" for name, value in variables.items())
    opening = f"cd {shlex.quote(str(empty))} || exit; unset {_PRIVATE_VARIABLES}; export {exports}"
    unsafe = naming_a_worktree(settings, root)
    # A filter such as git-lfs reads the other settings too, and runs the helpers that they name.
    are_all_unsafe = any(map(may_name_a_helper, unsafe))
    found = {}
    for name, value in settings.items():
        match = _COMMAND.fullmatch(name)
        if match and value and (name in unsafe or are_all_unsafe):
            found[name] = "echo 'a git setting names a file in a worktree' >&2; exit 1"
        elif match and value and match[2] == "process":
            found[name] = f"{opening}; {value}"
        elif match and value:
            found[name] = f"{opening.replace('%', '%%')}; {value}"  # git expands %f in these.
        elif name.startswith("filter.") and name.endswith(".required"):
            found[name] = value
    return found


def refuse_programs_in_worktree(settings: Mapping[str, str], checkout: Path, root: Path) -> None:
    """Such a filter would not be found where ours start, so say it before any session fails."""
    for name, command in settings.items():
        if _COMMAND.fullmatch(name) and _names_worktree(command, checkout, root):
            raise WorktreeError(
                f"the git setting {name} = {command} runs a program in the worktree, which the "
                "agent could rewrite; install the program elsewhere, and give its absolute path"
            )


def _names_worktree(command: str, checkout: Path, root: Path) -> bool:
    if re.search(r"--show-toplevel|\$\{?(PWD|GIT_WORK_TREE)\b|\$\(pwd\)", command):
        return True
    if f"{root}/" in command:
        return True
    for part in re.split(r"[|;&\n]", command):
        words = [word.strip("\"'") for word in part.split()]
        for previous, word in zip(["", *words], words, strict=False):
            if word.startswith(("/", "~", "$")):
                continue
            if word.startswith(("./", "../")):
                return True
            is_script = _INTERPRETER.fullmatch(os.path.basename(previous))
            if (is_script or "/" in word or "." in word) and os.path.isfile(checkout / word):
                return True
    return False
