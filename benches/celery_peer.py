"""Celery on Redis with its default settings, as a peer for async tasks. The worker imports this file too."""

from __future__ import annotations

import os
import sys
import time
from typing import Any

import celery
import redis
from lab import HERE, Lab, free_port, installed, median_ms, until


def echo(payload: object) -> object:
    return payload


def application(url: str) -> Any:
    app = celery.Celery("bench", broker=url, backend=url)
    app.task(name="echo")(echo)
    return app


app = application(os.environ.get("BENCH_REDIS", "redis://"))


class Celery:
    def __init__(self, lab: Lab, payload: object) -> None:
        port = free_port()
        url = f"redis://127.0.0.1:{port}"
        self.lab, self.payload, self.app, self.redis = lab, payload, application(url), redis.Redis.from_url(url)
        self.processes = [lab.start(installed("redis-server"), "--bind", "127.0.0.1", "--port", port, port=port)]
        lab.environment.update(BENCH_REDIS=url, PYTHONPATH=str(HERE))
        self.processes.append(lab.start(sys.executable, "-m", "celery", "--quiet", "-A", "celery_peer", "worker"))
        self.one_task()

    def one_task(self) -> None:
        self.app.send_task("echo", [self.payload]).get(timeout=60)

    def p50_ms(self) -> float:
        return median_ms(self.one_task, 300)

    def rate(self) -> float:
        """From the first submission to the last stored result, with two producers."""
        each, stored, started = 1000 * self.lab.options.seconds, self.redis.dbsize(), time.perf_counter()
        producers = []
        for _ in range(2):
            if (producer := os.fork()) == 0:
                own = application(self.lab.environment["BENCH_REDIS"])
                for _ in range(each):
                    own.send_task("echo", [self.payload])
                os._exit(0)
            producers.append(producer)
        until("Celery is done", lambda: self.redis.dbsize() >= stored + 2 * each, patience=300, pause=0.02)
        took = time.perf_counter() - started
        for producer in producers:
            os.waitpid(producer, 0)
        return 2 * each / took

    def stop(self) -> None:
        for process in reversed(self.processes):
            self.lab.stop(process)
