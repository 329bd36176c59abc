"""A virtual machine with Debian's kernel, a real NFS server, and two clients that cache as they do by default.

It has no network card and needs no privilege. It runs this machine's /usr and the build, which it sees read-only. Its
hosts `server`, `n1` and `n2` are namespaces, each with its own /tmp and /nvme. /nfs/3 and /nfs/4.2 are the server's
directories, which the clients mount at the same paths with those versions of NFS. See guest_files/init.

Python is slow there, so tests stay outside and send shell scripts. To run one on n1, with its output shown:

    cd tests && /usr/bin/python3 -m harness.guest < SCRIPT
"""

import itertools
import lzma
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import leftovers
from harness.host import BUILD, SOURCE, run

# Where tools/setup unpacks the kernel and busybox.
PACKAGES = Path(os.environ.get("STAGEFS_TEST_GUEST", "/var/cache/stagefs-tests"))
MODULES = ["virtio_pci", "virtio_blk", "9pnet_virtio", "9p", "crc32c_generic", "ext4", "fuse", "veth", "bridge", "nfsd",
           "nfsv3", "nfsv4"]
SHARES = {"usr": ("/usr", "/usr"), "alternatives": ("/etc/alternatives", "/etc/alternatives"),
          "build": (BUILD, "/build"), "tests": (SOURCE / "tests", "/source/tests")}
ETC = {
    "passwd": "root:x:0:0::/:/bin/sh\n_rpc:x:100:0::/:/bin/false\nuser:x:1000:1000::/tmp:/bin/sh\n",
    "group": "root:x:0:\nuser:x:1000:\nproject:x:2000:user\n",
    "hosts": "127.0.0.1 localhost\n192.0.2.1 n1\n192.0.2.2 n2\n192.0.2.254 server\n",
    "shares": "".join(f"{tag} {point}\n" for tag, (_, point) in SHARES.items()),
}
ENVIRONMENT = {"PATH": "/build/tools:/guest/bin:/usr/bin:/usr/sbin", "HOME": "/tmp", "USER": "user",
               "STAGEFS_BUILD": "/build"}


def missing():
    """What this machine lacks to run the guest, or None."""
    path = f"{os.environ['PATH']}:/usr/sbin"
    lacks = [name for name in ("qemu-system-x86_64", "rpc.nfsd") if not shutil.which(name, path=path)]
    lacks += [name for name in ("vmlinuz-*", "busybox") if not any(PACKAGES.rglob(name))]
    return f"needs {' and '.join(lacks)}: run tools/setup check" if lacks else None


def _modules_in_order():
    """{name: content}, each after those that it needs."""
    files = {path.name.partition(".")[0].replace("-", "_"): path for path in PACKAGES.rglob("*.ko*")}
    found = {}

    def add(name):
        if name in files and name not in found:
            content = files[name].read_bytes()
            content = lzma.decompress(content) if files[name].suffix == ".xz" else content
            for needed in re.search(rb"\0depends=([^\0]*)", content)[1].decode().split(","):
                add(needed.replace("-", "_"))
            found[name] = content

    for name in MODULES:
        add(name)
    return found


def _write_initramfs(top, archive):
    for name in ("proc", "sys", "dev", "run", "tmp", "nvme", "disk", "etc", "modules", "guest/bin", "var/lib/nfs",
                 "nfs/3", "nfs/4.2"):
        (top / name).mkdir(parents=True)
    for name, target in {"bin": "usr/bin", "sbin": "usr/sbin", "lib": "usr/lib", "lib64": "usr/lib64",
                         "var/run": "/run", "etc/mtab": "/proc/self/mounts"}.items():
        (top / name).symlink_to(target)
    for name in ("ld.so.cache", "netconfig", "protocols", "services", "rpc"):
        shutil.copyfile(f"/etc/{name}", top / "etc" / name)
    for name, text in ETC.items():
        (top / "etc" / name).write_text(text)
    for number, (name, content) in enumerate(_modules_in_order().items()):
        (top / f"modules/{number:02}-{name}.ko").write_bytes(content)
    scripts = Path(__file__).with_name("guest_files")
    for source, target in ((next(PACKAGES.rglob("busybox")), top), (scripts / "init", top),
                           (scripts / "on", top / "guest/bin")):
        shutil.copy(source, target)
    run("sh", "-ec", 'chmod -R a+rX .; find . | ./busybox cpio -o -H newc -R 0:0 >"$0"', archive, cwd=top)


