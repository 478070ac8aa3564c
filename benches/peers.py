"""The proxies that we are measured against, each as a pair: one beside the caller, one beside the agent."""

from __future__ import annotations

import importlib.util
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from lab import Lab, Sidecar, free_port, installed


def envoy(lab: Lab, upstreams: Sequence[int], policy: str = "ROUND_ROBIN") -> Sidecar:
    def address(port: int) -> dict[str, Any]:
        return {"address": {"socket_address": {"address": "127.0.0.1", "port_value": port}}}

    def extension(name: str, kind: str, **settings: object) -> dict[str, Any]:
        return {"name": name, "typed_config": {"@type": f"type.googleapis.com/envoy.extensions.{kind}", **settings}}

    port = free_port()
    everything = {"name": "all", "domains": ["*"], "routes": [{"match": {"prefix": "/"}, "route": {"cluster": "next"}}]}
    manager = extension(
        "http",
        "filters.network.http_connection_manager.v3.HttpConnectionManager",
        stat_prefix="bench",
        route_config={"virtual_hosts": [everything]},
        http_filters=[extension("router", "filters.http.router.v3.Router")],
    )
    endpoints = [{"lb_endpoints": [{"endpoint": address(upstream)} for upstream in upstreams]}]
    resources = {
        "listeners": [{**address(port), "filter_chains": [{"filters": [manager]}]}],
        "clusters": [
            {"name": "next", "lb_policy": policy, "load_assignment": {"cluster_name": "next", "endpoints": endpoints}}
        ],
    }
    config = lab.write(f"envoy-{port}.json", json.dumps({"static_resources": resources}))
    flags = ["--config-path", config, "--concurrency", 1, "--disable-hot-restart"]
    return Sidecar(port, lab.start(envoy_program(), *flags, port=port))


def envoy_program() -> Path:
    package = importlib.util.find_spec("envoy")
    if package is None or not package.submodule_search_locations:
        raise SystemExit("Envoy is missing: run the benchmarks with `make bench`")
    return Path(package.submodule_search_locations[0]) / "_bin" / "envoy"


def nginx(lab: Lab, upstreams: Sequence[int]) -> Sidecar:
    port = free_port()
    scratch = " ".join(f"{use}_temp_path scratch;" for use in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"])
    servers = " ".join(f"server 127.0.0.1:{upstream};" for upstream in upstreams)
    # The buffers are large enough that no body goes through a file.
    config = f"""
        daemon off; master_process off; pid nginx-{port}.pid; events {{}}
        http {{
            access_log off; keepalive_requests 100000000; client_body_buffer_size 128k; {scratch}
            upstream next {{ {servers} keepalive 128; keepalive_requests 100000000; }}
            server {{
                listen 127.0.0.1:{port};
                location / {{
                    proxy_pass http://next; proxy_http_version 1.1; proxy_set_header Connection "";
                    proxy_buffers 8 32k;
                }}
            }}
        }}"""
    flags = ["-p", lab.folder, "-e", "stderr", "-c", lab.write(f"nginx-{port}.conf", config)]
    return Sidecar(port, lab.start(installed("nginx"), *flags, port=port))


def pair(lab: Lab, proxy: Callable[[Lab, Sequence[int]], Sidecar], agent: int) -> tuple[Sidecar, Sidecar]:
    far = proxy(lab, [agent])
    return proxy(lab, [far.port]), far
