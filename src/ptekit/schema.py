"""The base of every value that is stored as JSON."""

from __future__ import annotations

import json
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from ptekit.errors import PtekitError


class Schema(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings")

    def to_json(self) -> str:
        return self.model_dump_json(indent=2)

    def to_dict(self) -> dict[str, Any]:
        """Give what `to_json` holds. JSON has no infinity, so that is the string "Infinity"."""
        return dict(json.loads(self.model_dump_json()))

    @classmethod
    def from_json(cls, text: str | bytes, origin: str = "the JSON") -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            faults = [f"{'.'.join(map(str, fault['loc'])) or 'top level'}: {fault['msg']}" for fault in error.errors()]
            raise PtekitError(f"{origin} is not valid:\n  " + "\n  ".join(faults[:5])) from error
