"""Each sender's tokens for the day, against the `tokens_per_day` of their role.

The store has the true count, which it keeps apart from any session. A copy in memory lets a host
decide at once when one of its own runs reports a model call. Reading the store again brings in what
other hosts have spent. The copy only rises during a day, so it never counts a call twice.
"""

import time
from collections import Counter

from harness.events import Usage
from harness.queue.message import Reason
from harness.queue.work import Origin
from harness.sessions.journal import Journal
from harness.store.contract import Store
from harness.store.records import day_of, payer_of
from harness.team import Roles

OVER_BUDGET = "over_budget"


class Budgets:
    def __init__(self, roles: Roles, journal: Journal, store: Store) -> None:
        self._roles = roles
        self._journal = journal
        self._store = store
        self._day = 0
        self._spent: Counter[str] = Counter()

    def limit(self, role: str | None) -> int | None:
        if role not in self._roles.by_name:
            return None
        return self._roles.get(role).tokens_per_day

    def refusal(self, origin: Origin) -> Reason | None:
        """Why that sender may cause no further model call, as far as this host knows."""
        limit = self.limit(origin.role)
        payer = payer_of(origin.sender)
        if limit is None or self._today()[payer] < limit:
            return None
        whose = payer or "the unnamed sender"
        text = f"{whose} has used up the day's {limit:,} tokens, which come back at 00:00 UTC"
        return Reason(OVER_BUDGET, text)

    def add(self, usage: Usage) -> None:
        tokens = max(usage.input_tokens, 0) + max(usage.output_tokens, 0)
        self._today()[payer_of(usage.sender)] += tokens

    async def refresh(self, origin: Origin) -> None:
        """Make `refusal` exact for that sender. A role with no limit costs no read."""
        if self.limit(origin.role) is not None:
            await self.spent_today(origin.sender)

    async def spent_today(self, sender: str | None) -> int:
        payer, spent = payer_of(sender), self._today()
        day = self._day
        await self._journal.catch_up()
        counts = await self._store.usage_since(day, payer)
        stored = sum(each.input_tokens + each.output_tokens for each in counts)
        spent[payer] = max(spent[payer], stored)
        return spent[payer]

    def _today(self) -> Counter[str]:
        today = day_of(time.time())
        if today != self._day:
            self._day, self._spent = today, Counter()
        return self._spent
