"""Measures Agent-Reach beside its peers in one run. docs/benchmarks.md has the method."""

from __future__ import annotations

import argparse
import os
import platform
import subprocess

import bodies
import commands
import endurance
import jobs
import many_agents
import observed
import plain_calls
import protocols
import python_client
import ranking
import recorded_calls
import task_scale
import typescript_client
from lab import Options, installed, open_lab

SUITES = {
    "plain": plain_calls.measure,
    "observed": observed.measure,
    "recorded": recorded_calls.measure,
    "task-scale": task_scale.measure,
    "ranking": ranking.measure,
    "agents": many_agents.measure,
    "bodies": bodies.measure,
    "protocols": protocols.measure,
    "python": python_client.measure,
    "typescript": typescript_client.measure,
    "commands": commands.measure,
    "jobs": jobs.measure,
    "endurance": endurance.measure,
}
USUAL = [name for name in SUITES if name != "endurance"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)} (default: all but the last)"
    )
    parser.add_argument("--seconds", type=int, default=3, help="length of a round (default: 3)")
    parser.add_argument("--rounds", type=int, default=3, help="rounds to take the median of (default: 3)")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suite: {', '.join(unknown)}")

    server = subprocess.check_output([installed("nats-server"), "--version"], text=True).strip()
    print(f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, {server}")
    for name in arguments.suites or USUAL:
        with open_lab(Options(arguments.seconds, arguments.rounds)) as lab:
            SUITES[name](lab)


if __name__ == "__main__":
    main()
