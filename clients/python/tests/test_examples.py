"""The example agents that use no client."""

import os
import subprocess
import sys

import pytest
from reach_client import Client
from support import ROOT, free_port, plain_http, until

EXAMPLES = ROOT / "examples"
AGENTS = ["statistician/agent.py", "report_writer/agent.py", "fixer/agent.py", "langchain/chart_agent.py"]
FORGED = {"Reach-Sender": "operator", "Reach-Sender-Verified": "true"}


@pytest.mark.parametrize("program", AGENTS)
def test_it_refuses_requests_without_its_secret(own_mesh, program):
    port = free_port()
    model = {"OPENAI_BASE_URL": f"http://127.0.0.1:{free_port()}", "OPENAI_MODEL": "none"}
    own_mesh.start(sys.executable, EXAMPLES / program, PORT=str(port), REACH_AGENT_SECRET="right", **model)

    def status(headers):
        return plain_http(f"http://127.0.0.1:{port}/", b"", {**FORGED, **headers})[0]

    assert until(lambda: status({})) == 403
    assert [status({"Reach-Secret": secret}) for secret in ("", "wrong", "rïght")] == [403] * 3


@pytest.mark.parametrize("program", AGENTS)
def test_it_does_not_start_without_a_secret(program):
    variables = {**os.environ, "PORT": str(free_port())}
    ended = subprocess.run([sys.executable, EXAMPLES / program], env=variables, capture_output=True, text=True)

    assert (ended.returncode, "REACH_AGENT_SECRET" in ended.stderr) == (1, True)


def test_the_writer_and_the_statistician_answer_their_sidecars(own_mesh):
    own_mesh.up()
    for folder in (EXAMPLES / "statistician", EXAMPLES / "report_writer"):
        own_mesh.reach("run", folder / "manifest.yaml", "--", sys.executable, folder / "agent.py")
        own_mesh.until_live(folder.name.replace("_", "-"))

    with Client(own_mesh.url) as client:
        reply = client.call("write_report", {"title": "Sales", "values": [3, 5, 10]})

    assert reply["report"] == "Sales: 3 values from 3 to 10, with a mean of 6."
