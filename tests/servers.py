"""A scripted server on loopback, for one request at a time."""

import contextlib
import json
import socket
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def reply_of(vectors):
    return {"data": [{"index": index, "embedding": vector} for index, vector in enumerate(vectors)]}


@contextlib.contextmanager
def scripted(answer, pages=None):
    """`answer(request)` returns a body, or (status, body, headers). Yields the URL and the requests seen.

    `pages` has a function for each path that answers a GET.
    """
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(pages[self.path]() if self.path in (pages or {}) else (501, "", {}))

        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append({**request, "path": self.path, "authorization": self.headers["Authorization"]})
            self.reply(answer(request))

        def reply(self, reply):
            status, body, headers = reply if isinstance(reply, tuple) else (200, reply, {})
            with contextlib.suppress(OSError):
                self.send_response(status)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()
                for piece in body if isinstance(body, Iterator) else [body]:
                    self.wfile.write((piece if isinstance(piece, str) else json.dumps(piece)).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket.listen(128)  # a batch arrives at once
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
