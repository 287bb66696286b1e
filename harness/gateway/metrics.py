"""Prometheus metrics, counted from the harness's events. No label holds a user's text."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import anyio
from anyio.abc import TaskStatus
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from harness.agent import Harness
from harness.errors import EventsMissed, HarnessClosed, StoreError
from harness.events import ReceiptChanged, Usage
from harness.gateway.streams import Slots
from harness.queue.model import Fallback, State
from harness.runtimes.codex import CodexRuntime
from harness.store.encoding import MOST_TOKENS
from harness.store.hosts import StoreAway
from harness.store.posts import MAX_WAITING, Backlog

_SEEN_BUCKETS_S = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600)


@dataclass(slots=True)
class _Unsettled:
    unseen_since: float | None = None
    fallback: Fallback | None = None


class Metrics(Collector):
    """The metrics of `agent`, and of the open requests that `slots` counts."""

    def __init__(self, agent: Harness, slots: Slots) -> None:
        self.registry = registry = CollectorRegistry()
        self.failure: StoreError | None = None
        self._agent = agent
        self._slots = slots
        self._unsettled: dict[tuple[str, str], _Unsettled] = {}
        self._backlogs: list[Backlog] = []
        self._outcomes = Counter(
            "midturn_outcomes", "Messages by outcome.", ["state"], registry=registry
        )
        self._fallbacks = Counter(
            "midturn_fallbacks", "Steers that fell back.", ["reason"], registry=registry
        )
        self._tokens = Counter(
            "midturn_tokens", "Tokens of model calls, by kind.", ["kind"], registry=registry
        )
        self._until_seen = Histogram(
            "midturn_time_until_seen_seconds",
            "From a message's arrival until the model had seen it.",
            ["via"],
            buckets=_SEEN_BUCKETS_S,
            registry=registry,
        )
        for state in State:
            if state.final:
                self._outcomes.labels(state)
        for reason in Fallback:
            self._fallbacks.labels(reason)
        self._count_tokens(Usage())
        registry.register(self)
        ProcessCollector(registry=registry)

    def collect(self) -> Iterator[Metric]:
        """Give the metrics that are read at each scrape, and not counted."""
        load = self._agent.load()
        for name, meaning, value in (
            ("queue_depth", "Messages that wait, in all sessions.", load.waiting),
            ("active_runs", "Runs that are going.", load.runs),
            ("active_sessions", "Sessions that have work.", load.active_sessions),
            ("paused_sessions", "Sessions that a usage limit or a login holds up.", load.paused),
            ("open_streams", "Event streams and waits for an outcome.", self._slots.used),
        ):
            yield GaugeMetricFamily(f"midturn_{name}", meaning, value)
        restarts = 0
        if isinstance(self._agent.runtime, CodexRuntime):
            restarts = self._agent.runtime.restarts
        yield CounterMetricFamily("midturn_runtime_restarts", "Restarts of Codex.", restarts)
        yield from self._of_outboxes()

    def _of_outboxes(self) -> Iterator[Metric]:
        def gauge(name: str, meaning: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"midturn_outbox_{name}", meaning, labels=["outbox"])

        waiting = gauge("waiting", "Posts that are not settled.")
        capacity = gauge("capacity", "The most posts that can wait.")
        given_up = gauge("given_up", "Posts that were given up, and are still kept.")
        age = gauge("oldest_seconds", "How long the oldest post has waited.")
        now = time.time()
        for backlog in self._backlogs:
            waiting.add_metric([backlog.name], backlog.waiting)
            capacity.add_metric([backlog.name], MAX_WAITING)
            given_up.add_metric([backlog.name], backlog.given_up)
            age.add_metric([backlog.name], max(0, now - (backlog.oldest_at or now)))
        yield from (waiting, capacity, given_up, age)

    async def read_backlogs(self) -> None:
        """For the next `collect`, which cannot wait. The other metrics outlive the store."""
        with suppress(HarnessClosed, StoreError):
            self._backlogs = await self._agent.outboxes.backlogs()

    async def follow(self, *, task_status: TaskStatus[None]) -> None:
        """Count until the harness closes or its store fails."""
        after = None
        while True:
            try:
                async with self._agent.events(after=after) as events:
                    if after is None:
                        task_status.started()
                    async for event in events:
                        if isinstance(event, ReceiptChanged):
                            self._count(event)
                        elif isinstance(event, Usage):
                            self._count_tokens(event)
                return
            except EventsMissed as missed:
                after = missed.resume_after
            except StoreAway:
                if after is None:
                    raise
                await anyio.sleep(1)
            except StoreError as error:
                self.failure = error
                return
            except HarnessClosed:
                if after is None:
                    raise
                return

    def _count_tokens(self, usage: Usage) -> None:
        for kind, tokens in (
            ("input", usage.input_tokens),
            ("cached_input", usage.cached_input_tokens),
            ("output", usage.output_tokens),
        ):
            self._tokens.labels(kind).inc(min(max(tokens, 0), MOST_TOKENS))

    def _count(self, receipt: ReceiptChanged) -> None:
        key, state = (receipt.session, receipt.id), receipt.state
        known = self._unsettled.pop(key, None)
        if known is None:
            known = _Unsettled()
            if state is State.QUEUED:
                known.unseen_since = receipt.at
        if receipt.fallback and receipt.fallback is not known.fallback:
            known.fallback = receipt.fallback
            self._fallbacks.labels(receipt.fallback).inc()
        if state in (State.SEEN, State.ANSWERED) and known.unseen_since and receipt.at:
            self._until_seen.labels(receipt.via).observe(max(0, receipt.at - known.unseen_since))
            known.unseen_since = None
        if state.final:
            self._outcomes.labels(state).inc()
        else:
            self._unsettled[key] = known
