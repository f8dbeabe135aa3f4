"""torchrun for one host, listening only on the loopback.

By itself it opens its store on every interface. It shares one that is open on its port already.
"""

import socket
import sys

from torch.distributed import TCPStore, run

if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    options = {"wait_for_workers": False, "multi_tenant": True}
    store = TCPStore(host, port, is_master=True, master_listen_fd=listener.detach(), **options)
    run.main([f"--master-addr={host}", f"--master-port={port}", *sys.argv[1:]])
