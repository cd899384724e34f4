"""A real `jaxir serve` process on a free loopback port."""

import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.support.data import ROOT

KEY = "sesame"


class Server:
    def __init__(self, process, log):
        self.process, self.log = process, log
        self.port = int(self.wait(lambda: re.search(r"http://127\.0\.0\.1:(\d+)", log.read_text()))[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)
        self.while_warming = self.call("/health", key=None)[0]
        self.wait(lambda: self.call("/health")[0] == 200)
        self.compiled = self.metric("jaxir_compilations_total")

    def wait(self, condition):
        deadline = time.monotonic() + 600
        while not (result := condition()):
            assert self.process.poll() is None, self.log.read_text()
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return result

    def call(self, route, body=None, key=KEY, **headers):
        """The status, the body and the headers."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + route, data, headers | ({"Authorization": f"Bearer {key}"} if key else {})
        )
        try:
            response = urllib.request.urlopen(request)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            is_json = response.headers["content-type"] == "application/json"
            return (
                response.status,
                json.load(response) if is_json else response.read().decode(),
                response.headers,
            )

    def send(self, body, route="/v1/completions"):
        """An open connection that has asked, and has read nothing."""
        connection, data = socket.create_connection(("127.0.0.1", self.port)), json.dumps(body).encode()
        head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}"
        connection.sendall(f"{head}\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data)
        return connection

    def metric(self, name, **labels):
        samples = (
            s for family in text_string_to_metric_families(self.call("/metrics")[1]) for s in family.samples
        )
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    def fuzz(self, folder, examples, *options):
        """Send requests that schemathesis makes from the OpenAPI description."""
        command = [sys.executable, "-c", "from schemathesis.cli import schemathesis as main; main()", "run"]
        command += [f"{self.url}/openapi.json", "-H", f"Authorization: Bearer {KEY}", *options]
        command += f"--checks not_a_server_error --seed 0 --max-examples {examples}".split()
        command += ["--phases", "coverage,fuzzing", "--suppress-health-check", "all"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + self.log.read_text()
        assert self.metric("jaxir_requests_total", status="500") == 0

    def settle(self):
        self.wait(
            lambda: not self.metric("jaxir_sequences_open") and not self.metric("jaxir_sequences_scheduled")
        )


@contextmanager
def serving(model, folder, *options, key=KEY, compile_first=True):
    command = [sys.executable, "-m", "jaxir", "serve", "-m", model, "--port", 0, *options]
    command += ["--compile-first"] * compile_first
    environment = os.environ | {"PYTHONPATH": str(ROOT), "JAXIR_API_KEY": key}
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(list(map(str, command)), env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            yield Server(process, folder / "log")
        finally:
            process.kill()
