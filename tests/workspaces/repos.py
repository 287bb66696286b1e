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


def commit(folder, script, message="colleague"):
    """Commit what the script changes, and return the commit."""
    return sh(folder, f"{script}\ngit add -A; git commit -qm '{message}'; git rev-parse HEAD")


def commit_from_elsewhere(repo, branch, script):
    """Put a commit on a branch without touching any worktree that is on it."""
    folder = repo.with_name("elsewhere")
    sh(repo, f"git worktree add -q --detach {folder} {branch}")
    sh(repo, f"git update-ref refs/heads/{branch} {commit(folder, script, 'person')}")
    sh(repo, f"git worktree remove --force {folder}")


def take(repo, tree):
    """The manual's recipe. Returns the paths that it changed."""
    recipe = f"git merge -q --squash {tree.branch} >/dev/null; git commit -qm taken"
    return sh(repo, f"{recipe}; git diff --name-only --no-renames HEAD^").split()


async def run(tree, script, title="A run"):
    """One run that does this in its worktree. Returns what an undo of it needs."""
    before = await tree.begin_run(quiet=True)
    sh(tree.path, script)
    return before, await tree.end_run(title, quiet=True), title


async def undo(tree, ended_run):
    plan = await tree.plan_undo(*ended_run)
    return await tree.restore(plan.commit, plan.newest)


async def shown(tree):
    """The paths in the diff."""
    return [change.path for change in (await tree.changes(quiet=True)).files]


def notices(tree):
    return {notice.code: notice.text for notice in tree.take_notices()}
