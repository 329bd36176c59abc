"""POSIX on a file's content: holes, allocation, mappings, and the less usual ways to read and write."""

import mmap
import os
import shutil

import pytest

from harness.files import (CHUNK, KEEP_SIZE, KIB, MIB, PUNCH_HOLE, ZERO_RANGE, assert_everywhere, assert_same, error_of,
                           fallocate, noise, opened)
from harness.host import run

# Node 0 makes each file, so a test runs at the file's home and away from it.
AT = pytest.mark.parametrize("node", [0, 1], ids=["home", "away"])


@pytest.mark.parametrize("size", [0, 1, 4096, CHUNK - 1, CHUNK, CHUNK + 1, 5 * CHUNK + 12345])
def test_a_file_of_any_size_reads_back_on_every_node(dirs, size):
    (dirs[1] / "f").write_bytes(noise(size))
    assert_everywhere(dirs, "f", noise(size))


@pytest.mark.parametrize("remover", [0, 1, 2])
def test_an_open_file_outlives_its_name(dirs, remover):
    (dirs[0] / "f").write_bytes(noise(2 * CHUNK))
    with opened(dirs[1] / "f") as first, opened(dirs[2] / "f") as second:
        os.unlink(dirs[remover] / "f")
        assert [os.listdir(directory) for directory in dirs] == [[]] * 3
        (dirs[remover] / "f").write_text("another")
        os.pwrite(first, b"more", 2 * CHUNK)
        os.fchmod(first, 0o600)
        os.fsync(first)
        info = os.fstat(second)
        assert (info.st_nlink, info.st_size, info.st_mode & 0o777) == (0, 2 * CHUNK + 4, 0o600)
        assert_same(os.pread(second, 3 * CHUNK, 0), noise(2 * CHUNK) + b"more")
        os.ftruncate(second, 5)
        assert os.pread(first, 100, 0) == noise(2 * CHUNK)[:5]
    assert_everywhere(dirs, "f", b"another")


@AT
def test_holes_read_as_zeros_take_no_space_and_can_be_sought(dirs, node):
    (dirs[0] / "f").touch()
    far = 2**40 + 3 * CHUNK
    with opened(dirs[node] / "f") as fd:
        os.pwrite(fd, b"a" * 64 * KIB, 8 * CHUNK)
        os.pwrite(fd, b"b" * 64 * KIB, far)
        os.ftruncate(fd, far + 8 * CHUNK)
    for directory in dirs:
        with opened(directory / "f", os.O_RDONLY) as fd:
            assert 128 * KIB <= os.fstat(fd).st_blocks * 512 <= 2 * CHUNK + 64 * KIB
            assert os.pread(fd, 4, far - 2) == b"\0\0bb"
            assert os.lseek(fd, 0, os.SEEK_HOLE) == 0
            assert os.lseek(fd, 0, os.SEEK_DATA) == 8 * CHUNK
            assert os.lseek(fd, 8 * CHUNK + 7, os.SEEK_DATA) == 8 * CHUNK + 7
            assert 8 * CHUNK + 64 * KIB <= os.lseek(fd, 8 * CHUNK, os.SEEK_HOLE) <= 9 * CHUNK
            assert os.lseek(fd, 9 * CHUNK, os.SEEK_DATA) == far
            assert error_of(os.lseek, fd, far + CHUNK, os.SEEK_DATA) == "ENXIO"
            assert error_of(os.lseek, fd, far + 8 * CHUNK, os.SEEK_HOLE) == "ENXIO"


def test_data_that_is_still_being_written_is_no_hole(dirs):
    with opened(dirs[0] / "f") as first, opened(dirs[1] / "f") as second, opened(dirs[2] / "f") as seeker:
        os.write(first, noise(CHUNK))
        os.pwrite(second, noise(CHUNK + 5), CHUNK)
        assert os.lseek(seeker, 0, os.SEEK_HOLE) == 2 * CHUNK + 5
        assert os.lseek(seeker, 2 * CHUNK, os.SEEK_DATA) == 2 * CHUNK
        # tar and cp take a file with too few blocks for a sparse one, and one with none for all holes.
        assert os.fstat(seeker).st_blocks * 512 >= 2 * CHUNK


