"""Rewords the messages that advise a call, which a script that is not edited cannot make."""

from __future__ import annotations

import logging
import re

from chainer_ext._attach.settings import flag_for

_RESUME_ARGUMENT = re.compile(
    r"(?:(c)all )?(?:\w+\.)?resume\((accept_changes|reshard|allow_pickle)=True\)", re.IGNORECASE
)
_OTHER_CALL = re.compile(r"\b(track|resume)\(")
_HOW = (
    " That takes an edit of the script: put trainer.run() inside `with chainer_ext.Manager(tag, "
    "trainer) as manager:`, and call the manager's methods there. --attach then uses that Manager."
)


def reword(message: str) -> str:
    """Put flags in place of the arguments of ``resume``, and say how to make any other call."""
    message = _RESUME_ARGUMENT.sub(_as_flag, message)
    return message + _HOW if _OTHER_CALL.search(message) else message


def reword_record(record: logging.LogRecord) -> bool:
    """A logger's filter that rewords each message."""
    record.msg, record.args = reword(record.getMessage()), ()
    return True


def _as_flag(match: re.Match[str]) -> str:
    verb = {"c": "launch with ", "C": "Launch with "}.get(match[1], "")
    return f"{verb}`--attach {flag_for(match[2])}`"
