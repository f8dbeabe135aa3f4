from spanmem.compat.wholegraph import compile_cpp_extension

__all__ = ["compile_cpp_extension"]
