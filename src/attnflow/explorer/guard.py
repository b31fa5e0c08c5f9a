"""Access control. Another site must not read the corpus through its visitor's browser."""

from collections.abc import Collection

from flask import Request, Response

from attnflow.helpers.listening import foreign_request, logs_in

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src data:; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'"
)


def headers(*, framed: bool) -> dict[str, str]:
    return {
        "Content-Security-Policy": _POLICY + "; frame-ancestors 'none'" * (not framed),
        "X-Content-Type-Options": "nosniff",
        "Referrer-Policy": "same-origin",
    }


def refusal(
    request: Request, hosts: Collection[str], login: str | None, *, framed: bool
) -> Response | None:
    """The response that refuses a request, or None to serve it. `hosts` are in lower case."""
    if reason := foreign_request("the explorer", request.headers, hosts, framed=framed):
        return _plain(reason, 403)
    if login and not logs_in(request.headers, login):
        answer = _plain("This explorer takes a login.", 401)
        answer.headers["WWW-Authenticate"] = 'Basic realm="attnflow", charset="UTF-8"'
        return answer
    return None


def _plain(text: str, status: int) -> Response:
    return Response(f"{text}\n", status, mimetype="text/plain")
