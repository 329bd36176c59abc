"""What a site's file system brings with it: ACLs, and mounts that come and go."""

import os
import struct

from backing_kit import flush, shell
from staging_kit import write

ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"


def acl(guest, mask=6):
    """The owner and `guest` may read and write, and the file's group nothing."""
    rows = [(1, 6, -1), (2, 6, guest), (4, 0, -1), (16, mask, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *row) for row in rows)


def acls(top):
    return {path.name: os.getxattr(path, ACCESS) if ACCESS in os.listxattr(path) else None for path in top.iterdir()}


def test_a_changed_file_keeps_its_acl_and_another_file_does_not_take_it(start_job, home):
    write(home, dict.fromkeys(["small", "large", "mode", "moved", "replaced"], "old\n"))
    for path in home.iterdir():
        os.setxattr(path, ACCESS, acl(4242))
    job = start_job(2, "--backing", home)
    shell(job, "echo more >> small; head -c 3M /dev/zero >> large; echo new > mode; chmod 640 mode;"
               "echo more >> moved; mv moved renamed; echo new > new; mv new replaced", node=1)
    assert flush(job) == ""
    shell(job, "echo again >> small")
    job.down()
    assert (home / "small").read_text() == "old\nmore\nagain\n"
    assert acls(home) == {"small": acl(4242), "large": acl(4242), "mode": acl(4242, mask=4), "renamed": acl(4242),
                          "replaced": None}


def test_only_a_new_file_gets_the_directorys_default_acl(start_job, home):
    write(home, {"plain": "old"})
    (home / "plain").chmod(0o660)
    os.setxattr(home, DEFAULT, acl(4242))
    job = start_job(1, "--backing", home)
    shell(job, "echo more >> plain; umask 007; echo new > new")
    job.down()
    assert acls(home) == {"plain": None, "new": acl(4242)} and (home / "plain").stat().st_mode & 0o777 == 0o660
