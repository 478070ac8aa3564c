import re
import sys

from support import PATIENCE, ROOT


def test_every_snippet_prints_what_its_comments_say(own_mesh):
    own_mesh.up().reach("worker", "--gpus", "none")
    variables = {"REACH_URL": own_mesh.url, "REACH_TOKEN": own_mesh.token("--operator")}
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)

    for snippet in snippets:
        process = own_mesh.start(sys.executable, "-c", snippet, **variables)
        if agent := re.search(r'Agent\("(\w+)"', snippet):
            own_mesh.until_live(agent[1])
        else:
            status, promised = process.wait(PATIENCE), re.findall(r"print\(.*\)  # (.*)", snippet)
            assert (status, process.log.read_text().splitlines()) == (0, promised)

    agent_lines, call_lines = (len(re.findall(r".+", snippet)) for snippet in snippets[:2])
    assert (agent_lines, call_lines) == (6, 2)
