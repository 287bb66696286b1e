"""Prints the table of docs/performance.md. Linux only. Run it on an idle machine."""

import argparse

from benchmarks import deltas, latency, real, scale

MEASURES = {
    measure.__name__: measure
    for measure in (
        deltas.flood,
        deltas.paced,
        latency.steer,
        latency.imports,
        scale.idle,
        scale.durable,
        scale.growth,
        scale.soak,
        real.real,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(MEASURES)}")
    names = parser.parse_args().names or list(MEASURES)
    if unknown := set(names) - set(MEASURES):
        parser.error(f"unknown measure {unknown.pop()}; choose {', '.join(MEASURES)}")
    print("| Measure | Figures | Result | Target |", "| --- | --- | --- | --- |", sep="\n")
    for name in names:
        for *cells, target, met in MEASURES[name]():
            verdict = f"{target}: {'met' if met else '**missed**'}" if target else ""
            print(f"| {' | '.join(cells)} | {verdict} |", flush=True)
