"""Keyed calls made and served by the TypeScript client, beside bare `node:http` doing the same."""

from __future__ import annotations

import json
import shutil
import subprocess

from lab import HERE, Lab, free_port, payload, print_table, until
from mesh import Mesh

# Each has its size, and its turns in a round. Every large call leaves 10 MB in the store.
PAYLOADS = {"1 KB": (1 << 10, 1000), "5 MB": (5_000_000, 10)}


def measure(lab: Lab) -> None:
    script = install(lab)
    mesh, bare_port = Mesh(lab, lab.echo_agent()), free_port()
    agent_side = [f"REACH_URL=http://127.0.0.1:{mesh.far.port}", f"REACH_TOKEN={mesh.token_for('node-agent')}"]
    lab.start("env", *agent_side, "node", script, "serve", bare_port, port=bare_port)
    bare = {"name": "node-bare", "endpoint": f"http://127.0.0.1:{bare_port}/", "capabilities": ["node_echo"]}
    mesh.agent_side.json("POST", "/v1/register", bare | {"ttl": 3600})
    until("both agents are live", lambda: len(mesh.caller_side.json("GET", "/v1/discover?q=node")["agents"]) == 2)

    environment = lab.environment | {"REACH_URL": f"http://127.0.0.1:{mesh.near.port}", "REACH_TOKEN": mesh.token}
    rows = []
    for name, (size, turns) in PAYLOADS.items():
        command = ["node", script, "time", lab.write("payload.json", payload(size)), str(turns * lab.options.rounds)]
        for side, (plain, ours) in json.loads(subprocess.check_output(command, env=environment)).items():
            rows.append([side, name, f"{plain:.2f} ms", f"{ours:.2f} ms", f"{ours / plain - 1:+.0%}"])
    print_table("TypeScript client, keyed call, p50", ["Side", "Payload", "node:http", "Client", "Added"], sorted(rows))


def install(lab: Lab) -> str:
    """Puts the script beside the built package, as in a user's project."""
    package = subprocess.check_output([HERE.parent / "clients/typescript/build.sh", lab.folder], text=True).strip()
    lab.write("package.json", "{}")
    command = ["npm", "install", "--offline", "--no-audit", "--no-fund", "--silent", f"./{package}"]
    subprocess.run(command, cwd=lab.folder, check=True)
    return str(shutil.copy(HERE / "typescript_client.mjs", lab.folder))
