"""Directories that are split over all nodes. STAGEFS_TEST_SPLIT=N has a job split each one at its Nth change."""

from harness.host import wait_until


def logs(job):
    return "".join(path.read_text(errors="replace") for path in job.logs.rglob("*") if path.is_file())


def count_splits(job):
    return logs(job).count(" is split over all nodes")


def is_split(job, directory):
    return f"directory {directory.stat().st_ino} is split over all nodes" in logs(job)


def make_split(job, directory):
    """Changes the directory until it is split, and leaves in it what it had."""
    def try_again():
        (directory / "passing").mkdir()
        (directory / "passing").rmdir()
        return is_split(job, directory)

    directory.mkdir(exist_ok=True)
    wait_until(try_again, f"{directory} is split", 60)
