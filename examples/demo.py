"""Shows discovery, a call, a refused loop, a failover and an experiment, and fails unless each goes as narrated.

Run it with `make demo`. REACH names the binary to use: target/debug/reach by default.
"""

from __future__ import annotations

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
PATIENCE_SECONDS = 60
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

SALES = {"title": "Sales", "values": [3, 5, 10]}
SALES_REPORT = "Sales: 3 values from 3 to 10, with a mean of 6."


def tell_story(mesh: Mesh) -> None:
    heading("1. Start a mesh", "A sidecar with a private NATS server, then two agents with a sidecar each.")
    mesh.start_up()
    first_statistician = mesh.start_agent("statistician")
    mesh.start_agent("report_writer")
    listing = mesh.show("agents")
    expect("statistician" in listing and "report-writer" in listing, "both agents to be listed")

    heading("2. Discovery", "Agents are found by what they can do. A part of the name is enough.")
    found = mesh.show("discover", "describe")
    expect("statistician" in found and "describe_numbers" in found, "to discover the statistician")

    heading("3. A call", "The writer discovers the statistician, calls it over NATS and uses its answer.")
    reply = json.loads(mesh.show("call", "write_report", json.dumps(SALES)))
    expect(reply["report"] == SALES_REPORT, f"the report {SALES_REPORT!r}")
    first_pid = reply["source"]["pid"]

    heading("4. A refused loop", "Asked for words, the statistician calls the writer. On its own that is fine:")
    reply = json.loads(mesh.show("call", "describe_numbers", json.dumps({"values": [1, 2], "in_words": True})))
    expect(reply.get("words") == "2 values from 1 to 2, with a mean of 1.5.", "the writer's words")
    say("But when the writer is the one asking, the call back to it is refused:")
    reply = json.loads(mesh.show("call", "write_report", json.dumps({**SALES, "in_words": True})))
    refusal = reply["source"].get("error", {})
    expect(refusal.get("code") == "loop_detected", "the loop to be refused")
    expect(refusal["chain"][-3:] == ["report-writer", "statistician", "report-writer"], "the refusal to name the loop")

    heading("5. A failover", "Run twice, the statistician is one agent with two instances. Calls spread over them.")
    mesh.start_agent("statistician")
    answering_pids = set()

    def both_have_answered() -> bool:
        answering_pids.add(order_report(mesh))
        return len(answering_pids) == 2

    show_command("reach", "call", "write_report", json.dumps(SALES), remark="until both have answered")
    mesh.wait_until(both_have_answered, "both instances to answer")

    say("Now the first instance is killed, with no chance to leave the registry.")
    show_command("kill", "-KILL", str(first_statistician.pid))
    mesh.kill(first_statistician)
    show_command("reach", "call", "write_report", json.dumps(SALES), remark="8 times")
    for _ in range(8):
        expect(order_report(mesh) != first_pid, "the surviving instance to answer")
    say("No call failed.")

    heading("6. An experiment", "A worker trains a small network once for each size of its hidden layer.")
    mesh.start("worker")
    sweep = ["--dir", "examples/experiment", "--sweep", "HIDDEN=1,2,8", "--", "python3", "train.py"]
    job = mesh.show("job", "submit", *sweep).strip()
    mesh.show("job", "logs", "-f", job)
    results = mesh.folder / "results"
    mesh.show("job", "get", job, "--to", str(results))
    metrics = [json.loads(file.read_text()) for file in sorted(results.glob("*/metrics.json"))]
    show_output("\n".join(map(readable, metrics)))
    expect(len(metrics) == 3 and metrics[0]["accuracy"] < 0.9 < metrics[2]["accuracy"], "the widest network to win")


def order_report(mesh: Mesh) -> int:
    """Returns the pid of the statistician that did the arithmetic."""
    reply = json.loads(mesh.run("call", "write_report", json.dumps(SALES)))
    pid: int = reply["source"]["pid"]
    show_output(f"{reply['report']}  (statistician's pid: {pid})")
    expect(reply["report"] == SALES_REPORT, f"the report {SALES_REPORT!r}")
    return pid


