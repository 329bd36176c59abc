"""The fixtures of all tests, and the rules that hold for each: a deadline, no sanitizer report, nothing left behind."""

import os
import signal
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness import leftovers, mpi  # noqa: E402
from harness.agent import Agent  # noqa: E402
from harness.host import BUILD, HERE, Host  # noqa: E402
from harness.job import ClusterJob, Job  # noqa: E402
from harness.namespaces import Cluster, PlainUser  # noqa: E402
from harness.site import Site, SlurmSite, SshSite  # noqa: E402
from harness.staging import FaultFs  # noqa: E402
from harness.watchdog import Watchdog  # noqa: E402

DATA_PATHS = {"passthrough": [], "daemon": ["--no-passthrough"]}
JOB_KINDS = {f"{layout}-{path}": ["--layout", layout, *options]
             for layout in ("auto", "local", "stripe") for path, options in DATA_PATHS.items()}
# A cache that is too small for most tests, so that their files are written back, evicted and loaded as they go.
JOB_KINDS["backing"] = ["--capacity", "8M", "--no-passthrough"]
USUAL_KINDS = ",".join(JOB_KINDS)
JOB_KINDS.update({f"copies-{path}": ["--copies", 2, *options] for path, options in DATA_PATHS.items()})
# The kind "disk" is no job at all but one plain directory, which shows whether a test asks for the right thing.
CHOSEN_KINDS = os.environ.get("STAGEFS_TEST_JOBS", "all").replace("all", USUAL_KINDS).split(",")
# When tools/check is root, it runs these folders' tests as a plain user, but for those that need root.
USER_FOLDERS = {"nfs", "posix", "prefetch", "preload", "rescue", "run", "safety", "transfer", "writeback"}
ROOT_FIXTURES = {"make_cluster": "to make network namespaces", "tmpfs": "to mount a tmpfs",
                 "stranger": "to act as a second user"}


def pytest_configure(config):
    unknown = set(CHOSEN_KINDS) - {"disk", *JOB_KINDS}
    if unknown:
        raise pytest.UsageError(f"STAGEFS_TEST_JOBS: no kind {unknown.pop()}; there are disk, {', '.join(JOB_KINDS)}")
    os.umask(0o022)
    # A run that was started in the background, or under nohup, would hand these on as ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    root = config.run_root = Path(tempfile.mkdtemp(prefix="sfs-")).resolve()
    root.chmod(0o755)
    (root / "reports").mkdir()
    (root / "reports").chmod(0o1777)
    config.option.basetemp = root / "t"
    config.watchdog = Watchdog(root)
    os.environ.update({leftovers.MARK: str(root), "STAGEFS_BUILD": str(BUILD)})
    for name in ("ASAN_OPTIONS", "UBSAN_OPTIONS", "TSAN_OPTIONS"):
        os.environ[name] = f"{os.environ.get(name, '')}:log_path={root}/reports/report"


def pytest_unconfigure(config):
    if hasattr(config, "watchdog"):
        config.watchdog.close()


def parameter(item, name):
    return item.callspec.params.get(name, "") if hasattr(item, "callspec") else ""


def mark_who_runs(item):
    for name in ROOT_FIXTURES.keys() & item.fixturenames:
        item.add_marker(pytest.mark.root(ROOT_FIXTURES[name]))
    if parameter(item, "job").endswith("passthrough") or parameter(item, "data_path") == "passthrough":
        item.add_marker(pytest.mark.root("for FUSE passthrough"))
    if item.path.parent.name in USER_FOLDERS and not item.get_closest_marker("root"):
        item.add_marker(pytest.mark.user)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # The virtual machine's tests take one worker for minutes, so they start first.
    items.sort(key=lambda item: "guest" not in item.fixturenames)
    for item in items:
        mark_who_runs(item)
        # The tests that share the virtual machine or a job, or else a file, stay on one worker.
        group = "guest" if "guest" in item.fixturenames else item.path.stem + parameter(item, "job")
        if item.config.pluginmanager.hasplugin("xdist"):
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol(item):
    marker = item.get_closest_marker("timeout")
    item.config.watchdog.set_deadline(float(marker.args[0] if marker else item.config.getini("timeout")))
    yield
    item.config.watchdog.set_deadline(0)


