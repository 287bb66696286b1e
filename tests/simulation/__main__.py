"""`python -m tests.simulation`: run many seeds, or one again with its trace."""

import argparse
import functools
import gc
import itertools
import multiprocessing
import os
import sys
import time
from collections import Counter
from contextlib import ExitStack

from tests.postgres import throwaway_server
from tests.simulation.hosts import world as hosts
from tests.simulation.hosts.safeguards import HOST_SAFEGUARDS
from tests.simulation.safeguards import SAFEGUARDS, removed
from tests.simulation.weather import BEYOND_THE_PROMISE, HAZARDS, TRAITS
from tests.simulation.world import simulate

_SEEDS_A_ROUND = 200


def _names(text):
    names = [name for name in text.split(",") if name]
    known = (*HAZARDS, *TRAITS, *BEYOND_THE_PROMISE, *hosts.HAZARDS)
    if unknown := set(names) - set(known):
        choices = ", ".join(known)
        raise argparse.ArgumentTypeError(f"unknown {unknown.pop()!r}; choose from {choices}")
    return names


def _parse():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    add = parser.add_argument
    until = parser.add_mutually_exclusive_group().add_argument
    until("--messages", type=int, default=10_000, help="go on until this many have been sent")
    until("--seeds", type=int, help="run this many seeds")
    add("--first-seed", type=int, default=0)
    add("--workers", type=int, default=os.cpu_count())
    add("--seed", type=int, help="run this seed alone, and print its trace")
    add("--only", type=_names, help="these hazards and traits, in place of each seed's own")
    safeguards = SAFEGUARDS | HOST_SAFEGUARDS
    add("--without", choices=safeguards, metavar="SAFEGUARD", help="remove a safeguard")
    add("--hosts", action="store_true", help="simulate several hosts; it needs PostgreSQL")
    return parser.parse_args()


def _run(options, seed):
    began = time.process_time()
    with removed(options.without):
        if options.hosts:
            result = hosts.simulate(options.server_url, seed, options.only, options.without)
        else:
            result = simulate(seed, options.only)
    result.counts["cpu_ms"] = round(1000 * (time.process_time() - began))
    if options.seed is None:
        result.trace = []
    return result


def _report(options, result):
    without = f" --without {options.without}" if options.without else ""
    print(f"{result.describe()}{without}{' --hosts' * options.hosts}", flush=True)


def _replay(options):
    result = _run(options, options.seed)
    print(*result.lines(), sep="\n")
    if result.check:
        _report(options, result)
    return bool(result.check)


def _sweep(options):
    totals, seeds = Counter(), itertools.count(options.first_seed)
    measure, wanted = "messages", options.messages
    if options.seeds is not None:
        measure, wanted = "seeds", options.seeds
    gc.freeze()
    with ExitStack() as stack:
        each = map
        if options.workers > 1:
            each = stack.enter_context(multiprocessing.Pool(options.workers)).imap
        while totals[measure] < wanted:
            for result in each(
                functools.partial(_run, options), list(itertools.islice(seeds, _SEEDS_A_ROUND))
            ):
                totals.update(result.counts, failures=bool(result.check))
                if result.check:
                    _report(options, result)
                if totals[measure] >= wanted:
                    break
            print(f"{totals['messages']:,} messages, to seed {result.seed}", file=sys.stderr)
    for name, count in sorted(totals.items()):
        print(f"{name:24}{count:12,}")
    return bool(totals["failures"])


if __name__ == "__main__":
    options = _parse()
    with ExitStack() as servers:
        if options.hosts:
            options.server_url = servers.enter_context(throwaway_server()).url()
        sys.exit(_sweep(options) if options.seed is None else _replay(options))
