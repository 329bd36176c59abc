"""`run --backing DIR` with no --mount, and mounting without fusermount3: every process sees the cache, or none runs."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from harness.runs import finish, write_script

from harness import leftovers
from harness.host import run, wait_until
from harness.namespaces import NO_NAMESPACES

WAYS = {"fusermount3": [], "no-helper": ["setpriv", "--no-new-privs"]}
CACHED = 'test "$(stat -f -c %T "$CASE")" = fuseblk'
# As a launcher's daemon: it is outside, and starts one program with the environment and directory that it is sent.
LAUNCHER = """#!/bin/bash
mapfile -d '' settings <"$0.settings"
cd "$CASE" && exec env "${settings[@]}" "$@"
"""
SEND = 'env -0 >"$HOME/launcher.settings"'


class User:
    def __init__(self, host, before):
        self.host, self.home, self.before = host, host.home, before
        self.case, self.store = host.mkdir(host.home / "the case"), host.mkdir(host.home / "store")
        self.env = {"CASE": self.case, "HOME": self.home, "TMPDIR": self.store,
                    "ASAN_OPTIONS": f"{os.environ['ASAN_OPTIONS']}:verify_asan_link_order=0",
                    "PATH": f"{host.programs['stagectl'].parent}:/usr/bin:/bin"}
        self.sh('printf old >input')

    def sh(self, script, **options):
        return self.host.run("sh", "-ec", script, cwd=self.case, env=self.env, **options)

    def line(self, script, options):
        place = [] if "--mount" in options else ["--backing", self.case]
        return [*self.before, "stagectl", "run", *place, *options, "--", "sh", "-ec", script]

    def run(self, script, *options, env=None, **more):
        return self.host.run(*self.line(script, options), cwd=self.case, env=self.env | (env or {}), **more)

    def start(self, before, *options, after=":", env=None):
        """Returns once the command has done `before`. finish() lets it go on."""
        process = self.host.start(*self.line(f"{before}; echo ready; cat; {after}", options), cwd=self.case,
                                  env=self.env | (env or {}), text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE,
                                  stderr=subprocess.PIPE)
        assert process.stdout.readline() == "ready\n", process.communicate()
        return process

    def launch_idle(self, *words):
        """As launch(), but returns once the last word runs."""
        process = self.host.start(write_script(self.home / "idle", LAUNCHER.replace("$0", "$HOME/launcher")), *words,
                                  env=self.env, stdin=subprocess.PIPE)
        wait_until(lambda: Path(f"/proc/{process.pid}/comm").read_text() == f"{Path(words[-1]).name}\n", "it runs")
        return process

    def launch(self, *words, status=0):
        return self.host.run(write_script(self.home / "launcher", LAUNCHER), *words, env=self.env, status=status)


@pytest.fixture(params=WAYS)
def user(request, plain_user):
    return User(plain_user, WAYS[request.param])


@pytest.fixture
def usual_user(plain_user):
    return User(plain_user, [])


def test_every_path_leads_to_the_cache_and_the_directory_gets_the_results(user):
    user.sh('mkdir sub; ln -s "$CASE/sub" absolute; ln -s "$CASE" ../alias; echo gone >stale')
    user.run(f"""{CACHED}; test "$PWD" = "$CASE"; test "$STAGEFS_MOUNT" = "$CASE"
        for path in . "$CASE" absolute/ ../alias/; do test "$(stat -f -c %T "$path")" = fuseblk; done
        grep -q '^CapEff:.0*$' /proc/self/status
        cat input >"$CASE/absolute/copy"; rm ../alias/stale; printf new >input; echo scratch >a.tmp
        stagectl exec dd if=/dev/zero of=large bs=1M count=3 status=none; stagectl flush .""",
             "--nodes", 2, "--exclude", "*.tmp", "--report", "report.json", "--out", "a.tmp", user.home / "taken")
    assert sorted(os.listdir(user.case)) == ["absolute", "input", "large", "report.json", "sub"]
    assert [(user.case / name).read_text() for name in ("input", "sub/copy", "../taken")] == ["new", "old", "scratch\n"]
    assert (user.case / "large").read_bytes() == bytes(3 << 20)
    assert not os.listdir(user.store)


def test_other_jobs_keep_the_directory_and_a_process_from_a_launcher_is_brought_in(user):
    process = user.start(f"echo cached >a.tmp; mkdir sub; echo flushed >sub/new; {SEND}", "--exclude", "*.tmp",
                         "--nodes", 1, env={"PBS_JOBID": 1})
    script = write_script(user.home / "script", '#!/bin/sh\ncat a.tmp; printf "[%s]" "$0" "$@"')
    assert user.launch(script, "", "a b").stdout == f"cached\n[{script}][][a b]"
    user.sh(f"! {CACHED}; test ! -e a.tmp; cat input")
    user.run(f"{CACHED}; test ! -e a.tmp", "--nodes", 1, env={"PBS_JOBID": 2})
    assert json.loads(user.sh('stagectl status "$CASE" --json').stdout)["backing"]["path"] == str(user.case)
    user.sh("stagectl flush sub/new; test $(cat sub/new) = flushed; stagectl where sub/new")
    # The next job of a chain inherits the environment of the one that has submitted it, and outlives that.
    with user.launch_idle("PBS_JOBID=3", "sh", "-ec", 'test "$(stat -f -c %T .)" != fuseblk; exec "$0"', "cat") as job:
        assert "left processes" not in finish(process, 0)
    assert job.returncode == 0


@pytest.mark.medium
def test_of_all_that_runs_outside_only_a_static_rank_is_ended(usual_user):
    user, program, slow = usual_user, usual_user.home / "static", usual_user.home / "slow.so"
    run("cc", "-static", "-x", "c", "-o", program, "-",
        input='#include <unistd.h>\nint main(void) { return access("a.tmp", F_OK) ? pause() : 0; }')
    os.mkfifo(slow)
    # The variables are all that Open MPI passes through rsh.
    process = user.start(f"""touch a.tmp; {SEND.replace('env -0', 'env -0 | grep -z ^OMPI_')}
        echo "$LD_PRELOAD" >"$HOME/preloaded\"""", "--exclude", "*.tmp")
    user.launch("stagectl", "exec", program)
    others, preloaded = {}, (user.home / "preloaded").read_text().strip()
    try:
        for name, words in {
            "the user's own": ["sh", "-c", 'exec env -i OLD="STAGEFS_NAMESPACE=$OMPI_STAGEFS_NAMESPACE" "$0"', program],
            "a batch job that the command submitted": ["PBS_JOBID=2", program],
            "the task prolog of a step that enters": ["STAGEFS_REWRITTEN=0", program],
            "a rank that is still loading": [f"LD_PRELOAD={slow}:{preloaded}", "true"],
        }.items():
            others[name] = user.launch_idle(*words)
        # The daemon looks at the older processes first.
        user.launch(program, status=-9)
        assert [name for name, other in others.items() if other.poll() is not None] == []
    finally:
        for other in others.values():
            other.kill()
            other.communicate()
    assert "have the launcher run 'stagectl exec static'" in finish(process, 125)


