"""Runs on an MLflow server, by its REST interface.

MLflow's client would hold a whole history in memory, and fetch artifacts from whatever path or host a run names.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

from trackhub.sources import Damage, File, FoundRun, Item, LeftOut
from trackhub_mlflow import _sdk
from trackhub_mlflow._format import decoder, uris
from trackhub_mlflow._format.decoder import DEEPEST, MOST_BYTES, Folder, Point, RunContents

RUNS_PER_PAGE = 500
POINTS_PER_PAGE = 25_000
_API = "/api/2.0/mlflow"
_RETRIES = 2


class Server:
    def __init__(self, uri: str) -> None:
        self._origin = uris.without_credentials(uri)
        self._uri = uri

    def find(self) -> Iterator[FoundRun | LeftOut | Damage]:
        runs: dict[str, RunContents] = {}
        everything = {"max_results": RUNS_PER_PAGE}
        try:
            for experiment in self.pages(
                "POST", "experiments/search", "experiments", view_type="ALL", **everything
            ):
                where = {"experiment_ids": [experiment["experiment_id"]], "run_view_type": "ALL"}
                for run in self.pages("POST", "runs/search", "runs", **where, **everything):
                    stored = self._stored(run, experiment)
                    runs[stored.id] = stored
        except Exception as error:
            yield Damage(f"{self._origin} cannot be read as an MLflow server: {error}")
        yield from (decoder.found(run, runs.get) for run in reversed(runs.values()))

    def request(self, method: str, endpoint: str, arguments: dict[str, Any], *, stream: bool = False) -> Any:
        given: dict[str, Any] = {"params" if method == "GET" else "json": arguments}
        response = _sdk.request(
            self._uri, method, endpoint, max_retries=_RETRIES, stream=stream, allow_redirects=False, **given
        )
        if response.status_code != 200:
            with response:
                raise OSError(
                    f"{endpoint} answered {response.status_code}: {' '.join(response.text.split()):.200}"
                )
        return response

    def pages(self, method: str, endpoint: str, field: str, **arguments: Any) -> Iterator[Any]:
        while True:
            page = self.request(method, f"{_API}/{endpoint}", arguments).json()
            yield from page.get(field, ())
            if not (token := page.get("next_page_token")):
                return
            if token == arguments.get("page_token"):
                raise OSError(f"{endpoint} repeats a page")
            arguments["page_token"] = token

    def _stored(self, run: dict[str, Any], experiment: dict[str, Any]) -> RunContents:
        info = run["info"]
        id = info.get("run_id") or info["run_uuid"]
        return RunContents(
            id=id,
            origin=self._origin,
            experiment=experiment.get("name"),
            name=info.get("run_name", ""),
            status=info.get("status", ""),
            start=info.get("start_time"),
            end=info.get("end_time"),
            is_deleted="deleted" in (info.get("lifecycle_stage"), experiment.get("lifecycle_stage")),
            user=info.get("user_id", ""),
            tags=_texts(run, "tags"),
            contents=lambda: self._contents(id),
        )

    def _contents(self, id: str) -> Iterator[Point | tuple[str, Folder] | Item]:
        run = self.request("GET", f"{_API}/runs/get", {"run_id": id}).json()["run"]
        yield decoder.params(_texts(run, "params"))
        for name in dict.fromkeys(metric["key"] for metric in run.get("data", {}).get("metrics", ())):
            which = {"run_id": id, "metric_key": name, "max_results": POINTS_PER_PAGE}
            for each in self.pages("GET", "metrics/get-history", "metrics", **which):
                yield decoder.point(name, each.get("timestamp", 0), each.get("step", 0), each.get("value", 0))
        yield "", _RemoteFolder(self, run_id=id)
        for output in run.get("outputs", {}).get("model_outputs", ()):
            model = quote(output["model_id"], safe="")
            try:
                name = self.request("GET", f"{_API}/logged-models/{model}", {}).json()["model"]["info"][
                    "name"
                ]
            except OSError as error:
                yield Damage(f"{self._origin}: a model of the run {id} cannot be read: {error}")
            else:
                yield name, _RemoteFolder(self, model=model)
        inputs = run.get("inputs", {})
        yield from (decoder.dataset(each["dataset"]) for each in inputs.get("dataset_inputs", ()))
        yield from (LeftOut(decoder.INPUT_MODELS) for _ in inputs.get("model_inputs", ()))


class _RemoteFolder:
    """The artifacts of a run or of a logged model. The server fetches them, wherever they are."""

    def __init__(self, server: Server, *, run_id: str = "", model: str = "") -> None:
        self._server = server
        self._run_id = run_id
        self._model = model
        self._listed = functools.cache(self._list)

    def names(self, path: str) -> list[str]:
        return sorted(self._listed(path)) if self._size(path) is None else []

    def read(self, path: str) -> bytes:
        data = bytearray()
        for chunk in self._download(path):
            data += chunk
            if len(data) > MOST_BYTES:
                raise ValueError(f"it is larger than {MOST_BYTES // 10**6} MB")
        return bytes(data)

    def file(self, path: str, name: str, type: str) -> File:
        sizes = dict(self._below(path))

        def write(target: Path) -> None:
            if self._size(path) is None:
                target.mkdir()
            for each, size in sizes.items():
                place = target / PurePosixPath(each).relative_to(path)
                place.parent.mkdir(parents=True, exist_ok=True)
                with place.open("wb") as file:
                    file.writelines(self._download(each))
                if place.stat().st_size < size:
                    raise OSError(f"{each} arrived with fewer than its {size:,} bytes")

        # A server tells nothing of a file's content but its size.
        return File(
            name=name, content=write, stamp=hashlib.sha256(ascii(sizes).encode()).hexdigest(), type=type
        )

    def _size(self, path: str) -> int | None:
        """None for a folder."""
        parent, _, name = path.rpartition("/")
        return self._listed(parent).get(name, 0) if path else None

    def _below(self, path: str) -> Iterator[tuple[str, int]]:
        if path.count("/") > DEEPEST:
            raise ValueError(f"they are nested more than {DEEPEST} deep")
        if (size := self._size(path)) is not None:
            yield path, size
        for name in self.names(path):
            yield from self._below(f"{path}/{name}" if path else name)

    def _list(self, path: str) -> dict[str, int | None]:
        if self._model:
            endpoint, where = (
                f"logged-models/{self._model}/artifacts/directories",
                {"artifact_directory_path": path},
            )
        else:
            endpoint, where = "artifacts/list", {"run_id": self._run_id, "path": path}
        sizes = {}
        for entry in self._server.pages("GET", endpoint, "files", **{k: v for k, v in where.items() if v}):
            name = entry["path"].rstrip("/").rpartition("/")[2]
            if name in ("", ".", "..") or "\\" in name:
                raise ValueError(f"the server lists a file as {entry['path']!r:.200}")
            sizes[name] = None if entry.get("is_dir") else int(entry.get("file_size", 0))
        return sizes

    def _download(self, path: str) -> Iterator[bytes]:
        if self._model:
            endpoint = f"/ajax-api/2.0/mlflow/logged-models/{self._model}/artifacts/files"
            where = {"artifact_file_path": path}
        else:
            endpoint, where = "/get-artifact", {"run_uuid": self._run_id, "path": path}
        with self._server.request("GET", endpoint, where, stream=True) as response:
            yield from response.iter_content(1 << 20)


def _texts(run: dict[str, Any], kind: str) -> dict[str, str]:
    return {each["key"]: each.get("value", "") for each in run.get("data", {}).get(kind, ())}
