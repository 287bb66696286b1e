import pytest

from harness import Config, ConfigError, load_config

TOML = """\
[queue]
mode = "Coalesce"
debounce_ms = "1.5s"

[loop]
instructions = \"""Réponds
brièvement.\"""
"""
OPENCLAW = """\
// JSON5, as OpenClaw writes it
{
  agents: {defaults: {name: 'Zoë'}},
  messages: {
    ackReaction: "👀",
    queue: {
      mode: "steer+backlog", debounceMs: 1000, cap: 25.0, drop: "old",
      byChannel: {discord: "collect", slack: "queue",},
      debounceMsByChannel: {slack: 1500},
    },
  },
}
"""


def complaint(path):
    with pytest.raises(ConfigError) as caught:
        load_config(path)
    file, _, rest = str(caught.value).partition(": ")
    assert file == str(path)
    return rest


def test_without_a_file_nothing_is_set(write):
    assert load_config() == load_config(write("")) == Config()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_windows_editors_save_them_work(write, encoding, newline):
    config = load_config(write(TOML.replace("\n", newline).encode(encoding)))
    assert config.queue.given() == {"mode": "collect", "debounce_ms": 1500}
    assert config.loop.instructions == "Réponds\nbrièvement."
    saved = write(OPENCLAW.replace("\n", newline).encode(encoding), "OPENCLAW.JSON")
    assert load_config(saved).queue.cap == 25


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named_as_the_cause(write, encoding):
    assert complaint(write(TOML.encode(encoding))) == "it is not UTF-8 text; save it as UTF-8"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[queue]\nmod = 1", "queue.mod: unknown key (did you mean mode?); choose mode, debounce"),
        ("[Queue]", "Queue: unknown key (did you mean queue?)"),
        ("[queue]\nmode = 'ster'", "queue.mode: unknown mode 'ster'; choose steer, queue, "),
        ("[queue]\ncap = 0", "queue.cap: bad cap 0; give a whole number from 1 to 10000"),
        ("[queue]\ndebounce_ms = nan", "queue.debounce_ms: bad debounce"),
        ("queue = 'steer'", "queue: bad value 'steer'; give a table"),
        ("[channels.'a.b']\ndrop = 1", 'channels."a.b".drop: unknown drop 1; choose summarize'),
        ("[channels]\nslack = 'steer'", "channels.slack: bad value 'steer'; give a table"),
        ("[lanes]\ncron = 0", "lanes.cron: bad value 0; give a whole number from 1, or a table"),
        ("[lanes.cron]\ntimeout_s = 5", "lanes.cron.limit: this key is required"),
        ("[limits]\nrun_timeout_s = inf", "limits.run_timeout_s: bad value inf; give a number"),
        ("limits.max_concurrent = 4.0", "limits.max_concurrent: bad value 4.0; give a whole"),
        ("lanes.main = 2\nlimits.max_concurrent = 3", "lanes.main and limits.max_concurrent"),
        ("runtime = 'pie'", "runtime: bad value 'pie'; give one of codex, loop, acp, pi"),
        ("[codex]\nguard = 'no'", "codex.guard: bad value 'no'; give true or false"),
        ("[codex]\ncwd = ''", "codex.cwd: bad value ''; give text that is not empty"),
        ("profiles.web.sandbox = 'all'", "profiles.web.sandbox: bad value 'all'; give one of read"),
        ("profiles.web.model = 'a b'", "profiles.web.model: model must be one word"),
        ("profiles.web.setup = 'make'", "profiles.web.setup: setup is for a profile with worktr"),
        ("[profiles.'a b']", 'profiles."a b": the name must be one word'),
        ("roles.lead.steers = 'guest'", "roles.lead.steers: bad value 'guest'; give a list of"),
        ("roles.lead.steers = ['gest']", "roles.lead.steers: unknown role 'gest'; choose lead"),
        ("roles.lead.commands = ['sotp']", "roles.lead.commands: "),
        ("[roles]", "roles: an empty table would let everyone in"),
        ("default_role = 'guest'", "default_role: unknown role 'guest'; add a table for it"),
        ("channels.irc.profile = 'web'", "channels.irc.profile: unknown profile 'web'"),
        ("queue.profile = 'web'", "queue.profile: unknown key"),
        ("version = '1'", "version: bad value '1'; give 1"),
        ("version = 2\nnew = 1", "version 2 is newer than this Midturn reads (1)"),
        ("[queue]\nmode = steer", "Invalid value (at line 2, column 8)"),
        pytest.param("a = " + "[" * 5000, "it is nested too deeply", id="deep"),
        pytest.param("#" * (2**20 + 1), "it is larger than 1 MiB", id="large"),
    ],
)
def test_an_error_names_the_file_the_key_and_the_choices(write, text, expected):
    assert complaint(write(text)).startswith(expected)


