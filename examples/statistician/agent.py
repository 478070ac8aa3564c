"""An agent that describes a list of numbers.

reach run examples/statistician/manifest.yaml -- python3 examples/statistician/agent.py
reach call describe_numbers '{"values": [3, 5, 10]}'
"""

import hmac
import json
import os
import signal
import statistics
import sys
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

SECRET = os.environ.get("REACH_AGENT_SECRET", "")


def call(capability: str, payload: Any, context: str) -> Any:
    """Returns the sidecar's answer: a provider's reply, or an error."""
    # Reach-Context ties this call to the one being served, which is how loops are caught.
    headers = {"Authorization": f"Bearer {os.environ['REACH_TOKEN']}", "Reach-Context": context}
    # Unlike urllib, http.client ignores proxy variables.
    with closing(HTTPConnection(urlsplit(os.environ["REACH_URL"]).netloc)) as sidecar:
        sidecar.request("POST", "/v1/route", json.dumps({"capability": capability, "payload": payload}), headers)
        return json.load(sidecar.getresponse())


def describe_numbers(request: dict[str, Any], context: str) -> dict[str, Any]:
    values = request["values"]
    figures = {"count": len(values), "mean": statistics.mean(values), "min": min(values), "max": max(values)}
    description: dict[str, Any] = {"figures": figures, "pid": os.getpid()}

    if request.get("in_words"):
        # If the writer is the one who asked, this is a loop. The figures are still worth returning.
        answer = call("phrase_figures", figures, context)
        if answer["type"] == "reply":
            description["words"] = answer["reply"]
        else:
            description["error"] = answer
    return description


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        # Whoever else reaches this port could forge the Reach-* headers. Only the sidecar knows the secret.
        if not hmac.compare_digest(self.headers.get("Reach-Secret", "").encode(), SECRET.encode()):
            self.send_error(403, explain="Call this agent through its sidecar")
            return
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body = json.dumps(describe_numbers(request, self.headers["Reach-Context"])).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    if not SECRET:
        sys.exit("Start this agent with `reach run`, or set REACH_AGENT_SECRET to the `secret` of its manifest.")
    # On SIGTERM, the calls in progress are finished first.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler) as server:
        server.daemon_threads = False
        server.serve_forever()
