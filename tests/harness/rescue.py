"""What the tests of rescue share: a tree with everything in it, exact descriptions of trees, and ways to do damage."""

import hashlib
import json
import os
import stat
from pathlib import Path

from harness.files import CHUNK, noise, opened
from harness.host import HERE

ODD_NAME = os.fsdecode(b"odd \n\xff\x1b name")
SPANNING = b"".join(noise(CHUNK, seed) for seed in range(3)) + b"end"


def fill(mounts, spanning=SPANNING):
    """Directory dN and the file ownN in it are node N's; `spanning` is node 0's, with chunk N on node N."""
    top = mounts[0]
    for node, mount in enumerate(mounts):
        (mount / f"d{node}").mkdir()
        (mount / f"d{node}/own{node}").write_bytes(noise(5000, node))
    (top / "spanning").touch()
    for chunk in range(4):
        with opened(mounts[min(chunk, len(mounts) - 1)] / "spanning") as fd:
            os.pwrite(fd, spanning[chunk * CHUNK:][:CHUNK], chunk * CHUNK)
    (top / "d1/guest").write_text("made on node 0, in node 1's directory")
    (mounts[1] / "visitor").write_text("made on node 1, in node 0's directory")
    (top / "d1/below").mkdir()
    (top / "d1/below/deep").write_text("deep")
    with opened(top / "sparse") as fd:
        os.pwrite(fd, b"island", 4 * CHUNK + 7)
        os.ftruncate(fd, 9 * CHUNK)
    for name in ("empty", ODD_NAME, "n" * 255):
        (top / name).touch()
    (top / "linked").write_text("two names")
    os.link(top / "linked", top / "d0/linked too")
    (top / "link").symlink_to("../outside/nowhere")
    os.mkfifo(top / "fifo")
    os.setxattr(top / "linked", "user.note", b"\0binary\xff")
    os.setxattr(top / "d0", "user.long", noise(3000))
    os.utime(top / "linked", ns=(10**18, 10**18 + 123456789))
    (top / "linked").chmod(0o440)
    (top / "d0").chmod(0o550)


def describe(top):
    """{relative name: all that a rescue keeps of it}."""
    found, first_names = {}, {}
    for path in sorted(top.rglob("*")):
        info, name = path.lstat(), str(path.relative_to(top))
        entry = found[name] = {"mode": stat.filemode(info.st_mode), "mtime": info.st_mtime_ns,
                               "same as": first_names.setdefault(info.st_ino, name)}
        if stat.S_ISREG(info.st_mode):
            entry.update(size=info.st_size, links=info.st_nlink, content=hashlib.sha1(path.read_bytes()).hexdigest())
        if stat.S_ISLNK(info.st_mode):
            entry["target"] = os.readlink(path)
        elif not stat.S_ISFIFO(info.st_mode):
            entry["attributes"] = {key: os.getxattr(path, key).hex() for key in os.listxattr(path)
                                   if key.startswith("user.") and not key.startswith("user.stagefs.")}
    return found


def rescue(*words, status=0, host=HERE):
    """Returns the JSON result, with standard error as "said" and the problems by path."""
    done = host.stagectl("rescue", "--json", *words, status=status)
    result = json.loads(done.stdout) if done.stdout else {"problems": []}
    return {**result, "status": done.returncode, "said": done.stderr,
            "problems": {problem["path"]: problem for problem in result["problems"]}}


def assert_nothing_wrong(target, wanted):
    """Whatever has its real name is exactly right, and no temporary name is left."""
    for name, entry in describe(target).items():
        if not name.startswith("lost+found") and not entry["mode"].startswith("d"):
            assert name in wanted
            for key in ("mode", "size", "content", "target"):
                assert entry.get(key) == wanted[name].get(key), f"{key} of {name}"
    assert not list(target.glob(".stagefs-rescue-*"))


def folder(store):
    [found] = store.glob("stagefs-*")
    return found


def data_file(store, ino):
    [found] = store.glob(f"*/data/*/{ino:x}")
    return found


def edit(path, old, new):
    content = path.read_bytes()
    assert old in content
    path.write_bytes(content.replace(old, new))


def flip(path, offset, bit=0):
    with opened(path) as fd:
        os.pwrite(fd, bytes([os.pread(fd, 1, offset)[0] ^ 1 << bit]), offset)


def stop_cleanly(job):
    """Returns the tree as the mount showed it, and its inode numbers."""
    for mount in job.mounts:
        os.statvfs(job.host.path(mount))
    top = Path(job.mounts[0])
    wanted = describe(top)
    inodes = {name: (top / name).lstat().st_ino for name in wanted}
    job.down("--keep")
    return wanted, inodes
