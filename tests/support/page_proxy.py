"""A reverse proxy that serves a dashboard under a path prefix, counts what passes, and can be cut."""

import http.client
import json
import threading
import time
import urllib.parse
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PREFIX = "/jobs/17/dashboard"
WAIT_S = 0.3


class Proxy(ThreadingHTTPServer):
    """With `as_live`, a record passes for a live job that repeats its last step for ever."""

    def __init__(self, url, as_live=False):
        super().__init__(("127.0.0.1", 0), _Handler)
        upstream = urllib.parse.urlsplit(url)
        self.upstream, self.as_live = upstream.netloc, as_live
        self.url = f"http://127.0.0.1:{self.server_port}{PREFIX}/#{upstream.fragment}"
        self.is_cut = False
        self.status_when_cut = 502
        self.chunks = []
        """The path and the length of each piece of each answer."""
        self.strays = []
        """The paths outside the prefix that were asked for."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.is_cut = True
        self.shutdown()
        self.server_close()

    def point_at(self, url):
        """Another server answers at the proxy's address from now on."""
        self.upstream = urllib.parse.urlsplit(url).netloc

    def bytes_of(self, route):
        return sum(length for path, length in self.chunks if route in path)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if not self.path.startswith(PREFIX + "/"):
            self.server.strays.append(self.path)
            return self.send_error(404)
        if self.server.is_cut:
            return self.send_error(self.server.status_when_cut)
        path = self.path.removeprefix(PREFIX)
        # The browser may leave in the middle of an answer.
        with suppress(ConnectionError), closing(self._ask(path)) as answer:
            self.send_response(answer.status)
            for name in ("Content-Type", "Content-Security-Policy"):
                self.send_header(name, answer.getheader(name))
            self.end_headers()
            for chunk in self._body(path, answer):
                if self.server.is_cut:
                    break
                self.server.chunks.append((path, len(chunk)))
                self.wfile.write(chunk)

    def _ask(self, path):
        upstream = http.client.HTTPConnection(self.server.upstream)
        upstream.request("GET", path, headers={**self.headers, "Connection": "close"})
        return upstream.getresponse()

    def _body(self, path, answer):
        if self.server.as_live and path == "/api/v1/models":
            return [json.dumps([{**model, "record": False, "ended": False} for model in json.load(answer)]).encode()]
        if self.server.as_live and "/updates" in path:
            return [self._one_more_tick(path, json.load(answer))]
        return iter(answer.read1, b"")

    def _one_more_tick(self, path, updates):
        [tick] = json.load(self._ask("/api/v1/models/0/history?last=1"))
        query = dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(path).query))
        if "since" in query:
            time.sleep(WAIT_S)
            updates["ticks"] = [{**tick, "step": int(query["since"]) + 1}]
        return json.dumps({**updates, "ended": False}).encode()

    def log_message(self, *_):
        """Keeps the tests' output clean."""