class Guest:
    def __init__(self, directory):
        self.exchange, self.console = directory / "exchange", directory / "console"
        self.exchange.mkdir()
        self.numbers = itertools.count(1)
        _write_initramfs(directory / "root", directory / "initramfs")
        run("/usr/sbin/mkfs.ext4", "-q", "-E", "lazy_journal_init=1", directory / "disk", "4G")
        shares = {tag: f"{path},readonly=on" for tag, (path, _) in SHARES.items()} | {"exchange": self.exchange}
        # It serves the tests of many files, so it is not one of a file's leftovers. It ends with its parent.
        self.qemu = subprocess.Popen([
            "env", f"--unset={leftovers.MARK}", "setpriv", "--pdeathsig=KILL",
            "qemu-system-x86_64", "-accel", "tcg", "-m", "2G", "-nodefaults", "-nic", "none", "-display", "none",
            "-no-reboot", "-kernel", max(PACKAGES.rglob("vmlinuz-*")), "-initrd", directory / "initramfs",
            "-append", "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check tsc=reliable nowatchdog "
                       "cryptomgr.notests=1 init_on_alloc=0",
            "-drive", f"file={directory / 'disk'},format=raw,if=virtio,cache=unsafe",
            "-serial", f"file:{self.console}", "-serial", "stdio",
            *(word for tag, path in shares.items()
              for word in ("-virtfs", f"local,path={path},mount_tag={tag},security_model=none,multidevs=remap")),
        ], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

    def wait(self, number=0):
        """The exit status of a script. Number 0 is the boot. Late answers, to tests that gave up, are dropped."""
        while line := self.qemu.stdout.readline():
            if line.split()[0] == b"%d" % number:
                return int(line.split()[1])
        raise AssertionError(f"the guest has ended\n{self.console_tail()}")

    def sh(self, host, script, status=0, root=False, prelude="", **variables):
        """Runs a script with `sh -e`. Fails the test unless it exits with `status`; None accepts any."""
        number = next(self.numbers)
        settings = [f"{name}={value}" for name, value in (ENVIRONMENT | variables).items()]
        words = ["/guest/bin/on", *["--root"] * root, host, "/usr/bin/env", *settings, "/usr/bin/sh", "-ec",
                 prelude + script]
        (self.exchange / str(number)).write_text(f"exec {shlex.join(words)}")
        self.qemu.stdin.write(b"%d\n" % number)
        returncode = self.wait(number)
        stdout, stderr = ((self.exchange / f"{number}.{stream}").read_text(errors="replace")
                          for stream in ("out", "err"))
        print(f"{host}{'#' if root else '$'} {script.strip()}\n{stdout}{stderr}", end="", flush=True)
        assert status is None or returncode == status, (
            f"on {host}: {script}\nexited with {returncode}, not {status}\n{stdout[-4000:]}{stderr[-4000:]}")
        return subprocess.CompletedProcess(script, returncode, stdout, stderr)

    def console_tail(self):
        return self.console.read_text(errors="replace").partition("Kernel panic")[0][-4000:]

    def close(self):
        self.qemu.kill()
        self.qemu.communicate()


def main():
    with tempfile.TemporaryDirectory(prefix="sfs-") as directory:
        guest = Guest(Path(directory))
        try:
            guest.wait()
            return guest.sh("n1", sys.stdin.read(), status=None).returncode
        finally:
            guest.close()


if __name__ == "__main__":
    sys.exit(missing() or main())
