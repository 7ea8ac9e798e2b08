"""The runs, groups and columns that the options of `runs`, `report` and `export` choose."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from trackhub._base.errors import SetupError
from trackhub._base.messages import say
from trackhub._cli._run_table import ShownColumns
from trackhub._reading.conditions import meeting, parse
from trackhub._reading.groups import Group, grouped
from trackhub._reading.interest import differing_params, is_bookkeeping, metrics_by_interest
from trackhub._reading.listing import ListedRun, check_metric, chosen, is_among, listed_in, sorted_by
from trackhub._reading.lookup import find_run, settings_for_reading

_WORTH_ANNOUNCING_POINTS = 5_000_000


class RunSelection:
    """The runs that a command's options select. An unknown run, param or metric raises `SetupError`."""

    def __init__(
        self,
        dir: Path | None,
        *,
        named: Sequence[str] | None = None,
        project: str | None,
        group: str | None,
        tags: Sequence[str] | None,
        where: Sequence[str] | None,
        group_by: Sequence[str] | None = None,
        params: Sequence[str] | None = None,
        metrics: Sequence[str] | None = None,
        sort: str | None = None,
        reverse: bool = False,
    ) -> None:
        conditions = [parse(text) for text in where or ()]
        self._root = settings_for_reading(dir, announce=say).dir
        self.is_filtered = project is not None or group is not None or bool(tags or where)
        self.unreadable: dict[Path, str] = {}
        if named:
            folders = {folder.path: folder for folder in (find_run(self._root, each) for each in named)}
            runs = [
                ListedRun.of(each, say)
                for each in folders.values()
                if is_among(each, project, group, tags or ())
            ]
        else:
            runs, self.unreadable = listed_in(self._root, project, group, tags or (), say)

        # Check names before the conditions apply, so that a name is still known if its runs are filtered out.
        known = list(dict.fromkeys(name for run in runs for name in run.params))
        lack = "None of these runs has a param"
        self._params = chosen(params or (), known, lack) if runs else []
        self.group_by = chosen(group_by or (), known, lack) if runs else list(group_by or ())
        by_param = sort in known and all(run.value(sort or "") is None for run in runs)
        if by_param and self.group_by and sort not in self.group_by:
            raise SetupError(f"The groups have no single value of {sort!r} to sort by. Add it to --group-by.")
        self._metrics = list(dict.fromkeys([*([sort] if sort and not by_param else []), *(metrics or ())]))
        for name in self._metrics:
            check_metric(name, runs)
        self.names_metrics = bool(metrics)
        self._chosen_by = [*([sort] if sort and by_param else []), *(each.name for each in conditions)]

        self.runs = meeting(conditions, runs)
        self.groups: list[Group] = grouped(self.runs, self.group_by) if self.group_by else []
        if sort:
            self._sort(sort, by_param=by_param, reverse=reverse)
        elif reverse:
            self.runs.reverse()
            self.groups.reverse()

    def _sort(self, name: str, *, by_param: bool, reverse: bool) -> None:
        def of_run(run: ListedRun) -> object:
            return run.params.get(name) if by_param else run.value(name)

        def of_group(group: Group) -> object:
            return group.params.get(name) if by_param else group.spread(name).mean

        self.runs = sorted_by(name, self.runs, of_run, reverse=reverse)
        self.groups = sorted_by(name, self.groups, of_group, reverse=reverse)

    @property
    def absence(self) -> str:
        return f"There are no {'such ' * self.is_filtered}runs in {self._root}."

    def begin_reading(self) -> int:
        """For a command that reads every point: return their number, and say if that will take a while."""
        points = sum(sketch.count for run in self.runs for sketch in run.outline.sketches.values())
        if points > _WORTH_ANNOUNCING_POINTS:
            say(f"reading {points:,} points")
        return points

    @property
    def problems(self) -> list[str]:
        found = [*(each for run in self.runs for each in run.outline.problems[:1]), *self.unreadable.values()]
        if self.groups and (count := sum(run.outline.status != "finished" for run in self.runs)):
            found.append(
                f"The means include runs that have not finished ({count:,} of {len(self.runs):,}). "
                'To leave those out, add --where "status = finished".'
            )
        return found

    def columns(self, most_metrics: int | None) -> ShownColumns:
        """The columns that were asked for. Otherwise, names that runs were chosen or sorted by come first."""
        runs, params, metrics = self.runs, self._params, self._metrics
        if not params:
            leading = [name for name in self._chosen_by if any(name in run.params for run in runs)]
            params = list(dict.fromkeys([*self.group_by, *leading, *differing_params(runs)]))
        if not metrics:
            leading = [name for name in self._chosen_by if any(run.value(name) is not None for run in runs)]
            metrics = list(dict.fromkeys([*leading, *self.scores(most_metrics)]))
        return ShownColumns(params, metrics, len(self._params), len(self._metrics))

    def scores(self, most: int | None) -> list[str]:
        """Return the `most` most interesting metrics, or with None all of them."""
        names = metrics_by_interest(self.runs, with_summary=True)
        return ([name for name in names if not is_bookkeeping(name)][:most] or names[:1]) if most else names
