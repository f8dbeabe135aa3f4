"""Our calls through nccl4py's bindings, against a stand-in for libnccl, so with no GPU."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import ctypes, sys
ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)  # nccl4py prefers a copy that is loaded already

from spanmem.comm.lanes import nccl_library
from spanmem.comm.lanes.nccl_library import NcclCommunicator, NcclError, NcclOperation

def pause():
    print("pause")

print(nccl_library.version())
comm = NcclCommunicator()
comm.abort()
comm.join(nccl_library.new_id(), 1, 3, pause)
both = NcclOperation(True, 0x1000, 5 << 30, 0), NcclOperation(False, 0x2000, 7, 2)
comm.queue(both, 0x5, pause)
for peer in (8, 9):
    try:
        comm.queue([NcclOperation(True, 0x1000, 1, peer)], 0x5, pause)
    except NcclError as error:
        print(error)
comm.abort()
comm.abort()
print("torch" in sys.modules)
"""

EXPECTED = """\
22809
join rank=1 size=3 id=127 blocking=0
pause
pause
start
send 0x1000 count=5368709120 type=1 peer=0 comm=0xc0 stream=0x5
recv 0x2000 count=7 type=1 peer=2 comm=0xc0 stream=0x5
end
pause
start
end
invalid: details
start
send 0x1000 count=1 type=1 peer=9 comm=0xc0 stream=0x5
end
pause
remote: details
abort 0xc0
False
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_calls_never_block_and_errors_say_why(tmp_path):
    library = tmp_path / "libnccl.so.2"
    source = Path(__file__).with_name("fake_nccl.c")
    compile_flags = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
    subprocess.run(["cc", *compile_flags, "-o", library, source], check=True)
    ran = subprocess.run(
        [sys.executable, "-u", "-c", PROGRAM, library], capture_output=True, text=True
    )
    assert ran.stdout == EXPECTED, ran.stderr
