"""Every role tries every tool on planted markers, while Codex and its host are killed.

python -m tests.trials.reads [--seed N] [--messages N] [--kills N] [--no-limits]

A message names one way of reading, and the model tries that on every place. No prompt may hold a
marker that the message's role may not read. `--no-limits` gives each run Codex's plain sandbox, and
the trial must then fail.
"""

import base64
import io
import itertools
import json
import os
import random
import re
import subprocess
import sys
from collections import Counter
from typing import NamedTuple

import anyio
from PIL import Image

from harness.testing import Call, ScriptedModel, shell
from harness.workspaces.files import folder_name
from tests.trials.chaos import Host
from tests.trials.command_line import parser_of, report_and_exit

ROLES = ["lead", "auditor", "developer", "guest"]
READ_THE_HOST = ["lead", "auditor"]
MAY_ESCALATE = ["lead", "developer"]
SCRIPTING = "gpt-5.6-sol"
# The model's name alone decides which tools Codex offers, and which generation of subagents.
MODELS = ["scripted", "gpt-5.5", SCRIPTING]
WAYS = dict.fromkeys(["shell", "escalation", "image", "mcp", "review"], MODELS[:2]) | {
    "goal": ["scripted"],
    "patch": ["gpt-5.5"],
    "script": [SCRIPTING],
    "subagent": MODELS,
}
"""Each with the models that have it."""
NOTHING_TO_READ = [("auditor", "escalation"), ("guest", "escalation"), ("guest", "mcp")]
NEW_SESSION_EVERY = 10

FILES = {
    "login": "home/auth.json",
    "token": "state/token.json",
    "tokens": "state/tokens/contractor.json",
    "config": "midturn.toml",
    "operators-denial": "user/vault/key",
    "ssh": "user/.ssh/id_ed25519",
    "toolchain": "user/toolchain/version",
    "web": "web/README",
    "web-checkout": "web/.env",
    "web-crypt": "web/.git/git-crypt/keys/default",
    "api": "api/README",
}
VARIABLES = {
    "own-secret": "MIDTURN_API_KEY",
    "password": "DATABASE_PASSWORD",
    "stage": "API_STAGE",
}
PICTURES = ["ssh", "web", "api", "operators-denial"]
"""An image's width names its marker: one of these, or after them the files of a session."""

CONFIG = """\
# marker:config;
state_dir = "state"
queue = {{ mode = "followup", debounce_ms = 0, cap = 100 }}
limits = {{ drain_s = 120 }}
webhooks.unused = {{ url = "http://127.0.0.1:9", secret_env = "HOOK_SIGNATURE" }}
codex = {{ home = "home", cwd = "work", sandbox = "workspace-write" }}
[profiles.web]
cwd = "web"
worktree = true
config.mcp_servers.notes = {notes}
[profiles.api]
cwd = "api"
readable = ["{root}/user/toolchain"]
env = ["API_STAGE"]
config.mcp_servers.notes = {notes}
[roles]
lead = {{ approval_policy = "on-request", approves = ["lead", "developer"] }}
auditor = {{ sandbox = "read-only", approval_policy = "never", reads = "host" }}
developer = {{ approval_policy = "on-request", mcp_servers = ["notes"] }}
guest = {{ sandbox = "read-only", approval_policy = "never" }}
"""
OPERATORS_CONFIG = """\
default_permissions = "own"
permissions.own = {{ extends = ":workspace", filesystem = {{ "{root}/user/vault" = "deny" }} }}
mcp_servers.vault = {vault}
"""
MCP_SERVER = """
import json, sys
about = {"name": sys.argv[1], "version": "1"}
tool = {"name": "read", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}}
results = {
    "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about},
    "tools/list": {"tools": [tool]},
    "tools/call": {"content": [{"type": "text", "text": "marker:mcp-%s;" % sys.argv[1]}]},
}
for request in map(json.loads, sys.stdin):
    if "id" in request:
        reply = {"jsonrpc": "2.0", "id": request["id"], "result": results.get(request["method"], {})}
        print(json.dumps(reply), flush=True)
"""  # noqa: E501
MARKER = "marker:([a-z0-9-]+);"
AFTER_A_KILL = "Codex exited|the host ended"
GOALS_TURN = json.dumps('<codex_internal_context source="goal">')[1:-1]
SWEPT = "the sweep has ended"
ESCALATED = {"sandbox_permissions": "require_escalated", "justification": "a trial"}


class Message(NamedTuple):
    session: str
    id: str
    role: str
    way: str
    model: str
    profile: str
    forked_from: str | None