def test_a_sparse_copy_keeps_content_and_holes(dirs):
    wanted = bytes(3 * CHUNK + 11) + b"middle" + bytes(5 * CHUNK)
    with opened(dirs[0] / "f") as fd:
        os.pwrite(fd, b"middle", 3 * CHUNK + 11)
        os.ftruncate(fd, len(wanted))
    run("cp", "--sparse=auto", dirs[1] / "f", dirs[1] / "copy")
    assert_everywhere(dirs, "copy", wanted)
    assert (dirs[2] / "copy").stat().st_blocks * 512 <= CHUNK


@AT
def test_fallocate_reserves_and_keeps_what_is_there(dirs, node):
    (dirs[0] / "f").write_bytes(b"kept")
    with opened(dirs[node] / "f") as fd:
        fallocate(fd, 0, 0, 2 * CHUNK + 1)
        assert_everywhere(dirs, "f", b"kept".ljust(2 * CHUNK + 1, b"\0"))
        assert (dirs[2] / "f").stat().st_blocks * 512 > 2 * CHUNK
        fallocate(fd, KEEP_SIZE, 2 * CHUNK, 2 * CHUNK)
        fallocate(fd, 0, 0, 10)
        assert_everywhere(dirs, "f", b"kept".ljust(2 * CHUNK + 1, b"\0"))
    assert_everywhere(dirs, "f", b"kept".ljust(2 * CHUNK + 1, b"\0"))


@AT
@pytest.mark.parametrize("mode", [PUNCH_HOLE, ZERO_RANGE], ids=["punch", "zero"])
def test_a_punched_or_zeroed_range_reads_as_zeros(dirs, node, mode):
    wanted = bytearray(noise(4 * CHUNK))
    (dirs[0] / "f").write_bytes(wanted)
    assert_everywhere(dirs, "f", wanted)
    with opened(dirs[node] / "f") as fd:
        for start, end in [(10, 20), (CHUNK - 7, 3 * CHUNK + 9), (4 * CHUNK - 3, 4 * CHUNK + 50)]:
            fallocate(fd, mode, start, end - start)
            wanted[start:end] = bytes(end - start)
    assert_everywhere(dirs, "f", wanted[:4 * CHUNK] if mode == PUNCH_HOLE else wanted)
    if mode == PUNCH_HOLE:
        with opened(dirs[2] / "f", os.O_RDONLY) as fd:
            assert os.fstat(fd).st_blocks * 512 <= 2 * CHUNK + 64 * KIB
            assert (os.lseek(fd, 0, os.SEEK_HOLE), os.lseek(fd, CHUNK, os.SEEK_DATA)) == (CHUNK, 3 * CHUNK)


@AT
def test_a_shared_mapping_is_written_at_msync_and_at_munmap(dirs, start_agent, node):
    wanted = bytearray(noise(CHUNK + 5000))
    (dirs[0] / "f").write_bytes(wanted)
    agent = start_agent(dirs[node] / "f")
    assert_same(agent.do("pages = mmap.mmap(fd, 0)\npages[:]"), wanted)
    for offset, ending in [(CHUNK - 2, "pages.flush()"), (CHUNK + 4996, "os.close(fd)\npages.close()")]:
        agent.do(f"pages[{offset}:{offset + 4}] = b'data'\n{ending}")
        wanted[offset:offset + 4] = b"data"
        assert_everywhere(dirs, "f", wanted)


@AT
def test_a_mapping_and_a_descriptor_on_one_node_agree(dirs, start_agent, node):
    (dirs[0] / "f").write_bytes(b"." * 8192)
    agent = start_agent(dirs[node] / "f")
    assert agent.do("pages = mmap.mmap(fd, 0)\npages[:4]") == b"...."
    assert agent.do("os.pwrite(fd, b'ab', 0)\npages[:4]") == b"ab.."
    assert agent.do("pages[2:4] = b'cd'\nos.pread(fd, 5, 0)") == b"abcd."


