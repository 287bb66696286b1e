"""Subagents in the model of Codex: threads of their own, which no end of a parent's turn ends."""

from tests.simulation.turns import NO_INPUT, Thread, Turn

_MAX_DEPTH = 2
_MAX_WORKING = 3
_ACTIVE_AFTER_S = (0.001, 0.02, 0.05, 0.15, 0.5)
_LISTED_AFTER_S = (0, 0.02, 0.05, 0.1, 0.3, 2)
"""The real Codex took up to 0.135 s and 0.09 s on a busy machine. The tails go well beyond."""


def _is_named(child, parent):
    """Whether the parent's latest turn has a finished item about the child, and no open one."""
    named = []
    for item in parent.turns[-1].snapshot.values() if parent.turns else ():
        if item["type"] == "collabAgentToolCall" and item["status"] == "inProgress":
            return False
        named += [item.get("agentThreadId"), *item.get("receiverThreadIds", ())]
    return child.id in named


class Subagents:
    def __init__(self, world):
        self._world, self._weather = world, world.weather
        self._enabled = "subagents" in world.weather
        self._generation = self._weather.pick(1, 2) if self._enabled else None

    def model_spawns(self, turn):
        thread = turn.thread
        if not self._enabled or thread.depth >= _MAX_DEPTH:
            return False
        working = sum(bool(each.turn) for each in thread.root.descendants)
        return working < _MAX_WORKING and self._weather.chance(0.3 / (1 + thread.depth))

    def spawn(self, turn):
        """A step of the parent's course. If that is cut short, no item ever names the child."""
        _, item = self.start_child(turn, self._old_child(turn.thread))
        yield self._weather.pick(0.005, 0.05, 0.3)
        turn.complete(item)

    def start_child(self, turn, child=None):
        """Return the child's turn, and the item that names the child once it is completed."""
        parent, is_new = turn.thread, child is None
        if is_new:
            child = Thread(self._world.new_id("child"), parent, self._generation)
        if self._generation == 1:
            tool = "spawnAgent" if is_new else "sendInput"
            known = [] if is_new else [child.id]
            item = turn.begin_item(
                "collabAgentToolCall", tool=tool, status="inProgress", receiverThreadIds=known
            )
            item = item | {"status": "completed", "receiverThreadIds": [child.id], "prompt": "help"}
        else:
            kind = "started" if is_new else "interacted"
            item = turn.begin_item("subAgentActivity", kind=kind, agentThreadId=child.id)
        if is_new:
            self._world.codex.threads[child.id] = child
            parent.root.descendants.append(child)
            child.listed_at = self._world.agenda.now + self._weather.pick(*_LISTED_AFTER_S)
        if child.server is None:
            child.server, child.subscribers = parent.server, parent.server.clients
            child.server.announce_status(child, "idle")
        delay_s = self._weather.pick(*_ACTIVE_AFTER_S)
        return Turn(self._world, child, "turn", NO_INPUT, "parent", turn.mandate, delay_s), item

    def _old_child(self, parent):
        """Who hears a woken child that is loaded, and that we have left, has not been measured."""
        for child in parent.root.descendants[-3:]:
            heard = child.server is None or child.subscribers == parent.subscribers
            if child.parent is parent and heard and not child.turn and self._weather.chance(0.3):
                return child
        return None

    def turn_ends(self, turn):
        """A child that no item has named is announced and listed before its parent's end."""
        for child in turn.thread.root.descendants:
            if child.parent is turn.thread and not _is_named(child, turn.thread):
                child.listed_at = 0
                if child.turn and child.turn.starter == "parent":
                    child.turn.announce()

    def _on_thread_list(self, params, wire, _):
        ancestor = self._world.codex.threads.get(params["ancestorThreadId"])
        if ancestor is None or params.get("archived"):  # A fork may have taken its place.
            return {"data": []}
        family = ancestor.descendants
        listed = [each for each in family if each.listed_at <= self._world.agenda.now]
        return {"data": [each.describe(wire.server) for each in reversed(listed)]}

    def _on_thread_archive(self, params, *_):
        """All that the harness wants of it: the thread is unloaded at once."""
        thread = self._world.codex.threads[params["threadId"]]
        if thread.turn:
            thread.turn.end("interrupted")
        for command in list(thread.commands):
            command.end("failed")
        thread.server, thread.subscribers = None, []
        return {}
