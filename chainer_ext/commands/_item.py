"""ChainerUI's view of one entry of the commands file, for scripts that read or write it."""

from __future__ import annotations

import json
import os
from typing import Any, Iterable

from chainer_ext._fs import atomic
from chainer_ext._steering import command
from chainer_ext._steering.folder import DEFAULT_FILE_NAME
from chainer_ext._steering.parse import document, entries


class CommandItem:
    """One entry of the commands file.

    Args:
        name: The receiver's name.
        request: A dict with ``body`` and ``schedule``, as :meth:`set_request` makes it.
        response: A dict with ``status`` and ``body``, or ``None`` until it has run.
    """

    REQUEST_OPEN = "OPEN"
    RESPONSE_SUCCESS = command.SUCCESS
    RESPONSE_FAILURE = command.FAILURE
    DEFAULT_FILE_NAME = DEFAULT_FILE_NAME

    def __init__(
        self,
        *,
        name: str | None = None,
        request: dict[str, Any] | None = None,
        response: dict[str, Any] | None = None,
        **ignored: Any,
    ) -> None:
        self._name, self._request, self._response = name, request, response

    @property
    def name(self) -> str | None:
        """The receiver's name."""
        return self._name

    @property
    def request(self) -> dict[str, Any] | None:
        """The whole request."""
        return self._request

    @property
    def response(self) -> dict[str, Any] | None:
        """The whole response."""
        return self._response

    @property
    def request_body(self) -> Any:
        """What the receiver is given."""
        return (self._request or {}).get("body")

    @property
    def response_body(self) -> Any:
        """What the receiver returned."""
        return (self._response or {}).get("body")

    def set_request(self, request_status: str, request_body: Any, schedule: Any) -> dict[str, Any]:
        """Makes the request, dated now, and returns it. An invalid schedule becomes ``None``."""
        self._request = {
            "created_at": command.now(),
            "status": request_status,
            "body": _storable(request_body),
            "schedule": schedule if self.is_valid_schedule(schedule) else None,
        }
        return self._request

    def set_response(
        self, trainer: Any, response_status: str, response_body: Any
    ) -> dict[str, Any]:
        """Makes the response, with the trainer's progress, and returns it."""
        self._response = {
            "executed_at": command.now(),
            "epoch": trainer.updater.epoch,
            "iteration": trainer.updater.iteration,
            "elapsed_time": trainer.elapsed_time,
            "status": response_status,
            "body": _storable(response_body),
        }
        return self._response

    def should_execute(self, trainer: Any) -> bool:
        """Whether it has a request and no response, and its schedule is reached or passed."""
        if self._response is not None or self._request is None:
            return False
        read = entries.read_entry({"name": "any", "schedule": self._request.get("schedule")})
        return not read.problem and read.is_due(trainer.updater.iteration, trainer.updater.epoch)

    def to_dict(self) -> dict[str, Any]:
        """The entry as it stands in the file."""
        return {"name": self._name, "request": self._request, "response": self._response}

    @classmethod
    def is_valid_schedule(cls, schedule: Any) -> bool:
        """Whether it is ``None``, or has ``key`` (epoch or iteration) and an integer ``value``."""
        return schedule is None or (
            isinstance(schedule, dict)
            and schedule.get("key") in ("epoch", "iteration")
            and isinstance(schedule.get("value"), int)
        )

    @classmethod
    def commands_path(
        cls, result_path: str | os.PathLike[str], file_name: str = DEFAULT_FILE_NAME
    ) -> str:
        """The absolute path of a folder's commands file."""
        return os.path.join(os.path.abspath(result_path), file_name)

    @classmethod
    def remove_commands_file(
        cls, result_path: str | os.PathLike[str], file_name: str = DEFAULT_FILE_NAME
    ) -> None:
        """Removes the file, if there is one. That cancels a run's waiting commands."""
        path = cls.commands_path(result_path, file_name)
        if os.path.isfile(path):
            os.remove(path)

    @classmethod
    def load_commands(
        cls, result_path: str | os.PathLike[str], file_name: str = DEFAULT_FILE_NAME
    ) -> list[CommandItem]:
        """Reads the file, in any form that a run reads. A missing or unreadable one gives none."""
        try:
            data = document.read_file(cls.commands_path(result_path, file_name))
            commands = document.parse(data)
        except command.UnreadableError:
            return []
        try:
            items = json.loads(data)
        except ValueError:
            items = None
        if not isinstance(items, list) or not all(map(_is_full_entry, items)):
            items = [{**c.entry(), "request": _request_of(c)} for c in commands]
        return [cls(**item) for item in items]

    @classmethod
    def dump_commands(
        cls,
        commands: Iterable[CommandItem],
        result_path: str | os.PathLike[str],
        file_name: str = DEFAULT_FILE_NAME,
    ) -> None:
        """Replaces the file with these entries, in one step."""
        text = json.dumps([item.to_dict() for item in commands], indent=4, default=_from_array)
        atomic.write_bytes(cls.commands_path(result_path, file_name), text.encode())


def _is_full_entry(item: Any) -> bool:
    return (
        isinstance(item, dict)
        and item.keys() <= {"name", "request", "response"}
        and all(isinstance(item.get(key), (dict, type(None))) for key in ("request", "response"))
    )


def _request_of(read: command.Command) -> dict[str, Any]:
    """Keeps what a run needs to know the entry again if it is written back."""
    return {**read.request(), "revision": read.revision} if read.revision else read.request()


def _from_array(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"{type(value).__name__} cannot be written as JSON")
    return value.tolist()


def _storable(body: Any) -> Any:
    try:
        return json.loads(json.dumps(body, default=_from_array))
    except (TypeError, ValueError):
        return None
