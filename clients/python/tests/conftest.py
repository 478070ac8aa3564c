import contextlib
import os

import pytest
from reach_client import Agent, Client
from support import Awaited, Mesh, serving, unique

for name in [name for name in os.environ if name.startswith(("REACH_", "LANGSMITH_", "LANGCHAIN_")) or name == "PORT"]:
    del os.environ[name]


@pytest.fixture(scope="session")
def mesh(tmp_path_factory):
    with contextlib.closing(Mesh(tmp_path_factory.mktemp("mesh"))) as mesh:
        mesh.up()
        mesh.operator = mesh.token("--operator")
        yield mesh


@pytest.fixture
def own_mesh(tmp_path):
    """Not started yet, for a test that stops and starts its sidecar."""
    with contextlib.closing(Mesh(tmp_path)) as mesh:
        yield mesh


@pytest.fixture(params=[Client, Awaited], ids=["sync", "async"])
def connect(request):
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **settings: stack.enter_context(request.param(*arguments, **settings))


@pytest.fixture
def client(mesh, connect):
    return connect(mesh.url, mesh.operator)


@pytest.fixture
def operator(mesh):
    """For a test that is not about the client."""
    with Client(mesh.url, mesh.operator) as client:
        yield client


@pytest.fixture
def start(mesh):
    with contextlib.ExitStack() as stack:
        yield lambda agent: stack.enter_context(serving(mesh, agent)).id


@pytest.fixture
def offer(mesh, start):
    """Serves one function as an agent, and returns a name that is both the agent's and the capability's."""

    def offer(function, content_type=None, **fields):
        name = unique("agent")
        agent = Agent(name, url=mesh.url, token=mesh.token(name) if "allow_scope" in fields else None, **fields)
        agent.capability(function, name=name, content_type=content_type)
        return start(agent)

    return offer
