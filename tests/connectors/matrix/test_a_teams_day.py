"""From a request in a Matrix room to a branch on the remote, with no shell on the server."""

import pytest

from harness import Profile, Role
from harness.connectors import ChatConnector
from harness.connectors.matrix import Matrix
from harness.testing import Gate, ScriptedModel, shell
from tests.connectors.matrix.synapse import bodies
from tests.watching import codex_on, texts, watching
from tests.workspaces.repos import make_repository, sh

pytestmark = [pytest.mark.anyio, pytest.mark.synapse]

PROJECT = """
printf '.env\\ndeps/\\n' > .gitignore
echo .env > .worktreeinclude
echo 'echo Helo' > greet.sh
echo 'mkdir deps; echo "same() { test \\"\\$1\\" = \\"\\$2\\"; }" > deps/check.sh' > install.sh
echo '. ./.env; . deps/check.sh; . lib/lib.sh' > t.sh
echo 'same "$(sh greet.sh | first)" $WORD && echo PASS' >> t.sh
git -c protocol.file.allow=always submodule -q add ../lib lib
"""
PUSH = 'git push -q origin "$MIDTURN_COMMIT:refs/heads/$MIDTURN_BRANCH" && echo See $MIDTURN_BRANCH'
COMMANDS = {
    "Fix the greeting": "echo 'echo Hello' > greet.sh; sh t.sh",
    "Make it Hello team": "echo 'echo Hello team' > greet.sh; sh t.sh",
    "Clean up": "rm t.sh; echo junk > junk",
    "Document it": "echo 'It greets the team.' >> NEWS; sh t.sh",
}


async def test_a_teams_day(w, synapse, tmp_path, monkeypatch):
    (tmp_path / "gitconfig").write_text('[protocol "file"]\nallow = always\n')
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    make_repository(tmp_path / "lib", "echo 'first() { cut -d\" \" -f1; }' > lib.sh")
    colleague = make_repository(tmp_path / "colleague", PROJECT)
    sh(tmp_path, "git clone -q --bare colleague remote.git")
    sh(tmp_path, "git clone -q --recursive remote.git server; echo WORD=Hello > server/.env")
    remote, first_step = tmp_path / "remote.git", Gate()

    def agent(prompt):
        request = texts(prompt)[-1]
        if "output" not in prompt.input[-1]:
            return shell(COMMANDS[request])
        if request == "Fix the greeting":
            return [first_step, shell("true")]
        return f"The tests said: {prompt.tool_results[-1].split()[-1]}"

    room = await w.ann.room(w.bot, w.ben)
    read = 0

    async def hear(count=1):
        nonlocal read
        posts = (await w.ann.read(room, w.bot, read + count))[read : read + count]
        read += count
        return posts

    async def say(person, text, until):
        """Returns the bot's posts up to the one that begins with `until`."""
        await person.say(room, text, thread=thread)
        posts = await hear()
        while not bodies(posts)[-1].startswith(until):
            assert not bodies(posts)[-1].startswith(("Nothing changed", "Half", "Failed")), posts
            posts += await hear()
        return posts

    async def review():
        attached, _ = await say(w.ben, "!diff", "Changed files")
        return await w.ben.download(attached["content"]["url"])

    def on_the_remote(branch):
        return sh(remote, f"git diff --binary main...{branch}").encode() + b"\n"

    web = Profile(
        cwd=tmp_path / "server",
        worktree=True,
        setup="sh install.sh",
        publish=PUSH,
        readable=[".env"],
    )
    bot = ChatConnector(
        Matrix(synapse.url, w.bot.token),
        users={w.ann.id: "dev", w.ben.id: "dev"},
        rooms={room: "web"},
        progress_s=3600,
    )
    team = {"profiles": {"web": web}, "roles": {"dev": Role()}, "state_dir": tmp_path / "state"}
    async with (
        ScriptedModel(default=agent) as model,
        watching(codex_on(model), **team) as watch,
        bot.open(watch.agent),
    ):
        thread = await w.ann.say(room, "Fix the greeting", mention=w.bot)
        assert bodies(await hear())[0].startswith("Setting up the worktree")
        await first_step.reached()
        correction = await w.ben.say(room, "Make it Hello team", thread=thread)
        await watch.event("receipt", id=correction, state="sent")
        first_step.release()
        assert bodies(await hear()) == ["The tests said: PASS"]
        assert (await watch.event("receipt", id=correction, state="answered")).via == "steer"

        sh(colleague, f"echo 1.0 > NEWS; git add .; git commit -qm News; git push -q {remote} main")
        [status] = bodies(await say(w.ann, "!status", "Idle"))
        assert "1 commit behind origin/main. !sync" in status
        await say(w.ann, "Clean up", "The tests said")
        await watch.event("run.ended", 2)
        await say(w.ann, "!sync", "Brought in 1 commit from origin/main.")
        undone = bodies(await say(w.ben, "!undo", 'Took back the run for "Clean up".'))[-1]
        assert "put back (1):\n- t.sh\nNew files deleted (1):\n- junk\n" in undone
        assert "NEWS" not in undone

        reviewed = await review()
        published = bodies(await say(w.ann, "!publish Greet the team", "Published"))[-1]
        branch = published.rpartition("\nSee ")[2]
        assert branch == "midturn/greet-the-team"
        assert on_the_remote(branch) == reviewed
        assert sh(remote, f"git diff --name-only main {branch}") == "greet.sh"
        assert sh(remote, f"git log --format=%B main..{branch}").splitlines() == [
            "Greet the team",
            "",
            f"Requested-by: {w.ann.id}",
            f"Requested-by: {w.ben.id}",
        ]

        await say(w.ben, "Document it", "The tests said: PASS")
        await watch.event("run.ended", 3)
        reviewed = await review()
        await say(w.ben, "!publish Document the greeting", "Published")

    assert on_the_remote(branch) == reviewed
    assert sh(remote, f"git diff --name-only main {branch}").split() == ["NEWS", "greet.sh"]
    assert sh(remote, f"git show {branch}:NEWS {branch}:greet.sh").splitlines() == [
        "1.0",
        "It greets the team.",
        "echo Hello team",
    ]
    titles = sh(remote, f"git log --format=%s main..{branch}").splitlines()
    assert titles == ["Document the greeting", "Greet the team"]
