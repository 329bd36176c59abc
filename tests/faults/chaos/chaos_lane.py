"""A lane of the workload: a process that makes one call at a time, each on any node, and checks every answer.

Lanes share the directories, one made by each node, but not their names; so each knows what its own must hold.
"""

import collections
import errno
import fcntl
import hashlib
import itertools
import mmap
import multiprocessing
import os
import random
import struct
import time
import traceback
from contextlib import closing, suppress

from chaos_model import Content, Names, Protection, Wrong
from harness.files import CHUNK, KIB
from harness.kernel_io import Mapping

NODES = 4
DIRECTORIES = [f"d{node}" for node in range(NODES)]
# These make a listing take several calls, and must be in every one.
FIXTURES = {f"{number:0200}" for number in range(40)}
FAILURES = {errno.EIO, errno.ENOSPC, errno.ENOTCONN, errno.ECONNABORTED, errno.ESTALE}
# Each lane also has a directory that it seldom changes, so that nodes cache its listing and its absent names.
QUIET_S = 0.25
MOST_DOUBTS = 2
MOST_HELD = 4
MOST_BYTES = 3 * CHUNK
VIEWED_BYTES = 20 * KIB
NOWHERE = -1
PAUSE_S = 0.001
FAILED_PAUSE_S = 0.01

FORK = multiprocessing.get_context("fork")
Held = collections.namedtuple("Held", "fd node inode flags serial")


class Failed(Exception):
    """A call has failed in a way that a fault excuses."""


class Board:
    """What the test and a lane tell each other while that runs."""

    def __init__(self):
        self.running = FORK.RawValue("b", False)
        self.stopped_nodes = FORK.RawArray("b", NODES)
        self.nodes_lost = FORK.RawValue("b", False)
        self.losses = FORK.RawValue("q", 0)
        self.standing_in = FORK.RawValue("b", False)
        self.node = FORK.RawValue("i", NOWHERE)
        self.calls = FORK.RawValue("q", 0)


