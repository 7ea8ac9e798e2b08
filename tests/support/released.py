"""Working folders that a release left behind. Their README says what each holds."""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

FOLDERS = Path(__file__).parents[1] / "fixtures/bookkeeping-2"
_MADE_IN = "/tmp/trackhub-fixture"


def unpack(name):
    """Unpack a working folder as if it had been made in the current one."""
    here = str(Path.cwd())
    with tarfile.open(FOLDERS / f"{name}.tar.xz") as archive:
        archive.extractall(filter="data")
    for file in Path().rglob("*.json"):
        if _MADE_IN in (text := file.read_text(encoding="utf-8")):
            file.write_text(text.replace(_MADE_IN, here), encoding="utf-8")
    # With another inode the run would count as moved, and its delivery would start over.
    for file in Path(".trackhub").glob("*/trackers/*/target.json"):
        folder = file.parents[2].absolute()
        target = json.loads(file.read_bytes()) | {"fingerprint": f"{folder.stat().st_ino}:{folder}"}
        file.write_text(json.dumps(target), encoding="utf-8")
    if Path("mlflow.db").exists():
        with closing(sqlite3.connect("mlflow.db")) as database, database:
            for table, column in [("runs", "artifact_uri"), ("experiments", "artifact_location")]:
                database.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (_MADE_IN, here))


def unpacked(path):
    """Where a file lies now, if a fixture's binary file names it by its absolute path."""
    return Path(path.replace(_MADE_IN, str(Path.cwd())))
