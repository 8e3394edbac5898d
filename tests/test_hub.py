"""Finding a model's files on a Hub, here a mock on loopback."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT, UNLISTED, CONFIG = "a" * 40, "b" * 40, b"{}"


class Mirror(BaseHTTPRequestHandler):
    """Its API names a commit that it cannot list."""

    def do_GET(self):
        if "/resolve/" in self.path:
            body = CONFIG
        elif "/tree/" in self.path:
            body = json.dumps([{"type": "file", "path": "config.json", "size": len(CONFIG), "oid": "c" * 40}]).encode()
        else:
            body = json.dumps({"id": "some/model", "sha": UNLISTED}).encode()
        self.send_response(404 if UNLISTED in self.path else 200)
        for name, value in {"X-Repo-Commit": COMMIT, "ETag": "c" * 40, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


def test_the_commit_is_that_of_the_files(tmp_path):
    script = "from numdrift.inputs.model import *; print(locate(ModelSource('some/model'), ['*.json'])[0].name)"
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {**os.environ, "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, timeout=60)
        server.shutdown()
    assert done.stdout.strip() == COMMIT, done.stderr
