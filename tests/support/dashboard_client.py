"""Talks to a wrapped model's dashboard, as a user's script would."""

import json
import urllib.error
import urllib.parse
import urllib.request


class Client:
    def __init__(self, url):
        self.address, _, token = url.partition("#token=")
        self.base = f"{self.address}api/v1/"
        self.headers = {"Authorization": f"Bearer {urllib.parse.unquote(token)}"}
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self.model = f"models/{self.get('models')[-1]['number']}"

    def open(self, method, route, body=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        return self.opener.open(
            urllib.request.Request(self.base + route, data, self.headers, method=method), timeout=120
        )

    def call(self, method, route, body=None):
        """The status and the JSON."""
        try:
            with self.open(method, route, body) as answer:
                return answer.status, json.load(answer)
        except urllib.error.HTTPError as refusal:
            return refusal.code, json.load(refusal)

    def ok(self, method, route, body=None):
        status, answer = self.call(method, route, body)
        assert status == 200, answer
        return answer

    def get(self, route):
        return self.ok("GET", route)

    def upload(self, name, path):
        return self.ok("PUT", f"policies/{name}", path.read_bytes())

    def swap(self, **request):
        return self.ok("PUT", f"{self.model}/policy", request)

    def swaps(self):
        return self.get(f"{self.model}/swaps")

    def metrics(self):
        with self.opener.open(urllib.request.Request(f"{self.address}metrics", None, self.headers)) as answer:
            return answer.read().decode()

    def events(self, query=""):
        """Subscribes now, and yields each event's name and data."""
        stream = self.open("GET", f"{self.model}/events{query}")

        def read():
            name = None
            for line in stream:
                field, _, value = line.decode().partition(":")
                if field == "event":
                    name = value.strip()
                elif field == "data":
                    yield name, json.loads(value)

        return read()


def policy(name, **config):
    return {"name": name, "config": config}
