"""Which metrics and params come first, where there is room for only a few. Their names are all there is to go by."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from trackhub._reading.listing import ListedRun

_LONG_VALUE = 24


def _words(*words: str) -> re.Pattern[str]:
    return re.compile(f"(?<![a-z])({'|'.join(words)})(?![a-z])", re.IGNORECASE)


_HELD_OUT = _words("val", "valid", "validation", "eval", "test", "dev", "metrics")
_REWARD = re.compile("(^|/)reward$", re.IGNORECASE)
_LOSS = re.compile("loss", re.IGNORECASE)
_OPTIMIZER = _words("lr", "learning.?rate", "momentum", "grad.?norm", "loss.?scale", "weight.?decay")
_BOOKKEEPING = _words(
    "^system", "^best_step", "(^|(?<=/))(epochs?|(global_)?steps?|samples|(num_)?tokens)$", "^samples(?=/)",
    "(run)?time", "seconds?", "sec", "ms", "flops?", "flos", "throughput", "speed", "memory", "tokens.seen",
    "parameters",
)  # fmt: skip
_CORE_PARAMS = [
    _words("(lr0?|learning.?rate)$"),
    _words("(^|(?<=/))model$", "model.(name|type)$", "name.or.path$", "arch(itecture)?$"),
    _words("batch(.?size)?$"),
    _words("epochs$"),
    _words("dataset$", "^data$"),
    _words("optim(izer)?(/name)?$"),
    _words("seed$"),
]


def metrics_by_interest(runs: Sequence[ListedRun], *, with_summary: bool) -> list[str]:
    """Order metrics: best scores first, then rewards, held-out scores and losses in turn, so that each kind is seen."""
    counts: Counter[str] = Counter()
    criteria = set()
    for run in runs:
        summary = run.outline.so_far.summary
        criteria |= {key.removeprefix("best/") for key in summary if key.startswith("best/")}
        scores = [key for key in summary if with_summary and not isinstance(summary[key], str)]
        counts.update(list(dict.fromkeys([*scores, *run.outline.sketches])))
    turns: Counter[tuple[bool, int, int]] = Counter()
    places = {}
    # The metric that chose the best checkpoint comes first of its kind, unless the summary shows its best value.
    for name in sorted(counts, key=lambda name: (name in criteria) == with_summary):
        is_rare = counts[name] * 2 < len(runs)
        tier, kind = _tier_and_kind(name, is_criterion=name in criteria)
        turns[is_rare, tier, kind] += 1
        places[name] = (is_bookkeeping(name), is_rare, tier, turns[is_rare, tier, kind], kind)
    return sorted(places, key=places.__getitem__)


def is_bookkeeping(metric: str) -> bool:
    """Whether a metric measures counts or speed, and not how well the model does."""
    return bool(_BOOKKEEPING.search(metric))


def _tier_and_kind(name: str, *, is_criterion: bool) -> tuple[int, int]:
    """Return a metric's tier, and its kind within the tier. Lower numbers are shown first."""
    if name.startswith("best/"):
        return 0, 0
    if _REWARD.search(name):
        return 1, -1
    if is_bookkeeping(name):
        return 4, 0
    if _OPTIMIZER.search(name):
        return 3, 0 if _CORE_PARAMS[0].search(name) else 1
    if _LOSS.search(name):
        return 1, 2 if _HELD_OUT.search(name) else 1
    return (1, 0) if is_criterion or _HELD_OUT.search(name) else (2, 0)


def params_by_interest(run: ListedRun) -> list[str]:
    """Order params: the few that nearly every training has, then the rest as logged, and unset ones last."""

    def place(name: str) -> tuple[bool, int]:
        core = (rank for rank, pattern in enumerate(_CORE_PARAMS) if pattern.search(name))
        return run.params[name] in (None, "", [], {}), next(core, len(_CORE_PARAMS))

    # Show one param of each kind before a second of any kind.
    turns: Counter[tuple[bool, int]] = Counter()
    places = {}
    for name in run.params:
        is_unset, kind = key = place(name)
        turns[key] += 1
        places[name] = (is_unset, kind == len(_CORE_PARAMS), turns[key], kind)
    return sorted(places, key=places.__getitem__)


def differing_params(runs: Sequence[ListedRun]) -> list[str]:
    """Return the params that differ. Paths, copies of the run's name, and params that some runs lack come last."""
    values: dict[str, list[str]] = {}
    incidental = set()
    for run in runs:
        for name, value in run.params.items():
            values.setdefault(name, []).append(text := str(value))
            if len(text) > _LONG_VALUE or text == run.outline.identity.name or name.endswith(("dir", "path")):
                incidental.add(name)
    differing = [name for name, texts in values.items() if len(set(texts)) > 1 or len(texts) < len(runs)]
    return sorted(
        differing, key=lambda name: (len(set(values[name])) == 1, name in incidental, -len(values[name]))
    )