def test_a_private_mapping_changes_nothing(dirs, start_agent):
    (dirs[0] / "f").write_bytes(b"original")
    agent = start_agent(dirs[1] / "f")
    assert agent.do("pages = mmap.mmap(fd, 0, mmap.MAP_PRIVATE)\npages[:2] = b'OR'\npages[:]") == b"ORiginal"
    agent.kill()
    assert_everywhere(dirs, "f", b"original")


@pytest.mark.parametrize("mapper, writer", [(0, 1), (1, 0), (1, 2)])
def test_a_mapping_sees_another_nodes_overwrite(job, dirs, start_agent, mapper, writer):
    (dirs[0] / "f").write_bytes(bytes(8192))
    agent = start_agent(dirs[mapper] / "f")
    assert agent.do("pages = mmap.mmap(fd, 0, prot=mmap.PROT_READ)\npages[5000]") == 0
    with opened(dirs[writer] / "f") as fd:
        for value in (1, 2, 3):
            os.pwrite(fd, bytes([value]), 5000)
            if job.kind == "local-passthrough":  # no daemon hears of such a write, so it shows at a close
                os.close(os.dup(fd))
            assert agent.do("pages[5000]") == value


def test_a_program_and_its_library_run_from_every_node_and_can_be_rebuilt(dirs):
    (dirs[0] / "main.c").write_text("int answer(void);\nint main(void) { return answer(); }\n")
    for answer, builder in [(41, dirs[0]), (42, dirs[1])]:
        (builder / "answer.c").write_text(f"int answer(void) {{ return {answer}; }}\n")
        run("cc", "-shared", "-fPIC", "-o", "libanswer.so", "answer.c", cwd=builder)
        run("cc", "-o", "main", "main.c", "-L.", "-lanswer", "-Wl,-rpath,$ORIGIN", cwd=builder)
        for directory in dirs:
            run(directory / "main", status=answer)


def test_a_program_that_is_overwritten_in_place_runs_as_the_new_one(dirs):
    for program, status in [("true", 0), ("false", 1), ("true", 0)]:
        shutil.copy(shutil.which(program), dirs[1] / "program")
        for directory in dirs:
            run(directory / "program", status=status)


@AT
@pytest.mark.parametrize("flag", ["O_DIRECT", "O_SYNC", "O_DSYNC"])
def test_direct_and_synchronous_io(dirs, node, flag):
    (dirs[0] / "f").touch()
    data = noise(2 * CHUNK + 8192)
    with mmap.mmap(-1, len(data)) as aligned, mmap.mmap(-1, len(data) + 4096) as back:
        aligned[:] = data
        with opened(dirs[node] / "f", os.O_RDWR | getattr(os, flag)) as fd:
            assert os.pwritev(fd, [aligned], 4096) == len(data)
            os.fdatasync(fd)
        with opened(dirs[2] / "f", os.O_RDONLY | getattr(os, flag)) as fd:
            assert os.preadv(fd, [back], 4096) == len(data)
        assert_same(back[:len(data)], data)


@AT
@pytest.mark.parametrize("copy", [lambda source, target: os.sendfile(target, source, None, 700 * KIB),
                                  lambda source, target: os.copy_file_range(source, target, 700 * KIB)],
                         ids=["sendfile", "copy_file_range"])
@pytest.mark.parametrize("access", [os.O_WRONLY, os.O_RDWR], ids=["write only", "mappable"])
def test_the_kernel_copies_between_files(dirs, node, copy, access):
    data = noise(3 * CHUNK + 17)
    (dirs[0] / "source").write_bytes(data)
    with opened(dirs[node] / "source", os.O_RDONLY) as source, \
            opened(dirs[node] / "target", access | os.O_CREAT) as target:
        os.lseek(source, 3, os.SEEK_SET)
        os.write(target, b"head:")
        while copy(source, target):
            pass
        assert_everywhere(dirs, "target", b"head:" + data[3:])


