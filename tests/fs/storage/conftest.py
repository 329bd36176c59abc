import pytest

from harness.failing_disks import Rig


@pytest.fixture
def make_rig(request, scratch, cleanup):
    """make_rig(make_disk, *options): a job of two nodes. Node 0's store is on make_disk(host, directory)."""
    def make(make_disk, *options, **settings):
        rig = Rig(scratch, make_disk, options, cleanup, **settings)
        request.node.own_jobs = [rig.job]
        rig.job.up()
        return rig

    return make