def pytest_runtest_setup(item):
    if (marker := item.get_closest_marker("root")) and os.geteuid() != 0:
        pytest.skip(" ".join(["needs root", *marker.args, *marker.kwargs.values()]))


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    report = (yield).get_result()
    directory = item.config.run_root / "reports"
    faults = [item.config.watchdog.take_report(), *leftovers.sanitizer_reports(directory)]
    for path in directory.iterdir():
        path.unlink()
    if report.skipped and os.environ.get("CI") == "true":
        faults.append("in CI a skip is a failure")
    if any(faults):
        report.outcome = "failed"
        report.longrepr = "\n".join(filter(None, [report.longreprtext, *faults]))
    if report.failed:
        jobs = [getattr(item, "funcargs", {}).get("job"), *getattr(item, "own_jobs", []), *getattr(item, "sites", [])]
        report.sections += [("daemons' logs", job.log_tails()) for job in jobs if isinstance(job, (Job, Site))]


def fresh_directory(parent):
    path = Path(tempfile.mkdtemp(prefix="", dir=parent))
    path.chmod(0o755)
    return path


@pytest.fixture(scope="module", autouse=True)
def nothing_left_behind(pytestconfig):
    yield
    root = pytestconfig.run_root
    deadline = time.monotonic() + 5
    while (pids := leftovers.processes(root)) and time.monotonic() < deadline:
        time.sleep(0.02)
    left = [*map(leftovers.describe, pids), *leftovers.mounts(root)]
    leftovers.destroy(pids, root)
    assert not left, "this file's tests left processes or mounts behind"


@pytest.fixture
def scratch(pytestconfig):
    """Like tmp_path, but with a short name, and open to other users and to a cluster's nodes."""
    path = fresh_directory(pytestconfig.run_root)
    yield path
    if not os.environ.get("STAGEFS_TEST_KEEP") and not leftovers.mounts(path):
        HERE.run("rm", "-rf", "--one-file-system", path, status=None)


@pytest.fixture
def home(scratch):
    """An empty backing directory on the local disk."""
    (scratch / "home").mkdir()
    return scratch / "home"


@pytest.fixture
def pfs(scratch, cleanup):
    """A directory with faults on demand: jobs get `path`, and tests look at `backing`."""
    faulty = FaultFs(scratch / "faulty")
    cleanup.callback(faulty.close)
    return faulty


@pytest.fixture(params=DATA_PATHS)
def data_path(request):
    """Runs a test with and without passthrough; the value is the options for `up`."""
    return DATA_PATHS[request.param]


@pytest.fixture
def cleanup(scratch):
    """An ExitStack that unwinds after the test."""
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start_job(request, scratch, cleanup):
    """start_job(N, *options, host=HERE) or start_job(cluster, *options): a running job of the test's own."""
    request.node.own_jobs = []

    def start(nodes, *options, **place):
        kind = ClusterJob if isinstance(nodes, Cluster) else Job
        job = kind(scratch / f"job{len(request.node.own_jobs)}", nodes, options, **place)
        request.node.own_jobs.append(job)
        cleanup.callback(job.close)
        return job.up()

    return start


@pytest.fixture
def relays(monkeypatch):
    """In the jobs that the test starts, whatever can pass from node to node does."""
    monkeypatch.setenv("STAGEFS_TEST_RELAYS", "1")


@pytest.fixture
def make_cluster(pytestconfig, scratch, cleanup):
    """make_cluster(N): N hosts in network namespaces."""
    def make(count):
        cluster = Cluster(fresh_directory(scratch), count, pytestconfig.run_root)
        cleanup.callback(cluster.close)
        return cluster

    return make


