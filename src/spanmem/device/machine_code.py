"""Runs Numba kernels from their cached machine code, without importing Numba.

Importing it and loading from its cache take half a second, in which a rank on a GPU does nothing
else. Such a kernel should not allocate, since then each process has to compile it.
"""

import ctypes
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from spanmem.config import Settings
from spanmem.device import forks, kernel_cache

_SYMBOL = "spanmem_entry"
_ALWAYS_THERE = ("llvm.", "memcpy", "memmove", "memset")
_OF_THIS_PROCESS = "numba.dynamic.globals"  # addresses, as of large arrays
_lock = threading.Lock()
forks.guard(sys.modules[__name__], forks.LOADING)

cache_dir: str | None = None
"""A rank's setting. Outside a job, the environment's applies."""


class Entry:
    """The function ``name`` of ``module``, which gives an integer. It runs without the GIL.

    Each parameter is ``int``, or the dtype of the record or array at an address.
    """

    def __init__(self, module: str, name: str, *parameters: type[int] | np.dtype[Any]) -> None:
        self._module, self._name, self._parameters = module, name, parameters
        self._function: Callable[..., int] | None = None

    def __call__(self, *words: int) -> int:
        # Numba's convention: places for the result and an exception first, and a status back.
        result, exception = ctypes.c_int64(), ctypes.c_void_p()
        function = self._function or self._load()
        if function(ctypes.addressof(result), ctypes.addressof(exception), *words):
            raise RuntimeError(f"the kernel {self._module}.{self._name} raised an exception")
        return result.value

    def _load(self) -> Callable[..., int]:
        with _lock:
            import llvmlite.binding as llvm

            if self._function:
                return self._function
            llvm.initialize_native_target()
            llvm.initialize_native_asmprinter()
            cpu = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
            target = llvm.Target.from_triple(llvm.get_process_triple())
            machine = target.create_target_machine(*cpu, opt=3, jit=True)
            code = self._code(machine, (cpu, llvm.llvm_version_info, _numba_version()))
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
            kind = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * (2 + len(self._parameters)))
            self._function = kind(self._engine.get_function_address(_SYMBOL))
            return self._function

    def _code(self, machine: Any, tools: object) -> bytes:
        def if_it_stands_alone() -> bytes:
            module = self._compile(machine)
            for value in (*module.functions, *module.global_variables):
                outside = value.is_declaration and not value.name.startswith(_ALWAYS_THERE)
                if outside or value.name.startswith(_OF_THIS_PROCESS):
                    return b""
            return bytes(machine.emit_object(module))

        files = kernel_cache.file_of(self._module), Path(__file__)
        digests = [kernel_cache.python_digest(file) for file in files if file]
        recipe = digests, self._parameters, tools, kernel_cache.numba_options()
        folder = cache_dir or Settings.resolve().cache_dir
        code = kernel_cache.cached(folder, f"{self._name}.o", recipe, if_it_stands_alone)
        return code or bytes(machine.emit_object(self._compile(machine)))

    def _compile(self, machine: Any) -> Any:
        """An LLVM module without Numba's wrappers, which call into Python."""
        # First, since threads that enter Numba's modules in different orders get half of them.
        function = getattr(import_module(self._module), self._name)
        import llvmlite.binding as llvm
        import numba

        def type_of(kind: Any) -> Any:
            if kind is int:
                return numba.int64
            pointee = numba.from_dtype(kind)
            return pointee if kind.names else numba.types.CPointer(pointee)

        compiler = numba.cfunc(numba.int64(*map(type_of, self._parameters)), error_model="numpy")
        compiled = compiler(function)
        module = llvm.parse_assembly(compiled.inspect_llvm())
        for value in (*module.functions, *module.global_variables):
            if not value.is_declaration:
                value.linkage = "internal"
        entry = module.get_function(compiled.native_name.removeprefix("cfunc."))
        entry.name, entry.linkage = _SYMBOL, "external"
        passes = llvm.create_new_module_pass_manager()
        passes.add_global_dead_code_eliminate_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return module


def _numba_version() -> bytes:
    """Asking the installed packages' metadata would take as long as all the rest."""
    spec = find_spec("numba")
    assert spec and spec.origin
    version = Path(spec.origin).with_name("_version.py")
    return (version if version.exists() else Path(spec.origin)).read_bytes()
