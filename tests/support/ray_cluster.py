"""A Ray instance that contacts nothing but this machine. Import it before Ray."""

import contextlib
import os
import tempfile
from pathlib import Path
from unittest import mock

os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    # Read as Ray is imported. It keeps the node on the loopback address.
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.3",
    # A busy machine is slow to start processes, and the tests need no watcher among them.
    RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S="600",
    RAY_TRAIN_ENABLE_PREEMPTION_WATCHER="0",
    OMP_NUM_THREADS="1",
)


@contextlib.contextmanager
def local_ray(cpus):
    import ray

    assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, "Ray was imported before this module"
    # A short path, since Ray puts its sockets there.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        # Without this file in its home, Ray asks cloud-metadata addresses where it runs, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n", encoding="utf-8")
        with mock.patch.dict(os.environ, HOME=home, PYTHONPATH=str(Path(__file__).parent)):
            try:
                ray.init(
                    "local", num_cpus=cpus, include_dashboard=False, object_store_memory=10**8, _temp_dir=home
                )
                yield
            finally:
                ray.shutdown()