class Mesh:
    """The demo's own processes, on free ports, with their data and logs in a temporary folder."""

    def __init__(self, reach: str) -> None:
        self.reach = reach
        self.folder = Path(tempfile.mkdtemp(prefix="reach-demo-"))
        self.processes: list[subprocess.Popen[bytes]] = []
        # The user's own settings could point the demo at a real mesh.
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("REACH_") or name == "REACH_NATS_SERVER"
        }
        self.environment.update(
            REACH_DATA_DIR=str(self.folder / "data"),
            REACH_LOG_FORMAT="text",
            XDG_CONFIG_HOME=str(self.folder),
            HOME=str(self.folder),
        )

    def start_up(self) -> None:
        address = f"127.0.0.1:{free_port()}"
        self.start("up", "--listen", address)
        self.environment["REACH_URL"] = f"http://{address}"
        self.wait_until(lambda: is_ready(address), "the sidecar to be ready")

    def start_agent(self, example: str) -> subprocess.Popen[bytes]:
        before = self.count_instances()
        process = self.start(
            "run", f"examples/{example}/manifest.yaml", "--", "python3", f"examples/{example}/agent.py"
        )
        self.wait_until(lambda: self.count_instances() > before, f"examples/{example} to register")
        return process

    def count_instances(self) -> int:
        return sum(len(agent["instances"]) for agent in json.loads(self.run("agents", "--json"))["agents"])

    def start(self, *arguments: str) -> subprocess.Popen[bytes]:
        show_command("reach", *arguments, "&")
        with (self.folder / "log").open("ab") as log:
            # In a session of its own, so that Ctrl-C reaches only us and `close` can stop NATS last.
            process = subprocess.Popen(
                [self.reach, *arguments],
                cwd=ROOT,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.processes.append(process)
        return process

    def run(self, *arguments: str) -> str:
        command = [self.reach, *arguments]
        done = subprocess.run(
            command,
            cwd=ROOT,
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
            check=False,
        )
        exit_if_interrupted()
        expect(done.returncode == 0, f"`reach {shlex.join(arguments)}` to succeed, but it said: {done.stderr.strip()}")
        return done.stdout

    def show(self, *arguments: str) -> str:
        show_command("reach", *arguments)
        output = self.run(*arguments)
        show_output(readable(json.loads(output)) if output.startswith("{") else output)
        return output

    def wait_until(self, is_true: Callable[[], bool], fact: str) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not is_true():
            exit_if_interrupted()
            expect(all(process.poll() is None for process in self.processes), f"{fact}, but a process exited")
            expect(time.monotonic() < deadline, f"{fact} within {PATIENCE_SECONDS} s")
            time.sleep(0.02)

    def kill(self, process: subprocess.Popen[bytes]) -> None:
        process.kill()
        process.wait()
        self.processes.remove(process)

    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def close(self) -> None:
        for process in reversed(self.processes):
            process.terminate()
            try:
                process.wait(PATIENCE_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        shutil.rmtree(self.folder)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def is_ready(address: str) -> bool:
    with closing(HTTPConnection(address, timeout=1)) as sidecar:
        try:
            sidecar.request("GET", "/readyz")
            return sidecar.getresponse().status == 200
        except OSError:
            return False


class DemoError(Exception):
    """Something did not go as narrated."""


def expect(holds: bool, expectation: str) -> None:
    if not holds:
        raise DemoError(f"expected {expectation}")


# Signals are only noted, so that none can cut short the start of a process or the clean-up.
received_signals: list[int] = []


def exit_if_interrupted() -> None:
    if received_signals:
        sys.exit(128 + received_signals[0])


def heading(title: str, explanation: str) -> None:
    say(f"\033[1m{title}\033[0m" if sys.stdout.isatty() else title)
    print(explanation, flush=True)


def say(text: str) -> None:
    print(f"\n{text}", flush=True)


def show_command(*words: str, remark: str = "") -> None:
    line = " ".join(word if word == "&" else shlex.quote(word) for word in words)
    say(f"  $ {line}  # {remark}" if remark else f"  $ {line}")


def show_output(text: str) -> None:
    print(textwrap.indent(text.rstrip(), "  "), flush=True)


def readable(value: Any) -> str:
    """JSON that is broken into lines only where it is long."""
    compact = json.dumps(value, ensure_ascii=False)
    if len(compact) <= 100 or not isinstance(value, dict):
        return compact
    fields = ",\n".join(f"{json.dumps(name)}: {readable(field)}" for name, field in value.items())
    return "{\n" + textwrap.indent(fields, "  ") + "\n}"


def main() -> None:
    wanted = os.environ.get("REACH") or str(ROOT / "target/debug/reach")
    reach = shutil.which(wanted)
    if reach is None:
        sys.exit(f"There is no program at {wanted}. Run `make demo`, or set REACH to a built `reach`.")
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, lambda number, _frame: received_signals.append(number))

    with closing(Mesh(os.path.abspath(reach))) as mesh:
        try:
            tell_story(mesh)
        except (DemoError, subprocess.TimeoutExpired) as error:
            sys.exit(f"\nWhat the processes logged:\n{mesh.log()}\nThe demo failed: {error}")
    say("All went as narrated. The demo's processes are stopped and its data is removed.")


if __name__ == "__main__":
    main()
