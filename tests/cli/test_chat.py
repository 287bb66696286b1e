"""`midturn chat` as a user starts it: in a terminal, and in a pipe."""

import signal
import termios
from functools import partial

import anyio
import pytest
from anyio.streams.buffered import BufferedByteReceiveStream

from harness.testing import Fail, Gate, Say, ScriptedModel, shell
from protocol.messages import MAX_INPUT_CHARS
from tests.cli.terminals import MIDTURN, config_for, environment, in_terminal, midturn
from tests.watching import WAIT_S, codex_children
from tests.workspaces.repos import make_repository

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

CTRL_C, CTRL_D = "\x03", "\x04"
RETITLE = "\x1b]0;title\x07"


def escalated(command):
    return shell(command, sandbox_permissions="require_escalated", justification="Needed")


async def piped(model, text, *args):
    run = partial(midturn, "chat", "--config", config_for(model), *args, input=text)
    return await anyio.to_thread.run_sync(run)


async def test_typing_goes_on_while_the_answer_streams_and_ctrl_c_stops_only_the_run():
    first, second = Gate(), Gate()
    script = Say("Beginning slowly", gate=first), [second, "unsaid"], f"Bye {RETITLE}[b]now[/b]"
    async with (
        ScriptedModel(*script) as model,
        in_terminal("chat", "--config", config_for(model)) as screen,
    ):
        await screen.shows("Enter sends")
        screen.type("one\r")
        await screen.shows("Beginning")
        screen.type(f"\x1b[200~two\r{RETITLE}\x1b[201~\r")
        await screen.shows("> #2 two")
        first.release()
        await second.reached()
        screen.type(f"thr{CTRL_C}")
        await screen.shows("✗ #2 interrupted: the user stopped the run")
        screen.type(f"ee\r{CTRL_D}")
        await screen.shows("✓ #3 answered")
        assert await screen.status() == 0
        assert termios.tcgetattr(screen.fd)[3] & termios.ECHO
    assert model.prompts[-1].user_texts == ["one", f"two\n{RETITLE}", "three"]
    assert r"  Bye \x1b]0;title\x07[b]now[/b]" in screen.text
    assert RETITLE.encode() not in screen.raw


async def test_a_line_begun_before_an_approval_appears_cannot_approve_it():
    typing = Gate()
    script = [typing, escalated("touch made")], "Made."
    async with (
        ScriptedModel(*script) as model,
        in_terminal("chat", "--config", config_for(model), "--approval-policy", "on-request") as s,
    ):
        await s.shows("Enter sends")
        s.type("go\rYES")
        await s.shows("YES")
        typing.release()
        await s.shows("└ Allow this?")
        s.type("\r")
        await s.shows("> #2 YES")
        assert not (model.cwd / "made").exists()
        s.type("y\r")
        await s.shows("✓ #2 answered as a steer")
        assert (model.cwd / "made").exists()
        children = codex_children(s.process.pid)
        s.process.send_signal(signal.SIGTERM)
        assert await s.status() == 128 + signal.SIGTERM
        assert children and not codex_children(s.process.pid)
        assert termios.tcgetattr(s.fd)[3] & termios.ECHO


async def test_the_guard_flag_keeps_a_tool_from_starting_while_a_message_waits():
    gate = Gate()
    async with (
        ScriptedModel([gate, shell("touch made")], "Left alone.") as model,
        in_terminal("chat", "--config", config_for(model), "--guard", "--debounce", "1h") as screen,
    ):
        await screen.shows("Enter sends")
        screen.type("make it\r")
        await gate.reached()
        screen.type("no, don't\r/status\r")
        await screen.shows("(quiet window)")
        gate.release()
        await screen.shows("✓ #2 answered as a steer")
        assert not (model.cwd / "made").exists()


async def test_in_a_pipe_each_line_gets_a_receipt_and_a_bad_one_harms_no_other():
    lines = [b"\xef\xbb\xbfone", b"", b"\xff", b"x" * (MAX_INPUT_CHARS + 9), "zwölf".encode()]
    async with ScriptedModel() as model:
        status, out, err = await piped(model, b"\r\n".join(lines), "--runtime", "loop")
    assert (status, err) == (1, "")
    receipts = sorted(line.split()[1:3] for line in out.splitlines() if line[:1] in ("✓", "✗"))
    assert receipts == [
        ["#1", "answered"],
        ["#2", "rejected:"],
        ["#3", "rejected:"],
        ["#4", "answered"],
    ]
    assert model.prompts[-1].user_texts == ["one", "zwölf"]
    assert "\x1b" not in out


async def test_a_profile_a_role_and_a_file_reach_the_run(tmp_path):
    log = tmp_path / "build log.txt"
    log.write_text("ImportError")
    async with ScriptedModel(shell("touch made"), "Read.") as model:
        config = tmp_path / "team.toml"
        config.write_text(
            f"[codex]\nhome = '{model.home}'\nsandbox = 'workspace-write'\n"
            "[profiles.web]\ncwd = '.'\ninstructions = 'Use pnpm.'\n"
            "[roles.guest]\nsandbox = 'read-only'\napproval_policy = 'never'\n"
        )
        flags = "--config", config, "--profile", "web", "--allow-files"
        lines = f"/file '{log}'\nWhy?\n".encode()
        status, out, _ = await piped(model, lines, *flags, "--role", "guest")
        refused, _, said = await piped(model, lines, *flags)
    assert status == 0 and "profile web, role guest" in out
    assert "Use pnpm." in str(model.prompts[0].body)
    stored = '[midturn file {"name":"build log.txt"'
    assert stored in model.prompts[0].user_texts[-1]
    assert len(model.prompts) == 2 and not (tmp_path / "made").exists()
    assert refused == 2 and "give --role: guest" in said


