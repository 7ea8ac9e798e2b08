"""Keeps an offline run's artifacts for `wandb sync` in the run's folder. The SDK's copies would pile up at home."""

from __future__ import annotations

import os
import shutil
import weakref
from pathlib import Path
from typing import Any

from trackhub.plugin import Artifact, copy, digest
from trackhub_wandb._store.artifacts import native_artifact
from trackhub_wandb._store.offline import STAGING, OfflineStore
from trackhub_wandb._store.session import Session
from trackhub_wandb._store.versions import Version, describe, series_of, to_store

# The versions given to each SDK run, by series. The run file lags, and a user's run outlives a session.
_given: weakref.WeakKeyDictionary[Any, dict[str, list[Version]]] = weakref.WeakKeyDictionary()


def keep(session: Session, artifact: Artifact) -> None:
    store = session.store
    assert isinstance(store, OfflineStore)
    own = describe(session.run, artifact)
    key, series = own["key"], series_of(own)
    with session.lock:
        held = store.versions(series) + _given.get(session.native, {}).get(series, [])
    # A copy that has been changed is put back.
    held = [v for v in held if not (v.own["key"] == key and v.path and digest(v.path) != own["digest"])]
    if (version := to_store(artifact, own, held)) is None:
        return
    draft = store.drafts / os.urandom(6).hex()
    try:
        copy(artifact.path, draft / artifact.path.name, share=artifact.is_snapshot)
        with session.lock:
            folder = Path(session.open().settings.sync_dir, STAGING, key)
            shutil.rmtree(folder, ignore_errors=True)
            folder.parent.mkdir(exist_ok=True)
            shutil.move(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    built = native_artifact(
        session.run, str(session.target.id), artifact, version, folder / artifact.path.name
    )
    with session.lock:
        native = session.open()
        if Path(native.settings.sync_dir, STAGING) != folder.parent:
            raise ConnectionError("The W&B run was opened anew while the file was read.")
        native.log_artifact(built, aliases=list(version.aliases))
        given = _given.setdefault(native, {})
        given[series] = [version] if artifact.slot else [*given.get(series, ()), version]
        session.receipts.wrote()
        if artifact.slot:
            # The checkpoint that it replaces is deleted once the file shows this one.
            session.receipts.send()
            session.push_file()
            store.look()
