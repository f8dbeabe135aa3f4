"""What a user may say about a CSV file."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Self

from spanmem.config import whole_number


@dataclass(frozen=True)
class CsvOptions:
    """The options of `read_csv`, which docs/text-files.md describes.

    None leaves one to be found from the file.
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
            single = isinstance(mark, str) and len(mark) == 1 and mark.isascii()
            if mark is not None and (not single or mark in "\r\n\0"):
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
        names = isinstance(self.header, list | tuple) and self.header
        if not isinstance(self.header, bool | None) and not (
            names and all(isinstance(name, str) for name in names)
        ):
            raise TypeError(f"header must be True, False or a list of names, not {self.header!r}")

    @classmethod
    def parse(cls, settings: Sequence[str]) -> Self:
        """Read options from a command line: ``NAME=VALUE``, with a Python literal or text."""
        names, given = [field.name for field in fields(cls)], {}
        for setting in settings:
            name, equals, text = setting.partition("=")
            if not equals or name not in names:
                raise ValueError(f"{setting!r} is not NAME=VALUE, with one of {', '.join(names)}")
            try:
                given[name] = ast.literal_eval(text)
            except (ValueError, SyntaxError):
                given[name] = text
        return cls(**given)
