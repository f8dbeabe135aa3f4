"""The options that a user may give for CSV files, and their checks."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

from spanmem.config import whole_number


@dataclass(frozen=True)
class CsvOptions:
    """The options of `read_csv`, which docs/text-files.md describes.

    An option that is None is found from the file.
    """

    separator: str | None = None
    header: bool | Sequence[str] | None = None
    skip_lines: int | None = None
    quote: str | None = '"'
    decimal: str | None = None
    date_format: str | None = None
    encoding: str = "utf-8"
    keep_empty_rows: bool | None = None

    def __post_init__(self) -> None:
        for name, mark in (("separator", self.separator), ("quote", self.quote)):
            is_one_character = isinstance(mark, str) and len(mark) == 1 and mark.isascii()
            if mark is not None and (not is_one_character or mark in "\r\n\0"):
                raise ValueError(f"{name} must be one ASCII character, or None, not {mark!r}")
        if self.separator and self.separator == self.quote:
            raise ValueError(f"separator and quote are both {self.quote!r}; they must differ")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.', ',' or None, not {self.decimal!r}")
        if self.skip_lines is not None:
            whole_number("skip_lines", self.skip_lines, 0)
        if self.date_format is not None and "%" not in str(self.date_format):
            raise ValueError(f"date_format must be like '%d/%m/%Y', not {self.date_format!r}")
        if "%Z" in (self.date_format or ""):
            raise ValueError("date_format cannot have %Z, since strptime drops the zone; use %z")
        if not (isinstance(self.header, bool | None) or _is_list_of_names(self.header)):
            raise TypeError(f"header must be True, False or a list of names, not {self.header!r}")

    @classmethod
    def parse(cls, settings: Sequence[str]) -> Self:
        """Read options from a command line: ``NAME=VALUE``, with a Python literal or text."""
        names = [field.name for field in fields(cls)]
        given = {}
        for setting in settings:
            name, equals, text = setting.partition("=")
            if not equals or name not in names:
                raise ValueError(f"{setting!r} is not NAME=VALUE, with one of {', '.join(names)}")
            try:
                given[name] = ast.literal_eval(text)
            except (ValueError, SyntaxError):
                given[name] = text
        return cls(**given)


def _is_list_of_names(value: object) -> bool:
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(name, str) for name in value)
