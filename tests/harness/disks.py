"""Real disks that fail on demand. Each is mounted in a namespace of the test's, so none outlives the run."""

import ctypes
import errno
import fcntl
import os
import struct
import subprocess
from pathlib import Path

from harness.files import MIB, libc, opened
from harness.host import BUILD

_FS_IOC_SHUTDOWN, _NO_LOG_FLUSH = 0x8004587D, 2
_FS_IOC_GETFLAGS, _FS_IOC_SETFLAGS, _IMMUTABLE = 0x80086601, 0x40086602, 0x10
_PROCESS_MADVISE, _MADV_PAGEOUT = 440, 21


class Disk:
    """A file system at `path` of a Namespace. The test's own process finds it at `outside`."""

    def __init__(self, host, path):
        self.host = host
        self.path = host.mkdir(path)
        self.outside = host.path(path)

    def fill(self):
        """Takes every free block, as another user might."""
        with opened(self.outside / "ballast") as fd:
            for step in (4 * MIB, 64 << 10, 4 << 10):
                try:
                    while True:
                        os.posix_fallocate(fd, os.fstat(fd).st_size, step)
                except OSError as error:
                    assert error.errno == errno.ENOSPC

    def fill_inodes(self):
        try:
            for number in range(100_000):
                (self.outside / f"ballast{number}").touch()
        except OSError as error:
            assert error.errno == errno.ENOSPC

    def unfill(self):
        for path in self.outside.glob("ballast*"):
            path.unlink()

    def close(self):
        self.host.run("umount", "--lazy", self.path, status=None)


class Tmpfs(Disk):
    def __init__(self, host, path, options):
        super().__init__(host, path)
        host.run("mount", "-t", "tmpfs", "-o", options, "none", path)


class Xfs(Disk):
    def __init__(self, host, path):
        super().__init__(host, path)
        image = path.with_suffix(".image")
        host.script([["truncate", "--size", "64G", image], ["/usr/sbin/mkfs.xfs", "-q", image],
                     ["mount", "-o", "loop", image, path], ["rm", image]])


class Ext4(Disk):
    """On a loop device, whose image lies on tests/harness/faultfs.c. With no journal it outlives failed writes."""

    def __init__(self, host, directory, journal=True):
        super().__init__(host, directory / "mount")
        images, self.control, faulty = (host.mkdir(directory / name) for name in ("images", "control", "faulty"))
        features = ["-O", "has_journal" if journal else "^has_journal"]
        host.run("mkfs.ext4", "-q", "-b", 4096, "-m", 0, "-N", 8192, *features, "-E", "lazy_journal_init=1",
                 images / "disk", "64M")
        self.server = host.start(BUILD / "tests/harness/faultfs", images, faulty, self.control, stdout=subprocess.PIPE)
        assert self.server.stdout.readline(), "faultfs did not start"
        self.options = f"loop,noinit_itable,errors={'remount-ro' if journal else 'continue'}"
        self.image = faulty / "disk"
        self.mount()

    def mount(self):
        self.host.run("mount", "-t", "ext4", "-o", self.options, self.image, self.path)

    def mount_anew(self):
        self.host.run("umount", self.path)
        self.host.run("e2fsck", "-y", self.image, status=None)
        self.mount()

    def fail(self, *kinds):
        """From now on the device fails these of "read", "write" and "fsync", and no others."""
        for kind in ("read", "write", "fsync"):
            (self.control / kind).write_text(str(errno.EIO if kind in kinds else 0))

    def flush(self):
        with opened(self.outside, os.O_RDONLY) as fd:
            libc.syncfs(fd)

    def go_read_only(self):
        """As ext4 does when it meets an error."""
        device = self.outside.stat().st_dev
        name = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").resolve().name
        Path(f"/sys/fs/ext4/{name}/trigger_fs_error").write_text("a test's error")

    def shut_down(self):
        with opened(self.outside, os.O_RDONLY) as fd:
            fcntl.ioctl(fd, _FS_IOC_SHUTDOWN, struct.pack("I", _NO_LOG_FLUSH))

    def close(self):
        self.fail()
        super().close()
        self.server.terminate()
        self.server.communicate()


def set_immutable(path, immutable):
    """On ext4, a store to a clean page of such a file raises SIGBUS, as on a full disk that copies on write."""
    with opened(path, os.O_RDONLY) as fd:
        [flags] = struct.unpack("I", fcntl.ioctl(fd, _FS_IOC_GETFLAGS, bytes(4)))
        fcntl.ioctl(fd, _FS_IOC_SETFLAGS, struct.pack("I", flags & ~_IMMUTABLE | _IMMUTABLE * immutable))


def evict(path, pid=None):
    """Takes a file's clean pages out of the page cache, as want of memory would; also those that `pid` has mapped."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines() if pid else []
    for line in (line for line in lines if line.endswith(f"/{path.name}")):
        start, end = (int(address, 16) for address in line.split()[0].split("-"))
        process = os.pidfd_open(pid)
        libc.syscall(_PROCESS_MADVISE, process, struct.pack("QQ", start, end - start), ctypes.c_size_t(1),
                     _MADV_PAGEOUT, 0)
        os.close(process)
    with opened(path, os.O_RDONLY) as fd:
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
