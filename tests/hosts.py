"""Hosts that are network namespaces, on a bridge with no route to anywhere else."""

import itertools
import os
import shlex
import shutil
import signal
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.watch import until

ROOT = Path(__file__).resolve().parents[1]
_TAG = "TEST_HOSTS_START"
_APART = ["--net", "--mount", "--uts", "--ipc"]

# Its input ends when pytest does, however that happens, and then it takes its host down with it.
_HOLD = """
hostname "$0"
mount --bind "$1/hosts" /etc/hosts
[ ! -e /etc/nsswitch.conf ] || mount --bind "$1/nsswitch.conf" /etc/nsswitch.conf
mount -t sysfs sysfs /sys
mount -t tmpfs tmpfs /dev/shm
echo ready
read -r _ || set +e
for pass in 1 2; do
    for process in /proc/[0-9]*; do
        [ $process != /proc/$$ ] && [ $process/ns/net -ef /proc/$$/ns/net ] &&
            kill -KILL ${process#/proc/} 2> /dev/null
    done
done
"""

# The kernel refuses entry to the user namespace that one is in, and a change of mount namespace
# resets the directory.
_ENTER = f"""
user=--user
[ /proc/$$/ns/user -ef /proc/$0/ns/user ] && user=
exec nsenter --target $0 $user --preserve-credentials {" ".join(_APART)} \
    sh -c 'cd "$0" && exec "$@"' "$PWD" "$@"
"""

# On the bridge, because a sender notices what its own kernel drops. ARP passes, or the silence
# would turn into "No route to host".
_CUT = """
table bridge {table} {{
    chain arriving {{ type filter hook input priority 0; {rules} }}
    chain leaving {{ type filter hook postrouting priority 0; {rules} }}
}}
"""


def _tool(name):
    path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"])
    return shutil.which(name, path=path) or pytest.skip(f"{name} is not installed")


