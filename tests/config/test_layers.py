import pytest

from harness import ConfigError, load_config
from harness.cli.options import Options


def test_flags_win_over_the_environment_which_wins_over_the_file(write, monkeypatch):
    path = write("[queue]\nmode = 'collect'\ndebounce_ms = 1\ncap = 7")
    monkeypatch.setenv("MIDTURN_MODE", "followup")
    monkeypatch.setenv("MIDTURN_DEBOUNCE", "2s")
    expected = {"mode": "interrupt", "debounce_ms": 2000, "cap": 7}
    assert load_config(path, mode="interrupt", debounce=None).queue.given() == expected
    assert Options(config=path, mode="interrupt").load().queue.given() == expected


def test_the_environment_can_name_the_file_and_an_empty_variable_sets_nothing(write, monkeypatch):
    monkeypatch.setenv("MIDTURN_CONFIG", str(write("queue.mode = 'collect'")))
    monkeypatch.setenv("MIDTURN_MODE", "")
    assert load_config().queue.mode == "collect"
    assert load_config(write("", "other.toml")).queue.mode is None


def test_a_stronger_layer_can_turn_the_guard_off(write, monkeypatch):
    path = write("codex.guard = true")
    assert Options(config=path, guard=False).load().codex.guard is False
    monkeypatch.setenv("MIDTURN_GUARD", "False")
    assert load_config(path).codex.guard is False


def test_an_error_names_the_variable_the_flag_or_the_argument(monkeypatch):
    with pytest.raises(ConfigError, match=r"^--approval-policy: bad value 'no'; give one of untr"):
        Options(approval_policy="no").load()
    with pytest.raises(ConfigError, match=r"^mod: unknown key \(did you mean mode\?\)"):
        load_config(mod="steer")
    monkeypatch.setenv("MIDTURN_GUARD", "maybe")
    with pytest.raises(ConfigError, match=r"^MIDTURN_GUARD: bad value 'maybe'; give true or false"):
        load_config()


def test_a_flag_of_the_other_runtime_is_refused_but_a_file_may_hold_both(write):
    with pytest.raises(ConfigError, match="--guard is for --runtime codex, not loop"):
        Options(runtime="loop", guard=True).load()
    config = Options(config=write("codex.guard = true"), runtime="loop", model="m").load()
    assert config.loop.model == "m"


def test_the_stronger_layer_chooses_between_a_binary_and_a_running_server(write):
    local, remote = write("[codex]\nbinary = 'c'\nhome = 'h'"), write("codex.url = 'u'", "r.toml")
    assert load_config(local, url="u").codex.given() == {"url": "u"}
    assert load_config(remote, codex="c").codex.given() == {"binary": "c"}
    with pytest.raises(ConfigError, match="names a running server"):
        load_config(url="u", codex="c")
