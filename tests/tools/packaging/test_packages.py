"""Each way to get StageFS gives programs that run the main job, as a plain user and away from the checkout.

The build under test has gcc and MPICH, and goes into the .deb. The one from git has clang and Open MPI.
"""

import hashlib
import json
import os
import shlex
import sysconfig
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import manual, mpi
from harness.host import BUILD, SOURCE, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

TOOLS = SOURCE / "tools/packaging"
PATH = "/usr/bin:/bin"
ATHENA = "stagebench athena --preset blast --formats rst"
SHIPPED = ["share/stagefs/slurm/prolog", "share/stagefs/slurm/epilog", "share/stagefs/examples/one-line.sh",
           "share/bash-completion/completions/stagectl", "share/doc/stagefs/docs/guide/install.md", "bin/stagecompare",
           "share/stagefs/stagefs-shim/srun", "share/stagefs/stagefs-shim/remote/ssh"]


@pytest.fixture
def checkout():
    if not (SOURCE / ".git").exists():
        pytest.skip("this is no git checkout")


def run_main_job(user, prefix, kind, setup=""):
    """`setup` puts the programs on the PATH."""
    assert [name for name in SHIPPED if not user.path(prefix / name).exists()] == []
    assert manual.dead_links(user.path(prefix / "share/doc/stagefs")) == []
    case = user.mkdir(user.home / "case")
    script = f"""set -e
        {setup}
        command -v stagectl; man -w stagebench; stagectl exec printenv LD_PRELOAD
        stagectl run --backing case --store . -- printenv LD_PRELOAD
        stagectl run --mount bb --store . --in case bb --chdir bb --out bb case -- \\
            stagectl exec {shlex.join(map(str, kind.mpiexec()))} -n 2 {ATHENA} --dir . --keep >/dev/null
        {shlex.join(map(str, kind.mpiexec()))} -n 1 {ATHENA} --dir case --read-only >/dev/null"""
    found = user.run("bash", "-c", script, cwd=user.home, env={"PATH": PATH, "TMPDIR": user.home}).stdout.split()
    assert len(found) == 4 and all(Path(path).is_relative_to(prefix) for path in found), found
    assert os.listdir(case) == ["Blast.00000.rst"]
    assert not list(user.home.glob("stagefs-*"))


@pytest.mark.root("to install into a private copy of /usr")
def test_the_deb_installs_runs_the_main_job_and_goes_again(scratch, plain_user, bench_mpi):
    deb = run(TOOLS / "make-deb", scratch, BUILD).stdout.strip()
    depends = run("dpkg-deb", "--field", deb, "Depends").stdout
    assert "fuse3" in depends and "liblmdb0" in depends and "mpi" not in depends

    def as_root(*words):
        return run("nsenter", f"--target={plain_user.holder.pid}", "--mount", *words)

    # The layers are in memory, since an overlay cannot have its upper one on another overlay.
    layers = scratch / "layers"
    layers.mkdir()
    as_root("mount", "-t", "tmpfs", "none", layers)
    for number, path in enumerate(["/usr", "/var/lib/dpkg"]):
        as_root("mkdir", layers / f"upper{number}", layers / f"work{number}")
        as_root("mount", "-t", "overlay", "none", path, "-o",
                f"lowerdir={path},upperdir={layers}/upper{number},workdir={layers}/work{number}")
    as_root("mount", "-t", "tmpfs", "none", SOURCE)
    dpkg = ["dpkg", "--log=/dev/null", "--no-triggers", "--path-include=/usr/share/*"]
    as_root(*dpkg, "--install", deb)
    run_main_job(plain_user, Path("/usr"), bench_mpi)
    as_root(*dpkg, "--purge", "stagefs")
    assert as_root("find", layers / "upper0", "-type", "f").stdout == ""


def test_a_plain_user_installs_from_git_and_loads_the_module(plain_user, checkout):
    home = plain_user.home
    run("git", "-C", SOURCE, "bundle", "create", home / "stagefs.git", "HEAD")
    plain_user.run("bash", "-ec", """
        git clone -q stagefs.git stagefs
        cd stagefs
        CC=clang meson setup build --prefix ~/first -Dwerror=true -Dbuildtype=plain -Dtests=disabled -Dmpi=openmpi
        ninja -j 2 -C build
        meson install -C build
        cd && rm -rf stagefs && mv first moved""", cwd=home, env={"PATH": PATH, "HOME": home, "TMPDIR": home})
    prefix = home / "moved"
    assert b"clang version" in (prefix / "bin/stagefsd").read_bytes()
    assert mpi.for_program(prefix / "bin/stagebench") is mpi.OPENMPI
    run_main_job(plain_user, prefix, mpi.OPENMPI,
                 f'eval "$(MODULEPATH={prefix}/share/modulefiles modulecmd bash load stagefs)"')


def test_the_archive_is_the_commit_and_the_spack_recipe_names_it(scratch, checkout):
    archive = Path(run(TOOLS / "make-archive", scratch).stdout.strip())
    with tarfile.open(archive) as members:
        files = {member.name for member in members if not member.isdir()}
    committed = run("git", "-C", SOURCE, "ls-tree", "-rz", "--name-only", "HEAD").stdout.split("\0")[:-1]
    top = archive.name.removesuffix(".tar.gz")
    assert files == {f"{top}/{name}" for name in committed}
    assert run(BUILD / "tools/stagectl", "--version").stdout.split()[1] == top.removeprefix("stagefs-")
    recipe = scratch / "spack/packages/stagefs/package.py"
    compile(recipe.read_text(), recipe, "exec")
    assert hashlib.sha256(recipe.with_name(archive.name).read_bytes()).hexdigest() in recipe.read_text()


def test_the_file_system_compiles_for_aarch64(scratch):
    """Linking needs arm64's libraries, which cannot all stand beside this machine's."""
    entries = [entry for entry in json.loads((BUILD / "compile_commands.json").read_text())
               if Path(entry["output"]).parts[0] in ("fs", "staging", "tools")]

    def machine(number):
        flags = [word for word in shlex.split(entries[number]["command"]) if word[:2] in ("-I", "-D", "-W", "-s")]
        # OpenSSL's configuration is among this machine's own headers, and serves any 64-bit one.
        flags += ["-idirafter", f"/usr/include/{sysconfig.get_config_var('MULTIARCH')}"]
        output = scratch / f"{number}.o"
        run("aarch64-linux-gnu-gcc", *flags, "-Werror", "-c", entries[number]["file"], "-o", output, cwd=BUILD)
        return int.from_bytes(output.read_bytes()[18:20], "little")

    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(machine, range(len(entries)))) == {183}  # EM_AARCH64
