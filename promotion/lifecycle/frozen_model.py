"""The base class of every stored or printed record."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """A value that is stored or printed as JSON, and never changed in place."""

    model_config = ConfigDict(frozen=True, serialize_by_alias=True)

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)
