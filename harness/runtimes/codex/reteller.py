"""A narrator that can miss a part of its turn, and tell that part from the stored items."""

from collections.abc import Sequence

from harness.events import Commentary
from harness.queue.model import RunKind
from harness.runtimes.codex.history import Stored
from harness.runtimes.codex.items import is_output, is_scripted, is_tool, tool_started
from harness.runtimes.codex.narrator import Narrator
from harness.runtimes.contract import Run
from protocol.messages import Item


class Reteller(Narrator):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._begun: set[str] = set()
        self._missed_some = False

    def started(self, item: Item) -> None:
        if item.id not in self.open_tools:
            self._begun.add(item.id)
            super().started(item)

    def completed(self, item: Item) -> None:
        if self._missed_some and item.id not in self._begun:
            if is_tool(item):
                self._open_tool(item)
            else:
                self.started(item)
        if self._missed_some and item.type == "exitedReviewMode" and not self._run.stopping:
            # The output that led to it may have been missed, and a reply is to what was seen.
            self._run.seen()
        super().completed(item)

    def retell(self, items: Sequence[Stored], turn_id: str | None, *, failed: bool) -> None:
        """Report what entered and was seen, and the tools and answers that never reached us.

        A last message is held like any other, unless the turn has `failed` or was cut short.
        """
        self._missed_some = True
        run = self._run
        if run.kind is RunKind.REVIEW:
            return self._retell_review(items)
        unclosed = self._take_unclosed(items)
        pending = run.pending()
        entered: list[str] = []
        steered: dict[str, str] = {}
        answer, closing = "", False
        last_words = {turn.id: item for turn, item in items if item.type == "agentMessage"}

        def unanswered() -> bool:
            return bool(answer) and not run.answered(entered[-1])

        for turn, item in items:
            if item.type == "userMessage":
                if unanswered():
                    run.reply(answer)
                answer = ""
                if item.client_id in pending:
                    entered.append(item.client_id)
                    run.entered(item.client_id)
                    if not (run.input and run.input.id == item.client_id):
                        steered[item.client_id] = turn.id
                        if turn.id == turn_id:
                            self._steers.add(item.client_id)
            elif entered and is_output(item):
                # A command is stored where it ended. It may have begun before a steer or an answer.
                late = item.type == "commandExecution" and item.status != "inProgress"
                late = late or is_scripted(item)
                run.seen([id for id in entered if not (late and steered.get(id) == turn.id)])
                if is_tool(item) or item.phase == "commentary":
                    if unclosed and unclosed in (answer, item.text):
                        run.emit(Commentary(text=unclosed))
                        unclosed = None
                    if is_tool(item):
                        self._retell_tool(item, ours=turn.id == turn_id)
                    answer = answer if late and closing else ""
                elif item.type == "agentMessage":
                    answer = item.text
                    closing = turn.status == "completed" and item is last_words[turn.id]
                    if item.phase and unanswered():
                        run.reply(answer)
        if unanswered() and not failed:
            self._held = answer
        return None

    def _take_unclosed(self, items: Sequence[Stored]) -> str | None:
        """The whole text of the message that was held or streaming, if it has been stored.

        It is found by its text, since older versions of Codex number stored messages afresh.
        """
        held = self._held
        self.forget_held()
        if start := "".join(self._streamed):
            for _, item in reversed(items):
                if item.type == "agentMessage" and item.text.startswith(start):
                    self._streamed = []
                    return item.text
        return held

    def _retell_review(self, items: Sequence[Stored]) -> None:
        for _, item in items:
            if item.type == "exitedReviewMode":
                self.completed(item)

    def _retell_tool(self, item: Item, *, ours: bool) -> None:
        running = item.status == "inProgress"
        # One that ended before the host's restart may have been told by its last process.
        if ours and (running or self._run.kind is not RunKind.RECOVER):
            self._open_tool(item)
        if not running:
            super().completed(item)

    def _open_tool(self, item: Item) -> None:
        """Unlike a start that is heard as it happens, this shows nothing about what was seen."""
        if item.id not in self._begun:
            self._begun.add(item.id)
            self.open_tools[item.id] = item
            self._run.emit(tool_started(item))
