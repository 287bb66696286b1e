import os
import site

import pytest
from hypothesis import settings

from tests.postgres import throwaway_server
from tests.watching import codex_on, loop_on

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Variables by which the user's settings would reach a test, by how their names start.
USERS_OWN = ("MIDTURN_", "CODEX_", "OPENAI_", "XDG_", "GIT_", "BASH_", "ZDOTDIR", "TTY_", "PG")
USERS_OWN += ("OTEL_", "SSL_CERT_")
USERS_OWN_EXACTLY = {"ENV", "SHELLOPTS", "CDPATH", "FORCE_COLOR", "NO_COLOR", "COLUMNS", "LINES"}
# With this one, each of the hundreds of programs that tests start would compile Midturn anew.
USERS_OWN_EXACTLY |= {"PYTHONDONTWRITEBYTECODE"}


def pytest_configure(config):
    """Whoever names a file or a folder gets its slow tests too."""
    is_default = config.option.markexpr in config.getini("addopts")
    if is_default and config.args_source is pytest.Config.ArgsSource.ARGS:
        config.option.markexpr = config.option.markexpr.removeprefix("not slow and ")


@pytest.fixture(params=["asyncio", pytest.param("trio", marks=pytest.mark.slow)])
def anyio_backend(request):
    return request.param


@pytest.fixture(params=[codex_on, loop_on], ids=["codex", "loop"])
def runtime(request):
    return request.param


@pytest.fixture(scope="session")
def postgres_server():
    with throwaway_server() as server:
        yield server


@pytest.fixture
def database(request):
    """The URL of an empty database."""
    assert request.node.get_closest_marker("postgres"), "it needs a server, so mark the test"
    with request.getfixturevalue("postgres_server").database() as url:
        yield url


def is_users_own(variable):
    if variable.startswith("MIDTURN_TEST_"):
        return False
    is_proxy = variable.lower().endswith("_proxy")
    return is_proxy or variable.startswith(USERS_OWN) or variable in USERS_OWN_EXACTLY


@pytest.fixture(scope="session", autouse=True)
def empty_home(tmp_path_factory):
    """No test, and no process that one starts, depends on whose machine this is."""
    with pytest.MonkeyPatch.context() as patch:
        for variable in list(filter(is_users_own, os.environ)):
            patch.delenv(variable)
        patch.setenv("PYTHONUSERBASE", site.getuserbase())  # Midturn may be installed there.
        patch.setenv("HOME", str(tmp_path_factory.mktemp("user")))
        # No test needs the system's certificates, which take each HTTP client 40 ms to load.
        patch.setenv("SSL_CERT_DIR", str(tmp_path_factory.mktemp("certificates")))
        yield


@pytest.fixture(scope="session", autouse=True)
def codex_under_test():
    """`MIDTURN_TEST_CODEX=PATH pytest` runs the suite on another build of Codex."""
    with pytest.MonkeyPatch.context() as patch:
        if binary := os.environ.get("MIDTURN_TEST_CODEX"):
            patch.setattr("codex_cli_bin.bundled_codex_path", lambda: binary)
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Tests log lone surrogates on purpose, and a worker can send back only UTF-8."""
    report = yield
    report.sections = [
        (name, text.encode(errors="backslashreplace").decode()) for name, text in report.sections
    ]
    return report
