"""Keeping the passwords in server addresses out of logs, errors and the database."""

import re


def redact(url: str) -> str:
    """
    >>> redact("rediss://me:secret@host:6380/0?ssl_password=secret&ssl_cert_reqs=required")
    'rediss://me:***@host:6380/0?ssl_password=***&ssl_cert_reqs=required'
    """
    url = re.sub(r"(password=)[^&]*", r"\1***", url, flags=re.IGNORECASE)
    return re.sub(r"(://[^:/@]*:).*@", r"\1***@", url, flags=re.DOTALL)


def has_stray_password(url: str) -> bool:
    """Whether part of a password could be taken for the host or path, and so be printed.

    >>> has_stray_password("redis://:p@ss@host"), has_stray_password("redis://:p%40ss@host")
    (True, False)
    """
    login = re.sub(r"[?&]\w+=.*", "", url.partition("://")[2]).rpartition("@")[0]
    return any(mark in login for mark in "@/?#")
