"""Requests made from our own OpenAPI file, valid and not: each answer must be one that the file describes."""

import os
import subprocess
import sys
from pathlib import Path

CHECKS = "status_code_conformance,content_type_conformance,response_schema_conformance"


def test_no_request_gets_an_undocumented_answer(bare_mesh, capfd):
    # A worker would run the jobs, whose commands are random.
    mesh, token = bare_mesh, bare_mesh.token("--operator")
    mesh.command_agent("cat", "echo", "cat")
    reply = mesh.http(token).post("/v1/route", json={"target": "cat", "request_id": "k"}).json()
    job = mesh.http(token).post("/v1/jobs", json={"command": ["true"]}).json()["job_id"]
    mesh.http(token).post(f"/v1/jobs/{job}/cancel").raise_for_status()
    ids = {"agents": "cat", "tasks": reply["task_id"], "traces": reply["trace_id"], "jobs": job}
    known = [
        f'[[operations]]\ninclude-path-regex = "^/v1/{kind}/"\nparameters = {{"path.id" = "{ids[kind]}"}}\n'
        for kind in ids
    ]
    (mesh.folder / "schemathesis.toml").write_text("".join(known))

    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{mesh.url}/openapi.json", "--checks", CHECKS]
    command += ["--phases", "coverage,fuzzing", "--max-examples", os.environ.get("EXAMPLES", "15")]
    command += ["--seed", os.environ.get("SEED", "1"), "--header", f"Authorization: Bearer {token}"]
    # Without a worker, each allocation waits until it expires.
    command += ["--exclude-path", "/v1/gpus/allocate"]
    run = subprocess.run(command, cwd=mesh.folder, env=mesh.environment, capture_output=True, text=True)

    assert run.returncode == 0, run.stdout + run.stderr
    assert "panicked" not in capfd.readouterr().err
