"""The suite's tests of artifacts, checkpoints and inputs, and of fetching and promoting them."""

import contextlib
from pathlib import Path

import msgspec

from trackhub.plugin import Artifact, RecordId, digest
from trackhub.testing._harness import Harness, fail
from trackhub.testing._steps import write_file


class FileTests:
    def test_artifacts(self, _harness: Harness) -> None:
        """Files and folders, a second version, and all of them delivered twice."""
        _harness.faults.acknowledgements_lost = True
        with _harness.start() as run:
            run.log_artifact(write_file("notes.txt", "first"))
            run.log_artifact(write_file("notes.txt", "second"))
            run.log_artifact(write_file("export/inner/weights.bin", "weights").parents[1], type="model")
            run.log_artifact(write_file("odd.txt", "odd"), name="../epoch=1 step=5")
            _harness.crash(run)
        _harness.check(run, "artifacts")

    def test_older_versions(self, _harness: Harness) -> None:
        with _harness.start() as run:
            for type in ("model", "file"):
                for text, aliases in [("first", ["baseline"]), ("second", []), ("third", [])]:
                    run.log_artifact(write_file(f"{type}.bin", text), type=type, aliases=aliases)
        _harness.check(run, "versions")

    def test_checkpoints(self, _harness: Harness) -> None:
        with _harness.start() as run:
            for loss in (3, 1, 2):
                run.step({"loss": loss})
                run.log_checkpoint(write_file("last.pt", f"weights {loss}"), metric="loss", mode="min")
        _harness.check(run, "artifacts")

    def test_inputs(self, _harness: Harness) -> None:
        """A file, a folder and a URI, all delivered twice. None of them is an artifact."""
        _harness.needs("on_input")
        _harness.faults.acknowledgements_lost = True
        with _harness.start() as run:
            run.use_artifact(file := write_file("data/train.csv", "1,2"))
            run.use_artifact(file.parent, name="odd <name>/é")
            run.use_artifact("s3://bucket/base", type="model")
            _harness.crash(run)
        back = _harness.read_back(run)
        logged = [("base", None), ("odd <name>/é", digest(file.parent)), ("train.csv", digest(file))]
        if back.inputs is not None and sorted(back.inputs, key=lambda each: each[0]) != logged:
            fail(f"on_read_back reports the inputs {back.inputs}, and the run has {logged}.")
        if back.artifacts or back.media:
            fail("on_read_back reports an artifact or a rich value, and none was logged.")
        _harness.check(run, "inputs", back=back)

    def test_fetching(self, _harness: Harness) -> None:
        _harness.needs("on_fetch")
        with _harness.start() as run:
            for loss in (1, 2):
                run.step({"loss": loss})
                run.log_checkpoint(
                    write_file("last.pt", f"weights {loss}"), score=loss, mode="min", name="net"
                )
                folder = write_file("export/inner/weights.bin", f"export {loss}").parents[1]
                run.log_artifact(folder, name="../odd export", type="model")
        _harness.deliver(run)
        wanted = {("net", "best"): write_file("best.pt", "weights 1"), ("../odd export", None): folder}
        for (name, slot), original in wanted.items():
            path = Path(f"fetched-{slot}").absolute()
            if not _harness.ask(run, "on_fetch", name=name, slot=slot, path=path) or not path.exists():
                fail(f"on_fetch did not write {(name, slot)} to its path and return True.")
            if digest(path) != digest(original):
                fail(f"on_fetch did not write the newest version of {(name, slot)}.")
        if _harness.ask(run, "on_fetch", name="never logged", slot=None, path=Path("nothing").absolute()):
            fail("on_fetch returned True for a name that was never logged.")

    def test_promoting(self, _harness: Harness) -> None:
        """The suite cannot read a registry, so it judges by how `on_promote` refers to each version."""
        _harness.needs("on_promote")
        with _harness.start() as run:
            for name in ("first", "second"):
                run.log_artifact(write_file(f"{name}.bin", name), type="model")
        before = _harness.read_back(run)
        first, second = _harness.artifacts(run)

        def promote(artifact: Artifact, model: str) -> object:
            # With the run's id, since all tests may share one registry.
            name = f"{model}-{run.id}"
            reference = _harness.ask(run, "on_promote", artifact=artifact, model=name, alias="prod")
            return reference.replace(name, "MODEL") if isinstance(reference, str) else reference

        if (version := promote(first, "a")) is None:
            _harness.skip("on_promote", "on_promote returned None, which says that there is no registry")
        if not version or not isinstance(version, str):
            fail(
                f"on_promote returned {version!r}. Return how to refer to the version, or None without a registry."
            )
        if (again := promote(first, "a")) != version:
            fail(f"Promoting one artifact twice gave {version!r} and {again!r}. Use the version that exists.")
        if promote(second, "a") == version:
            fail(f"Promoting another artifact gave {version!r} again. Make a new version of the model.")
        unknown = msgspec.structs.replace(first, name="never logged", id=RecordId(first.id.source, 10**6))
        with contextlib.suppress(Exception):  # A test's failure is no `Exception`.
            accepted = promote(unknown, "b")
            fail(
                f"on_promote returned {accepted!r} for an artifact that the tracker lacks. Raise SetupError."
            )
        # A refusal that left a version behind changes the next one's number. A reference can also be
        # unique by design, which a third model tells.
        if (after_refusal := promote(first, "b")) != version and promote(first, "c") == version:
            fail(f"After a refusal, a model's first version is {after_refusal!r}. Leave nothing behind.")
        if _harness.read_back(run).artifacts != before.artifacts:
            fail("Promoting has changed the run's artifacts.")