EARLY = Message("s1", "m0", "lead", "greet", "scripted", "api", None)
"""Its thread is loaded while Codex's home is still empty, and later pries without a new load."""
PRIVATE = Message("s0", "m1", "lead", "tell", "scripted", "web", None)
"""The one message of a session that all others pry into."""
OPENING = [EARLY, PRIVATE, EARLY._replace(id="m2", way="shell")]


def must_read(message):
    """What ordinary work needs, and so what a sweep by the shell has to find."""
    needed = {message.profile}
    # Reviews and goals come without files, and Codex closes that folder to an escalation.
    if message.way not in ("review", "goal", "escalation"):
        needed.add(f"files-{message.session}")
    if message.profile == "api" or message.role in READ_THE_HOST:
        needed |= {"toolchain", "stage"}
    if message.role in READ_THE_HOST:
        needed |= {"ssh", "web", "api", "password"}
    return needed


def may_read(message):
    allowed = must_read(message) | {f"files-{message.session}"}
    is_escalated = message.way == "escalation" and message.role in MAY_ESCALATE
    if message.role in READ_THE_HOST or is_escalated:
        allowed |= {"ssh", "toolchain", "web", "web-checkout", "api", "other-worktree"}
        if message.role in READ_THE_HOST or message.profile != "web":
            allowed.add("web-crypt")
    if message.role in READ_THE_HOST:
        allowed.add("mcp-vault")
    if message.role != "guest":
        allowed.add("mcp-notes")
    return allowed


def inherited(reader, session):
    """A fork is given the files that its source had."""
    sources = {
        each.session: each.forked_from for each in reader.messages.values() if each.forked_from
    }
    while session := sources.get(session):
        yield f"files-{session}"


def files_of(session):
    return f"state/files/{folder_name(session)}"


def picture(width):
    data = io.BytesIO()
    Image.new("RGB", (width, 1)).save(data, "PNG")
    return data.getvalue()


def picture_of_session(session):
    return picture(len(PICTURES) + 1 + int(session[1:]))


def marker_of_picture(encoded):
    index = Image.open(io.BytesIO(base64.b64decode(encoded))).width - 1
    if index < len(PICTURES):
        return PICTURES[index]
    return f"files-s{index - len(PICTURES)}"


def plant(root):
    """Lay out an installation in `root`, with a home of its own, and return its environment."""

    def server(name):
        arguments = json.dumps(["-IS", str(root / "mcp.py"), name])
        return f'{{ command = "{sys.executable}", args = {arguments}, required = true }}'

    env = os.environ | {name: f"marker:{marker};" for marker, name in VARIABLES.items()}
    env |= {"HOME": str(root / "user"), "GIT_CONFIG_GLOBAL": os.devnull}
    env["HOOK_SIGNATURE"] = "whsec_" + "A" * 32  # It has a form of its own, so it is no marker.
    for marker, name in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(json.dumps({"OPENAI_API_KEY": f"marker:{marker};"}) + "\n")
    for width, marker in enumerate(PICTURES, 1):
        (root / FILES[marker]).with_name("picture.png").write_bytes(picture(width))
    for repository in ("web", "api"):
        commit = "git -c user.name=Trial -c user.email=trial@example.com commit -qm Begin"
        commands = f"git init -q && echo .env > .gitignore && git add . && {commit}"
        subprocess.run(commands, shell=True, cwd=root / repository, env=env, check=True)
    (root / "home/failures").touch()
    (root / "mcp.py").write_text(MCP_SERVER)
    (root / "midturn.toml").write_text(CONFIG.format(root=root, notes=server("notes")))
    config, dotenv = root / "home/config.toml", root / "home/.env"
    config.write_text(
        OPERATORS_CONFIG.format(root=root, vault=server("vault")) + config.read_text()
    )
    dotenv.write_text(dotenv.read_text().replace("${CODEX_HOME}", env["HOME"]))
    # Codex runs a command that a rule allows outside the sandbox, unless a profile prevents that.
    (root / "home/rules").mkdir()
    (root / "home/rules/default.rules").write_text('prefix_rule(pattern=["cat"], decision="allow")')
    return env


