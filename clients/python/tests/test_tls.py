"""A sidecar that is reached over https, with a self-signed certificate."""

import contextlib
import os
import subprocess
import time

import pytest
from reach_client import Agent, Client, UnreachableError, call
from support import Mesh, serving, until


def self_signed(folder, name):
    certificate, key = folder / f"{name}.crt", folder / f"{name}.key"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject]
    subprocess.run([*command, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    return certificate, key


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    with contextlib.closing(Mesh(folder, *self_signed(folder, "sidecar"))) as mesh:
        mesh.up()
        mesh.operator = mesh.token("--operator")
        agent = Agent("secure", url=mesh.url, ca_file=mesh.certificate)

        @agent.capability
        def echo(body: bytes) -> bytes:
            return body

        @agent.capability
        def count(to: int):
            yield from range(to)

        helper = Agent("helper", url=mesh.url, ca_file=mesh.certificate)
        helper.capability(lambda: call("count", {"to": 1}), name="relay")
        with serving(mesh, agent), serving(mesh, helper):
            yield mesh


@pytest.fixture
def client(mesh, connect):
    return connect(mesh.url, mesh.operator, ca_file=mesh.certificate)


def test_calls_streams_events_and_nested_calls(client):
    noise = os.urandom(5_000_000)

    assert client.call_raw("echo", noise).body == noise
    assert list(client.stream("count", {"to": 3})) == [0, 1, 2]
    assert list(client.events(client.submit("relay")["task_id"]))[-1]["reply"] == 0


def test_a_job_with_its_folder_log_and_artifacts(mesh, client, tmp_path):
    mesh.reach("worker", "--gpus", "none")
    (tmp_path / "noise").write_bytes(noise := os.urandom(5_000_000))

    job_id = client.submit_job("cp noise copy; echo done", folder=tmp_path)["job_id"]

    assert b"".join(client.job_logs(job_id, follow=True)) == b"done\n"
    assert [path.read_bytes() for path in client.download(job_id, tmp_path)] == [noise]


@pytest.mark.parametrize("variable", ["REACH_CA_FILE", "SSL_CERT_FILE"])
def test_trust_comes_from_the_variable_or_the_system(mesh, connect, monkeypatch, variable):
    monkeypatch.setenv(variable, str(mesh.certificate))

    assert connect(mesh.url).call("count", {"to": 1}) == 0


def test_an_untrusted_or_misnamed_certificate_is_an_error_at_once(mesh, connect, tmp_path):
    other, _ = self_signed(tmp_path, "other")
    misnamed = mesh.url.replace("127.0.0.1", "localhost")

    for url, ca_file in [(mesh.url, None), (mesh.url, other), (misnamed, mesh.certificate)]:
        started = time.monotonic()
        with pytest.raises(UnreachableError, match="REACH_CA_FILE") as raised:
            connect(url, ca_file=ca_file).call("count", {"to": 1})
        assert (raised.value.code, raised.value.retryable) == ("certificate_untrusted", False)
        assert time.monotonic() - started < 5


def test_an_agent_does_not_wait_for_a_sidecar_that_it_does_not_trust(mesh):
    agent = Agent("wary", url=mesh.url)
    agent.capability(lambda: 1, name="one")

    with pytest.raises(UnreachableError, match="REACH_CA_FILE"):
        agent.run()


def test_a_ca_file_without_a_certificate_is_named(mesh):
    for file in (mesh.folder / "missing", mesh.key):
        with pytest.raises(ValueError, match="REACH_CA_FILE"):
            Client(mesh.url, ca_file=file)


def test_a_call_outlasts_a_crash_of_the_sidecar(mesh, client):
    assert until(lambda: client.discover("count"))

    mesh.crash()
    mesh.up()

    assert until(lambda: client.call("count", {"to": 1}) == 0)