class Lane:
    def __init__(self, number, seed, mounts, board, patience_s, passthrough):
        self.passthrough = passthrough
        self.number, self.mounts, self.board, self.patience_s = number, mounts, board, patience_s
        self.random = random.Random(f"{seed} {number}")
        self.noise = self.random.randbytes(2 * CHUNK).replace(b"\0", b"\1")
        self.files = [Names([f"{top}/{kind}{number}" for top in DIRECTORIES]) for kind in "ab"]
        self.folders = Names([f"{top}/folder{number}" for top in DIRECTORIES])
        self.quiet = Names([f"{quiet_directory(number)}/{name}" for name in "abc"])
        self.watcher, self.quiet_since = 0, 0
        self.contents = collections.defaultdict(Content)
        self.protections = collections.defaultdict(Protection)
        self.serials = itertools.count()
        self.tops = {}
        self.held = []
        self.view = None
        self.lock_holder = None
        self.lock_may_linger = False
        self.history = collections.deque(maxlen=4000)
        self.counts = collections.Counter()
        self.longest_s = 0

    def call(self, node, what, function, *arguments, answers=(), **options):
        """Returns the result, or an OSError whose errno is among `answers`."""
        self.board.node.value = node
        began = time.time()
        try:
            result = function(*arguments, **options)
        except OSError as error:
            result = error
        took_s = time.time() - began
        self.board.node.value = NOWHERE
        self.board.calls.value += 1
        failed = isinstance(result, OSError) and result.errno not in answers
        shown = len(result) if isinstance(result, (bytes, list)) else result
        if isinstance(result, os.stat_result):
            shown = f"inode {result.st_ino} size {result.st_size} links {result.st_nlink}"
        self.history.append((began, took_s, node, what, str(shown)))
        self.longest_s = max(self.longest_s, took_s)
        self.counts[errno.errorcode[result.errno] if failed else "answered"] += 1
        if failed and result.errno not in FAILURES:
            raise Wrong(f"{what} gave {result}")
        if failed:
            if result.errno in (errno.ENOTCONN, errno.ECONNABORTED):
                self.forget_mount(node)
            raise Failed(f"{what} on node {node}: {result}")
        return result

    def any_node(self):
        nodes = [node for node in range(NODES) if not self.board.stopped_nodes[node]]
        return nodes[self.random.randrange(12) % len(nodes)]

    def forget_mount(self, node):
        for key in [key for key in self.tops if key[0] == node]:
            os.close(self.tops.pop(key))

    def top(self, node, directory):
        """A descriptor, since a path leads to the bare directory while a dead mount is being replaced."""
        if (node, ".") not in self.tops:
            fd = self.call(node, "find the mount", os.open, self.mounts[node], os.O_PATH)
            if mount_id(fd) == mount_id_of(self.mounts[node].parent):
                os.close(fd)
                raise Failed(f"node {node} has no mount")
            self.tops[node, "."] = fd
        if (node, directory) not in self.tops:
            self.tops[node, directory] = self.call(node, f"find {directory}", os.open, directory, os.O_PATH,
                                                   dir_fd=self.tops[node, "."])
        return self.tops[node, directory]

    def place(self, node, path):
        """(descriptor, name). Paths from the root all fail without node 0, so most start below it."""
        directory, name = path.split("/")
        return (self.top(node, "."), path) if self.random.random() < 0.2 else (self.top(node, directory), name)

    def close(self, fd, node):
        with suppress(Failed):
            self.call(node, f"close {fd}", os.close, fd)
            return True
        return False

    def close_held(self, held):
        if self.close(held.fd, held.node):
            self.protections[held.inode].closed(held.serial, self.board.losses.value)

    def may_be_incomplete(self, inode):
        """For good, or until the node that a stand-in serves is back."""
        protection = self.protections[inode]
        return protection.note(self.board.losses.value) or bool(protection.unsecured and self.board.standing_in.value)

    def check_size(self, inode, size):
        if not self.may_be_incomplete(inode):
            self.contents[inode].check_size(size)

    # Names

    def change(self, names, verb, functions):
        node, (path, other) = self.any_node(), self.random.sample(names.all, 2)
        if names.doubts >= MOST_DOUBTS:
            return self.look_up(names, node, path)
        top, name = self.place(node, path)
        if verb in ("link", "rename"):
            other_top, other_name = self.place(node, other)
            arguments, options = (name, other_name), {"src_dir_fd": top, "dst_dir_fd": other_top}
        else:
            arguments, options, other = (name,), {"dir_fd": top}, None
        try:
            result = self.call(node, f"{verb} {path} {other or ''}", functions[verb], *arguments, **options,
                               answers=(errno.ENOENT, errno.EEXIST))
        except Failed:
            names.change(verb, path, other, None)
            raise
        names.change(verb, path, other, getattr(result, "errno", 0))
        if isinstance(result, int):
            self.hold(names, path, result, node, os.O_RDWR)

    def change_file(self, names=None):
        def create(name, dir_fd):
            return os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=dir_fd)

        verb = self.random.choice(["make", "make", "remove", "link", "rename", "rename"])
        self.change(names or self.random.choice(self.files), verb,
                    {"make": create, "remove": os.unlink, "link": os.link, "rename": os.rename})

    def change_folder(self):
        self.change(self.folders, self.random.choice(["make", "remove", "rename"]),
                    {"make": os.mkdir, "remove": os.rmdir, "rename": os.rename})

    def look_up(self, names, node, path):
        top, name = self.place(node, path)
        info = self.call(node, f"stat {path}", os.stat, name, dir_fd=top, answers=[errno.ENOENT])
        if isinstance(info, OSError):
            return names.check_lookup(path, None)
        names.check_lookup(path, info.st_ino, None if names is self.folders else info.st_nlink)
        if names is not self.folders:
            self.check_size(info.st_ino, info.st_size)
        return info.st_ino

    def stat(self):
        names = self.random.choice([*self.files, self.folders])
        self.look_up(names, self.any_node(), self.random.choice(names.all))

    def listing(self, node, directory):
        fd = self.call(node, f"open {directory}", os.open, ".", os.O_RDONLY, dir_fd=self.top(node, directory))
        try:
            return self.call(node, f"list {directory}", os.listdir, fd)
        finally:
            self.close(fd, node)

    def list(self, directory=None):
        directory = directory or self.random.choice(DIRECTORIES)
        listed = self.listing(self.any_node(), directory)
        if not FIXTURES <= set(listed):
            raise Wrong(f"the listing of {directory} lacks {len(FIXTURES - set(listed))} names that never change")
        for names in [*self.files, self.folders]:
            names.check_listing(directory, listed, self.board.nodes_lost.value)

    def look_at_quiet(self, node):
        directory = quiet_directory(self.number)
        for path in self.quiet.all:
            self.look_up(self.quiet, node, path)
        self.quiet.check_listing(directory, self.listing(node, directory), self.board.nodes_lost.value)

    def watch_quiet(self):
        """One node looks again and again, and once more right after a change, even if it is stopped by then."""
        if time.monotonic() < self.quiet_since + QUIET_S:
            return None if self.board.stopped_nodes[self.watcher] else self.look_at_quiet(self.watcher)
        watcher, self.watcher = self.watcher, self.any_node()
        if not self.board.stopped_nodes[watcher]:
            self.look_at_quiet(watcher)
        try:
            for _ in range(3):
                self.change_file(self.quiet)
        finally:
            self.quiet_since = time.monotonic()
        self.look_at_quiet(watcher)

    # Content

    def hold(self, names, path, fd, node, flags):
        try:
            inode = self.call(node, f"fstat {fd}", os.fstat, fd).st_ino
        except Failed:
            self.close(fd, node)
            raise
        names.check_lookup(path, inode)
        self.held.append(Held(fd, node, inode, flags, next(self.serials)))
        if self.passthrough and flags != os.O_RDONLY:
            self.protections[inode].begin_writing(self.held[-1].serial, self.board.losses.value)

    def open(self, names=None, path=None, flags=None):
        names, node = names or self.random.choice(self.files), self.any_node()
        path = path or self.random.choice(names.all)
        if flags is None:
            flags = self.random.choice([os.O_RDWR, os.O_RDWR, os.O_RDWR | os.O_APPEND, os.O_RDONLY])
        top, name = self.place(node, path)
        fd = self.call(node, f"open {path} with {flags:o}", os.open, name, flags, dir_fd=top, answers=[errno.ENOENT])
        if isinstance(fd, OSError):
            return names.check_lookup(path, None)
        self.hold(names, path, fd, node, flags)

    def let_go(self, held):
        self.held.remove(held)
        self.close_held(held)

    def any_offset(self):
        """Mostly small; else about the end of a chunk, so that files span nodes at little cost."""
        chunk = self.random.choice([0, 0, 0, 1, 1, 2])
        return max(chunk * CHUNK + self.random.randrange(-12 * KIB, 12 * KIB), 0)

    def read(self, held, offset=None, length=None):
        offset = self.any_offset() if offset is None else offset
        length = length or self.random.choice([100, 20 * KIB, 20 * KIB, 64 * KIB, CHUNK + 30 * KIB])
        got = self.call(held.node, f"read {held.inode} by {held.fd} at {offset} for {length}", os.pread, held.fd,
                        length, offset)
        content = self.contents[held.inode]
        # The kernel splits a long read, and a cached one at pages, and hands back the first parts if a later one fails.
        # The rest must follow.
        while 0 < len(got) < length and offset + len(got) < content.size and (
                len(got) >= CHUNK // 2 or held.flags == os.O_RDONLY and (offset + len(got)) % mmap.PAGESIZE == 0):
            more = self.call(held.node, f"read {held.inode} on", os.pread, held.fd, length - len(got),
                             offset + len(got))
            got += more
            if not more:
                break
        content.check_read(offset, len(got) if self.may_be_incomplete(held.inode) else length, got)
        return got

    def may_change(self, held):
        return (held.flags != os.O_RDONLY and self.contents[held.inode].doubts < MOST_DOUBTS and
                not self.may_be_incomplete(held.inode))

    def write(self, held, offset=None):
        content, appends = self.contents[held.inode], held.flags & os.O_APPEND
        if not self.may_change(held) or appends and (content.may_be_torn_at_the_end() or content.size > MOST_BYTES):
            return self.read(held)
        long = not appends and self.random.random() < 0.04
        start, length = self.random.randrange(CHUNK // 2), CHUNK + 9 if long else self.random.randrange(1, 20 * KIB)
        data = self.noise[start:start + length]
        offset = self.any_offset() if offset is None and not appends else offset
        ranges = self.protections[held.inode].begin_writing(held.serial, self.board.losses.value)
        try:
            taken = self.call(held.node, f"write {held.inode} by {held.fd} at {offset} for {length}", os.pwrite,
                              held.fd, data, offset or 0)
        except Failed:
            content.write(offset, data, False)
            raise
        if not appends:
            ranges.append((offset, offset + taken))
        content.write(offset, data[:taken], True)
        content.write(None if appends else offset + taken, data[taken:], False)

    def truncate(self, held):
        size = self.random.choice([0, self.any_offset()])
        if not self.may_change(held):
            return self.read(held)
        self.resize(held, size)

    def resize(self, held, size):
        content = self.contents[held.inode]
        self.protections[held.inode].truncate(size)
        try:
            self.call(held.node, f"truncate {held.inode} by {held.fd} to {size}", os.ftruncate, held.fd, size)
        except Failed:
            content.truncate(size, False)
            raise
        content.truncate(size, True)

    def measure(self, held):
        size = self.call(held.node, f"fstat {held.inode} by {held.fd}", os.fstat, held.fd).st_size
        self.check_size(held.inode, size)

    def use_file(self):
        usable = [held for held in self.held if not self.board.stopped_nodes[held.node]]
        if not usable:
            return self.open()
        held = self.random.choice(usable)
        if len(self.held) > MOST_HELD:
            return self.let_go(held)
        try:
            self.random.choices([self.write, self.read, self.truncate, self.measure, self.let_go],
                                [10, 10, 2, 2, 1])[0](held)
        except Failed:
            if self.random.random() < 0.3:
                self.let_go(held)
            raise

    # Pages that a kernel keeps

    def open_apart(self, names, path, node, flags):
        """A descriptor that no other step uses, or None if there is no such file."""
        top, name = self.place(node, path)
        fd = self.call(node, f"open {path} with {flags:o}", os.open, name, flags, dir_fd=top, answers=[errno.ENOENT])
        if isinstance(fd, OSError):
            return names.check_lookup(path, None)
        self.hold(names, path, fd, node, flags)
        return self.held.pop()

    def read_and_map(self, held):
        """A mapping ends where a page cannot be had, and may lag behind a writer that passes through."""
        def load(length):
            with closing(Mapping(held.fd, length, False)) as mapping:
                return mapping.load(length, 0)

        content, length = self.contents[held.inode], len(self.read(held, 0, VIEWED_BYTES))
        if length and not content.doubts and not self.passthrough:
            got = self.call(held.node, f"map {held.inode} by {held.fd}", load, length, answers=[errno.ENODEV])
            if isinstance(got, bytes):
                content.check_read(0, len(got), got)

    def end_view(self):
        view, self.view = self.view, None
        if view:
            self.close(view[2].fd, view[2].node)

    def change_viewed(self, names, path):
        held = self.open_apart(names, path, self.any_node(), os.O_RDWR)
        if held:
            try:
                self.truncate(held) if self.random.random() < 0.1 else self.write(held, 0)
            finally:
                self.close_held(held)

    def use_view(self):
        """One node reads a file, another changes it, and the first reads again, even if it is stopped or cut off."""
        if self.view:
            names, path, held = self.view
            self.change_viewed(names, path)
            self.read_and_map(held)
            if self.random.random() < 0.5:
                return
            self.end_view()
            node = held.node
            if self.board.stopped_nodes[node] or self.random.random() < 0.3:
                return
            self.change_viewed(names, path)
        else:
            names, node = self.random.choice(self.files), self.any_node()
            path = self.random.choice(names.all)
        if held := self.open_apart(names, path, node, os.O_RDONLY):
            self.view = names, path, held
            self.read_and_map(held)

    def use_view_or_end_it(self):
        try:
            self.use_view()
        except Failed:
            if self.random.random() < 0.3:
                self.end_view()
            raise

    # Locks

    def unlock(self):
        (fd, node), self.lock_holder = self.lock_holder, None
        try:
            self.call(node, f"unlock {fd}", set_lock, fd, fcntl.F_UNLCK)
        except Failed:
            self.lock_may_linger = True
            raise
        finally:
            self.close(fd, node)

    def try_lock(self):
        """Returns whether the lane's lock was free."""
        node = self.any_node()
        top, name = self.place(node, lock_path(self.number))
        fd = self.call(node, "open the lock", os.open, name, os.O_RDWR, dir_fd=top)
        try:
            refused = self.call(node, f"lock {fd}", set_lock, fd, fcntl.F_WRLCK, answers=[errno.EAGAIN])
        except Failed:
            self.lock_may_linger = True
            self.close(fd, node)
            raise
        if refused:
            self.close(fd, node)
            if not self.lock_holder and not self.lock_may_linger:
                raise Wrong("a lock that nobody holds was refused")
            return False
        former, self.lock_holder, self.lock_may_linger = self.lock_holder, (fd, node), False
        if former:
            self.check_has_lost_lock(*former)
        return True

    def check_has_lost_lock(self, fd, node):
        """No daemon sees a write that passes through, so there it is the flush that must fail."""
        try:
            self.call(node, f"write under the lost lock {fd}", os.pwrite, fd, b"x", 0)
            if self.passthrough:
                self.call(node, f"flush under the lost lock {fd}", os.fsync, fd)
        except Failed:
            self.counts["locks taken from a lost holder"] += 1
        else:
            raise Wrong("two descriptors hold one lock")
        finally:
            self.close(fd, node)

    def use_lock(self):
        if self.lock_holder and not self.board.stopped_nodes[self.lock_holder[1]] and self.random.random() < 0.3:
            self.unlock()
        else:
            self.try_lock()

    # What the test asks for

    def run(self):
        actions = {self.use_file: 20, self.change_file: 10, self.open: 4, self.stat: 4, self.change_folder: 3,
                   self.use_lock: 3, self.list: 1, self.watch_quiet: 4}
        actions[self.use_view_or_end_it] = 6
        while self.board.running.value:
            try:
                self.random.choices(list(actions), actions.values())[0]()
                time.sleep(PAUSE_S)
            except Failed:
                time.sleep(FAILED_PAUSE_S)

    def insist(self, function, *arguments):
        """Nodes take a moment to come back, and on a busy machine may be lost once more."""
        deadline = time.monotonic() + self.patience_s
        while True:
            try:
                return function(*arguments)
            except Failed as failure:
                if time.monotonic() > deadline:
                    raise Wrong(f"{self.patience_s} s after the faults have ended, {failure}") from None
                time.sleep(0.02)

    def read_whole(self, names, path):
        self.open(names, path, os.O_RDONLY)
        held = self.held[-1]
        try:
            return self.read(held, 0, self.contents[held.inode].size + 1)
        finally:
            self.let_go(held)

    def read_through(self, held):
        """What a program gets that reads to the end. None if that ends in EIO."""
        got = b""
        while more := self.call(held.node, f"read {held.inode} through", os.pread, held.fd, CHUNK, len(got),
                                answers=[errno.EIO]):
            if isinstance(more, OSError):
                self.contents[held.inode].check_read(0, len(got), got)
                return None
            got += more
        self.contents[held.inode].check_read(0, self.contents[held.inode].size + 1, got)
        return got

    def empty_incomplete(self, names, path):
        """It has all that was secured, and does not pass for whole unless it is."""
        held = self.open_apart(names, path, self.any_node(), os.O_RDWR)
        try:
            for start, end in self.protections[held.inode].secured:
                if len(self.read(held, start, end - start)) < end - start:
                    raise Failed(f"{path} lacks some of the bytes from {start} to {end}, which were acknowledged")
            self.counts["incomplete files" if self.read_through(held) is None else "open files that were whole"] += 1
            self.resize(held, 0)
        finally:
            self.close(held.fd, held.node)
        del self.protections[held.inode]

    def take_free_lock(self):
        if self.lock_holder:
            self.unlock()
        if not self.try_lock():
            raise Failed("the lock of a lost holder has not been released")

    def settle(self, closes_all):
        """With every node back: checks all that the lane has, and returns {path: its digest, or None for a folder}."""
        found, named = {}, set()
        self.end_view()
        for held in [held for held in self.held if self.may_be_incomplete(held.inode)]:
            self.let_go(held)
        for names in [*self.files, self.folders, self.quiet]:
            inodes = {path: self.insist(lambda: self.look_up(names, self.any_node(), path)) for path in names.all}
            names.settle({path: inode for path, inode in inodes.items() if inode})
            named |= set(inodes.values())
            for path in filter(inodes.get, inodes):
                found[path] = None
                if names is not self.folders:
                    if self.may_be_incomplete(inodes[path]):
                        self.insist(self.empty_incomplete, names, path)
                    data = self.insist(self.read_whole, names, path)
                    self.contents[inodes[path]].settle(data)
                    found[path] = digest(data)
        for directory in DIRECTORIES:
            self.insist(self.list, directory)
        self.insist(lambda: self.look_at_quiet(self.any_node()))
        self.insist(self.take_free_lock)
        for held in [held for held in self.held if closes_all or self.contents[held.inode].doubts]:
            self.let_go(held)
        if closes_all:
            self.insist(lambda: self.lock_holder and self.unlock())
            for node in range(NODES):
                self.forget_mount(node)
        for inode in set(self.contents) - named - {held.inode for held in self.held}:
            del self.contents[inode]
            self.protections.pop(inode, None)
        return found

    def figures(self):
        return self.counts, self.longest_s

    def story(self):
        return list(self.history)


def digest(data):
    return f"{len(data)} bytes, {hashlib.blake2s(data, digest_size=8).hexdigest()}"


def quiet_directory(number):
    return f"quiet{number}"


def lock_path(number):
    return f"{DIRECTORIES[number % NODES]}/lock{number}"


def set_lock(fd, kind):
    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", kind, os.SEEK_SET, 0, 0, 0))


def mount_id(fd):
    with open(f"/proc/self/fdinfo/{fd}") as info:
        return next(line for line in info if line.startswith("mnt_id"))


def mount_id_of(path):
    fd = os.open(path, os.O_PATH)
    try:
        return mount_id(fd)
    finally:
        os.close(fd)


def serve(pipe, *arguments):
    """Calls the methods that the test names, and sends back (result, None) or (None, what went wrong)."""
    # The namespaces end when the last copy of their pipes is closed.
    os.closerange(3, pipe.fileno())
    os.closerange(pipe.fileno() + 1, 1 << 16)
    lane = Lane(*arguments)
    with suppress(EOFError):
        while True:
            method, *values = pipe.recv()
            try:
                pipe.send((getattr(lane, method)(*values), None))
            except Exception as error:
                pipe.send((None, str(error) if isinstance(error, Wrong) else traceback.format_exc()))
    os._exit(0)
