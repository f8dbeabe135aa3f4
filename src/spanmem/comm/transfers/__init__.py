"""How values get from one rank to another, and where they wait until they are asked for.

Small ones are sent eagerly, as control messages, and wait in the `EagerQueue`. Large ones go
through the `TransferManager`, which sends nothing until the receiver has allocated room, and wait
in the `ReceiveQueue`. Start with ``manager.py``.
"""