def test_a_secret_is_refused_without_being_shown(write):
    said = complaint(write("[loop]\napi_key = 'made-up'"))
    assert said == "loop.api_key: keep secrets out of files; set MIDTURN_API_KEY"


def test_a_missing_file_or_a_folder_is_an_error(tmp_path):
    assert complaint(tmp_path / "none.toml") == "No such file or directory"
    assert complaint(tmp_path) == "Is a directory"


def test_a_profile_with_worktrees_takes_its_shell_commands(write):
    config = load_config(write("profiles.web = {setup = 'make', publish = 'p', worktree = true}"))
    assert (config.profiles["web"].setup, config.profiles["web"].publish) == ("make", "p")


def test_paths_are_relative_to_the_file(write, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    config = load_config(write("state_dir = 's'\n[codex]\ncwd = 'w'\nhome = '~/h'\nbinary = 'b/c'"))
    assert load_config(write("profiles.web.cwd = 'w'")).profiles["web"].cwd == f"{tmp_path}/w"
    assert config.state_dir == f"{tmp_path}/s"
    assert config.codex.given() == {
        "cwd": f"{tmp_path}/w",
        "home": "/home/someone/h",
        "binary": f"{tmp_path}/b/c",
    }


def test_a_bare_binary_and_a_remote_folder_are_left_as_they_are(write):
    assert load_config(write("codex.binary = 'codex'")).codex.binary == "codex"
    config = load_config(write("profiles.web.cwd = 'w'\n[codex]\nurl = 'unix://s'\ncwd = 'w'"))
    assert config.codex.cwd == config.profiles["web"].cwd == "w"


def test_an_openclaw_file_gives_its_queue_block(write):
    config = load_config(write(OPENCLAW, "openclaw.json"))
    expected = {"mode": "steer-backlog", "debounce_ms": 1000, "cap": 25, "drop": "old"}
    assert config.queue.given() == expected
    assert {name: channel.given() for name, channel in config.channels.items()} == {
        "discord": {"mode": "collect"},
        "slack": {"mode": "queue", "debounce_ms": 1500},
    }


@pytest.mark.parametrize(
    "text",
    [
        "{}",
        "{agents: {$include: 'agents.json5'}, channels: {telegram: {enabled: true}}}",
        "{messages: {ackReaction: 'x'}}",
        "{messages: {queue: {}}}",
    ],
)
def test_an_openclaw_file_without_queue_settings_gives_the_defaults(write, text):
    assert load_config(write(text, "openclaw.json")) == Config()
    assert load_config(write("openclaw = 'openclaw.json'\nqueue.cap = 3")).queue.given() == {
        "cap": 3
    }


def test_a_toml_file_wins_key_by_key_over_the_openclaw_file_that_it_names(write):
    write(OPENCLAW, "claw.json5")
    config = load_config(
        write("openclaw = 'claw.json5'\nqueue.cap = 3\nchannels.slack.mode = 'steer'")
    )
    assert (config.queue.mode, config.queue.cap) == ("steer-backlog", 3)
    assert config.channels["slack"].given() == {"mode": "steer", "debounce_ms": 1500}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "{messages: {queue: {debounce: 1}}}",
            "messages.queue.debounce: unknown key (did you mean d",
        ),
        ("{messages: {queue: {cap: 2.5}}}", "messages.queue.cap: bad cap 2.5"),
        ("{messages: {queue: {debounceMs: Infinity}}}", "messages.queue.debounceMs: bad debounce"),
        (
            "{messages: {queue: {byChannel: {irc: 'x'}}}}",
            "messages.queue.byChannel.irc: unknown mode",
        ),
        ("{messages: {$include: 'm.json5'}}", "$include is not followed"),
        ("{queue: {mode: 'steer'}}", "it has no messages.queue block"),
        ("{codex: {sandbox: 'read-only'}}", "it has no messages.queue block, but has codex"),
        ("[]", "this is not an OpenClaw config"),
        ("{\nmessages: }", "line 2 "),
    ],
)
def test_an_openclaw_error_spells_the_key_as_openclaw_does(write, text, expected):
    assert complaint(write(text, "openclaw.json")).startswith(expected)