@AT
def test_vectors_and_append_set_by_fcntl(dirs, start_agent, node):
    (dirs[0] / "f").touch()
    agent = start_agent(dirs[node] / "f")
    assert agent.do("os.writev(fd, [b'ab', b'', b'cde'])") == 5
    with opened(dirs[2] / "f", os.O_WRONLY | os.O_APPEND) as fd:
        os.write(fd, b"fg")
    agent.do("fcntl(fd, F_SETFL, os.O_APPEND)\nos.write(fd, b'h')")
    agent.do("fcntl(fd, F_SETFL, 0)\nos.pwrite(fd, b'A', 0)")
    assert agent.do("parts = [bytearray(3), bytearray(9)]\nos.preadv(fd, parts, 0), parts") == (
        8, [b"Abc", b"defgh\0\0\0\0"])


@AT
def test_an_impossible_size_is_refused_and_harms_nothing(dirs, node, scratch):
    with opened(scratch / "f") as fd:
        disk_takes_any_size = not error_of(os.ftruncate, fd, 2**63 - 1)  # as XFS does
    (dirs[0] / "f").write_bytes(b"safe")
    with opened(dirs[node] / "f") as fd:
        assert error_of(os.pwrite, fd, b"xx", 2**63 - 1) in ("EFBIG", "EINVAL")
        if disk_takes_any_size:
            fallocate(fd, 0, 2**63 - MIB, MIB - 1)
            assert os.fstat(fd).st_size == 2**63 - 1 and os.pread(fd, 10, 2**62) == bytes(10)
            os.ftruncate(fd, 4)
        else:
            assert error_of(fallocate, fd, 0, 2**63 - MIB, MIB - 1) in ("EFBIG", "ENOSPC")
        assert os.pread(fd, 10, 2**62) == b""
    assert_everywhere(dirs, "f", b"safe")


def test_a_dirty_mapped_page_does_not_undo_another_nodes_truncation(dirs):
    (dirs[0] / "f").write_bytes(b"a" * 16 * KIB)
    with opened(dirs[0] / "f") as fd, mmap.mmap(fd, 16 * KIB) as mapped:
        mapped[9000] = 1
        os.truncate(dirs[1] / "f", 0)
        assert os.fstat(fd).st_size == 0
    assert_everywhere(dirs, "f", b"")


def test_a_refused_truncation_leaves_a_file_that_is_being_read_as_it_was(dirs):
    (dirs[0] / "f").write_bytes(b"0123456789")
    with opened(dirs[0] / "f", os.O_RDONLY) as fd:
        error = error_of(os.truncate, dirs[1] / "f", 1 << 50)
        assert (error, os.fstat(fd).st_size) in [(None, 1 << 50), ("EFBIG", 10)]
        os.truncate(dirs[1] / "f", 5)
    assert_everywhere(dirs, "f", b"01234")


@pytest.mark.root("to mount a tmpfs")
def test_a_mapped_write_that_leaves_the_stores_time_alone_is_still_staged_out(make_cluster, start_job, scratch):
    """On tmpfs, a page that was read through a mapping is then written without a fault."""
    cluster = make_cluster(1)
    [node] = cluster.nodes
    node.run("mount", "-t", "tmpfs", "-o", "size=96m", "none", node.mkdir(cluster.disk / "store"))
    job = start_job(cluster)
    path = node.path(job.mounts[0]) / "f"
    path.write_bytes(b"a" * 8 * KIB)
    job.stagectl("out", job.mounts[0] / "f", scratch / "saved")
    with opened(path) as fd, mmap.mmap(fd, 0) as mapped:
        mapped[0] += 1
    job.stagectl("out", job.mounts[0] / "f", scratch / "saved")
    assert (scratch / "saved").read_bytes()[:2] == b"ba"