class Hosts:
    """``count`` hosts, and a hub whose index is None.

    They share this process's files and pids, but each has its own ``/dev/shm``.
    """

    def __init__(self, folder, count=3):
        self.folder, self.count = Path(folder).resolve(), count
        self.home = self.folder / "home"
        self._holders, self._networks, self._started = {}, [], {}
        self._numbers, self._was_cut = itertools.count(), False

    def __enter__(self):
        with ExitStack() as stack:
            self._build(stack)
            stack.callback(self.clear)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error):
        self._stack.close()

    def name(self, i):
        return "hub" if i is None else f"host{i}"

    def address(self, i):
        return f"192.0.2.{254 if i is None else i + 1}"

    def command(self, i, argv):
        """Works from any host too. The process keeps its pid, directory and environment."""
        return ["sh", "-c", _ENTER, str(self._holders[i].pid), *map(str, argv)]

    def start(self, i, argv, env=None, **options):
        """``env`` adds to this process's environment."""
        log = self.folder / f"{next(self._numbers)}-{self.name(i)}.log"
        own = {"HOME": self.home, "XDG_CACHE_HOME": self.home / ".cache"}
        env = {**os.environ, **own, "RAY_USAGE_STATS_ENABLED": 0, **(env or {})}
        env = {name: str(value) for name, value in env.items()} | {_TAG: str(log)}
        paths = [env.get("PYTHONPATH"), os.environ.get("PYTHONPATH"), str(ROOT)]
        env["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, paths)))
        log.write_bytes(b"")
        with log.open("ab") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            process = subprocess.Popen(self.command(i, argv), env=env, **streams | options)
        self._started[process] = log
        return process

    def output(self, process):
        return self._started[process].read_text(errors="replace")

    def run(self, i, argv, env=None, timeout=120):
        errors = self.folder / f"{next(self._numbers)}-{self.name(i)}.err"
        with errors.open("wb") as file:
            process = self.start(i, argv, env, stderr=file)
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            self.kill(process)
            error = subprocess.TimeoutExpired(argv, timeout)
            error.add_note(self.output(process) + errors.read_text(errors="replace"))
            raise error from None
        texts = self.output(process), errors.read_text(errors="replace")
        return subprocess.CompletedProcess(argv, process.returncode, *texts)

    @contextmanager
    def cut(self, i, j=None):
        """Silently drops what passes between ``i`` and ``j``, or else ``i`` and all others."""
        table = f"cut{next(self._numbers)}"
        self._call(self._cutting(table, i, j))
        try:
            yield
        finally:
            self._call(self._nft(f"add table bridge {table}; delete table bridge {table}"))

    def cut_command(self, i):
        """Cuts ``i`` off until ``heal``, from whichever host runs it."""
        return self._cutting(f"cut{next(self._numbers)}", i, None)

    def heal_command(self):
        return self._nft("flush ruleset")

    def heal(self):
        if self._was_cut:
            self._call(self.heal_command())

    def pids(self):
        """Of everything that runs on the hosts and the hub, less the holders."""
        found = set()
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                for thread in (process / "task").iterdir():  # the first may end before the others
                    with suppress(OSError):
                        network = (thread / "ns/net").stat()
                        if any(os.path.samestat(network, ours) for ours in self._networks):
                            found.add(int(process.name))
        return found - {holder.pid for holder in self._holders.values()}

    def kill(self, *processes):
        """SIGKILLs processes from ``start`` and whatever they started, daemons included."""
        tags, known = {str(self._started[process]) for process in processes}, set()

        def theirs():
            pids = self.pids()
            for pid in pids - known:
                with suppress(psutil.Error):
                    if (found := psutil.Process(pid)).environ().get(_TAG) in tags:
                        known.update([pid], (c.pid for c in found.children(recursive=True)))
            return pids & known

        theirs()  # while children with another environment still have their parents
        self._kill(processes, theirs)

    def clear(self):
        """SIGKILLs everything on the hosts and the hub, and heals."""
        self._kill(self._started, self.pids)
        self.heal()

    def _kill(self, processes, find):
        def none_left():
            for pid in (pids := find()):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            return not pids

        for process in processes:  # these may not have entered their host yet
            process.kill()
        until(none_left, "killed processes to end")
        for process in processes:
            process.wait()

    def _build(self, stack):
        ip, unshare, _ = map(_tool, ["ip", "unshare", "nsenter"])
        self.home.mkdir(parents=True, exist_ok=True)
        everyone = [None, *range(self.count)]
        names = "".join(f"{self.address(i)} {self.name(i)}\n" for i in everyone)
        (self.folder / "hosts").write_text("127.0.0.1 localhost\n" + names)
        (self.folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        for i in everyone:
            hold = [*_APART, "sh", "-ec", _HOLD, self.name(i), str(self.folder)]
            argv = [unshare, "-r", *hold] if i is None else self.command(None, [unshare, *hold])
            holder = subprocess.Popen(argv, text=True, start_new_session=True, **pipes)
            self._holders[i] = stack.enter_context(holder)
            stack.callback(holder.kill)
            if (said := holder.stdout.readline().strip()) != "ready":
                pytest.skip(f"cannot make namespaces: {said}")
            # Held open, so that its inode cannot pass to somebody else's namespace.
            network = os.open(f"/proc/{holder.pid}/ns/net", os.O_RDONLY)
            stack.callback(os.close, network)
            self._networks.append(os.fstat(network))
        for i in everyone:
            self._connect(ip, i)

    def _connect(self, ip, i):
        steps = ["link add name eth0 type bridge"] if i is None else []
        steps += [f"address add {self.address(i)}/24 dev eth0", "link set eth0 addrgenmode none"]
        steps += ["link set lo up", "link set eth0 up"]
        for port in range(self.count) if i is None else ():
            name, pid = self.name(port), self._holders[port].pid
            steps += [f"link add name {name} type veth peer name eth0 netns {pid}"]
            steps += [f"link set {name} addrgenmode none", f"link set {name} master eth0 up"]
        self._call(self.command(i, [ip, "-batch", "-"]), "\n".join(steps), pytest.skip)

    def _nft(self, *argv):
        return self.command(None, [_tool("nft"), *argv])

    def _cutting(self, table, i, j):
        ends = [self.address(i), "0.0.0.0/0" if j is None else self.address(j)]
        rules = "".join(f"ip saddr {a} ip daddr {b} drop; " for a, b in (ends, ends[::-1]))
        script = _CUT.format(table=table, rules=rules)
        self._call(self._nft("--check", script), fail=pytest.skip)
        self._was_cut = True
        return self._nft(script)

    def _call(self, argv, text="", fail=pytest.fail):
        done = subprocess.run(argv, input=text, text=True, capture_output=True)
        if done.returncode:
            fail(f"{shlex.join(argv[4:])} failed: {done.stderr}")
