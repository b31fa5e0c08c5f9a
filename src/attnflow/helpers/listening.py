"""Checking the address and port on which a web page is to be served."""

import ipaddress
import os
import socket

from attnflow.errors import SettingsError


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


def page_url(address: str, port: int) -> str:
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
