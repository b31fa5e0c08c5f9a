"""Access control. Another site must not read the corpus through its visitor's browser."""

import socket
from collections.abc import Collection
from secrets import compare_digest
from urllib.parse import urlsplit

import psutil
from flask import Request, Response

from attnflow.helpers.listening import is_loopback

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src data:; "
        "connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}


def own_names(address: str) -> set[str]:
    """The host names, other than loopback's, that reach a server on this address."""
    if is_loopback(address):
        return set()
    cards = psutil.net_if_addrs().values()
    return {address, socket.gethostname(), *(each.address for card in cards for each in card)}


def refusal(request: Request, hosts: Collection[str], login: str | None) -> Response | None:
    """The response that refuses a request, or None to serve it. `hosts` are in lower case."""
    given = request.headers.get("Host", "")
    host = _host_in(given)
    if not (host and (is_loopback(host) or host in hosts)):
        return _plain(
            "This host name is not the explorer's; if it is yours, add --allow-host.", 403
        )
    origin, site = request.headers.get("Origin"), request.headers.get("Sec-Fetch-Site")
    foreign = origin is not None and origin.partition("://")[2].lower() != given.lower()
    followed = request.headers.get("Sec-Fetch-Dest") == "document"  # A link that was shared.
    if foreign or (site in ("cross-site", "same-site") and not followed):
        return _plain("A page of another origin may not use the explorer.", 403)
    if login and not _logs_in(request, login):
        answer = _plain("This explorer takes a login.", 401)
        answer.headers["WWW-Authenticate"] = 'Basic realm="attnflow", charset="UTF-8"'
        return answer
    return None


def _host_in(header: str) -> str | None:
    try:
        return None if "@" in header else urlsplit(f"//{header}").hostname
    except ValueError:
        return None


def _logs_in(request: Request, login: str) -> bool:
    sent = request.authorization
    return bool(
        sent and compare_digest(f"{sent.username}:{sent.password}".encode(), login.encode())
    )


def _plain(text: str, status: int) -> Response:
    return Response(f"{text}\n", status, mimetype="text/plain")
