"""Every use of a private name of DVCLive or DVC, each with its reason.

This module imports neither, since that costs 100 MB and most runs do without them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

# `Live` has no public way to switch these off or to read them. Each has what is lost without it.
_LIVE_INTERNALS = {
    "_init_dvc": "it may run `dvc init` in your git repository",
    "_init_test": "DVCLIVE_TEST is not ignored",
    "_init_resume": "it reads metrics.json, and fails if that is damaged",
    "_init_studio": "DVC Studio may show a second, empty experiment",
    "_studio_events_to_skip": "`Live.end()` may post to DVC Studio",
    "_plots": "plots logged through `run.native()` are not listed in dvc.yaml",
    "_metrics": "series logged through `run.native()` are not saved in experiments",
    "_images": "images logged through `run.native()` are not saved in experiments",
}


class FilesOnly:
    """Goes before `Live` among a class's bases, and keeps `Live` away from the repository and from Studio."""

    def _leave_alone(self) -> None:
        pass

    _init_dvc = _init_test = _init_resume = _init_studio = post_data_to_studio = _leave_alone

    def missing_internals(self, live_class: type) -> Iterator[tuple[str, str]]:
        """Yield each internal that this release of DVCLive lacks, and what is lost without it."""
        for name, loss in _LIVE_INTERNALS.items():
            if not hasattr(live_class, name) and name not in vars(self):
                yield name, loss

    def silence_studio(self) -> None:
        self._studio_events_to_skip = {"start", "data", "done"}

    def pop_plots(self) -> list[Any]:
        return self._pop("_plots")

    def pop_series_and_images(self) -> list[Any]:
        return self._pop("_metrics") + self._pop("_images")

    def _pop(self, name: str) -> list[Any]:
        logged, vars(self)[name] = vars(self).get(name, {}), {}
        return list(logged.values())


def resumes(live: Any, argument: object) -> bool:
    """`DVCLIVE_RESUME` counts too, and `resume` may have been given by position."""
    return bool(getattr(live, "_resume", argument))


def experiment_message(live: Any) -> str | None:
    """`Live` has no property for its `exp_message`, which may have been given by position."""
    return getattr(live, "_exp_message", None)


def is_inside_with(live: Any) -> bool:
    """Inside `with`, `Live.end()` does nothing, and gives no sign of that."""
    return bool(getattr(live, "_inside_with", False))


def listed_paths(repo: Any) -> list[str]:
    """Return the metrics, params and plots of every dvc.yaml, relative to DVC's root.

    `dvc exp save` puts them in an experiment although git does not track them, and DVC has no public list.
    """
    from dvc.repo.experiments.executor.base import BaseExecutor

    return list(BaseExecutor._get_top_level_paths(repo))  # noqa: SLF001


def experiment_ref(baseline: str, name: str) -> str:
    """DVC documents that experiments are refs below refs/exps, but not how the baseline commit is spelled there."""
    return f"refs/exps/{baseline[:2]}/{baseline[2:]}/{name}"


EXPERIMENTS = "refs/exps/??/*/*"
"""Matches every `experiment_ref`. The other refs below refs/exps are DVC's temporary ones."""


def config_folders() -> list[str]:
    """Where DVC's system and global settings are. The public way to read them opens the repository."""
    from dvc.dirs import global_config_dir, system_config_dir

    return [system_config_dir(), global_config_dir()]


def refusals() -> tuple[type[Exception], ...]:
    """What DVC raises when it will not do something. `dvc.api` exports no exceptions."""
    from dvc.exceptions import DvcException
    from scmrepo.exceptions import SCMError

    return DvcException, SCMError, OSError


def studio_subdir(repo: Any) -> str:
    """Studio wants DVC's root, relative to git's, in the form that DVC itself sends."""
    from dvc.utils.studio import get_subrepo_relpath

    return str(get_subrepo_relpath(repo))
