"""Reading a request's JSON, so that each error names its field."""

from collections.abc import Collection
from typing import Any

from hpo.agents.http.request import ApiError, ImageUrl

_KIND_NAMES = {str: "a string", int: "an integer", bool: "true or false", list: "a list"}


class Fields:
    """An object of the request. A field that is null counts as absent."""

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            raise ApiError(f"{path or 'The body'} must be a JSON object.", path or None)
        self._values = {name: each for name, each in value.items() if each is not None}
        self._prefix, self._read = f"{path}." * bool(path), set[str]()

    def path(self, name: str) -> str:
        return self._prefix + name

    def error(self, name: str, problem: str) -> ApiError:
        return ApiError(f"{self.path(name):.200} {problem}", self.path(name)[:200])

    def get(self, name: str, *kinds: type) -> Any:
        self._read.add(name)
        if (value := self._values.get(name)) is not None and kinds and type(value) not in kinds:
            raise self.error(name, f"must be {' or '.join(_KIND_NAMES.get(kind, 'an object') for kind in kinds)}.")
        return value

    def need(self, name: str, *kinds: type) -> Any:
        if (value := self.get(name, *kinds)) is None:
            raise self.error(name, "is required.")
        return value

    def object(self, name: str) -> "Fields":
        return Fields(self.get(name, dict) or {}, self.path(name))

    def objects(self, name: str) -> list["Fields"]:
        return [Fields(each, f"{self.path(name)}[{place}]") for place, each in enumerate(self.get(name, list) or ())]

    def choice(self, name: str, choices: Collection[str], default: str | None = None) -> str:
        value = self.need(name, str) if default is None else self.get(name, str) or default
        if value not in choices:
            raise self.error(name, f"is {value!r:.60}, and hpo supports only {', '.join(choices)}.")
        return value

    def count(self, name: str) -> int | None:
        if (value := self.get(name, int)) is not None and value < 1:
            raise self.error(name, "must be at least 1.")
        return value

    def stop_strings(self, name: str) -> tuple[str, ...]:
        value = self.get(name, str, list)
        strings = () if value is None else (value,) if isinstance(value, str) else tuple(value)
        if not all(isinstance(each, str) and each for each in strings):
            raise self.error(name, "must hold strings that are not empty.")
        return strings

    def image(self, name: str) -> ImageUrl:
        url = self.need(name, str)
        if not url.lower().startswith(("http://", "https://")) and not url.startswith("data:"):
            raise self.error(name, "must be a data URL or an HTTP URL.")  # A client must not read this machine's files.
        return ImageUrl(url)

    def among(self, *names: str) -> dict[str, Any]:
        return {self.path(name): value for name in names if (value := self.get(name)) is not None}

    def only(self, reason: str, **harmless: Any) -> None:
        """Refuse each of these fields, unless it has the value that asks for what hpo does anyway."""
        for name, allowed in harmless.items():
            if self.get(name) not in (None, allowed):
                raise self.error(name, f"is not supported: {reason}.")

    def refuse_others(self, *labels: str) -> None:
        """Refuse any field that has not been read. `labels` are accepted, since they do not affect an answer."""
        for name in self._values.keys() - self._read - {*labels}:
            raise self.error(name, "is not supported.")
