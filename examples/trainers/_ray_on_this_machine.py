"""A Ray instance that contacts nothing but this machine. Your own scripts do not need it."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import _this_machine  # noqa: F401


@contextlib.contextmanager
def local_ray(cpus: int) -> Iterator[None]:
    import ray

    # A short path, since Ray puts its sockets there.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        # Without this file, Ray queries cloud metadata addresses to learn where it runs, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n", encoding="utf-8")
        os.environ["HOME"] = home
        try:
            ray.init(
                "local", num_cpus=cpus, include_dashboard=False, object_store_memory=10**8, _temp_dir=home
            )
            yield
        finally:
            ray.shutdown()
