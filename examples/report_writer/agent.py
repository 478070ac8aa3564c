"""An agent that writes a report, and finds another agent to do the arithmetic.

reach run examples/report_writer/manifest.yaml -- python3 examples/report_writer/agent.py
reach call write_report '{"title": "Sales", "values": [3, 5, 10]}'
"""

import hmac
import json
import os
import signal
import sys
from contextlib import closing
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

SECRET = os.environ.get("REACH_AGENT_SECRET", "")


class CallError(Exception):
    """Says why another agent's help could not be had."""


def ask_sidecar(method: str, path: str, context: str, body: Any = None) -> Any:
    # Reach-Context ties this call to the one being served, which is how loops are caught.
    headers = {"Authorization": f"Bearer {os.environ['REACH_TOKEN']}", "Reach-Context": context}
    # Unlike urllib, http.client ignores proxy variables.
    with closing(HTTPConnection(urlsplit(os.environ["REACH_URL"]).netloc)) as sidecar:
        sidecar.request(method, path, None if body is None else json.dumps(body), headers)
        response = sidecar.getresponse()
        answer = json.load(response)
    if response.status != 200:
        raise CallError(answer["message"])
    return answer


def phrase_figures(figures: dict[str, float]) -> str:
    return "{count} values from {min:g} to {max:g}, with a mean of {mean:g}.".format_map(figures)


def write_report(request: dict[str, Any], context: str) -> dict[str, Any]:
    providers = ask_sidecar("GET", "/v1/discover?capability=describe_numbers", context)["agents"]
    if not providers:
        raise CallError("No agent offers describe_numbers. Start examples/statistician.")

    payload = {"values": request["values"], "in_words": request.get("in_words", False)}
    # That list also has anyone who offers a similar name, so the sidecar chooses among those with this very one.
    call = {"capability": "describe_numbers", "payload": payload}
    description = ask_sidecar("POST", "/v1/route", context, call)["reply"]
    return {"report": f"{request['title']}: {phrase_figures(description['figures'])}", "source": description}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        # Whoever else reaches this port could forge the Reach-* headers. Only the sidecar knows the secret.
        if not hmac.compare_digest(self.headers.get("Reach-Secret", "").encode(), SECRET.encode()):
            self.send_error(403, explain="Call this agent through its sidecar")
            return
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            if self.headers["Reach-Capability"] == "phrase_figures":
                self.answer(200, phrase_figures(request))
            else:
                self.answer(200, write_report(request, self.headers["Reach-Context"]))
        except CallError as error:
            self.answer(502, {"error": str(error)})

    def answer(self, status: int, reply: Any) -> None:
        body = json.dumps(reply).encode()
        self.send_response(status)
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
