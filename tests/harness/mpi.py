"""Builds and launches MPI programs with MPICH or Open MPI, under the names that Debian gives their commands."""

import os
import shutil
from functools import cache
from pathlib import Path

import pytest

from harness import leftovers
from harness.host import HERE


@cache
def yielding():
    """The settings that preload yield.c, even into a program that was built with AddressSanitizer."""
    library = Path(os.environ[leftovers.MARK]) / "yield.so"
    HERE.run("cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("yield.c"))
    libraries = f"{library} {os.environ.get('LD_PRELOAD', '')}".strip()
    return {"LD_PRELOAD": libraries, "ASAN_OPTIONS": f"{os.environ['ASAN_OPTIONS']}:verify_asan_link_order=0"}


class Mpi:
    def __init__(self, name, launch_options, environment):
        self.name = name
        self.launch_options = launch_options
        self.environment = environment

    def tool(self, name):
        return shutil.which(f"{name}.{self.name}") or pytest.skip(f"{name}.{self.name} is not installed")

    def mpiexec(self):
        """The words that start ranks on this host; `-n N PROGRAM` follows."""
        environment = {**self.environment, **(yielding() if self.name == "mpich" else {})}
        settings = [f"{name}={value}" for name, value in environment.items()]
        return ["env", *settings, self.tool("mpiexec"), *self.launch_options]

    def run(self, directories, *words, host=HERE, **run_options):
        """Runs rank i in directories[i]. Given relative names, a rank is then on the node whose mount that is."""
        ranks = [word for directory in directories for word in (":", "-n", 1, "-wdir", directory, *words)]
        return host.run(*self.mpiexec(), *ranks[1:], **run_options)

    def mpiexec_on(self, cluster):
        """The words that start ranks on a Cluster's nodes in turn, from any of its hosts; `-n N PROGRAM` follows."""
        hosts = ",".join(cluster.names)
        if self.name == "mpich":
            options = ["-launcher", "rsh", "-launcher-exec", cluster.rsh, "-hosts", hosts]
        else:
            options = ["--mca", "plm_rsh_agent", cluster.rsh, "--host", hosts, "--map-by", "node"]
        return [*self.mpiexec(), *options]


# Both keep to shared memory and loopback. MPI libraries do not free what they allocate.
MPICH = Mpi("mpich", [], {"UCX_TLS": "self,sm", "UCX_LOG_LEVEL": "error", "LSAN_OPTIONS": "detect_leaks=0"})
OPENMPI = Mpi("openmpi", ["--oversubscribe", "--bind-to", "none"], {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader,tcp",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "LSAN_OPTIONS": "detect_leaks=0",
})


def for_program(path):
    """The MPI that a program was linked with."""
    return MPICH if "libmpich" in HERE.run("ldd", path).stdout else OPENMPI
