"""``python -m tools.pin`` writes the public API, a fact a line, into tests/public-api.txt."""

import dataclasses
from collections.abc import Iterator

import click
import griffe

from tools import public

FILE = public.ROOT / "tests" / "public-api.txt"
_HEAD = "# What the user docs show. `make pin` writes this; CONTRIBUTING.md says what may change.\n"


def _default(value: object, scope: griffe.Object) -> str:
    """A constant stands for its value."""
    if isinstance(value, griffe.ExprName) and value.canonical_path.startswith("spanmem."):
        constant = public.definition(scope.modules_collection[value.canonical_path])
        if constant.is_attribute:
            return _default(constant.value, constant)
    return str(value)


def _signature(function: griffe.Function) -> str:
    kinds, words = griffe.ParameterKind, []
    parameters = list(function.parameters)
    if function.parent.is_class and "staticmethod" not in function.labels:
        del parameters[0]
    for parameter in parameters:
        if parameter.name.startswith("_"):
            continue
        if parameter.kind == kinds.var_positional:
            words.append("*args")
        elif parameter.kind == kinds.var_keyword:
            words.append("**keywords")
        else:
            if parameter.kind == kinds.keyword_only and not any(w[0] == "*" for w in words):
                words.append("*")
            default = "" if parameter.required else f"={_default(parameter.default, function)}"
            words.append(f"{parameter.name}{default}")
    if by_place := sum(parameter.kind == kinds.positional_only for parameter in parameters):
        words.insert(by_place, "/")
    return f"({', '.join(words)})"


def _facts(name: str, thing: griffe.Object) -> Iterator[str]:
    """Where in the source a thing lies, and what it has from a private base, is no fact."""
    if thing.is_class:
        family, bases = [thing, *thing.mro()], []
        for base in (base for cls in family for base in cls.bases):
            path = base.canonical_path
            if not path.startswith(("spanmem.", "typing.")) or path.startswith("spanmem.errors."):
                bases.append(path.rpartition(".")[2])
        yield f"{name}: class" + (f" of {', '.join(bases)}" if bases else "")
        for member, found in public.members(thing).items():
            if member[0] != "_" or (member == "__init__" and name[0] != "<"):
                yield from _facts(f"{name}.{member}", found)
            elif member != "__init__":
                yield f"{name}.{member}: special method"
    elif thing.is_function:
        labels = sorted(thing.labels & {"async", "classmethod", "staticmethod"})
        yield " ".join([f"{name}: {_signature(thing)}", *labels])
    else:
        yield f"{name}: attribute" + (", writable" if "writable" in thing.labels else "")


def _fields(title: str, record: type) -> Iterator[str]:
    for field in sorted(dataclasses.fields(record), key=lambda field: field.name):
        fixed = field.default is not dataclasses.MISSING
        yield f"{title} {field.name}: {repr(field.default) if fixed else 'from the environment'}"


def _flags(name: str, command: click.Command) -> Iterator[str]:
    arguments = [p for p in command.params if isinstance(p, click.Argument)]
    places = [
        (p.name.upper() if p.required else f"[{p.name.upper()}]") + "..." * (p.nargs == -1)
        for p in arguments
    ]
    yield f"$ {name}: {' '.join(places) or 'no arguments'}"
    options = [(flag, p) for p in command.params for flag in p.opts + p.secondary_opts]
    for flag, option in sorted(options, key=lambda pair: pair[0]):
        if option not in arguments:
            kind = "|".join(getattr(option.type, "choices", ())) or option.type.name.split()[0]
            notes = ["switch" if option.is_flag else kind]
            notes += ["required"] * option.required + ["repeated"] * option.multiple
            if isinstance(option.default, str | int | float) and option.default is not False:
                notes.append(f"default {option.default!r}")
            yield f"$ {name} {flag}: {', '.join(notes)}"
    for word, below in sorted(getattr(command, "commands", {}).items()):
        yield from _flags(f"{name} {word}", below)


def _modules(module: griffe.Module) -> Iterator[griffe.Module]:
    yield module
    for _, below in sorted(module.members.items()):
        if not below.is_alias and below.is_module:
            yield from _modules(below)


def facts() -> list[str]:
    """Each is a name, a colon and what holds of it. Users get a <Class>, but do not make one."""
    from spanmem.cli import group
    from spanmem.cluster.options import WorkerArguments
    from spanmem.config import Settings
    from spanmem.io.csv.options import CsvOptions
    from spanmem.preload import dask_setup

    spanmem, *drop_ins = public.load("spanmem", "dask_cuda", "pylibwholegraph")
    named = public.names(spanmem)
    named |= {f"<{name}>": cls for name, cls in public.results(named).items()}
    lines = [line for name, thing in named.items() for line in _facts(name, thing)]
    first = {thing.path: name for name, thing in reversed(named.items())}
    modules = [module for package in drop_ins for module in _modules(package)]
    for name, thing in sorted(dict(pair for m in modules for pair in public.exports(m)).items()):
        if thing.path.startswith(("spanmem.cli.", "spanmem.preload.")) or thing.is_attribute:
            lines.append(f"{name}: command")
        elif first.setdefault(thing.path, name) == name:
            lines += _facts(name, thing)
        else:
            lines.append(f"{name}: is {first[thing.path]}")
    for title, record in {
        "setting": Settings,
        "worker option": WorkerArguments,
        "CSV option": CsvOptions,
    }.items():
        lines += _fields(title, record)
    return [*lines, *_flags("spanmem", group), *_flags("--preload spanmem.preload", dask_setup)]


def differences(pinned: list[str], found: list[str]) -> list[str]:
    """In words, with those that may break a program first."""
    old, new = (dict(line.split(": ", 1) for line in lines) for lines in (pinned, found))
    return [
        *(f"removed: {name}" for name in old if name not in new),
        *(
            f"changed: {name}\n    was {old[name]}\n    is  {new[name]}"
            for name in old
            if new.get(name, old[name]) != old[name]
        ),
        *(f"added: {name}: {new[name]}" for name in new if name not in old),
    ]


def pinned() -> list[str]:
    return FILE.read_text().splitlines()[1:]


if __name__ == "__main__":
    found = facts()
    print("\n".join(differences(pinned(), found)) or "nothing has changed")
    FILE.write_text(_HEAD + "\n".join(found) + "\n")
