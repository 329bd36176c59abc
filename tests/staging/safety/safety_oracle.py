"""What StageFS promises its users, as checks on what is found outside the mount. It knows nothing of how that is done.

1. Nothing unsaved is deleted unless the user said so.
2. A file is replaced without a copy only by its own, whole successor.
   An early copy goes only if the job has removed or renamed its file, and with --delete so does any copy of that.
3. A copy is never more open, or less the project's, than the user chose.

Every write makes a version that differs from all others. A file holds a version if it starts with it, since a file that
only grew may replace its own beginning. Where the job and a colleague both append, each one's part may lie among the
other's.
"""

import re
import shutil
from collections import defaultdict

from safety_tree import ACL_OWNING_GROUP, NAMES, OLD_ACCESS_S, Rights, make_directories, rights_of


def label(version):
    return b"+".join(dict.fromkeys(re.findall(rb"v\d+(?= )", version))).decode()


def is_private(rights):
    return not rights.mode or rights.mode.endswith("00")


def without_acl(rights):
    """Only the mode, in which the owning group's entry takes the place of the mask."""
    [granted] = [bits for tag, bits, _ in rights.acl[0] if tag == ACL_OWNING_GROUP] or [7]
    return Rights(f"{int(rights.mode, 8) & (~0o070 | granted << 3):o}", None, None)


class Versions:
    """The first two promises. Names are relative to the mount, and to the directory that it is staged from and to."""

    def __init__(self):
        self.serials = {}  # of the whole versions
        self.arrived = set()  # those that have been outside, whole or not
        self.owed = {}  # {whole version: name}: it must be outside somewhere
        self.successors = []  # (name, version, the versions that it may replace if it is whole)
        self.at_name = {}
        self.appended = []  # (what a colleague found, what they appended), while a cache had the file
        self.start_job()

    def start_job(self):
        self.seen = defaultdict(set)  # by name: what the job has read or written there
        self.work = {}  # {version: name}: what the job wrote, and has not dropped since
        self.early = set()  # versions that only an early pass can have brought to their names
        self.unconfirmed = set()  # versions whose copies do not count as saved
        self.given_up = set()  # early ones that the job has removed or renamed, so that their copies may go

    def holds(self, contents, version):
        def without_theirs(content):
            for _, piece in (row for row in self.appended if version.startswith(row[0]) and row[1] not in version):
                content = content.replace(piece, b"", 1)
            return content

        return any(content and (content.startswith(version) or without_theirs(content).startswith(version))
                   for content in contents)

    def within(self, content):
        return {version for version in self.serials if self.holds([content], version)}

    def close(self, version):
        self.serials.setdefault(version, len(self.serials))

    def read(self, name, content):
        self.seen[name] |= self.within(content)

    def take_in(self, name, content):
        """The mount now shows what a colleague has made of the file, which stands for all that it holds."""
        held = self.within(content)
        self.close(content)
        if any([self.work.pop(version) for version in held if self.work.get(version) == name]):
            self.work[content] = name
        self.read(name, content)

    def put(self, name, version, old, is_work=True):
        """The job writes or renames `version` to a name that had `old`."""
        self.work.pop(old, None)
        # A version that never got out leaves it to its own successor to replace those before it, also after a rename.
        earlier = {each for _, new, replaced in self.successors if new == old and old not in self.arrived
                   for each in replaced}
        self.successors.append((name, version, (self.seen[name] | earlier) - {version}))
        self.seen[name].add(version)
        if is_work:
            self.work[version] = name

    def release(self, versions):
        for version in versions:
            self.owed.pop(version, None)

    def confirm(self, versions):
        self.early -= versions
        self.given_up -= versions

    def needs_saving(self):
        return self.unsaved().keys() | self.unconfirmed

    def unsaved(self):
        return {version: name for version, name in self.work.items() if version not in self.arrived}

    def _note_arrivals(self, contents, at_name):
        for version in {*self.serials, *(version for _, version, _ in self.successors)} - self.arrived:
            if self.holds(contents, version):
                self.arrived.add(version)
                if version in self.serials:
                    self.owed[version] = self.work.get(version, "a file")
        self.owed |= {content: name for name, content in at_name.items()
                      if content in self.serials and content != self.at_name.get(name)}
        self.at_name = at_name

    def _is_superseded(self, old, in_case):
        for name, version, replaced in self.successors:
            if old in replaced:
                # What was kept for the sake of a torn file is needed only until the name has a later whole one.
                later = [new for new in self.within(self.at_name.get(name)) if self.serials[new] > self.serials[old]]
                if later or (version in self.serials and self.holds(in_case, version)):
                    return True
        return False

    def check_outside(self, outside, case):
        contents, in_case = ([entry.content for entry in found.values()] for found in (outside, case))
        self._note_arrivals(contents, {name: case[name].content for name in NAMES if name in case})
        self.release([version for version in self.owed if self._is_superseded(version, in_case)])
        self.release([version for version in self.given_up if not self.holds(contents, version)])
        for version, name in self.owed.items():
            assert self.holds(contents, version), f"replaced without a copy: {label(version)} of {name}"

    def check_mount(self, mount):
        """What is unsaved is still there, under whatever name."""
        for version, name in self.unsaved().items():
            assert self.holds(mount.values(), version), f"replaced on the mount: the unsaved {label(version)} of {name}"
        self.work = {content: name for name, content in mount.items() if content in self.work}
        for name, content in mount.items():
            self.read(name, content)

    def check_saved(self, outside, chosen, when):
        for version, name in self.work.items():
            assert not chosen(version, name) or self.holds([entry.content for entry in outside.values()], version), (
                f"not saved {when}: {label(version)} of {name}")


