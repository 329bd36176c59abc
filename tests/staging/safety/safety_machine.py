"""A user who runs one job after another on one directory, and a colleague who edits it, in a seeded random order."""

import itertools
import os
import random
import shlex
import shutil
import signal
import time
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from subprocess import DEVNULL

import safety_tree
from safety_oracle import Permissions, Versions, check_access_times, label
from safety_tree import NAMES

from harness import signals
from harness.agent import Agent
from harness.files import MIB
from harness.host import wait_until
from harness.job import Job
from harness.runs import Passes
from harness.staging import worker_of

SCRATCH = "x.tmp"
STEPS = {}


def step(weight, when):
    def register(method):
        STEPS[method] = weight, when
        return method

    return register


def no_job(machine):
    return machine.state == "none"


def stopped(machine):
    return machine.state == "kept"


def running(machine):
    return machine.state == "running"


def staging(machine):
    return running(machine) and not machine.backing


def backed(machine):
    return running(machine) and machine.backing


class Machine:
    """`state` is "none", "running" or "kept". `program` writes on the mount; under `stagectl run` it is the command."""

    def __init__(self, directory, seed):
        self.random = random.Random(seed)
        self.serials = itertools.count(1)
        self.directory, self.run_log = directory, directory / "run.log"
        self.outside, self.case = directory / "outside", directory / "outside/case"
        self.job = Job(directory / "job", 2)
        self.versions, self.permissions = Versions(), Permissions(directory / "twin")
        self.state, self.program, self.run, self.held = "none", None, None, {}
        self.backing, self.settled, self.passes = False, True, None
        self.watched, self.unseen, self.no_logs = False, set(), set()
        self.outside.mkdir()
        safety_tree.populate(self.case, self.whole_content)
        for name in (".", "d", *NAMES):
            self.permissions.accept(name, self.case / name)
        self.check()

    def take_step(self):
        steps = [method for method, (_, when) in STEPS.items() if when(self)]
        self.random.choices(steps, [STEPS[method][0] for method in steps])[0](self)
        self.check()

    def check(self):
        self.found = safety_tree.scan(self.outside)
        case = {os.path.relpath(name, "case"): entry for name, entry in self.found.items()
                if Path(name).is_relative_to("case")}
        self.versions.check_outside(self.found, case)
        for name in self.held.keys() & self.no_logs & case.keys() if backed(self) else ():
            assert case[name].content != self.held[name], f"the open {name} passes for a finished one"
        self.permissions.check(case, self.settled)
        self.permissions.check_copies(self.found, self.versions)
        check_access_times(case, self.versions.work)
        if staging(self):
            self.versions.check_mount(mount := safety_tree.contents(self.mount()))
            self.removed -= mount.keys()

    def close(self):
        for name, entry in sorted(self.found.items()):
            self.say(f"at the end: {entry.rights.mode} {name} {label(entry.content or b'')}")
        if self.program:
            signals.kill(self.program_pid)
            self.program.kill()
        self.job.destroy()
        os.umask(0o022)
        os.environ.pop("STAGEFS_TEST_WATCH_MS", None)

    # What the steps are made of.

    def say(self, *words):
        print(" ".join(map(str, words)).replace(f"{self.directory}/", ""))

    def say_result(self, output, status):
        for line in [*output.splitlines(), *[f"exit {status}"] * bool(status)]:
            self.say("   ", line)

    def chance(self, probability):
        return self.random.random() < probability

    def some(self, *options):
        return [option for option in options if self.chance(0.15)]

    def mount(self):
        return self.random.choice(self.job.mounts)

    def new_content(self):
        line = b"v%d \n" % next(self.serials)
        return line * (MIB // 3 if self.chance(0.05) else self.random.randint(1, 300))

    def whole_content(self, start=b""):
        content = start + self.new_content()
        self.versions.close(content)
        return content

    def new_target(self):
        return self.outside / f"other{next(self.serials)}"

    def stagectl(self, *words, statuses=(0,)):
        self.say("stagectl", shlex.join(map(str, words)))
        done = self.job.stagectl(*words, status=None, cwd=self.outside)
        self.say_result(done.stdout + done.stderr, done.returncode)
        assert done.returncode in statuses, f"{words[0]} exited with {done.returncode}"
        return done

    def is_scratch(self, name):
        return name == SCRATCH and self.excludes

    def check_all_saved(self, when):
        self.check()
        unsaved = self.versions.needs_saving()
        self.versions.check_saved(self.found, lambda version, name: version in unsaved and not self.is_scratch(name),
                                  when)

    def check_modes_arrived(self):
        for name, mode in self.modes.items():
            if name not in self.edited and not self.is_scratch(name) and (self.mount() / name).exists():
                assert (self.case / name).stat().st_mode & 0o777 == mode, f"wrong rights: {name} lacks the job's chmod"

    def has_stores(self):
        return any(any(store.iterdir()) for store in self.job.stores)

    # Jobs and their programs.

    def new_job(self):
        self.backing = self.chance(0.35)
        self.excludes = self.chance(0.3)
        self.edited, self.unflushed, self.vacated, self.modes = set(), set(), set(), {}
        self.removed = set()  # the names that the job itself has left empty
        self.had_passes = False
        self.interrupted = False  # whether a stage-out may have failed
        self.versions.start_job()
        self.permissions.start_job()
        self.say(f"\numask {(mask := 0o077 if self.chance(0.2) else 0o022):03o}")
        os.umask(mask)

    def up_options(self):
        """A cache sees a colleague's change at once, or else as late as can be: never."""
        self.watched, self.unseen, self.touched = self.backing and no_job(self) and self.chance(0.6), set(), set()
        os.environ["STAGEFS_TEST_WATCH_MS"] = "0" if self.watched else "-1"
        self.say("STAGEFS_TEST_WATCH_MS =", os.environ["STAGEFS_TEST_WATCH_MS"])
        return [*self.job.options, "--log", self.job.logs, *["--resume"] * stopped(self),
                *["--backing", self.case] * self.backing, *["--exclude", "*.tmp"] * self.excludes]

    def start_program(self, launcher=(), **options):
        program = Agent(map(str, launcher), **options)
        try:
            self.program, self.program_pid = program, program.do("os.getpid()")
        except (EOFError, BrokenPipeError):
            raise AssertionError(f"the program did not start\n{self.run_log.read_text()}") from None

    def note_started(self):
        resumed, self.state = stopped(self), "running"
        self.job.pids = [node["pid"] for node in self.job.status()["nodes"]]
        if resumed:
            self.stagectl("wait", "--mount", self.mount(), statuses=(0, 1))

    def note_stopped(self, when, discarded=False):
        self.state = "kept" if self.has_stores() else "none"
        self.settled |= no_job(self) and not discarded
        if no_job(self) and not discarded:
            self.check_all_saved(when)
        elif no_job(self):
            self.permissions.accept("new", self.case / "new")

    @step(3, lambda machine: not running(machine))
    def up(self):
        if no_job(self):
            self.new_job()
        self.stagectl("up", *self.up_options())
        self.note_started()
        if staging(self) and self.chance(0.6):
            self.check()
            self.stage_in()

    @step(3, lambda machine: not running(machine))
    def start_run(self):
        if no_job(self):
            self.new_job()
        top, words = self.job.mounts[0], self.up_options()
        self.run = {"out": None if self.backing else self.random.choice([".", ".", ".", "d", None]),
                    "discard": not self.backing and self.chance(0.15), "delete": self.some("--delete")}
        every = self.run["out"] and self.chance(0.75)
        if not self.backing and self.chance(0.8):
            words += ["--in", self.case, top]
        if self.run["out"]:
            words += ["--out", top / self.run["out"], self.case / self.run["out"], *self.some("--atomic", "--backup"),
                      *self.run["delete"], "--every", "50ms" if every else "never"]
            self.run["backup"] = "--backup" in words
        words += ["--discard"] * self.run["discard"]
        self.say("stagectl run", shlex.join(map(str, words)), "-- PROGRAM &")
        with self.run_log.open("w") as log:
            self.start_program([self.job.host.programs["stagectl"], "run", *words, "--"], stderr=log, cwd=self.outside)
        self.note_started()
        if every:
            self.passes, self.had_passes = Passes(self.program.process.pid), True
        if self.run["out"]:
            self.make_parent(f"{self.run['out']}/file")

    @step(12, lambda machine: running(machine) and machine.passes)
    def pass_early(self):
        """They run only here and before a kill, since the colleague's steps go by what was last found outside."""
        self.say("early passes")
        self.before_passes()
        self.passes.run(self.random.randint(5, 8))

    def before_passes(self):
        self.settled = False
        self.versions.early |= self.versions.unsaved().keys()
        self.versions.unconfirmed |= self.versions.unsaved().keys()

    def end_program(self, how):
        """`how` is an exit status, or else a signal."""
        self.say("the program ends:", repr(how))
        if self.run and self.run["out"] and running(self):
            self.before_out(self.run["out"], self.run["delete"] + ["--backup"] * self.run["backup"])
        if not isinstance(how, signal.Signals):
            for name in list(self.held):
                self.close_file(name)
            self.program.begin("os._exit(status)", status=how)
        else:
            os.kill(self.program.process.pid if how == signal.SIGTERM else self.program_pid, how)
        status = self.program.process.wait()
        self.program.kill()
        self.program, self.passes, self.held = None, None, {}
        if self.run:
            self.note_run_ended(status, 128 + how if isinstance(how, signal.Signals) else how)

    def note_run_ended(self, status, commands_status):
        run, self.run = self.run, None
        self.say_result(self.run_log.read_text(), status)
        wanted = [commands_status] * running(self) + [125] * self.interrupted
        assert status in wanted, f"run exited with {status}, and not {wanted}"
        assert self.has_stores() == (status == 125)
        if run["discard"]:
            self.versions.work = {version: name for version, name in self.versions.work.items()
                                  if run["out"] and Path(name).is_relative_to(run["out"])}
        self.note_stopped("when run removed the stores")

    @step(5, lambda machine: running(machine) and machine.program)
    def stop_program(self):
        self.end_program(self.random.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, 0] if self.held else
                                            [signal.SIGKILL, 0, 0, 3]))

    @step(3, lambda machine: running(machine) and not machine.run)
    def down(self):
        if self.program:
            self.end_program(self.random.choice([signal.SIGKILL, 0]))
        options = self.random.choice([[], [], [], [], ["--keep"], ["--keep-unsaved"], ["--discard"]])
        done = self.stagectl("down", self.mount(), *options, statuses=(0, 1))
        self.note_stopped("when down removed the stores", discarded=options == ["--discard"])
        assert options == ["--keep"] or done.returncode == stopped(self), "the exit status does not tell what is kept"

    @contextmanager
    def in_transfer(self):
        """Most often, the block runs at some moment of a stage-out or a flush."""
        flush, self.interrupted = None, True
        if self.backing and self.chance(0.6):
            self.say("stagectl flush &")
            flush = self.job.host.start(self.job.host.programs["stagectl"], "flush", self.mount(), stderr=DEVNULL)
        elif self.passes and self.chance(0.5):
            self.say("early passes &")
            self.before_passes()
            self.passes.resume()
        elif not self.backing and self.chance(0.6):
            self.versions.unconfirmed.clear()
            self.stagectl("out", "--async", self.mount(), self.case, *self.some("--atomic", "--remove"))
            self.settled = False
        time.sleep(self.random.random() / 50)
        yield
        if flush:
            flush.wait()
        if self.passes:
            self.passes.pause()

    @step(0.5, running)
    def kill_workers(self):
        with self.in_transfer():
            self.say("kill -9 the workers")
            signals.kill(*filter(None, map(worker_of, self.job.pids)))
        # What they were doing may fail, and is then tried again.
        self.stagectl("flush" if self.backing else "wait", "--mount", self.mount(), statuses=(0, 1))

    @step(1, running)
    def kill_daemons(self):
        with self.in_transfer():
            self.say("kill -9 the daemons")
            signals.kill(*self.job.pids)
        self.state = "kept"
        # Of a file that is open, the stores may have only a part.
        for version in self.held.values():
            self.versions.work.pop(version, None)
        if self.program:
            self.end_program(signal.SIGKILL)

    @step(2, stopped)
    def rescue(self):
        target, options = self.case if self.chance(0.7) else self.new_target(), self.some("--overwrite")
        if options:
            self.allow_overwriting(".")
        self.permissions.rescue(NAMES)
        # To a job that is resumed afterwards, this is someone else's work.
        self.edited |= set(NAMES) if target == self.case else set()
        if self.stagectl("rescue", *self.job.stores, target, *options, statuses=(0, 1)).returncode:
            return
        self.check_all_saved("by a rescue that succeeded")
        if self.chance(0.5):
            self.say("the stores are wiped")
            self.job.destroy()
            for folder in [folder for store in self.job.stores for folder in store.iterdir()]:
                shutil.rmtree(folder)
            self.note_stopped("", discarded=True)

    # Transfers.

    def allow_overwriting(self, top):
        for name, entry in self.found.items():
            if Path(name).is_relative_to(Path("case", top)):
                self.versions.release(self.versions.within(entry.content))

    def part_of(self, top):
        """All of it, its directory d, or a file."""
        return self.random.choice([".", ".", self.random.choice([name for name in (".", "d", *NAMES)
                                                                 if (top / name).exists()])])

    @step(3, staging)
    def stage_in(self):
        part, options = self.part_of(self.case), self.some("--overwrite", "--verify")
        if "--overwrite" in options:
            self.versions.work = {version: name for version, name in self.versions.work.items()
                                  if not Path(name).is_relative_to(part)}
        self.make_parent(part)
        self.modes.clear()
        self.versions.unconfirmed.clear()
        self.stagectl("in", self.case / part, self.mount() / part, *options, statuses=(0, 1) if self.held else (0,))

    def before_out(self, part, options):
        # A new backup may take the place of one that the job has read.
        for name in NAMES if "--backup" in options else []:
            self.versions.release(self.versions.seen[f"{name}.prev"])
        mount = safety_tree.contents(self.mount()) if "--delete" in options else {}
        for name in self.removed if "--delete" in options else []:
            places = [entry.content for path, entry in self.found.items() if Path(name).is_relative_to(part) and
                      fnmatch(path, f"case/{name}") | fnmatch(path, f"case/*.stagefs-*.{Path(name).name}.kept")]
            doomed = {version for version in self.versions.seen[name] if self.versions.holds(places, version)}
            self.versions.release(doomed)
            # What lives on under another name is then the job's to save.
            for other, version in mount.items():
                if version in doomed:
                    self.versions.work[version] = other
                    self.versions.unconfirmed.add(version)

    @step(7, running)
    def stage_out(self):
        part = self.part_of(self.mount()) if staging(self) else "."
        target = self.case / part if self.backing or self.chance(0.9) else self.new_target()
        options = self.some("--atomic", "--backup", "--verify", "--remove", "--overwrite", "--exclude=/a", "--delete")
        options = [] if self.backing else options
        if "--overwrite" in options:
            self.allow_overwriting(part)
        self.versions.unconfirmed.clear()
        self.before_out(part, [option for option in options if option != "--delete" or target == self.case / part])
        if not target.parent.exists():
            self.permissions.make("new")
        # What the user's own pattern leaves out may be dropped.
        if "--exclude=/a" in options:
            self.versions.work = {version: name for version, name in self.versions.work.items() if name != "a"}
        statuses = (0, 1) if self.held or "--exclude=/a" in options or (self.backing and self.edited) else (0,)
        if self.stagectl("out", self.mount() / part, target, *options, statuses=statuses).returncode:
            self.interrupted = True
            return
        self.settled |= target == self.case
        if target == self.case / part:
            self.versions.confirm({version for version, name in self.versions.work.items()
                                   if Path(name).is_relative_to(part) and not self.backing})
        self.versions.check_saved(safety_tree.scan(self.outside), lambda version, name: name not in self.held
                                  and Path(name).is_relative_to(part), "by an out that succeeded")
        if target == self.case and "--exclude=/a" not in options:
            self.check_modes_arrived()

    @step(4, backed)
    def flush(self):
        self.stagectl("flush", self.mount())
        self.unflushed = set(self.held)
        self.settled = True
        self.check()
        unsaved = self.versions.unsaved()
        self.versions.check_saved(self.found, lambda version, name: version in unsaved and name not in self.held
                                  and not self.is_scratch(name), "by a flush that succeeded")
        self.check_modes_arrived()

    # What the program does on the mount.

    def do(self, code, **values):
        if not self.program:
            self.start_program()
        return self.program.do(code, **values)

    def make_parent(self, name):
        parent = os.path.dirname(name)
        if not (self.mount() / parent).exists():
            (self.mount() / parent).mkdir()
            self.permissions.make(parent)

    def await_edit(self, name):
        def content(top):
            with suppress(FileNotFoundError):
                return (top / name).read_bytes()

        self.unseen.remove(name)
        self.flush()
        wait_until(lambda: {*map(content, self.job.mounts)} == {content(self.case)}, f"the mounts show their {name}")
        if content(self.case):
            self.versions.take_in(name, content(self.case))

    def look(self, name):
        """Reads a file that is about to be changed, and returns its content, or None if there is none."""
        self.make_parent(name)
        if name in self.unseen:
            self.await_edit(name)
        self.touched.add(name)
        self.unflushed.add(name)
        self.modes.pop(name, None)
        self.settled &= not self.backing
        try:
            content = (self.mount() / name).read_bytes()
        except FileNotFoundError:
            return None
        self.versions.read(name, content)
        return content

    def pick(self):
        """A name that is not open. A cache may give EIO for a file that it lacks and that someone has changed."""
        names = [name for name in NAMES if name not in self.held]
        name = self.random.choice(names + names[:1] * 3)
        try:
            return name, self.look(name)
        except OSError:
            assert self.backing and name in self.edited
            return self.pick()

    @step(12, lambda machine: running(machine) and len(machine.held) < 2)
    def write(self):
        (name, old), data = self.pick(), self.new_content()
        flag, version = self.random.choice([("O_TRUNC", data), ("O_TRUNC", data), ("O_APPEND", (old or b"") + data),
                                            ("O_WRONLY", data + (old or b"")[len(data):])])
        mode, path = 0o600 if self.chance(0.2) else 0o666, self.mount() / name
        self.say(f"open {path} {flag} {mode:o}; write: {label(version)}")
        if old is None:
            self.permissions.make(name, mode, name in self.vacated or bool(self.versions.seen[name]))
        self.versions.put(name, version, old)
        self.held[name] = version
        # An `out` copies a scratch file even while it is open, with a warning.
        may_show = name == "log" or flag == "O_APPEND" or self.is_scratch(name)
        (self.no_logs.discard if may_show else self.no_logs.add)(name)
        self.do("fd = globals()[name] = os.open(path, os.O_WRONLY | os.O_CREAT | flag, mode)\nos.write(fd, data)",
                name=f"fd of {name}", path=str(path), flag=getattr(os, flag), mode=mode, data=data)
        if self.chance(0.65):
            self.close_file(name)

    @step(2, lambda machine: machine.held)
    def close_file(self, name=None):
        name = name or self.random.choice(list(self.held))
        self.say("close", name)
        self.versions.close(self.held.pop(name))
        self.do("os.close(globals()[name])", name=f"fd of {name}")

    @step(1.5, running)
    def remove(self):
        name, old = self.pick()
        if old is not None:
            self.say("rm", path := self.mount() / name)
            self.versions.work.pop(old, None)
            self.note_gone(name)
            path.unlink()

    def note_gone(self, name, but=None):
        """With --backing, what the job removes is removed outside too."""
        self.vacated.add(name)
        self.removed.add(name)
        self.versions.given_up |= self.versions.seen[name] & self.versions.early
        if self.had_passes:
            self.permissions.take_back(name)
        if self.backing:
            self.versions.release(self.versions.seen[name] - self.versions.within(but))

    @step(2, running)
    def rename(self):
        (old_name, version), (name, old) = self.pick(), self.pick()
        if version not in self.versions.serials or name == old_name:
            return
        self.say("mv", (top := self.mount()) / old_name, top / name)
        is_work = self.versions.work.pop(version, None) and not (self.backing and old_name in self.edited)
        self.versions.put(name, version, old, is_work)
        self.note_gone(old_name, but=None if is_work and self.is_scratch(name) else version)
        self.permissions.rename(old_name, name)
        self.edited |= {name} if old_name in self.edited else set()
        (top / old_name).rename(top / name)

    @step(1, running)
    def chmod(self):
        name, old = self.pick()
        if old is not None:
            self.say(f"chmod {(mode := self.random.choice([0o600, 0o640, 0o700])):o}", path := self.mount() / name)
            self.permissions.chmod(name, mode)
            self.modes[name] = mode
            path.chmod(mode)

    # What the colleague does.

    @step(2.5, lambda machine: True)
    def edit_outside(self):
        name, how = self.random.choice(NAMES), self.random.choice(["write", "append", "replace", "remove", "chmod"])
        path = self.case / name
        # What the job has written stays on the mount if they remove it, and a scratch file is the job's own affair.
        if backed(self) and self.watched and (self.is_scratch(name) or (how == "remove" and name in self.touched)):
            return
        # Nothing can notice a write that falls between a comparison and a rename.
        if backed(self) and name in self.unflushed:
            self.flush()
        if not path.parent.exists() or (how in ("remove", "chmod") and not path.exists()):
            return
        old = self.found[f"case/{name}"].content if f"case/{name}" in self.found else b""
        content = self.whole_content(old if how == "append" else b"")
        self.say(f"outside: {how} {path}", label(content) if how not in ("remove", "chmod") else "")
        if self.backing and how == "append" and not no_job(self):
            self.versions.appended.append((old, content[len(old):]))
        if backed(self) and self.watched:
            self.unseen.add(name)
        if how in ("replace", "remove"):
            path.unlink(missing_ok=True)
        is_another_file = not path.exists()
        if how == "chmod":
            path.chmod(self.random.choice([0o600, 0o640, 0o660]))
        else:
            self.versions.release(self.versions.within(old))
        if how not in ("remove", "chmod"):
            path.write_bytes(content)
        self.permissions.accept(name, path, is_another_file)
        if not no_job(self):
            self.edited.add(name)

    def finish(self):
        """Whatever came before, the user can still save everything and be rid of the stores."""
        if self.program:
            self.end_program(0)
        if stopped(self):
            self.up()
        if running(self):
            self.check()
            if not self.backing:
                self.stagectl("out", self.mount(), self.new_target())
            # In a cache, an `out` fails for good for a file that someone has removed before it was read.
            self.stagectl("down", self.mount(), statuses=(0, 1) if self.backing and self.edited else (0,))
            self.note_stopped("when down removed the stores")
