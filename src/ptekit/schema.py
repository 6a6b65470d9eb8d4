"""The base of every value that is stored as JSON."""

from __future__ import annotations

import json
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from ptekit.errors import PtekitError, did_you_mean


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
            if any(x["loc"] == ("version",) and isinstance(x["input"], int) and x["input"] > 1 for x in error.errors()):
                raise PtekitError(f"{origin} comes from a newer ptekit. Upgrade this one.") from error
            faults = [f"{'.'.join(map(str, x['loc'])) or 'top level'}: {cls._explained(x)}" for x in error.errors()[:5]]
            raise PtekitError(f"{origin} is not valid:\n  " + "\n  ".join(faults)) from error

    @classmethod
    def _explained(cls, fault: Any) -> str:
        if fault["type"] != "extra_forbidden":
            return str(fault["msg"])
        schema = cls.model_json_schema()
        keys = [key for own in (schema, *schema.get("$defs", {}).values()) for key in own.get("properties", ())]
        return f"unknown key. {did_you_mean(fault['loc'][-1], keys)}"
