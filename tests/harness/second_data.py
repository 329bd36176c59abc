"""Reads the objects of a second copy as docs/internals/store-format.md describes them."""

import ctypes
import struct
from typing import NamedTuple

from harness.files import assert_same
from harness.rescue import folder
from harness.second_copy import partner

BLOCK = 4096
_xxhash = ctypes.CDLL("libxxhash.so.0")
_xxhash.XXH3_64bits_withSeed.restype = ctypes.c_uint64
_xxhash.XXH3_64bits_withSeed.argtypes = ctypes.c_char_p, ctypes.c_size_t, ctypes.c_uint64


class Copied(NamedTuple):
    content: bytes  # up to the length that is secured
    is_open: bool


def _hash(data, seed=0):
    return _xxhash.XXH3_64bits_withSeed(data, len(data), seed)


def objects_in(top):
    """{inode: data file} of a store's or a second copy's folder."""
    return {int(path.name, 16): path for path in top.glob("data/*/*")}


def sums_of(data_file):
    return data_file.parents[2] / "sums" / data_file.parent.name / data_file.name


def read_copy(data_file):
    """Checks the sums."""
    data, sums = data_file.read_bytes(), sums_of(data_file).read_bytes()
    length, _, is_open, header_sum = struct.unpack_from("QqQQ", sums)
    assert header_sum == _hash(sums[:24], int(data_file.name, 16))
    assert len(data) >= length if is_open else len(data) == length
    for at in range(0, length, BLOCK):
        block, place = data[at:at + BLOCK].ljust(BLOCK, b"\0"), 32 + at // BLOCK * 8
        wanted = (_hash(block) + at) % 2**64 | 1 if block != bytes(BLOCK) else 0
        assert int.from_bytes(sums[place:place + 8], "little") == wanted, f"the sum at {at} of {data_file}"
    return Copied(data[:length], bool(is_open))


def folders(job, node, stores=None):
    """The node's folder on one disk, and its second copy's."""
    stores = stores or job.stores
    return folder(job.host.path(stores[node])), folder(job.host.path(stores[partner(job, node)])) / "second"


def copy_file(job, node, ino):
    return objects_in(folders(job, node)[1]).get(ino)


def copied(job, node, ino):
    return read_copy(copy_file(job, node, ino))


def assert_data_copied(job, stores=None, only=None):
    """Each object that holds anything has a closed second copy that is equal to it, and there are no others."""
    for node in range(len(job.stores)):
        own, second = ({ino: path for ino, path in objects_in(top).items() if only in (None, ino)}
                       for top in folders(job, node, stores))
        assert set(second) <= set(own)
        for ino, path in own.items():
            copy = read_copy(second[ino]) if ino in second else Copied(b"", False)
            assert_same(copy.content, path.read_bytes(), f"node {node}'s copy of {ino:x}")
            assert not copy.is_open