def test_a_later_job_resumes_the_stores(usual_user):
    user = usual_user
    user.run("echo kept >a.tmp", "--exclude", "*.tmp", "--nodes", 1, "--out", "missing", user.home / "nowhere",
             env={"PBS_JOBID": 1}, status=125)
    user.run("mv a.tmp a; touch missing", "--resume", "--exclude", "*.tmp", "--nodes", 1, "--out", "missing",
             user.home / "nowhere", env={"PBS_JOBID": 2})
    assert (user.case / "a").read_text() == "kept\n" and not os.listdir(user.store)


def test_what_cannot_work_in_place_is_refused(usual_user):
    user = usual_user
    assert "is inside --backing" in user.run("touch ran", "--store", user.case, status=125).stderr
    user.before = NO_NAMESPACES
    assert "user.max_user_namespaces" in user.run("touch ran", status=125).stderr
    assert os.listdir(user.case) == ["input"] and not os.listdir(user.store)


def test_without_the_helper_a_hosts_nodes_mount_in_one_namespace_that_no_other_job_disturbs(plain_user):
    user = User(plain_user, WAYS["no-helper"])
    place = ["--nodes", 2, "--mount", user.home / "bb{node}"]
    process = user.start("echo one >../bb0/file", *place, "--out", user.home / "bb0", user.home / "saved",
                         after="cp ../bb1/file ../bb1/copy")
    assert os.listdir(user.home / "bb0") == []
    assert "is busy" in user.host.stagectl("up", *place, env=user.env, status=1).stderr
    finish(process, 0)
    assert (user.home / "saved/copy").read_text() == "one\n" and not (user.home / "bb0").exists()
    refusal = user.host.run(*user.before, "stagectl", "up", *place, env=user.env, status=1).stderr
    assert "use 'stagectl run'" in refusal


