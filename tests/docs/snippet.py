"""Runs a page's block, with what the page assumes. Each block has a test like this one::

    @shows("stores.md", "kv.delete")  # words that just one block of the page has
    def test_a_key_value_store(snippet, ctx):
        names = snippet.run(keys=[7], rows=np.ones((1, 64), "float32"))
        assert names.found.tolist() == [True]

Its folder is empty at first. A block that no test can run takes `only_checks` and ``block``.
"""

import ast
import contextlib
import inspect
import re
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import spanmem as sm


def shows(page, words):
    import pytest  # which ranks need not load

    return pytest.mark.block(page if page.endswith("README.md") else f"docs/{page}", words)


def only_checks(page, words, *, because):
    return shows(page, words).with_args(because=because)


@dataclass(frozen=True)
class Snippet:
    """It can be sent to ranks."""

    place: str
    text: str
    folder: Path
    device: str
    receipt: Path

    def swap(self, changes):
        """With smaller sizes, or this machine's addresses."""
        text = self.text
        for old, new in changes.items():
            assert old in text, f"{self.place} no longer has {old!r}"
            text = text.replace(old, str(new))
        return replace(self, text=text)

    @property
    def lines(self):
        """Each command, for the test to start where it belongs."""
        self.receipt.touch()
        return [line for line in re.sub(r"\\\n\s*", "", self.text).splitlines() if line]

    def run(self, /, **names):
        """The names afterwards. ``shown`` has the values of the lines that are expressions."""
        names, running = self._begin(names)
        with contextlib.chdir(self.folder):
            try:
                running.send(None)
            except StopIteration:
                return SimpleNamespace(**names)
        raise AssertionError(f"{self.place} awaits, so call run_async in an actor")

    async def run_async(self, /, **names):
        names, running = self._begin(names)
        await running
        return SimpleNamespace(**names)

    def _begin(self, names):
        self.receipt.touch()
        names = {"__name__": "__main__", "sm": sm, "shown": (values := []), **names}

        async def run():
            flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            for statement in ast.parse(self.text, self.place).body:
                if isinstance(statement, ast.Expr):
                    code = compile(ast.Expression(statement.value), self.place, "eval", flags)
                else:
                    code = compile(ast.Module([statement], []), self.place, "exec", flags)
                value = eval(code, names)
                value = await value if code.co_flags & inspect.CO_COROUTINE else value
                values.extend([value] * isinstance(statement, ast.Expr))

        return names, run()

    def run_signatures(self, /, **names):
        """For calls written as signatures, whose arguments and defaults must be the real ones."""
        for callee, shown in re.findall(r"^([\w.]+)\((.*?)\)$", self.text, re.M | re.S):
            real = inspect.signature(eval(callee, {"sm": sm, **names})).parameters
            stub = inspect.signature(eval(f"(lambda {shown}: 0)")).parameters.values()
            places = [p.name for p in stub if p.kind == p.POSITIONAL_OR_KEYWORD]
            assert places == list(real)[: len(places)], callee
            for p in (p for p in stub if p.kind != p.VAR_KEYWORD):
                assert (p.kind, p.default) == (real[p.name].kind, real[p.name].default), p
        return replace(self, text=re.sub(r"\*,\s+", "", self.text)).run(**names)

    def script(self):
        """Its output, as a program of its own."""
        (self.folder / "program.py").write_text(self.text)
        return replace(self, text="python program.py").shell()

    def shell(self):
        """Its output, once every command has succeeded."""
        self.receipt.touch()
        done = subprocess.run(["bash", "-ec", self.text], cwd=self.folder, capture_output=True)
        assert done.returncode == 0, (done.stdout + done.stderr).decode()
        return done.stdout.decode()
