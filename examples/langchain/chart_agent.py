"""A plain Flask app that draws bar charts. It uses no client: its manifest is what makes it an agent.

reach run examples/langchain/chart_agent.yaml -- python3 examples/langchain/chart_agent.py
"""

import hmac
import os
import struct
import sys
import zlib

from flask import Flask, Response, abort, request

HEIGHT, BAR, GAP = 200, 40, 10
INK, PAPER = bytes([31, 119, 180]), bytes([255, 255, 255])
SECRET = os.environ.get("REACH_AGENT_SECRET", "")

app = Flask(__name__)


def png(rows: list[bytes]) -> bytes:
    def section(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", len(rows[0]) // 3, len(rows), 8, 2, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + row for row in rows))
    return b"\x89PNG\r\n\x1a\n" + section(b"IHDR", header) + section(b"IDAT", pixels) + section(b"IEND", b"")


@app.before_request
def refuse_strangers() -> None:
    """Whoever else reaches this port would get around the access rules. Only the sidecar knows the secret."""
    if not hmac.compare_digest(request.headers.get("Reach-Secret", "").encode(), SECRET.encode()):
        abort(403, "Call this agent through its sidecar.")


@app.post("/")
def draw_bar_chart() -> Response:
    values = request.get_json()["values"]
    heights = [HEIGHT * value / (max(values) or 1) for value in values]
    rows = [
        PAPER * GAP + b"".join((INK if height >= level else PAPER) * BAR + PAPER * GAP for height in heights)
        for level in range(HEIGHT, 0, -1)
    ]
    return Response(png(rows), mimetype="image/png")


if __name__ == "__main__":
    if not SECRET:
        sys.exit("Start this agent with `reach run`, or set REACH_AGENT_SECRET to the `secret` of its manifest.")
    app.run(port=int(os.environ["PORT"]))
