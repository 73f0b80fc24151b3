"""Pickles from release 0.1.0 import these classes. `patch.cache` reads their `fields`."""

from typing import Any


class _PickledRecord:
    fields: tuple[Any, ...]

    def __new__(cls, *fields: Any) -> "_PickledRecord":
        record = super().__new__(cls)
        record.fields = fields
        return record


Conversion = Part = Function = Ending = _PickledRecord