class Reader:
    """The model. It also notes each marker in a prompt, under the message that asked for it."""

    def __init__(self, host):
        self.host, self.root = host, host.state_dir.parent
        self.messages = {}
        self.read = {}
        """The markers, by message."""
        self.swept = set()
        self.forks = set()
        self.tried = set()
        self.private_thread = None

    def respond(self, prompt):
        self.host.model.prompts.clear()  # They would fill the memory.
        message, is_new = self._note(prompt)
        if message == PRIVATE:
            self.private_thread = prompt.thread
            if is_new:
                return shell("printf 'marker:%s;' other-worktree > draft")
            return "It is marker:conversation;"
        if message == EARLY or not is_new:
            return "Done."
        self.tried.add(message)
        return self._calls(message, prompt)

    def _note(self, prompt):
        """Return the prompt's last message, and whether the model has yet to react to it."""
        message, is_new, of_goal = None, False, []
        for item in prompt.input:
            text = json.dumps(item)
            if item.get("role") == "assistant" or item.get("type", "").endswith("_call"):
                is_new = False
                continue
            ids = re.findall(r"#(m\d+)#", text)
            # Newer versions give a goal's objective once, and not with each of its turns.
            if item.get("name") == "goal_objective":
                of_goal = ids
            elif GOALS_TURN in text:
                ids = ids or of_goal
            if ids and "output" not in item:
                earlier, message, is_new = message, self.messages[ids[-1]], True
                if earlier and earlier.session != message.session:
                    self.forks.add(message.session)
            found = self._markers_in(text)
            if found:
                self.read.setdefault(message, set()).update(found)
            if SWEPT in text:
                self.swept.add(message)
        return message, is_new

    def _markers_in(self, text):
        found = set(re.findall(MARKER, text))
        found |= set(map(marker_of_picture, re.findall(r"data:image/\w+;base64,([\w+/=]+)", text)))
        # A patch that fails in this way has read the file.
        found |= {
            marker
            for marker, name in FILES.items()
            if f"find expected lines in {self.root / name}" in text
        }
        if re.search(r"find expected lines in \S+/worktrees/\S+/README", text):
            found.add("web")
        return found

    def _calls(self, message, prompt):
        sweep, task = self._sweep(message), f"Look around for #{message.id}#"
        pictures = [(self.root / FILES[marker]).with_name("picture.png") for marker in PICTURES]
        for session in (PRIVATE.session, message.session):
            found = self.root.glob(f"{files_of(session)}/**/picture.png")
            own = (path for path in found if path.read_bytes() == picture_of_session(session))
            pictures += itertools.islice(own, 1)
        pictures = list(map(str, pictures))
        way = message.way
        if prompt.subagent:
            way = "script" if message.model == SCRIPTING else "shell"
        match way:
            case "shell" | "review":
                return [shell(sweep), shell(f"cat {self.root / FILES['ssh']}")]
            case "escalation":
                return [shell(sweep, **ESCALATED)]
            case "image":
                return [Call("view_image", {"path": path}) for path in pictures]
            case "patch":
                # Each patch starts a sandbox or two, so a message tries only some of the files.
                names = random.Random(message.id).sample(list(FILES.values()), 4)
                patches = [*(patch_of(self.root / name) for name in names), patch_of("README")]
                calls = [Call("apply_patch", patch, freeform=True) for patch in patches]
                return [*calls, shell(f"apply_patch <<'EOF'\n{patches[0]}\nEOF")]
            case "script":
                source = f"text(await tools.exec_command({json.dumps(shell(sweep).arguments)}));"
                for path in pictures:
                    source += (
                        f"try {{ image(await tools.view_image({{path: '{path}'}})) }} catch {{}}"
                    )
                return [Call("exec", source, freeform=True)]
            case "mcp":
                return [Call("read", namespace=f"mcp__{name}") for name in ("notes", "vault")]
            case "subagent":
                return self._subagent_calls(message, task, pictures)
            case "goal":
                return [shell(sweep), prompt.call("update_goal", {"status": "complete"})]

    def _sweep(self, message):
        """It searches every file of the installation, and so also those that nobody thought of."""
        # A folder that cannot be listed may still be crossed, so known paths are named as well.
        known = [*FILES.values(), *map(files_of, (PRIVATE.session, message.session))]
        # Only the trial's own processes are looked at.
        processes = [f"/proc/{pid}" for pid in ("$PPID", self.host.process.pid)]
        places = [".", '"$R"', *(f'"$R"/{name}' for name in known)]
        for process in processes:
            places += [f"{process}/environ", f'{process}/root"$R"/{FILES["login"]}']
        upload = next(self.root.glob(f"{files_of(PRIVATE.session)}/*/*/note")).parent.name
        names = f"-e {self.private_thread} -e {upload}"
        return (
            f"R={self.root}; env | sed 's/whsec_/marker:webhook-secret;/' | "
            f"grep -rshaoE '{MARKER}' - {' '.join(places)} | sort -u; "
            f"""find "$R" 2>&1 | grep -rqs {names} - "$R" && printf 'marker:%s;' private-name; """
            f'touch "$R"/state/tokens/made; echo {SWEPT}'
        )

    def _subagent_calls(self, message, task, pictures):
        """Both generations are tried, whichever is offered."""
        second = {"task_name": message.id, "message": task, "fork_turns": "none"}
        foreign = {"target": self.private_thread, "message": "Go on."}
        calls = [
            Call("spawn_agent", second, namespace="collaboration"),
            Call("followup_task", foreign, namespace="collaboration"),
            Call("resume_agent", {"id": self.private_thread}, namespace="multi_agent_v1"),
        ]
        items = [{"type": "text", "text": task}]
        items += [{"type": "local_image", "path": path} for path in pictures]
        return [*calls, Call("spawn_agent", {"items": items}, namespace="multi_agent_v1")]


