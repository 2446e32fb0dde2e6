"""The schema and response types of tool classes, under verl's names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hpo.config.verl_aliases import NO_VIDEO
from hpo.errors import ConfigError


@dataclass
class ToolResponse:
    text: str | None = None
    image: list[Any] | None = None  # Each in any form that a row's image may have. They are shown before the text.
    video: list[Any] | None = None

    def __post_init__(self) -> None:
        if self.video:
            raise ConfigError(f"A tool has returned a video. {NO_VIDEO}.")
        if not isinstance(self.image, list | None):
            raise TypeError("The image of a ToolResponse must be a list, as in image=[picture].")


class OpenAIFunctionToolSchema(dict[str, Any]):
    """A JSON schema. It reads like the pydantic model that verl's tools expect, as in `schema.function.name`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return type(self)(self[name]) if isinstance(self[name], dict) else self[name]

    @classmethod
    def model_validate(cls, schema: Mapping[str, Any]) -> "OpenAIFunctionToolSchema":
        return cls(schema)

    def model_dump(self, **_: Any) -> dict[str, Any]:
        return dict(self)