@pytest.mark.root("to give files to others")
def test_without_the_helper_files_of_a_project_and_of_colleagues_keep_their_rights(plain_user):
    user, project = User(plain_user, WAYS["no-helper"]), 2000
    plain_user.prefix[plain_user.prefix.index("--clear-groups")] = f"--groups={project}"
    run("sh", "-ec", f"""chgrp -R {project} .; chmod 2775 .; mkdir -m 2775 shared; echo theirs >closed
        echo granted >granted; chown 1234:1234 granted; setfacl -m g:{project}:r,o::- granted
        chown 1234 shared closed""", cwd=user.case)
    user.run("""echo more >>input; cp -p input shared/copy; cat closed granted; if chmod u+w closed; then exit 1; fi
        ! (echo mine >closed)""")
    assert (user.case / "shared/copy").read_text() == "oldmore\n" and (user.case / "closed").read_text() == "theirs\n"
    assert {(user.case / name).stat().st_gid for name in ("input", "shared/copy")} == {project}


@pytest.mark.root("to give the user several groups")
def test_copies_and_edits_get_the_groups_and_acls_that_they_would_without_stagefs(user):
    prefix = user.host.prefix
    prefix[prefix.index(f"--regid={user.host.gid}")] = "--regid=3000"
    prefix[prefix.index("--clear-groups")] = "--groups=2000,2001"
    script = """for name in secret granted denied theirs project/old ../outside; do
            cp -p $name copy.${name##*/}; cp -p $name project/copy.${name##*/}; done
        cp -a project twin; mkdir unpacked; tar -c secret project/old | tar -xp -C unpacked; gzip -k secret
        sed -i s/data/edited/ secret granted denied project/old; chgrp 2001 input; chgrp 3000 project/copy.secret
        setfacl -m u:7:rw,o::r granted; setfacl -x u:4242 denied; setfacl -d -m g:2000:r twin
        mkdir -p made/sub; echo data >made/sub/f; mv made project; echo data >f; mv f project
        python3 -c 'import shutil; shutil.copy2("granted", "by-python")'
        mkdir ../taken; cp -p secret granted denied theirs ../outside ../taken; ln -s secret link; chgrp -h 2001 link
        mv twin link ../taken; setfacl -m u:7:r ../taken/outside; chgrp 2001 ../taken/outside
        if chgrp 2002 input || chgrp 2002 ../outside || setfacl -m u:7:r theirs; then exit 1; fi"""
    left = []
    for act in user.sh, user.run:
        user.sh("""rm -rf ./* ../outside ../taken; mkdir project; chgrp 2001 project; chmod 2770 project
            setfacl -d -m u:4343:rw,o::- project; for name in input secret granted denied theirs project/old ../outside
            do echo data >$name; done; chgrp 2000 secret theirs ../outside; chmod 640 secret granted theirs ../outside
            setfacl -m u:4242:rw,g:2001:r granted ../outside; setfacl -m u:4242:- denied""")
        os.chown(user.case / "theirs", 1234, -1)
        act(script)
        paths = [*user.case.rglob("*"), *(user.home / "taken").rglob("*")]
        left.append(run("getfacl", "-nP", *sorted(path.relative_to(user.home) for path in paths), cwd=user.home).stdout)
        assert (user.home / "taken/link").lstat().st_gid == 2001
    assert left[1].split("\n\n") == left[0].split("\n\n") and "user:7:rw" in left[0]