@pytest.fixture
def make_site(request, make_cluster, cleanup):
    """make_site("slurm", *lines of slurm.conf) or make_site("ssh"): three nodes with real servers, and a plain user."""
    request.node.sites = []

    def make(kind, *settings, nodes=3):
        site = {"slurm": SlurmSite, "ssh": SshSite}[kind](make_cluster(nodes))
        request.node.sites.append(site)
        cleanup.callback(site.close)
        site.start(*settings)
        return site

    return make


@pytest.fixture
def plain_user(scratch, cleanup):
    """A Host whose commands run without privileges. Its `home` is a directory that they may write to."""
    if os.geteuid() == 0:
        host = PlainUser(fresh_directory(scratch))
        cleanup.callback(host.close)
    else:
        host = Host()
        host.home = fresh_directory(scratch)
    return host


@pytest.fixture
def start_agent():
    """start_agent(path): an Agent with the file open for reading and writing, as `fd`."""
    with ExitStack() as stack:
        def start(path):
            agent = Agent()
            stack.callback(agent.kill)
            agent.do("(fd := os.open(path, os.O_RDWR | os.O_CREAT, 0o644))", path=str(path))
            return agent

        yield start


@pytest.fixture
def bench_mpi():
    """The MPI that stagebench was built with."""
    if not HERE.programs["stagebench"].exists():
        pytest.skip("stagebench was not built")
    return mpi.for_program(HERE.programs["stagebench"])


class PlainDirectory:
    def __init__(self, directory):
        self.mounts = [directory] * 3
        self.kind = "disk"
        self.pids = []


def outline(top):
    """What is written back of a tree, as far as that is quick to compare."""
    found = {}
    for directory, subdirectories, files in os.walk(top):
        for path in (Path(directory, name) for name in subdirectories + files):
            info = path.lstat()
            if path.is_symlink() or path.is_dir() or path.is_fifo():
                found[path.relative_to(top)] = (info.st_mode, path.is_symlink() and os.readlink(path))
            elif path.is_file():
                content = hash(path.read_bytes()) if info.st_size < 1 << 27 and os.access(path, os.R_OK) else None
                found[path.relative_to(top)] = (info.st_mode, info.st_size, info.st_mtime_ns, content)
    return found


@pytest.fixture(scope="module", params=CHOSEN_KINDS)
def job(request, nothing_left_behind):
    """A three-node job of each kind, shared by the tests of one file."""
    directory = fresh_directory(request.config.run_root)
    if request.param == "disk":
        yield PlainDirectory(directory)
        return
    backing = ["--backing", fresh_directory(directory)] if request.param == "backing" else []
    job = Job(directory, 3, JOB_KINDS[request.param] + backing)
    job.kind = request.param
    try:
        job.up()
        wanted = "passthrough" if request.param.endswith("passthrough") else "direct_io"
        if {node["data_path"] for node in job.status()["nodes"]} != {wanted}:
            pytest.skip(f"{wanted} is not to be had: {job.status()['nodes'][0]['data_path_reason']}")
        yield job
        if backing:
            job.stagectl("flush", job.mounts[0])
            assert outline(backing[1]) == outline(job.mounts[0])
    finally:
        job.close()


@pytest.fixture
def dirs(job):
    """One new directory of the shared job, as each of its three nodes names it. Node 0 made it."""
    if isinstance(job, Job) and not all(map(leftovers.alive, job.pids)):
        # An earlier test broke the job, and has failed for it. This one gets a fair start.
        job.destroy()
        job.up()
    name = fresh_directory(job.mounts[0]).name
    yield [mount / name for mount in job.mounts]
    if isinstance(job, Job):
        assert all(map(leftovers.alive, job.pids)), "a daemon died"