async def test_piped_text_attaches_no_file_unless_that_is_allowed(tmp_path):
    (tmp_path / "private.txt").write_text("x")
    async with ScriptedModel("OK") as model:
        status, out, _ = await piped(model, f"/file {tmp_path}/private.txt\nShow it\n".encode())
    assert [prompt.user_texts[-1] for prompt in model.prompts] == ["Show it"]
    assert status == 1 and "--allow-files" in out


async def test_a_missing_file_is_named_and_a_file_needs_no_text(tmp_path):
    (tmp_path / "a.log").write_text("x")
    lines = f"/file {tmp_path}/gone\n/file {tmp_path}/a.log\n".encode()
    async with ScriptedModel("Read.") as model:
        status, out, _ = await piped(model, lines, "--allow-files")
    assert status == 1 and "there is no file" in out
    [prompt] = model.prompts
    assert '"name":"a.log"' in prompt.user_texts[-1]


async def test_a_state_directory_continues_the_thread_and_no_message_counts_as_a_duplicate(
    tmp_path,
):
    async with ScriptedModel("First.", "Second.") as model:
        await piped(model, b"one\n", "--state-dir", tmp_path)
        status, out, _ = await piped(model, b"two\n", "--state-dir", tmp_path)
    assert status == 0
    assert "continuing an earlier thread" in out
    assert out.endswith("> #1 two\n\n  Second.\n\n✓ #1 answered\n")
    assert "First." not in out
    assert model.prompts[-1].user_texts == ["one", "two"]


async def test_with_its_input_still_open_sigint_stops_the_run_and_then_leaves():
    gate = Gate()
    async with ScriptedModel([gate, "unsaid"]) as model:
        command = [*MIDTURN, "chat", "--config", config_for(model), "--runtime", "loop"]
        async with await anyio.open_process(command, env=environment()) as process:
            with anyio.fail_after(WAIT_S):
                await process.stdin.send(b"one\n")
                await gate.reached()
                process.send_signal(signal.SIGINT)
                await BufferedByteReceiveStream(process.stdout).receive_until(b"#1 interr", 9999)
                while process.returncode is None:
                    process.send_signal(signal.SIGINT)
                    with anyio.move_on_after(5):
                        await process.wait()
    assert process.returncode == 128 + signal.SIGINT


async def test_a_paused_queue_does_not_keep_a_pipe_waiting():
    async with ScriptedModel(default=Fail(401)) as model:
        status, out, _ = await piped(
            model, b"one\ntwo\n", "--runtime", "loop", "--mode", "followup"
        )
    assert status == 1
    assert "The queue is paused" in out


async def test_a_missing_login_gets_one_line_that_says_what_to_do():
    async with ScriptedModel() as model:
        # The provider stays the one on loopback, so Codex has no outside host to call.
        with (model.home / "config.toml").open("a") as config:
            config.write("requires_openai_auth = true\n")
        status, out, err = await piped(model, b"hello\n")
    assert (status, out, err.count("\n"), model.prompts) == (1, "", 1, [])
    assert err.startswith(f"midturn chat: Codex is not logged in: run `CODEX_HOME={model.home} ")
    assert err.endswith(" login`, or try --scripted\n")


@pytest.mark.parametrize(
    ("args", "status", "said"),
    [
        (["--codex", "/no/codex"], 1, "no Codex executable at '/no/codex': install"),
        (["--config", f"/no/{RETITLE}"], 2, r"/no/\x1b]0;title\x07: No such file"),
    ],
)
def test_what_cannot_start_gets_one_line(args, status, said):
    found, out, err = midturn("chat", *args)
    assert (found, out, err.count("\n")) == (status, "", 1)
    assert err.startswith(f"midturn chat: {said}")


def test_a_scripted_trial_needs_no_account_and_leaves_the_users_folders_alone(tmp_path):
    text = b"answer now; $(touch x)\n"
    status, out, err = midturn(
        "chat", "--scripted", "--cwd", tmp_path, input=text, HOME=str(tmp_path)
    )
    assert (status, err) == (0, "A scripted trial does not use --cwd.\n")
    assert "The model is scripted" in out
    assert '1. "answer now; $(touch x)"' in out
    assert list(tmp_path.iterdir()) == []


async def test_a_diff_shows_its_patch_since_a_terminal_has_no_attachments(tmp_path):
    repo = make_repository(tmp_path / "repo")
    async with ScriptedModel(shell(f"printf '%s\\n' 'new{RETITLE}' > a.txt"), "Done.") as model:
        config = config_for(model)
        config.write_text(f'{config.read_text()}profiles.w = {{ cwd = "{repo}", worktree = true }}')
        async with in_terminal("chat", "--config", config, "--profile", "w") as screen:
            await screen.shows("Enter sends")
            screen.type("Change it\r")
            await screen.shows("answered")
            screen.type("/diff\r")
            await screen.shows("a.txt +1 -1")
    assert r"+new\x1b]0;title\x07" in screen.text
