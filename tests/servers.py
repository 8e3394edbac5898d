"""Servers on loopback for the tests: a scripted one, and real vLLM."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from numdrift.engines.process import DEFAULT_ENVIRONMENT


def reply_of(vectors):
    return {"data": [{"index": index, "embedding": vector} for index, vector in enumerate(vectors)]}


@contextlib.contextmanager
def scripted(answer):
    """`answer(request)` returns a body, or (status, body, headers). Yields the URL and the requests seen."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append({**request, "path": self.path, "authorization": self.headers["Authorization"]})
            reply = answer(request)
            status, body, headers = reply if isinstance(reply, tuple) else (200, reply, {})
            with contextlib.suppress(OSError):
                self.send_response(status)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def vllm_server(model, log, *options):
    port = free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--model", model, "--runner", "pooling", "--enforce-eager", "--kv-cache-memory-bytes", str(2**28)]
    env = {**DEFAULT_ENVIRONMENT, **os.environ, "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    with log.open("w") as output:
        server = subprocess.Popen([*command, *options], env=env, stdout=output, stderr=output, start_new_session=True)
    try:
        deadline = time.monotonic() + 400
        while not _is_healthy(port):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
            time.sleep(1)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _is_healthy(port):
    with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, 5)) as link:
        link.request("GET", "/health")
        return link.getresponse().status == 200
    return False