class Permissions:
    """The third promise. What a direct write would have got is found by making one, in a twin of the directory."""

    def __init__(self, twin):
        self.twin = twin
        self.last = {}
        self.public = set()  # versions that have been under a name that was not private
        self.start_job()

    def start_job(self):
        self.chosen = defaultdict(set)  # by name: what the job has asked for, in place of what is outside
        self.if_new = defaultdict(set)  # what it may have if there was nothing outside
        self.made = {}
        self.renamed = {}  # {old name: new name}

    def _direct(self, name, mode):
        if not self.twin.exists():
            make_directories(self.twin)
        path = self.twin / name
        path.parent.mkdir(exist_ok=True)
        path.touch(mode) if mode else path.mkdir(exist_ok=True)
        rights = rights_of(path)
        if mode:
            path.unlink()
        shutil.rmtree(self.twin / "new", ignore_errors=True)
        return rights

    def make(self, name, mode=None, in_place_of_another=False):
        """The job makes a file, or with no mode a directory, under the present umask."""
        rights = self._direct(name, mode)
        self.made[name] = mode
        self.if_new[name].add(rights)
        if in_place_of_another or (mode and is_private(rights)):
            self.chosen[name].add(rights)

    def chmod(self, name, mode):
        self.chosen[name].add(Rights(f"{mode:o}", None, None))

    def _allowed_if_new(self, name):
        """A file that was outside before may also come back as a new one, without its ACL or what that granted."""
        direct = {self._direct(name, 0o666)._replace(mode=None)} if name in NAMES else set()
        return self.if_new[name] | direct | {without_acl(rights) for rights in self.if_new[name]}

    def rename(self, old, new):
        self.made[new] = self.made.get(old, 0o666)
        self.renamed = {name: new if now == old else now for name, now in {**self.renamed, old: old}.items()}
        self.chosen[new] |= self.chosen[old] | self._allowed_if_new(old) | {self._direct(new, self.made[new])}
        # An input gets in a new place what cp would give it there.
        self.chosen[new] |= {self._direct(new, int(rights.mode, 8)) for rights in self.if_new[old]}

    def take_back(self, name):
        """An early copy may go, and what was there before it return; the next file there starts from that."""
        self.chosen[name] |= self._allowed_if_new(name)

    def rescue(self, names):
        """A rescue cannot know that a target which differs is this file's, and opens it no further than it has been."""
        for name in names:
            self.chosen[name] |= {Rights(rights.mode, None, None) for rights in self.if_new[name] if is_private(rights)}
            if name in self.renamed.values() and name in self.last:
                limit = int(self.last[name].mode, 8) | 0o700
                self.chosen[name] |= {Rights(f"{int(rights.mode, 8) & limit:o}", None, None)
                                      for rights in self.chosen[name] if rights.mode}

    def accept(self, name, path, is_another_file=False):
        """Someone outside has changed this. In place of another file, the job's may return with its own rights."""
        if is_another_file:
            self.chosen[name] |= self._allowed_if_new(name)
            # The job's file, which gave others nothing, gives them nothing in its place either.
            if path.exists() and any(rights.mode.endswith("0") for rights in self.if_new[name]):
                self.chosen[name].add(Rights(rights_of(path).mode[:-1] + "0", None, None))
        self.last.pop(name, None)
        if path.exists():
            self.last[name] = rights_of(path)
            self.if_new[name].add(self.last[name])
            # A rename that has yet to be written back takes their change along.
            if name in self.renamed:
                self.chosen[self.renamed[name]].add(self.last[name])

    def check(self, case, settled):
        """New directories may get their rights last, so they count only if no transfer or write-back is unfinished."""
        for name in (name for name in (".", "d", "new", *NAMES) if name in case):
            rights = case[name].rights
            if name not in self.last and case[name].content is None and not settled:
                continue
            allowed = self.chosen[name] | ({self.last[name]} if name in self.last else self._allowed_if_new(name))
            for field, value, *choices in zip(Rights._fields, rights, *allowed):
                assert value in choices, f"wrong rights: {name} has the {field} {value}, and not one of {choices}"
            self.if_new[name].add(rights)
        self.last = {name: case[name].rights for name in (".", "d", "new", *NAMES)
                     if name in case and (settled or name in self.last or case[name].content is not None)}

    def check_copies(self, outside, versions):
        """What was always private stays so, under whatever name it is kept or saved."""
        for name in NAMES:
            if not all(map(is_private, self.chosen[name] | self.if_new[name])):
                self.public |= versions.seen[name] | {versions.at_name.get(name)}
        for name, entry in outside.items():
            assert is_private(entry.rights) or entry.content in self.public or entry.content not in versions.arrived, (
                f"wrong rights: {name} exposes the private {label(entry.content)}")


def check_access_times(case, work):
    for name, entry in case.items():
        assert entry.content not in work or entry.access_s > OLD_ACCESS_S, f"wrong rights: {name} seems long unused"
