"""h5py under mpiexec: a parallel write, then serial sessions that pass the file from rank to rank."""

import h5py
import numpy
from mpi4py import MPI

world = MPI.COMM_WORLD
share = 100003
values = numpy.arange(world.size * share, dtype="f8")
own = slice(world.rank * share, (world.rank + 1) * share)

with h5py.File("h5py.h5", "w", driver="mpio", comm=world) as file:
    file.create_dataset("data", values.shape, "f8", chunks=(30000,), fillvalue=-1, track_times=False)[own] = values[own]

# The serial driver takes a non-blocking flock, so it fails if the last rank's lock outlives its close.
for turn in range(2 * world.size):
    world.barrier()
    if turn % world.size == world.rank:
        with h5py.File("h5py.h5", "r+") as file:
            assert numpy.array_equal(file["data"], values)
            assert len(file) == 1 + turn
            file.create_dataset(f"turn{turn}", data=values[turn:9000], compression="gzip", track_times=False)
