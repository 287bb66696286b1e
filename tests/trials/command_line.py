"""What the trials that take flags share."""

import argparse
import sys


def parser_of(description, **defaults):
    """Each default gives a flag that takes a whole number."""
    parser = argparse.ArgumentParser(description=description)
    for name, default in defaults.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default)
    return parser


def report_and_exit(faults, tally):
    print(*faults, dict(tally), f"{len(faults)} faults", sep="\n")
    sys.exit(bool(faults))
