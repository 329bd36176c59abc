"""What a file system may answer. An operation that returned has happened. One that failed may have, wholly or (a write)
in part, and may do so later; but never after a later change of the same thing has returned, nor after settle()."""

import errno
import itertools


class Wrong(AssertionError):
    """An answer that no outcome of the failed operations explains."""


def _resized(data, size):
    return data[:size].ljust(size, b"\0")


def _written(data, offset, new):
    offset = len(data) if offset is None else offset
    return _resized(data, offset) + new + data[offset + len(new):]


def _first_stray(got, layers):
    """Where `got` first has a byte that no layer has there, or None."""
    for start in range(0, len(got), 512):
        piece, choices = got[start:start + 512], [layer[start:start + 512] for layer in layers]
        if not any(choice.startswith(piece) for choice in choices):
            for at in range(len(piece)):
                if not any(choice[at:at + 1] == piece[at:at + 1] for choice in choices):
                    return start + at
    return None


class Content:
    """One file. Each failed truncation doubles the worlds; each failed write doubles the layers of every world. The
    file is one of the worlds, and each of its bytes is that of some layer there."""

    def __init__(self):
        self.settle(b"")

    def settle(self, data):
        self.worlds = [[data]]
        self.doubts = 0

    @property
    def size(self):
        return max(len(layer) for world in self.worlds for layer in world)

    def may_be_torn_at_the_end(self):
        return any(len({len(layer) for layer in world}) > 1 for world in self.worlds)

    def write(self, offset, data, returned):
        """An offset of None appends."""
        if not data:
            return
        self.doubts += not returned
        self.worlds = [[_written(layer, offset, data) for layer in world] + ([] if returned else world)
                       for world in self.worlds]

    def truncate(self, size, returned):
        self.doubts += not returned
        cut = [[_resized(layer, size) for layer in world] for world in self.worlds]
        self.worlds = cut + ([] if returned else self.worlds)

    def check_size(self, size):
        if not any(min(map(len, world)) <= size <= max(map(len, world)) for world in self.worlds):
            raise Wrong(f"the size is {size}, not one of {self._sizes()}")

    def check_read(self, offset, length, got):
        faults = []
        for world in self.worlds:
            layers = [layer[offset:offset + length] for layer in world]
            if got in layers:
                return
            if not min(map(len, layers)) <= len(got) <= max(map(len, layers)):
                faults.append(f"{len(got)} bytes, not {sorted(set(map(len, layers)))}")
            elif (at := _first_stray(got, layers)) is not None:
                faults.append(f"at {offset + at} {got[at:at + 8].hex()}, not {[x[at:at + 8].hex() for x in layers]}")
            else:
                return
        raise Wrong(f"a read of {length} at {offset} gave {'; or '.join(faults)}; sizes {self._sizes()}")

    def _sizes(self):
        return [[len(layer) for layer in world] for world in self.worlds]


class Protection:
    """What of one file must survive the loss of a node with its store: the writes whose descriptor was closed with
    success. While there are others, a loss makes it incomplete, and any byte but those may give EIO."""

    def __init__(self):
        self.unsecured = {}
        self.secured = []
        self.losses_then = 0
        self.incomplete = False

    def note(self, losses):
        """`losses` rises when a loss begins, and again when it is mended. Returns whether the file is incomplete."""
        self.incomplete |= bool(self.unsecured) and (losses != self.losses_then or losses % 2 == 1)
        self.losses_then = losses
        return self.incomplete

    def begin_writing(self, writer, losses):
        """Returns the list of the writer's ranges, to which those that return are added."""
        self.note(losses)
        return self.unsecured.setdefault(writer, [])

    def closed(self, writer, losses):
        self.note(losses)
        self.secured = [*self.secured, *self.unsecured.pop(writer, [])][-16:]

    def truncate(self, size):
        for ranges in [self.secured, *self.unsecured.values()]:
            ranges[:] = [(start, min(end, size)) for start, end in ranges if start < size]


def _apply(names, change):
    """Returns the errno that POSIX gives, or 0, and the names afterwards."""
    verb, name, other = change
    names = dict(names)
    if verb == "make":
        if name in names:
            return errno.EEXIST, None
        names[name] = other
    elif name not in names:
        return errno.ENOENT, None
    elif verb == "remove":
        del names[name]
    elif verb == "link":
        if other in names:
            return errno.EEXIST, None
        names[other] = names[name]
    elif names.get(other) != names[name]:
        names[other] = names.pop(name)
    return 0, frozenset(names.items())


class Names:
    """A few names, as the set of states that they may be in: {name: inode}, and the failed changes that are still to
    come. An inode whose number nobody has seen yet has a negative one."""

    def __init__(self, names):
        self.all = names
        self.numbers = itertools.count(1)
        self.seen = set()
        self.settle({})

    def settle(self, inodes):
        self.states = {(frozenset(inodes.items()), frozenset())}
        self.doubts = 0
        self.renamed = set()

    def _outcomes(self):
        found, work = set(self.states), list(self.states)
        while work:
            names, pending = work.pop()
            for item in pending:
                error, after = _apply(names, item[1])
                if not error and (state := (after, pending - {item})) not in found:
                    found.add(state)
                    work.append(state)
        return found

    def _keep(self, states, what):
        if not states:
            raise Wrong(f"{what}, but the names are one of {sorted(sorted(names) for names, _ in self._outcomes())}")
        self.states = states

    def change(self, verb, name, other, error):
        """`verb` is make, remove, link or rename. `error` is 0, ENOENT or EEXIST; or None for a failure."""
        number = next(self.numbers)
        change = (verb, name, -number if verb == "make" else other)
        if verb == "rename" and not error:
            self.renamed.add(name)
        if error is None:
            self.doubts += 1
            self.states = {(names, pending | {(number, change)}) for names, pending in self.states}
            return
        states = set()
        for names, pending in self._outcomes():
            wanted, after = _apply(names, change)
            if wanted == error == 0 and after != names:
                touched = {name, other} - {None}
                states.add((after, frozenset(item for item in pending if not touched & set(item[1][1:]))))
            elif wanted == error:
                states.add((names, pending))
        self._keep(states, f"{verb} {name} {other or ''} gave {errno.errorcode.get(error, 'success')}")

    def check_lookup(self, name, inode, links=None):
        """An inode of None says that the name is missing."""
        states = set()
        for names, pending in self._outcomes():
            wanted = dict(names).get(name)
            if inode and wanted and wanted < 0 and inode not in self.seen:
                names = frozenset((each, inode if number == wanted else number) for each, number in names)
            elif wanted != inode:
                continue
            if links in (None, sum(number == inode for _, number in names)):
                states.add((names, pending))
        self._keep(states, f"{name} is inode {inode} with {links} links")
        self.seen.add(inode)

    def check_listing(self, directory, listed, nodes_lost=False):
        """While the node that decided a rename is lost, the old name may still be listed: a stated limit."""
        def inside(names):
            return {name for name in names if name.startswith(f"{directory}/")}

        found = inside(self.all) & {f"{directory}/{name}" for name in listed}
        certain = found - self.renamed if nodes_lost else found
        self._keep({state for state in self._outcomes() if certain <= inside(dict(state[0])) <= found},
                   f"{directory} lists {sorted(found)}")
