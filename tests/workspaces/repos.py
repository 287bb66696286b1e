"""Repositories for tests, made and judged by the plain git program."""

import os
import subprocess

IDENTITY = 'git() { command git -c user.name=Test -c user.email=test@localhost "$@"; }\n'


def sh(folder, script):
    done = subprocess.run(["sh", "-ec", IDENTITY + script], cwd=folder, capture_output=True)
    assert done.returncode == 0, done.stderr
    return os.fsdecode(done.stdout).strip()


def make_repository(folder, script="echo one > a.txt; mkdir sub; echo two > sub/b.txt"):
    folder.mkdir(parents=True)
    sh(folder, f"git init -q -b main\n{script}\ngit add -A; git commit -qm first")
    return folder.resolve()


def contents(folder):
    """Each file's bytes and whether it is executable, and each link's target."""
    found = {}
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != ".git"]
        for name in {*folders, *files} - {".git"}:
            path = folder / parent / name
            if path.is_symlink():
                found[str(path.relative_to(folder))] = os.readlink(path)
            elif path.is_file():
                found[str(path.relative_to(folder))] = path.read_bytes(), os.access(path, os.X_OK)
    return found


def names(worktree_path, paths):
    return sorted(os.path.relpath(path, worktree_path) for path in paths)
