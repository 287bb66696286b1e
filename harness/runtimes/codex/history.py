"""After a crash or a lost reply, the thread's stored items say what became of each delivery."""

from collections.abc import Collection, Sequence

from harness.runtimes.codex.items import is_output, is_tool
from harness.runtimes.contract import Run
from protocol import CodexClient, RpcError
from protocol.messages import Item

_PAGE_ITEMS = 50


async def read_back(client: CodexClient, thread: str, wanted: Collection[str]) -> list[Item]:
    """The stored items from the oldest of the wanted deliveries on, oldest first."""
    items: list[Item] = []
    sought, oldest, cursor = set(wanted), 0, None
    while sought:
        page, cursor = await _page(client, thread, cursor)
        for item in page:
            items.append(item)
            if item.client_id in sought:
                sought.remove(item.client_id)
                oldest = len(items)
        if cursor is None:
            break
    return items[:oldest][::-1]


async def _page(
    client: CodexClient, thread: str, cursor: str | None
) -> tuple[list[Item], str | None]:
    try:
        page, cursor = await client.list_items(thread, cursor=cursor, limit=_PAGE_ITEMS)
    except RpcError as error:
        if "not materialized" in error.message:
            return [], None
        raise
    return [stored.item for stored in page], cursor


def retell(run: Run, items: Sequence[Item], *, turn_completed: bool) -> None:
    """Report what entered and was seen, and any answer that was stored but never reached us."""
    pending = run.pending()
    entered: list[str] = []
    answer: str | None = None

    def give_answer() -> None:
        if answer and not run.answered(entered[-1]):
            run.reply(answer)

    for item in items:
        if item.type == "userMessage":
            give_answer()
            answer = None
            if item.client_id in pending:
                entered.append(item.client_id)
                run.entered(item.client_id)
        elif is_output(item):
            run.seen(entered)
            if is_tool(item) or item.phase == "commentary":
                answer = None
            elif item.type == "agentMessage":
                answer = item.text
                if item.phase:
                    give_answer()
    if turn_completed:
        give_answer()


def report_missing(run: Run, items: Sequence[Item]) -> None:
    stored = {item.client_id for item in items}
    for delivery_id in run.pending():
        if delivery_id not in stored:
            run.missing(delivery_id)
