"""The results of a suite, and their forms: text, JSON and JUnit XML."""

from collections import Counter
from enum import StrEnum
from xml.etree import ElementTree

import msgspec
from msgspec import Struct


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    KNOWN = "known"
    """Failed, and the baseline says that it would."""
    PRESENT = "present"
    ABSENT = "absent"
    """A quirk that is not there."""
    NOT_SEEN = "not-seen"
    """A quirk that is a race did not show in this run. That does not prove it absent."""
    UNSUPPORTED = "unsupported"
    """The client declares that it cannot do this. The result's detail is its reason."""


class Result(Struct, frozen=True):
    id: str
    title: str
    status: Status
    detail: str = ""
    duration_s: float = 0
    cassette: str | None = None
    """The recording of a failed check."""
    deprecations: tuple[str, ...] = ()
    """What Midturn relies on and Codex has deprecated, as seen by this check."""

    @property
    def unsupported(self) -> bool:
        """Whether a client declared so, or a stored report excused a Codex that was too old."""
        if self.status is Status.UNSUPPORTED:
            return True
        return self.status is Status.ABSENT and not self.id.startswith("quirk.")


class Report(Struct, frozen=True):
    subject: str
    """What was checked, such as `Codex 0.167.0`."""
    results: tuple[Result, ...]
    duration_s: float

    @property
    def failures(self) -> list[Result]:
        """The failed checks that no baseline excuses."""
        return [result for result in self.results if result.status is Status.FAILED]

    @property
    def deprecations(self) -> list[str]:
        """The deprecations that the checks saw, each once. They do not affect `ok`."""
        return list(dict.fromkeys(line for result in self.results for line in result.deprecations))

    @property
    def ok(self) -> bool:
        return not self.failures

    def differences(self, earlier: "Report") -> list[tuple[Result, Result]]:
        """Each result that has changed, after its earlier one. Only shared checks are compared.

        A known failure is no news, and neither is a race that showed in only one of the runs.
        """
        before = {result.id: result for result in earlier.results}
        pairs = ((before[result.id], result) for result in self.results if result.id in before)
        return [(old, new) for old, new in pairs if _differs(old.status, new.status)]

    def summary(self) -> str:
        """One line of counts."""
        counts = Counter(result.status for result in self.results if not result.unsupported)
        parts = [f"{counts[status]} {_COUNTED[status]}" for status in Status if counts[status]]
        unsupported = sum(result.unsupported for result in self.results)
        if unsupported:
            parts.append(f"{unsupported} not supported")
        if self.deprecations:
            parts.append(f"{len(self.deprecations)} deprecated")
        return f"{self.subject}: {', '.join(parts)} in {self.duration_s:.0f} s"

    def __str__(self) -> str:
        lines = [f"{result.id}: {result.detail}" for result in self.failures]
        lines += [f"deprecated: {line}" for line in self.deprecations]
        return "\n".join([*lines, self.summary()])

    def to_json(self) -> str:
        document = {"version": 1, "ok": self.ok, **msgspec.structs.asdict(self)}
        return msgspec.json.format(msgspec.json.encode(document)).decode() + "\n"

    def to_junit(self) -> str:
        """What is known to fail, or is not supported, is a skipped test. A quirk passes."""
        root = ElementTree.Element("testsuites")
        suite = ElementTree.SubElement(
            root,
            "testsuite",
            name=self.subject,
            tests=str(len(self.results)),
            failures=str(len(self.failures)),
            errors="0",
            skipped=str(sum(map(_skipped, self.results))),
            time=f"{self.duration_s:.3f}",
        )
        for result in self.results:
            area, seconds = result.id.rpartition(".")[0], f"{result.duration_s:.3f}"
            case = ElementTree.SubElement(
                suite, "testcase", classname=area, name=result.id, time=seconds
            )
            if result.status is Status.FAILED:
                ElementTree.SubElement(case, "failure", message=result.detail)
            elif _skipped(result):
                ElementTree.SubElement(case, "skipped", message=result.detail)
            lines = [f"{result.status}: {result.title}", result.detail, result.cassette]
            lines += [f"deprecated: {line}" for line in result.deprecations]
            ElementTree.SubElement(case, "system-out").text = "\n".join(filter(None, lines))
        ElementTree.indent(root)
        return ElementTree.tostring(root, encoding="unicode", xml_declaration=True) + "\n"


_COUNTED = {
    Status.PASSED: "passed",
    Status.FAILED: "failed",
    Status.KNOWN: "known to fail",
    Status.PRESENT: "quirks present",
    Status.ABSENT: "quirks absent",
    Status.NOT_SEEN: "races not seen",
}


def _differs(old: Status, new: Status) -> bool:
    if new is Status.KNOWN or (old, new) == (Status.KNOWN, Status.FAILED):
        return False
    return old is not new and {old, new} != {Status.PRESENT, Status.NOT_SEEN}


def _skipped(result: Result) -> bool:
    return result.status is Status.KNOWN or result.unsupported


def printable(text: str) -> str:
    """A peer's words as one line that is safe in a terminal and in XML."""
    return "".join(map(_escaped, " ".join(text.split())))


def _escaped(character: str) -> str:
    if character.isprintable():
        return character
    return ascii(character)[1:-1]
