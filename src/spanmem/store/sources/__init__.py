"""Row sources, which turn ids into rows. A read goes down a stack of them.

base.py has the interface, `RowSource`. local.py has the sources over memory and over mapped files,
and exchange.py the one that asks other ranks. `spanmem.store.cache` has one more.
"""
