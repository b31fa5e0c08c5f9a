"""Checking the address and port on which a web page is served, and whom it answers."""

import ipaddress
import os
import secrets
import socket
from base64 import b64encode
from collections.abc import Collection
from typing import Any
from urllib.parse import urlsplit

from attnflow.errors import SettingsError

NO_SECRET = "Open the whole address that attnflow printed. It has a secret, new at every start."


def check_listening(what: str, address: str, port: int, login: str | None, variable: str) -> None:
    """Any address but loopback needs a `login`, read from the environment `variable`."""
    if login is not None and ("," in login or not all(login.partition(":"))):
        raise SettingsError(f"{variable} is user:password, with both parts and no comma.")
    if login is None and not is_loopback(address):
        raise SettingsError(
            f"{what} on {address or 'every address'} would be open to others; set "
            f"{variable}=user:password."
        )
    try:
        socket.create_server(
            (address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET
        ).close()
    except OSError as error:
        raise SettingsError(
            f"{what} cannot listen on {address}:{port}: {os.strerror(error.errno or 0)}. "
            "Choose another --port or --address."
        ) from error


def secret_path() -> str:
    """Every user of a machine can reach its loopback. The secret is a path and not a cookie, which
    a browser would also send to their servers: it does not tell one port from another.
    """
    return f"/{secrets.token_urlsafe(18)}"


def is_under(path: str, secret: str) -> bool:
    """
    >>> is_under("/key/page", "/key"), is_under("/key", "/key"), is_under("/keys", "/key")
    (True, True, False)
    """
    return secrets.compare_digest(f"{path}/"[: len(secret) + 1].encode(), f"{secret}/".encode())


def logs_in(headers: Any, login: str) -> bool:
    scheme, _, sent = headers.get("Authorization", "").partition(" ")
    expected = b64encode(login.encode())
    return scheme.lower() == "basic" and secrets.compare_digest(sent.strip().encode(), expected)


def listens(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=2).close()
    except OSError:
        return False
    return True


def page_url(address: str, port: int) -> str:
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def own_names(address: str) -> set[str]:
    """The host names, other than loopback's, that reach a server on this address."""
    import psutil

    if is_loopback(address):
        return set()
    cards = psutil.net_if_addrs().values()
    return {address, socket.gethostname(), *(each.address for card in cards for each in card)}


def foreign_request(
    what: str, headers: Any, hosts: Collection[str], *, framed: bool = False
) -> str | None:
    """Why a request may be another site's, made through its visitor's browser; or None.

    `hosts` are in lower case.
    """
    given = headers.get("Host", "")
    host = _host_in(given)
    if not (host and (is_loopback(host) or host in hosts)):
        return f"This host name is not {what}'s; if it is yours, add --allow-host."
    origin, site = headers.get("Origin"), headers.get("Sec-Fetch-Site")
    foreign = origin is not None and origin.partition("://")[2].lower() != given.lower()
    # A link that was shared, or a notebook's frame.
    followed = headers.get("Sec-Fetch-Dest") in ("document", *["iframe"] * framed)
    if foreign or (site in ("cross-site", "same-site") and not followed):
        return f"A page of another origin may not use {what}."
    return None


def _host_in(header: str) -> str | None:
    try:
        return None if "@" in header else urlsplit(f"//{header}").hostname
    except ValueError:
        return None
