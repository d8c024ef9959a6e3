"""Keeps the credentials in a URL out of messages and files."""

from __future__ import annotations

import os
import re
import urllib.parse

_USER_AND_PASSWORD = re.compile(r"(?<=://)(?:[^\s/:]*:(?!//)\S*|[^\s/]*)@")
_QUERY = re.compile(r"(://[^\s?]*)\?([^\s'\"]*)")
_SECRET_VARIABLE = re.compile(r"SECRET|TOKEN|PASSWORD|_KEY")
_SHORTEST_SECRET = 4  # Replacing shorter values, such as "1", would only garble the text.


def redact(text: str, url: str = "") -> str:
    """Remove from ``text`` the user, password and query of each URL in it.

    If ``url`` is given, its credentials are also removed where they stand alone, and so are the
    values of environment variables such as ``AWS_SECRET_ACCESS_KEY``.
    """
    text = _QUERY.sub(r"\1", _USER_AND_PASSWORD.sub("", text))
    if not url:
        return text
    secrets = [value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)]
    for login in _USER_AND_PASSWORD.findall(url):
        secrets.extend(login[:-1].split(":", 1))
    for _, query in _QUERY.findall(url):
        secrets.extend(field.partition("=")[2] for field in query.split("&"))
    for secret in sorted({*secrets, *map(urllib.parse.unquote, secrets)}, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text
