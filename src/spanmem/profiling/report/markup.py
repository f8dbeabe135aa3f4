"""Builds HTML as a tree, which is escaped as it is written, so no text can become markup."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

Child = Element | str | None


def tag(name: str, /, *children: Child, **attributes: object) -> Element:
    """Return an element. Children that are None or empty are left out.

    ``name`` may be followed by classes, as in "p.note". In the name of an attribute, an underscore
    stands for a hyphen.
    """
    name, *classes = name.split(".")
    given = {key.replace("_", "-"): str(value) for key, value in attributes.items()}
    if classes:
        given["class"] = " ".join(classes)
    element = Element(name, given)
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + child
        elif child:
            element.text = (element.text or "") + child
    return element


def row(*cells: Child, kind: str = "tr") -> Element:
    """Return a row of a table. ``kind`` is its tag, with any classes."""
    return tag(kind, *(tag("td", cell) for cell in cells))


def table(headings: Sequence[str], rows: Iterable[Element]) -> Element:
    """Return a table that scrolls sideways on a narrow screen."""
    head = tag("thead", tag("tr", *(tag("th", heading) for heading in headings)))
    return tag("div.scrolls", tag("table", head, tag("tbody", *rows)))
