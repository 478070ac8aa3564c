"""Calls through MCP and A2A beside the native call that each makes, which is a keyed one."""

from __future__ import annotations

from dataclasses import replace

from lab import Lab, Target, payload, print_table
from mesh import KEYED, Mesh


def measure(lab: Lab) -> None:
    # Every answer is stored, and the large ones would fill the usual room.
    mesh, rows = Mesh(lab, lab.echo_agent(), "--max-storage", "24GiB"), []
    for label, size, connections in [("1 KB", 1 << 10, 64), ("5 MB", 5_000_000, 2)]:
        body = payload(size)
        native = mesh.route(body, KEYED)

        def rpc(path: str, method: str, params: str, native: Target = native) -> Target:
            request = f'{{"jsonrpc": "2.0", "id": 1, "method": "{method}", "params": {params}}}'
            return replace(native, path=path, body=request)

        message = f'{{"messageId": "{{key}}", "role": "ROLE_USER", "parts": [{{"data": {body}}}]}}'
        arguments = f'{{"target": "echo", {KEYED}"payload": {body}}}'
        targets = {
            "/v1/route": native,
            "MCP": rpc("/mcp", "tools/call", f'{{"name": "call", "arguments": {arguments}}}'),
            "A2A": rpc("/a2a/echo", "SendMessage", f'{{"message": {message}}}'),
        }
        # Both protocols answer 200 to a call that has failed.
        mesh.caller_side.headers |= {
            "Accept": "application/json, text/event-stream",
            "Content-Type": "application/json",
        }
        for name, target in targets.items():
            if len(mesh.caller_side.send("POST", target.path, target.body.replace("{key}", name + label))[1]) < len(
                body
            ):
                raise RuntimeError(f"{name} does not echo")
        loads = lab.compare(targets, connections)
        rates = [load.rate for load in loads.values()]
        rows.append([label, *(f"{rate:,.0f} ({rate / rates[0]:.2f}x)" for rate in rates)])
    print_table("MCP and A2A, calls/s", ["Body", *targets], rows)
