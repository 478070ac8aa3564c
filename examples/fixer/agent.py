"""A fixer for `auto_fix` jobs that asks any OpenAI-compatible endpoint.

export OPENAI_BASE_URL=http://127.0.0.1:11434/v1 OPENAI_MODEL=qwen2.5-coder  # and OPENAI_API_KEY, if it needs one
reach run examples/fixer/manifest.yaml -- python3 examples/fixer/agent.py
reach worker --allow experiment-fixer
"""

import hmac
import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

INSTRUCTIONS = """You repair programs that have failed. You get a JSON object with the command, the end of its log and \
its source files; under "rejected" it may have an earlier answer of yours that did not parse.
Answer with one JSON object and nothing else: {"files": {"PATH": "THE WHOLE NEW TEXT"}}, with only the files you change.
Make the smallest change that removes the cause. Never hide a failure, skip work or make up results.
If the cause is not in these files, answer {"files": {}}."""

MODEL_TIMEOUT_SECONDS = 540
SECRET = os.environ.get("REACH_AGENT_SECRET", "")


def ask_model(failure: str) -> str:
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": failure}]
    request = Request(
        os.environ["OPENAI_BASE_URL"].rstrip("/") + "/chat/completions",
        json.dumps({"model": os.environ["OPENAI_MODEL"], "messages": messages}).encode(),
        {"Content-Type": "application/json"},
    )
    if key := os.environ.get("OPENAI_API_KEY"):
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    with urlopen(request, timeout=MODEL_TIMEOUT_SECONDS) as response:
        return str(json.load(response)["choices"][0]["message"]["content"])


def find_fix(answer: str) -> dict[str, Any]:
    """Models wrap their JSON in prose and code fences, and put real line breaks into its strings."""
    for start in (index for index, character in enumerate(answer) if character == "{"):
        try:
            found, _ = json.JSONDecoder(strict=False).raw_decode(answer, start)
        except ValueError:
            continue
        if isinstance(found.get("files"), dict):
            return {"files": found["files"]}
    raise ValueError('the model did not answer with {"files": ...}')


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        # Whoever else reaches this port could forge the Reach-* headers. Only the sidecar knows the secret.
        if not hmac.compare_digest(self.headers.get("Reach-Secret", "").encode(), SECRET.encode()):
            self.send_error(403, explain="Call this agent through its sidecar")
            return
        failure = self.rfile.read(int(self.headers["Content-Length"])).decode()
        try:
            status, body = 200, json.dumps(find_fix(ask_model(failure)))
        except HTTPError as error:
            # Not its body, which can quote the key.
            status, body = 502, f"the model's endpoint answered {error.code} {error.reason}"
        except (OSError, ValueError, LookupError) as error:
            status, body = 502, f"no fix from the model: {error}"
        self.send_response(status)
        self.send_header("Content-Length", str(len(body.encode())))
        self.end_headers()
        self.wfile.write(body.encode())


if __name__ == "__main__":
    if not SECRET:
        sys.exit("Start this agent with `reach run`, or set REACH_AGENT_SECRET to the `secret` of its manifest.")
    if missing := [name for name in ("OPENAI_BASE_URL", "OPENAI_MODEL") if not os.environ.get(name)]:
        sys.exit(f"Set {' and '.join(missing)}.")
    ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