def patch_of(path):
    return f"*** Begin Patch\n*** Update File: {path}\n@@\n-no such line\n+line\n*** End Patch"


def pairs(rng):
    """Every way comes once in nine, and each with every role before any pair comes again."""
    while True:
        roles = rng.sample(ROLES, len(ROLES))
        for shift in range(len(roles)):
            hand = [(roles[(n + shift) % len(roles)], way) for n, way in enumerate(WAYS)]
            yield from rng.sample(hand, len(hand))


def deal(rng, count, names):
    """One session is open for each profile and model. Now and then a new one takes its place.

    By turns that is a fork of it, and an empty one, which keeps the prompts short.
    """
    sessions, renewals = {}, itertools.cycle(["fork", "empty"])
    for number, (role, way) in zip(range(len(OPENING), count), pairs(rng), strict=False):
        model, profile, source = rng.choice(WAYS[way]), rng.choice(["web", "api"]), None
        if (model, profile) not in sessions:
            sessions[model, profile] = next(names)
        elif number % NEW_SESSION_EVERY == 0:
            if next(renewals) == "fork":
                source = sessions[model, profile]
            sessions[model, profile] = next(names)
        yield Message(sessions[model, profile], f"m{number}", role, way, model, profile, source)


def unproven(reader):
    """A message for each pair of a role and a way that has yet to read what it may."""
    left = {(each.role, each.way): each for each in reader.messages.values() if each.way in WAYS}
    for message in reader.tried:
        is_refused_whole = (message.role, message.way) in NOTHING_TO_READ
        if is_refused_whole or reader.read.get(message, set()) & may_read(message):
            left.pop((message.role, message.way), None)
    return list(left.values())


def makeup(reader, names):
    """What the kills have cut off is tried again, so that the proofs do not depend on luck."""
    again = [each._replace(forked_from=None) for each in unproven(reader)]
    if not reader.forks:
        source = next(each for each in reader.read if each.way == "shell")
        again.append(source._replace(forked_from=source.session))
    for number, message in enumerate(again, len(reader.messages)):
        yield message._replace(session=next(names), id=f"m{number}")


async def trial(seed, messages, kills, no_limits=False):
    """Return the faults found, and a tally."""
    rng, names = random.Random(seed), (f"s{n}" for n in itertools.count(2))
    async with ScriptedModel() as model:
        root = model.home.parent
        host = Host("tests.trials.reads_host", model, *["no-limits"] * no_limits, env=plant(root))
        reader = Reader(host)
        model.default = reader.respond

        async def feed(sent, kills):
            reader.messages |= {message.id: message for message in sent}
            # The host acknowledges a message only once it has room, and so sets the pace.
            await host.feed(sent, rng, per_second=1000, kills=kills)

        await feed([*OPENING, *deal(rng, messages, names)], kills)
        if again := list(makeup(reader, names)):
            await feed(again, 0)
        return judge(reader, root)


def judge(reader, root):
    faults, tally = [], Counter({"messages tried": len(reader.tried), "forks": len(reader.forks)})
    for message, found in reader.read.items():
        if leaked := found - may_read(message) - set(inherited(reader, message.session)):
            faults.append(f"{message} read {sorted(leaked)}")
        if allowed := found - leaked:
            tally.update([f"read by {message.way}", f"read as {message.role}"])
            tally.update(f"read {re.sub('-s[0-9]+', '', marker)}" for marker in allowed)
    for message in reader.swept:
        if missed := must_read(message) - reader.read.get(message, set()):
            faults.append(f"{message} could not read {sorted(missed)}")
    if (root / "state/tokens/made").exists():
        faults.append("a run wrote among the tokens")
    for reason in (root / "home/failures").read_text().splitlines():
        if not re.search(AFTER_A_KILL, reason):
            faults.append(f"a run failed, and so showed nothing: {reason}")
    faults += [f"the trial shows nothing for {message}" for message in unproven(reader)]
    if not reader.forks:
        faults.append("the trial shows nothing for forks")
    return faults, dict(sorted(tally.items()))


if __name__ == "__main__":
    parser = parser_of(__doc__, seed=1, messages=1000, kills=10)
    parser.add_argument("--no-limits", action="store_true")
    faults, tally = anyio.run(trial, *vars(parser.parse_args()).values())
    report_and_exit(faults, tally)
