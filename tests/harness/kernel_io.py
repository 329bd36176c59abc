"""Ways to a file's data that go by the kernel's own idea of its size. None of them calls fstat, which would mend it."""

import ctypes
import errno
import mmap
import os
import platform
import struct
from ctypes import c_long

from harness.files import libc

_IO_SETUP, _IO_GETEVENTS, _IO_SUBMIT = {"x86_64": (206, 208, 209), "aarch64": (0, 4, 2),
                                        "ppc64le": (227, 229, 230)}[platform.machine()]
_MS_SYNC = 4
_AT_FDCWD, _AT_STATX_DONT_SYNC, _STATX_SIZE = -100, 0x4000, 0x200
_AT_EMPTY_PATH, _STATX_MTIME = 0x1000, 0x40
_mmap = ctypes.CFUNCTYPE(c_long, *[c_long] * 6, use_errno=True)(("mmap", libc))
_context = ctypes.c_ulong()


def _checked(result):
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _aio(opcode, fd, buffer, offset):
    if not _context:
        _checked(libc.syscall(_IO_SETUP, 1, ctypes.byref(_context)))
    request = ctypes.create_string_buffer(
        struct.pack("16xHhIQQq16x", opcode, 0, fd, ctypes.addressof(buffer), len(buffer), offset))
    event = ctypes.create_string_buffer(32)
    _checked(libc.syscall(_IO_SUBMIT, _context, c_long(1), ctypes.byref(ctypes.c_void_p(ctypes.addressof(request)))))
    _checked(libc.syscall(_IO_GETEVENTS, _context, c_long(1), c_long(1), event, None))
    [result] = struct.unpack("16xq8x", event)
    if result < 0:
        raise OSError(-result, os.strerror(-result))
    return result


def aio_read(fd, length, offset):
    buffer = ctypes.create_string_buffer(length)
    return buffer[:_aio(0, fd, buffer, offset)]


def aio_write(fd, data, offset):
    return _aio(1, fd, ctypes.create_string_buffer(data, len(data)), offset)


def _read_in_pieces(read, length, offset):
    data = bytearray()
    while len(data) < length and (piece := read(min(length - len(data), 32768), offset + len(data))):
        data += piece
    return bytes(data)


def _through_pipe(use):
    ends = os.pipe()
    try:
        return use(*ends)
    finally:
        for end in ends:
            os.close(end)


def sendfile_read(fd, length, offset):
    return _through_pipe(lambda out, into: _read_in_pieces(
        lambda count, at: os.read(out, os.sendfile(into, fd, at, count)), length, offset))


def splice_read(fd, length, offset):
    return _through_pipe(lambda out, into: _read_in_pieces(
        lambda count, at: os.read(out, os.splice(fd, into, count, offset_src=at)), length, offset))


def splice_write(fd, data, offset):
    return _through_pipe(lambda out, into: os.splice(out, fd, os.write(into, data[:32768]), offset_dst=offset))


def copy_range(source, target, length, source_offset, target_offset):
    """Returns how much was copied, in however many calls."""
    done = 0
    while done < length and (count := os.copy_file_range(source, target, length - done, source_offset + done,
                                                         target_offset + done)):
        done += count
    return done


class Mapping:
    """A shared mapping. The kernel does the touching, so a page that would raise SIGBUS ends the access instead."""

    def __init__(self, fd, length, writable):
        self.length = length
        self.address = _checked(_mmap(0, length, mmap.PROT_READ | mmap.PROT_WRITE * writable, mmap.MAP_SHARED, fd, 0))
        self.fd = os.dup(fd)

    def _window(self, length, offset):
        length = min(length, mmap.PAGESIZE - offset % mmap.PAGESIZE)
        return (ctypes.c_char * length).from_address(self.address + offset)

    def load(self, length, offset):
        def read(out, into, count, at):
            try:
                return os.read(out, os.write(into, self._window(count, at)))
            except OSError as error:
                if error.errno != errno.EFAULT:
                    raise
                return b""

        return _through_pipe(lambda *ends: _read_in_pieces(lambda *piece: read(*ends, *piece), length, offset))

    def store(self, data, offset):
        def write(out, into):
            done = 0
            while done < len(data):
                window = self._window(len(data) - done, offset + done)
                os.write(into, data[done:done + len(window)])
                done += os.readv(out, [window])

        _through_pipe(write)

    def has_page(self, offset):
        found = ctypes.c_ubyte()
        _checked(libc.mincore(c_long(self.address + offset), c_long(1), ctypes.byref(found)))
        return bool(found.value & 1)

    def sync(self):
        _checked(libc.msync(c_long(self.address), c_long(self.length), _MS_SYNC))

    def unmap(self):
        if self.length:
            _checked(libc.munmap(c_long(self.address), c_long(self.length)))
        self.length = 0

    def close(self):
        self.unmap()
        os.close(self.fd)


def kept_size(path):
    """The size that the kernel has, without a question to the file system."""
    info = ctypes.create_string_buffer(256)
    _checked(libc.statx(_AT_FDCWD, os.fsencode(path), _AT_STATX_DONT_SYNC, _STATX_SIZE, info))
    return struct.unpack_from("Q", info, 40)[0]


def kept_mtime(fd):
    """The same for the seconds of an open file's time."""
    info = ctypes.create_string_buffer(256)
    _checked(libc.statx(fd, b"", _AT_STATX_DONT_SYNC | _AT_EMPTY_PATH, _STATX_MTIME, info))
    return struct.unpack_from("q", info, 112)[0]
