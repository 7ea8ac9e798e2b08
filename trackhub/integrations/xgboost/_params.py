"""The settings that an XGBoost booster really trains with, defaults included."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

# These are either aliases of other settings or XGBoost's internals.
_LEFT_OUT = frozenset(
    {"alpha", "eta", "lambda", "min_split_loss", "n_jobs", "random_state"}
    | {"debug_synchronize", "fail_on_invalid_gpu_id", "max_cached_hist_node", "max_row_perbatch"}
    | {"num_trees", "updater_seq", "validate_parameters"}
)


def params_of(booster: Any) -> dict[str, Any]:
    learner = json.loads(booster.save_config())["learner"]
    # Drop what is learnt or read from the data, such as an intercept that is not estimated yet.
    del learner["learner_model_param"]
    params = {name: _typed(value) for name, value in _settings(learner) if name not in _LEFT_OUT}
    if metrics := [metric["name"] for metric in learner["metrics"]]:
        params["eval_metric"] = metrics
    return params


def _settings(section: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(section, Mapping):
        for name, inner in section.items():
            yield from inner.items() if name.endswith("_param") else _settings(inner)


def _typed(text: Any) -> Any:
    with contextlib.suppress(TypeError, ValueError):
        # XGBoost holds 0.1 as the single-precision 0.100000001.
        return int(text) if text.lstrip("-").isdecimal() else float(f"{float(text):.7g}")
    return text