def test_stat_leaves_the_loader_alone_as_a_signal_handler_needs(usual_user):
    # A lookup would also clear the loader's error. The C library has only one of the first two names.
    run("cc", "-x", "c", "-o", usual_user.home / "program", "-", "-ldl", input="""#include <dlfcn.h>
        int main(void) {
            char info[512];
            int (*new)(const char *, void *) = dlsym(0, "lstat64");
            int (*old)(int, const char *, void *) = dlsym(0, "__lxstat64");
            long (*get)(const char *, const char *, void *, long) = dlsym(0, "lgetxattr");
            dlopen("/missing", RTLD_NOW);
            new("input", info), old(1, "input", info), get("input", "user.name", info, sizeof(info));
            return !dlerror();
        }""")
    usual_user.run("../program", "--nodes", 1)


def test_a_static_rank_enters_however_briefly_it_runs(usual_user):
    user, launcher, program = usual_user, usual_user.home / "aprun", usual_user.home / "static"
    run("cc", "-static", "-x", "c", "-o", program, "-",
        input='#include <unistd.h>\nint main(int count, char **words) { return count != 2 || access(words[1], F_OK); }')
    # It only writes down what its daemon is to start.
    shutil.copy("/bin/echo", launcher)
    process = user.start(f"""touch a.tmp; {SEND}; {launcher} {program} a.tmp >../line
        for options in "--map-by cat" "-genv NAME true" "-env NAME=value"; do
            {launcher} $options {program} | grep -q -- "^$options .*stagectl --enter"; done
        test "$({launcher} -n 2 cat {program})" = "2 cat {program}\"""", "--exclude", "*.tmp")
    user.launch(*(user.home / "line").read_text().split())
    finish(process, 0)


def test_without_the_library_copies_keep_a_projects_acl_and_gain_no_entry_that_their_source_lacks(user):
    user.sh("""setfacl -m u:4242:r input; mkdir project; setfacl -d -m g:2000:rwx,o::- project
        echo data >project/old; cp -p project/old project/native""")
    user.run("""unset LD_PRELOAD; ls -l . project; cp -p project/old project/copy; cp -p input project/private
        if setfacl -m o::r project/old; then exit 1; fi; chmod o-r input""")
    acls = {name: user.sh(f"getfacl -cn {name}").stdout for name in ("input", "project/native", "project/copy",
                                                                     "project/private")}
    assert acls["project/copy"] == acls["project/native"] and "group:2000" in acls["project/copy"]
    assert user.sh("getfacl -cn project/old").stdout == acls["project/native"]
    assert "user:4242:r" in acls["input"] and "group:2000" not in acls["project/private"]


def test_the_owner_commands_a_job_from_a_user_namespace(usual_user):
    usual_user.run('touch ../bb/file; unshare -rm stagectl out "$STAGEFS_MOUNT" saved',
                   "--mount", usual_user.home / "bb")
    assert os.listdir(usual_user.case / "saved") == ["file"]


def test_after_a_killed_daemon_the_command_gets_errors_and_never_the_bare_directory(user):
    process = user.start(":", after='! cat "$CASE/input"')
    [node] = json.loads(user.sh('stagectl status "$CASE" --json').stdout)["nodes"]
    os.kill(node["pid"], signal.SIGKILL)
    wait_until(lambda: not leftovers.alive(node["pid"]), "the daemon is dead")
    assert "not connected" in finish(process, 125)
    user.host.run("test", "!", "-e", node["mount"])


@pytest.mark.medium
def test_a_restart_finds_the_cache_in_place_again(user):
    user.run(f"""{CACHED}; echo $STAGEFS_RESTART >>turns; test $STAGEFS_RESTART = 0 || exit 0
        kill -KILL $(stagectl status "$CASE" | awk '$1 ~ /^[0-9]$/ && $1 == 1 {{print $4}}'); exec sleep 60""",
             "--nodes", 2, "--restarts", 1, "--grace", "0.1s", "--timeout", "2s")
    assert (user.case / "turns").read_text() == "0\n1\n"
