"""A machine that has little disk space, or few file descriptors."""

import os
import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest


@contextmanager
def small_disk(mount, megabytes=64):
    """Yield a file system that nothing else sees, or None if this system allows none."""
    mount.mkdir()
    script = f'mount -t tmpfs -o size={megabytes}m none "$0" && echo mounted && read _'
    if not shutil.which("unshare"):
        yield None
        return
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["unshare", "-rm", "sh", "-c", script, mount], **pipes) as holder:
        yield Path(f"/proc/{holder.pid}/root{mount}") if holder.stdout.readline() else None


def fill(disk, left=0):
    """Leave about so many bytes free, until the file `ballast` is deleted."""
    (disk / "ballast").unlink(missing_ok=True)
    keep_full(disk, left)


def keep_full(disk, left):
    """Let the file `ballast` take what has become free, but for so many bytes."""
    with (disk / "ballast").open("ab") as file, suppress(OSError):  # another writer was quicker
        os.posix_fallocate(file.fileno(), file.tell(), shutil.disk_usage(disk).free - left)


@contextmanager
def descriptor_limit(most):
    """As under `ulimit -n`."""
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@contextmanager
def spare_descriptors(count):
    """Take all file descriptors but so many."""
    taken = []
    with descriptor_limit(1024):
        with pytest.raises(OSError, match="Too many"):
            while True:
                taken.append(os.dup(0))
        for _ in range(count):
            os.close(taken.pop())
        try:
            yield
        finally:
            for descriptor in taken:
                os.close(descriptor)
