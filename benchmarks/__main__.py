"""Prints a table of the measures in docs/performance.md. Linux only. Run it on an idle machine."""

import argparse

from benchmarks import (
    against,
    conversations,
    crowd,
    deltas,
    hosts,
    inputs,
    latency,
    outbox,
    real,
    recovery,
    scale,
    serving,
    stalls,
    turns,
)

MEASURES = {
    measure.__name__: measure
    for measure in (
        turns.turn,
        turns.command,
        deltas.flood,
        deltas.paced,
        latency.steer,
        latency.imports,
        scale.idle,
        scale.durable,
        scale.growth,
        scale.soak,
        serving.bodies,
        serving.stalled,
        serving.answers,
        inputs.images,
        inputs.diffs,
        stalls.stalls,
        outbox.hung,
        real.real,
        crowd.crowd,
        hosts.hosts,
        conversations.conversations,
        recovery.recovery,
    )
}


def print_table(names):
    print("| Measure | Figures | Result | Target |", "| --- | --- | --- | --- |", sep="\n")
    for name in names:
        for row in MEASURES[name]():
            print(f"| {row.measure} | {row.figures} | {row.ratio} | {verdict(row)} |", flush=True)


def verdict(row):
    if not row.target:
        return ""
    if row.met:
        return f"{row.target}: met"
    return f"{row.target}: **missed**"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(MEASURES)}")
    parser.add_argument(
        "--against",
        metavar="REV",
        help="compare with a git revision, not with rivals",
    )
    parser.add_argument("--rounds", type=int, help="with --against: rounds for each row, from 2")
    arguments = parser.parse_args()
    names = arguments.names or list(MEASURES)
    for name in names:
        if name not in MEASURES:
            parser.error(f"unknown measure {name}; choose {', '.join(MEASURES)}")
    if arguments.rounds is not None and (arguments.against is None or arguments.rounds < 2):
        parser.error("--rounds goes with --against, and a spread takes 2 or more")
    if arguments.against is not None and not set(arguments.names) <= set(against.CASES):
        parser.error(f"--against measures only {', '.join(against.CASES)}")
    if arguments.against is None:
        print_table(names)
    else:
        against.print_table(arguments.against, names, arguments.rounds)


if __name__ == "__main__":
    main()
