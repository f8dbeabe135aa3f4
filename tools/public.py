"""What is public, read from the source. Nothing is imported, so no extra need be installed."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parents[1]
PACKAGES = ("compat.wholegraph", "dask", "polars", "pyg", "ray", "streaming", "torch")
_NAME = re.compile(r"(?<![`\[])`([\w.]+)`(?!`)")
_NOT_FOR_USERS = {"del", "doc", "post_init", "reduce", "repr", "sizeof", "slots", "str"}


class AllAttributes(griffe.Extension):
    """Adds those that griffe passes over: ``a, b = ...``, and ``self.a`` outside ``__init__``."""

    def on_class_members(self, *, node: ast.AST, cls: griffe.Class, **others: object) -> None:
        for statement in node.body:
            for part in ast.walk(statement):
                if not isinstance(getattr(part, "ctx", None), ast.Store):
                    continue
                if isinstance(part, ast.Name) and isinstance(statement, ast.Assign):
                    name = part.id
                elif isinstance(part, ast.Attribute) and getattr(part.value, "id", "") == "self":
                    name = part.attr
                else:
                    continue
                if name not in cls.members:
                    cls.set_member(name, griffe.Attribute(name, lineno=part.lineno))


def load(*packages: str) -> list[griffe.Module]:
    loader = griffe.GriffeLoader(
        extensions=griffe.load_extensions(AllAttributes),
        search_paths=[ROOT / "src", ROOT / "dropin" / "src"],
        allow_inspection=False,
    )
    return [loader.load(package) for package in packages]


def definition(thing: griffe.Object | griffe.Alias) -> griffe.Object:
    return thing.final_target if thing.is_alias else thing


def exports(module: griffe.Module) -> Iterator[tuple[str, griffe.Object]]:
    """Each name in ``__all__``, as users write it, and those of the modules among them."""
    for name in sorted(map(str, module.exports or ())):
        if (thing := definition(module[name])).is_module:
            yield from exports(thing)
        else:
            yield f"{module.path}.{name}", thing


def names(spanmem: griffe.Module) -> dict[str, griffe.Object]:
    modules = [spanmem, *(spanmem[package] for package in PACKAGES)]
    return {name: thing for module in modules for name, thing in exports(module)}


def is_internal(member: griffe.Object | griffe.Alias) -> bool:
    """Whether a public class has this member only for spanmem's other packages."""
    docstring = definition(member).docstring
    return docstring is not None and docstring.value.startswith("Internal:")


def members(cls: griffe.Class) -> dict[str, griffe.Object]:
    """Its own and those of spanmem's other classes, operators included."""
    return {
        name: definition(member)
        for name, member in sorted(cls.all_members.items())
        if not name.startswith("_") or (name.endswith("__") and name[2:-2] not in _NOT_FOR_USERS)
        if not is_internal(member)
    }


def results(named: dict[str, griffe.Object]) -> dict[str, griffe.Class]:
    """The classes that users get from those, but cannot import: such as `Sample`."""
    known, found, waiting = {thing.path for thing in named.values()}, {}, list(named.values())
    for thing in waiting:
        if thing.is_class:
            waiting += [member for name, member in members(thing).items() if name[0] != "_"]
            continue
        kind = thing.returns if thing.is_function else thing.annotation or thing.value
        if isinstance(kind, griffe.ExprCall):
            kind = kind.function
        for part in kind.iterate(flat=True) if isinstance(kind, griffe.Expr) else ():
            if getattr(part, "canonical_path", "").startswith("spanmem."):
                try:
                    cls = definition(thing.modules_collection[part.canonical_path])
                except KeyError:  # a local name
                    continue
                if cls.is_class and cls.path not in known and not cls.name.startswith("_"):
                    known.add(cls.path)
                    waiting.append(found.setdefault(cls.name, cls))
    return dict(sorted(found.items()))


class Links(griffe.Extension):
    """Drops internal members, and links each public name that a docstring has in backticks."""

    def on_package(self, *, pkg: griffe.Module, **others: object) -> None:
        named = names(pkg)
        named |= {cls.path: cls for cls in results(named).values()}
        for cls in [thing for thing in named.values() if thing.is_class]:
            for base in [cls, *cls.mro()]:
                for name in [name for name, member in base.members.items() if is_internal(member)]:
                    base.del_member(name)
        for path, cls in list(named.items()):
            found = members(cls) if cls.is_class else {}
            named |= {f"{path}.{name}": m for name, m in found.items() if name[0] != "_"}
        for path, thing in named.items():
            scopes = [
                ".".join(path.split(".")[:end]) + "." for end in range(path.count(".") + 1, 0, -1)
            ]

            def link(name: re.Match[str], scopes: list[str] = scopes) -> str:
                targets = [scope + name[1] for scope in [*scopes, ""] if scope + name[1] in named]
                return f"[{name[0]}][{targets[0]}]" if targets else name[0]

            if thing.docstring:
                thing.docstring.value = _NAME.sub(link, thing.docstring.value)
