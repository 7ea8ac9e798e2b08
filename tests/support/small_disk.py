"""A disk of a few megabytes: a tmpfs where this machine allows one, and else a folder that reports as one."""

import contextlib
import os
import shutil
import subprocess

import pytest

_REPORTS_AS_SMALL = """
import errno, os, shutil

def link(source, target, *, real=os.link, **options):
    if len({{os.path.realpath(each).startswith({folder!r}) for each in (source, target)}}) > 1:
        raise OSError(errno.EXDEV, "another disk")
    real(source, target, **options)

def disk_usage(path, real=shutil.disk_usage):
    if not os.path.realpath(path).startswith({folder!r}):
        return real(path)
    sizes = {{}}
    for parent, _, names in os.walk({folder!r}):
        for name in names:
            try:
                facts = os.lstat(os.path.join(parent, name))
            except FileNotFoundError:
                continue
            sizes[facts.st_ino] = facts.st_size
    used = sum(sizes.values())
    return type(real("/"))({size}, used, {size} - used)
"""


@contextlib.contextmanager
def small_disk(folder, size):
    """Make `folder`, on a disk of `size` bytes. Assert on `shutil.disk_usage(folder)`, which is right either way."""
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder]
    if shutil.which("mount") and subprocess.run(mount, capture_output=True).returncode == 0:
        try:
            yield folder
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)
        return
    code, names = _REPORTS_AS_SMALL.format(folder=str(folder.resolve()), size=size), {}
    exec(code, names)
    site = folder.with_name(f"{folder.name}-site")
    site.mkdir()
    (site / "sitecustomize.py").write_text(f"{code}\nshutil.disk_usage, os.link = disk_usage, link\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shutil, "disk_usage", names["disk_usage"])
        patch.setattr(os, "link", names["link"])
        patch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
        yield folder
