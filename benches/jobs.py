"""Trivial jobs beside task-spooler, which is local only and not durable, and so the floor."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass

from lab import Http, Lab, median_ms, print_table, resident_mb, until
from mesh import Mesh

SLOTS = 4
BACKLOG = 10_000
BURST = 900  # task-spooler's queue holds just under 1,000


@dataclass(frozen=True)
class Runner:
    """Each function takes a command. `run_many` returns once it has run `BURST` times."""

    submit: Callable[[list[str]], object]
    run_many: Callable[[list[str]], object] | None = None


def start_ms(lab: Lab, runner: Runner) -> float:
    """From before the submission until the job opens a pipe, with the runner idle."""
    pipe, times = lab.folder / "pipes/started", []
    if not pipe.exists():
        os.mkfifo(pipe)
    for _ in range(100):
        before = time.perf_counter()
        runner.submit(["sh", "-c", f": >{pipe}"])
        pipe.read_bytes()
        times.append(time.perf_counter() - before)
        time.sleep(0.02)
    return statistics.median(times) * 1000


def rate(lab: Lab, runner: Runner) -> str:
    run_many = runner.run_many
    return f"{BURST * 1000 / median_ms(lambda: run_many(['true']), lab.options.rounds):,.0f}" if run_many else ""


def over_http(http: Http, mounts: list[str]) -> Runner:
    def submit(command: list[str]) -> str:
        return str(http.json("POST", "/v1/jobs", {"command": command, "mounts": mounts})["job_id"])

    def run_many(command: list[str]) -> None:
        for job in [submit(command) for _ in range(BURST)][-SLOTS:]:
            if http.json("GET", f"/v1/jobs/{job}?wait=100")["status"] != "succeeded":
                raise RuntimeError("a job failed")

    return Runner(submit, run_many)


def measure(lab: Lab) -> None:
    environment = {**lab.environment, "TS_SOCKET": str(lab.folder / "spooler"), "TMPDIR": str(lab.folder)}

    def run(*command: str) -> None:
        subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)

    def spool_many(command: list[str]) -> None:
        run("sh", "-c", f'for _ in $(seq {BURST}); do tsp "$@"; done; tsp -w', "sh", *command)

    mesh = Mesh(lab, lab.echo_agent())
    (lab.folder / "pipes").mkdir()
    mount = f"pipes={lab.folder / 'pipes'}"
    worker = lab.start(*mesh.reach("worker", "--slots", str(SLOTS), "--allow", "*", "--mount", mount))
    until("the worker is ready", lambda: mesh.agent_side.json("GET", "/v1/workers")["workers"])
    ours = over_http(mesh.agent_side, [])
    runners = {
        "task-spooler, `tsp`": Runner(lambda command: run("tsp", *command), spool_many),
        "`reach job submit`": Runner(lambda command: run(*mesh.reach("job", "submit", "--", *command))),
        "HTTP": ours,
        "HTTP, an agent's, confined": over_http(mesh.caller_side, ["pipes"]),
    }
    run("tsp", "-S", str(SLOTS))
    try:
        figures = {name: (start_ms(lab, runner), rate(lab, runner)) for name, runner in runners.items()}
    finally:
        run("tsp", "-K")

    def list_ms() -> float:
        return median_ms(lambda: mesh.agent_side.json("GET", "/v1/jobs?limit=1000"), 5)

    listing, idle_mb = list_ms(), resident_mb(worker)
    for number in range(BACKLOG):
        # They wait for cards that no worker has, in 100 different ways.
        mesh.agent_side.json("POST", "/v1/jobs", {"command": ["true"], "gpus": 1 + number % 100})
    figures[f"HTTP, {BACKLOG:,} jobs waiting"] = (start_ms(lab, ours), rate(lab, ours))

    floor = next(iter(figures.values()))[0]
    rows = [[name, f"{start:.1f} ms", f"{start / floor:.1f}x", each] for name, (start, each) in figures.items()]
    print_table("Jobs", ["Submitted through", "p50 to start", "vs task-spooler", "Jobs/s"], rows)
    print(f"\nListing 1,000 jobs: {listing:.0f} ms, and {list_ms():.0f} ms with the backlog.")
    print(f"The worker's memory: {idle_mb:.0f} MB, and {resident_mb(worker):.0f} MB with the backlog.")
    measure_files(lab, mesh)


def measure_files(lab: Lab, mesh: Mesh) -> None:
    """A folder goes up, the job copies it, and the copy comes down."""
    rows = []
    for name, count, size in [("1 file of 1 GiB", 1, 1 << 30), ("10,000 files of 10 KiB", 10_000, 10 << 10)]:
        folder = lab.folder / f"files-{count}"
        (folder / "in").mkdir(parents=True)
        for number in range(count):
            (folder / "in" / str(number)).write_bytes(os.urandom(min(size, 1 << 20)) * max(1, size >> 20))
        seconds: list[float] = []

        def timed(*arguments: str, seconds: list[float] = seconds) -> bytes:
            before = time.perf_counter()
            printed = subprocess.check_output(mesh.reach("job", *arguments), env=lab.environment)
            seconds.append(time.perf_counter() - before)
            return printed

        job = json.loads(timed("submit", "--json", "--dir", str(folder), "--", "cp", "-r", "in", "out"))["job_id"]
        timed("wait", job)
        timed("get", job, "--json", "--to", str(folder / "back"))
        rows.append([name, *(f"{each:.1f} s" for each in seconds)])
    print_table("Job files", ["Folder", "`submit --dir`", "Unpack, copy, store", "`get`"], rows)
