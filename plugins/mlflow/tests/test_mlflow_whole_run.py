"""Everything at once, with real workers and the real commands. `nox -s servers` runs it against older servers too."""

import json
import shutil

import PIL.Image
import pytest
from cli_support import cli
from mlflow_support import Place, file

import trackhub

pytestmark = pytest.mark.slow


def test_a_resumed_run_is_stored_verified_and_restored(mlflow_server):
    place = Place(mlflow_server.uri, "whole run")
    options = {"inline": False, "register_models": True}
    with place.start(options, config={"lr:head": 1, "prompt": "p" * 5500}, tags=["a:b"], timeout=200) as run:
        for step in range(1, 61):
            run.step({"loss:train": step, "samples": trackhub.Table([[step]], columns=["a"])})
            if step % 20 == 0:
                run.log_checkpoint(file("last.pt", b"%d" % step), score=step, mode="max")
            if step == 40:
                state = run.state_dict()
        file("out/gone.txt", b"gone"), file("out/a#1.txt", b"1")
        run.log_artifact("out")
        run.log_artifact(file("report", b"a file"))
    with place.start(options, resume=state, id=run.id, config={"prompt": "q" * 5500}, timeout=200) as run:
        run.step({"loss:train": 0, "digit": trackhub.Image(PIL.Image.new("L", (2, 2)))})
        run.log_checkpoint(file("last.pt", b"best"), score=99, mode="max")
        run.log_summary({"acc:test": 0.5, "verdict": "good", "report": "r" * 7000})
        shutil.rmtree("out")
        run.log_artifact(file("out/a#1.txt", b"2").parent)
        run.log_artifact(file("pages/1.txt", b"a folder").parent, name="report")
        for alias in ("baseline", "prod"):
            model = file("net.onnx", alias.encode())
            run.log_artifact(model, name="net:v", type="model", aliases=[alias], metadata={"a:b": "m" * 6000})
        assert run.finish()["mlflow"].state == "delivered"

    stored, tags = place.stored(), place.run.data.tags
    (series,) = stored.series.values()
    assert series == [(step, step) for step in range(1, 61)] + [(41, 0)]
    assert (stored.status, tags["trackhub.rewind"]) == ("finished", "40")
    assert stored.media == {"samples": list(range(1, 61)), "digit": [41]}
    assert "00000060" in json.loads(tags["mlflow.loggedArtifacts"])[-1]["path"]
    assert sorted(stored.files["last.pt"]) == [b"60", b"60", b"best", b"best"]
    assert len(place.versions()) == 6
    best = place.client.get_model_version_by_alias("whole run-checkpoint-max", "best")
    assert place.content(f"{best.tags['trackhub.folder']}/last.pt") == b"best"
    assert (verdict := cli("verify", run.id)).status == 0 and "matches" in verdict.out, verdict.out

    (files,) = mlflow_server.folder.glob(f"mlartifacts/*/{place.run.info.run_id}/artifacts")
    for path in [*files.glob("images/*.png"), *files.glob("models/*/*/*")]:
        if path.read_bytes() != b"prod":
            path.unlink()
    place.client.delete_tag(place.run.info.run_id, "summary/verdict")
    verdict = cli("verify", run.id)
    assert verdict.status == 1 and all(
        name in verdict.out for name in ("digit", "verdict", "net:v from step")
    )
    cli("clean", run.id)
    assert b"baseline" in [path.read_bytes() for path in run.dir.glob("files/*/net.onnx")]

    cli("sync", run.id, "--to", "mlflow", "--again")
    restored = place.stored()
    assert (restored, len(place.versions())) == (stored, 6)
