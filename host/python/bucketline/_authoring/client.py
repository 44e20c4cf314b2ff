"""Talks to a running job's HTTP API."""

import http.client
import ipaddress
import json
import os
import urllib.error
import urllib.parse
import urllib.request
from typing import Any

from .._support.command import UserError
from .config import parse_json

DEFAULT_ADDRESS = "127.0.0.1:7070"
# An upload is answered once it is compiled, for which the job allows ten minutes.
_WRITE_TIMEOUT_S = 660
_READ_TIMEOUT_S = 60
_LONGEST_ANSWER = 64 << 20
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}
_URL_HINT = "pass the address that the job printed as --url"


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any) -> None:
        """Following one would hand the token to another server."""


class Job:
    """A job's API. No message holds the token, or the address as it was given, which may hold it."""

    def __init__(self, url: str | None) -> None:
        parts = _split(url if url is not None else _address_from_environment())
        host = parts.hostname or ""
        authority = f"{_LOOPBACK_OF[host]}:{parts.port or 80}" if host in _LOOPBACK_OF else parts.netloc
        self.url = f"{parts.scheme}://{authority}{urllib.parse.quote(parts.path.rstrip('/'), safe='/%')}"
        self._token = _token(parts.fragment)
        proxies = urllib.request.ProxyHandler({} if _is_this_host(host) else None)
        self._opener = urllib.request.build_opener(proxies, _NoRedirects)

    def policies(self) -> list[dict[str, Any]]:
        return self._records(self._ask("GET", "policies"), _POLICY)

    def upload(self, name: str, component: bytes) -> dict[str, Any]:
        route = f"policies/{urllib.parse.quote(name, safe='', errors='replace')}"
        return self._records([self._ask("PUT", route, component, "application/wasm")], _POLICY)[0]

    def swaps(self, model: int) -> list[dict[str, Any]]:
        return self._records(self._ask("GET", f"models/{model}/swaps"), _SWAP)

    def propose(self, model: int, request: dict[str, Any]) -> dict[str, Any]:
        answer = self._ask("PUT", f"models/{model}/policy", json.dumps(request).encode(), "application/json")
        return self._records([answer], _SWAP)[0]

    def _ask(self, method: str, route: str, body: bytes | None = None, content_type: str | None = None) -> Any:
        headers = {"Authorization": f"Bearer {self._token}"} | ({"Content-Type": content_type} if content_type else {})
        request = urllib.request.Request(f"{self.url}/api/v1/{route}", body, headers, method=method)
        try:
            try:
                answer = self._opener.open(request, timeout=_READ_TIMEOUT_S if body is None else _WRITE_TIMEOUT_S)
            except urllib.error.HTTPError as refusal:
                answer = refusal
            with answer:
                status, text = answer.status, answer.read(_LONGEST_ANSWER)
        except (OSError, ValueError) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            cause = getattr(cause, "strerror", None) or cause
            raise UserError(f"no answer from {self.url} ({cause}); if the job is running, {_URL_HINT}") from None
        except http.client.HTTPException:
            raise self._stranger("is not HTTP") from None
        return self._read(status, text)

    def _read(self, status: int, text: bytes) -> Any:
        if 300 <= status < 400:
            raise UserError(f"{self.url} redirects, and the token is not sent on; pass the final address as --url")
        if status == 401:
            raise UserError(f"{self.url} refused the token; {_URL_HINT}, with its #token=, or set BUCKETLINE_TOKEN")
        try:
            answer = parse_json(text)
        except ValueError:
            raise self._stranger(f"has status {status} and is not JSON") from None
        if status < 300:
            return answer
        if isinstance(answer, dict) and isinstance(answer.get("error"), str):
            raise UserError(answer["error"])
        raise self._stranger(f"has status {status}")

    def _records(self, answer: Any, fields: dict[str, Any]) -> list[dict[str, Any]]:
        if not isinstance(answer, list) or not all(
            isinstance(record, dict) and all(isinstance(record.get(key), kind) for key, kind in fields.items())
            for record in answer
        ):
            raise self._stranger("lacks the expected fields")
        return answer

    def _stranger(self, fault: str) -> UserError:
        return UserError(f"the answer from {self.url} {fault}, so it may not be bucketline's; {_URL_HINT}")


_POLICY = {"name": str, "sha256": str, "bytes": int, "world": str, "builtin": bool}
_SWAP = {"id": int, "state": str, "step": int | None, "fault": dict | None}


def _address_from_environment() -> str:
    setting = os.environ.get("BUCKETLINE_DASHBOARD", "")
    # Without a port it only turns the dashboard on or off.
    return setting if ":" in setting else DEFAULT_ADDRESS


def _split(address: str) -> urllib.parse.SplitResult:
    address = address.strip()
    try:
        parts = urllib.parse.urlsplit(address if "://" in address.partition("#")[0] else f"http://{address}")
        if parts.port == 0:
            raise UserError(f"port 0 lets the job take any port; {_URL_HINT}")
        if parts.scheme in ("http", "https") and parts.hostname and not set(parts.netloc) & set("@= "):
            return parts
    except ValueError:
        pass
    raise UserError(f"the job's address must look like http://{DEFAULT_ADDRESS}/#token=TOKEN or {DEFAULT_ADDRESS}")


def _token(fragment: str) -> str:
    in_url = urllib.parse.unquote(fragment.removeprefix("token=")) if fragment.startswith("token=") else ""
    token = in_url or os.environ.get("BUCKETLINE_TOKEN")
    if not token:
        raise UserError(f"the job's token is needed; {_URL_HINT}, with its #token=, or set BUCKETLINE_TOKEN")
    if not (token.isascii() and token.isprintable()):
        raise UserError("the token must be printable ASCII; copy it again from the address that the job printed")
    return token


def _is_this_host(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.rstrip(".").rpartition(".")[2] == "localhost"
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified
