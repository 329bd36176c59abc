"""Who may use a copy: as if the job had worked in the target itself. A twin directory, where it does, is the judge."""

import os
import stat
import time

import pytest

from harness.host import HERE, run
from harness.staging import stage

LARGE = "head -c 1200000 /dev/zero"

MAKING = f"""
    echo new >small; {LARGE} >large; mkdir -p made/below; echo new >made/below/small; {LARGE} >made/large
    mkdir -m 700 closed; echo new >closed/small; echo new >chosen; chmod 604 chosen; mkdir shared; chmod 750 shared
    echo new >regrouped; chgrp $GROUP regrouped; cp /bin/true program; mv $(mktemp -p .) secret
    (umask 077; echo new >private; mkdir private.d); (umask 002; echo new >open; {LARGE} >open.large)
"""

TARGETS = {
    "private": "chmod 700 .",
    "project": "chgrp $GROUP .; chmod 2770 .",
    "open ACL": "chgrp $GROUP .; chmod 2770 .; setfacl -d -m u:4242:rwx,g::rwx,o::r-x .",
    "closed ACL": "setfacl -d -m u:4242:r-x,g::---,o::--- .",
}

INPUTS = f"""
    for size in small large; do
        for name in private staff acl open; do
            if [ $size = small ]; then echo old; else {LARGE}; fi >$name.$size
        done
        chmod 600 private.$size acl.$size; setfacl -m u:4242:r acl.$size
        chgrp $GROUP staff.$size; chmod 640 staff.$size; chmod 666 open.$size
    done
    mkdir project guarded; chgrp $GROUP project; chmod 2770 project; echo old >project/input
    chmod 700 guarded; setfacl -m u:4242:rx -m d:u:4242:rx guarded; echo old >guarded/input
"""


@pytest.fixture(scope="module")
def group():
    """One that the user may give files, and that is not the primary one."""
    others = [gid for gid in os.getgroups() if gid != os.getegid()] if os.geteuid() else [100]
    if not others:
        pytest.skip("the user has no second group")
    return others[0]


@pytest.fixture
def sh(group):
    return lambda where, script: run("sh", "-ec", f"umask 022; GROUP={group}; {script}", cwd=where)


@pytest.fixture
def twins(scratch, sh):
    """twins(script): a target, and its twin."""
    def make(script):
        for name in ("target", "twin"):
            (scratch / name).mkdir()
            sh(scratch / name, script)
        return scratch / "target", scratch / "twin"

    return make


def permissions(top):
    return {str(path.relative_to(top)): (stat.filemode(path.stat().st_mode), path.stat().st_gid,
                                         {name: os.getxattr(path, name) for name in os.listxattr(path)
                                          if name.startswith("system.")})
            for path in [top, *top.rglob("*")] if ".conflict-" not in path.name}


def differences(top, model):
    found, expected = permissions(top), permissions(model)
    return {name: (found.get(name), expected.get(name)) for name in {*found, *expected}
            if found.get(name) != expected.get(name)}


def save(way, job, target, *options):
    if way == "out":
        stage("out", *options, job.mounts[0], target)
    else:
        job.down("--keep")
        HERE.stagectl("rescue", *options, *job.stores, target)


def work_through(way, start_job, target, sh, script, staged_in=False):
    job = start_job(2, *(["--backing", target] if way == "backing" else []))
    if staged_in and way != "backing":
        stage("in", target, job.mounts[0])
    sh(job.mounts[1], script)
    if way == "out":
        assert not stage("out", job.mounts[0], target)["failed"]
    job.down(*(["--keep"] if way == "rescue" else []))
    if way == "rescue":
        HERE.stagectl("rescue", *job.stores, target)


@pytest.mark.parametrize("way", ["out", "backing", "rescue"])
@pytest.mark.parametrize("kind", TARGETS)
def test_what_the_job_makes_gets_what_a_direct_write_would(start_job, twins, sh, way, kind):
    target, twin = twins(TARGETS[kind])
    sh(twin, MAKING)
    work_through(way, start_job, target, sh, MAKING)
    assert not differences(target, twin)


@pytest.mark.parametrize("way", ["out", "backing", "rescue"])
def test_a_round_trip_changes_only_what_the_job_has_changed(start_job, twins, sh, way):
    target, twin = twins(f"chmod 750 .; {INPUTS}")
    script = """
        for name in *.small *.large */input; do echo more >>$name; done
        chmod 660 open.small; chmod g+w staff.large; echo new >project/new; mkdir project/d; echo new >guarded/new"""
    sh(twin, script)
    work_through(way, start_job, target, sh, script, staged_in=True)
    assert not differences(target, twin)


@pytest.mark.parametrize("way", ["out", "rescue"])
def test_a_target_that_the_job_never_saw_keeps_its_permissions(start_job, twins, sh, way):
    target, twin = twins(f"chmod 700 .; {INPUTS} chmod 500 guarded")
    script = f"""
        for name in private staff acl open; do echo new >$name.small; {LARGE}| tr '\\0' x >$name.large; done
        mkdir -p project guarded; echo new >project/input"""
    sh(twin, script)
    work_through(way, start_job, target, sh, script)
    assert not differences(target, twin)


@pytest.mark.parametrize("way", ["out", "rescue"])
def test_a_copy_in_another_place_is_as_closed_as_its_original(start_job, twins, sh, scratch, way):
    source, _ = twins(f"chmod 700 .; {INPUTS}")
    job = start_job(2)
    stage("in", source, job.mounts[0])
    assert stat.S_IMODE((job.mounts[1] / "acl.small").stat().st_mode) == 0o600
    save(way, job, scratch / "copy")
    assert not differences(scratch / "copy", source)


@pytest.mark.parametrize("way", ["out", "backing", "rescue"])
@pytest.mark.parametrize("where", [".", "run", "new"])
def test_a_group_that_the_job_gives_an_existing_directory_goes_to_its_new_files(start_job, twins, sh, way, where):
    target, twin = twins("mkdir run")
    script = f"""
        mkdir -p run {where}; cd {where}; chgrp $GROUP .; chmod 2770 .
        umask 027; echo new >small; {LARGE} >large; mkdir made; echo new >made/small"""
    sh(twin, script)
    work_through(way, start_job, target, sh, script)
    assert not differences(target, twin)


def test_a_directory_that_the_job_has_closed_is_closed_before_it_is_filled(bb, pfs, sh):
    sh(pfs.backing, "mkdir run")
    sh(bb, "echo secret >f; chmod 700 .")
    number = pfs.start_and_hang("out", bb, pfs.path / "run")
    meanwhile = stat.S_IMODE((pfs.backing / "run").stat().st_mode)
    pfs.clear()
    HERE.stagectl("wait", "--mount", bb, number)
    assert meanwhile == 0o700


@pytest.mark.parametrize("way", ["out", "backing"])
@pytest.mark.parametrize("kind", ["true", "setfacl -d -m g::rwx,o::--- ."], ids=["umask", "default ACL"])
def test_a_new_file_in_the_place_of_an_input_is_as_closed_as_it_was_made(start_job, twins, sh, way, kind):
    target, twin = twins(f"{kind}; for name in small large written; do echo old >$name; done")
    script = f"umask 077; echo new >tmp; mv tmp small; rm large; {LARGE} >large; echo new >written"
    sh(twin, script)
    work_through(way, start_job, target, sh, script, staged_in=True)
    assert not differences(target, twin)


@pytest.mark.parametrize("way", ["out", "backing", "rescue"])
def test_a_directory_that_is_made_again_is_as_closed_as_it_was_made(start_job, twins, sh, way):
    target, twin = twins("mkdir closed shared; echo old >closed/f")
    script = "rm -r closed shared; mkdir -m 700 closed; mkdir -m 750 shared; echo old >closed/f"
    sh(twin, script)
    work_through(way, start_job, target, sh, script, staged_in=True)
    assert not differences(target, twin)


def test_a_private_directory_does_not_close_a_target_that_the_job_never_saw(bb, twins, sh):
    target, _ = twins("chmod 2775 .")
    sh(bb, "mkdir -m 700 work; echo new >work/f")
    stage("out", bb / "work", target)
    assert stat.S_IMODE(target.stat().st_mode) == 0o2775


@pytest.mark.parametrize("way", ["out", "backing", "rescue"])
@pytest.mark.parametrize("change", ["true", "echo more | tee -a one >>two"], ids=["as it was", "changed"])
def test_an_input_that_is_renamed_over_another_keeps_its_own_permissions(start_job, twins, sh, way, change):
    target, twin = twins(f"{INPUTS} echo one >one; {LARGE} >two; echo two >>two; chmod 640 one two")
    script = f"{change}; mv one acl.small; mv two staff.large; mv acl.large open.small"
    sh(twin, script)
    work_through(way, start_job, target, sh, script, staged_in=True)
    assert not differences(target, twin).keys() & permissions(twin).keys()


@pytest.mark.parametrize("way", ["out", "backing", "rescue"])
def test_so_does_one_whose_directory_takes_anothers_place(start_job, twins, sh, way):
    target, twin = twins("""
        mkdir -p shared/sub; echo old >shared/sub/f; chgrp $GROUP shared/sub/f; setfacl -m u:4242:r shared/sub/f
        mkdir -m 700 own own/sub; echo mine >own/sub/f; chmod 640 own/sub/f""")
    script = "rm -r shared; mv own shared"
    sh(twin, script)
    work_through(way, start_job, target, sh, script, staged_in=True)
    assert not differences(target, twin).keys() & permissions(twin).keys()


@pytest.mark.parametrize("way", ["out", "rescue"])
def test_a_renamed_input_opens_no_file_that_the_job_never_saw(start_job, twins, sh, way):
    target, source = twins("echo input >input; chmod 644 input")
    sh(target, "echo secret >result; chmod 600 result")
    job = start_job(2)
    stage("in", source, job.mounts[0])
    sh(job.mounts[1], "mv input result")
    save(way, job, target)
    assert (target / "result").read_text() == "input\n" and stat.S_IMODE((target / "result").stat().st_mode) == 0o600


def test_a_rescue_keeps_a_later_chmod_in_a_directory_that_was_renamed_and_saved(start_job, twins, sh):
    target, _ = twins("mkdir d; echo old >d/f; chmod 664 d/f")
    job = start_job(2)
    stage("in", target, job.mounts[0])
    sh(job.mounts[1], "mv d e")
    stage("out", job.mounts[0], target)
    sh(target, "chmod 644 e/f")
    sh(job.mounts[1], "echo more >>e/f")
    job.down("--keep")
    HERE.stagectl("rescue", *job.stores, target)
    assert ((target / "e/f").read_text(), stat.S_IMODE((target / "e/f").stat().st_mode)) == ("old\nmore\n", 0o644)


@pytest.mark.parametrize("way", ["out", "rescue"])
def test_a_copy_from_a_cache_to_another_place_has_its_originals_permissions(start_job, twins, sh, scratch, way):
    source, twin = twins(INPUTS)
    job = start_job(2, "--backing", source)
    sh(job.mounts[1], "cat *.small *.large */input >/dev/null")
    save(way, job, scratch / "copy")
    assert not differences(scratch / "copy", twin)


def test_what_someone_has_removed_is_written_back_with_its_acl(start_job, twins, sh):
    target, twin = twins(INPUTS)
    job = start_job(2, "--backing", target)
    sh(job.mounts[1], "cat acl.* guarded/input >/dev/null")
    sh(target, "rm -r acl.* guarded")
    for where in twin, job.mounts[1]:
        sh(where, "for name in acl.* guarded/input; do echo more >>$name; done; echo new >guarded/new")
    job.down()
    assert not differences(target, twin)


@pytest.mark.parametrize("way", ["out", "backing", "rescue"])
def test_what_is_moved_out_of_a_projects_directory_keeps_its_group(start_job, twins, sh, way):
    target, twin = twins("mkdir project; chgrp $GROUP project; chmod 2770 project")
    script = f"""
        umask 027; cd project; echo new >small; {LARGE} >large; mkdir made; echo new >made/small
        mv small large made .."""
    sh(twin, script)
    work_through(way, start_job, target, sh, script, staged_in=True)
    assert not differences(target, twin)


@pytest.mark.parametrize("way", ["out", "rescue"])
def test_a_default_acl_in_a_new_place_goes_to_what_the_job_made_and_to_nothing_else(start_job, twins, sh, scratch, way):
    source, twin = twins(f"""
        mkdir -p run/older; echo old | tee run/small >run/older/small; {LARGE} >run/large; chmod 640 run/small
        setfacl -d -m u:4242:rwx,g::---,o::--- . run""")
    script = f"for d in . run run/older; do (cd $d; echo new >new; {LARGE} >big; mkdir made; echo new >made/f); done"
    sh(twin, script)
    job = start_job(2)
    stage("in", source, job.mounts[0])
    sh(job.mounts[1], script)
    save(way, job, scratch / "copy")
    assert not differences(scratch / "copy", twin)


@pytest.mark.parametrize("way", ["out", "backing", "rescue"])
def test_a_chmod_that_gives_others_nothing_to_read_opens_nothing(start_job, twins, sh, way):
    target, twin = twins("echo old >script; chmod 600 script; chmod 700 .; setfacl -d -m g::---,o::--- .")
    script = f"""
        echo new >script; echo new >small; {LARGE} >large; mkdir made
        chmod u+x script small large; chmod u+x small; chmod a-w large; chmod +t made ."""
    sh(twin, script)
    work_through(way, start_job, target, sh, script)
    assert not differences(target, twin)


@pytest.mark.parametrize("way", ["out", "rescue"])
def test_a_target_keeps_the_mask_that_its_acl_was_given_during_the_job(start_job, twins, sh, way):
    target, twin = twins("echo old >f; chmod 600 f; setfacl -m u:4242:rw -m m::r f")
    job = start_job(2)
    stage("in", target, job.mounts[0])
    sh(target, "chmod g+w f")
    sh(job.mounts[1], "echo new >f")
    sh(twin, "chmod g+w f; echo new >f")
    save(way, job, target, "--overwrite")
    assert not differences(target, twin)


@pytest.mark.parametrize("way", ["out", "rescue"])
def test_an_input_that_the_job_left_alone_keeps_the_mode_that_it_was_given_meanwhile(start_job, twins, sh, way):
    target, _ = twins("echo old >f; chmod 600 f")
    job = start_job(2)
    stage("in", target, job.mounts[0])
    sh(target, "chmod 644 f")
    save(way, job, target)
    assert stat.S_IMODE((target / "f").stat().st_mode) == 0o644


def test_a_rescue_opens_no_private_input_that_took_the_name_of_one_with_its_size_and_time(start_job, twins, sh):
    target, _ = twins("echo key >key; echo pub >public; chmod 600 key; chmod 644 public; touch -r key public")
    work_through("rescue", start_job, target, sh, "mv key public", staged_in=True)
    assert ((target / "public").read_text(), stat.S_IMODE((target / "public").stat().st_mode)) == ("key\n", 0o600)


@pytest.mark.parametrize("name", ["f", "d", "."])
def test_the_stage_in_of_a_resumed_job_does_not_undo_its_chmod(start_job, twins, sh, name):
    target, twin = twins("mkdir d; echo old >f")
    job = start_job(2)
    stage("in", target, job.mounts[0])
    sh(job.mounts[1], f"chmod go-rwx {name}")
    sh(twin, f"chmod go-rwx {name}")
    job.down("--keep")
    job.up("--resume")
    stage("in", target, job.mounts[0])
    stage("out", job.mounts[0], target)
    assert not differences(target, twin) and not (target / name).stat().st_mode & 0o77


def test_a_private_file_does_not_take_the_mode_of_an_open_target(bb, twins, sh):
    target, _ = twins("echo old >key; echo old >chosen")
    sh(bb, "mv $(mktemp -p .) key; echo new >chosen; chmod 640 chosen")
    stage("out", bb, target)
    assert [stat.S_IMODE((target / name).stat().st_mode) for name in ("key", "chosen")] == [0o600, 0o640]


def test_a_later_choice_at_the_target_outlasts_the_jobs(bb, scratch, sh):
    sh(bb, "echo one >f; chmod 664 f; mkdir d; chmod 775 d")
    stage("out", bb, scratch / "out")
    sh(scratch / "out", "chmod 600 f; chmod 700 d")
    sh(bb, "echo two >>f")
    stage("out", bb, scratch / "out")
    assert [stat.S_IMODE((scratch / "out" / name).stat().st_mode) for name in "fd"] == [0o600, 0o700]
    sh(bb, "chmod 640 f; chmod 750 d")
    stage("out", bb, scratch / "out")
    assert [stat.S_IMODE((scratch / "out" / name).stat().st_mode) for name in "fd"] == [0o640, 0o750]


def test_a_target_that_was_written_anew_does_not_open_what_the_job_has_closed(bb, scratch, sh):
    """A new file often gets the inode number of the one that it follows, and then looks like an edit and a chmod."""
    sh(bb, "echo ours | tee closed >open; chmod 600 closed; chmod 664 open")
    stage("out", bb, scratch / "out")
    sh(scratch / "out", "echo theirs | tee closed >open; chmod 644 closed; chmod 600 open")
    stage("out", bb, scratch / "out")
    assert [stat.S_IMODE((scratch / "out" / name).stat().st_mode) for name in ("closed", "open")] == [0o600] * 2


def test_directories_that_the_command_makes_follow_its_umask(start_job, scratch):
    job = start_job(1)
    (job.mounts[0] / "f").write_text("f")
    run("sh", "-c", 'umask 077; exec "$@"', "sh", HERE.programs["stagectl"], "out", job.mounts[0],
        scratch / "above/top")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (scratch / "above", scratch / "above/top")] == [0o700] * 2


@pytest.mark.parametrize("way", ["out", "backing", "rescue"])
def test_a_changed_file_has_just_been_used_unless_the_job_says_otherwise(start_job, twins, sh, way):
    target, _ = twins(f"echo old >small; {LARGE} >large; touch -d 2001-01-01 small large")
    began = time.time() - 2
    work_through(way, start_job, target, sh, "echo more | tee -a small >>large; echo new >dated; touch -d @5 dated",
                 staged_in=True)
    assert min((target / name).stat().st_atime for name in ("small", "large")) > began
    assert (target / "dated").stat().st_atime == 5


@pytest.mark.root("gives a file a group that the user is not in")
def test_a_group_that_cannot_be_kept_gives_the_new_one_nothing(start_job, plain_user, scratch):
    home = plain_user.mkdir(scratch / "home")
    plain_user.run("sh", "-ec", "mkdir case; echo old >case/f; chmod 640 case/f", cwd=home)
    os.chown(home / "case/f", -1, 4242)
    job = start_job(1, host=plain_user)
    stage("in", home / "case", job.mounts[0], host=plain_user)
    plain_user.run("sh", "-c", 'echo more >>"$0"', job.mounts[0] / "f")
    for place in ("elsewhere", "case"):
        [warning] = stage("out", job.mounts[0], home / place, host=plain_user)["warnings"]
        assert "a group that you are not in" in warning
        assert stat.S_IMODE((home / place / "f").stat().st_mode) == 0o600


def test_a_file_that_several_nodes_wrote_gets_a_chmod_before_its_time(bb, pfs):
    """On Lustre that makes each writer's cached open close. A later close would bring its own time back."""
    (bb / "f").write_bytes(bytes(2 << 20))
    (bb / "f").chmod(0o600)
    pfs.set(log="", attributes=1)
    stage("out", bb / "f", pfs.path)
    operations = [entry[1] for entry in pfs.log()]
    assert operations[operations.index("utimens") - 1] == "chmod"
