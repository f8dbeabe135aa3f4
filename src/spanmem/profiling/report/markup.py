"""The page is built as a tree and escaped as it is written, so no text can become markup."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

Child = Element | str | None


def tag(name: str, /, *children: Child, **attributes: object) -> Element:
    """``name`` may be followed by classes, as in "p.note". An underscore stands for a hyphen."""
    name, *classes = name.split(".")
    given = {key.replace("_", "-"): str(value) for key, value in attributes.items()}
    element = Element(name, given | ({"class": " ".join(classes)} if classes else {}))
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + child
        elif child:
            element.text = (element.text or "") + child
    return element


def row(*cells: Child, kind: str = "tr") -> Element:
    return tag(kind, *(tag("td", cell) for cell in cells))


def table(headings: Sequence[str], rows: Iterable[Element]) -> Element:
    head = tag("thead", tag("tr", *(tag("th", heading) for heading in headings)))
    return tag("div.scrolls", tag("table", head, tag("tbody", *rows)))
