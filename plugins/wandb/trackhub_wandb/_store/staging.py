"""Keeps an offline run's artifacts for `wandb sync` in the run's folder. The SDK's copies would pile up at home."""

from __future__ import annotations

import os
import shutil
import weakref
from typing import Any

from trackhub.plugin import Artifact, copy, digest
from trackhub_wandb._store.artifacts import native_artifact
from trackhub_wandb._store.offline import STAGING, OfflineStore
from trackhub_wandb._store.session import Session
from trackhub_wandb._store.versions import Version, describe, to_store

# A user's offline run outlives this plugin's instances, and writes its file seldom.
_given_to_users_run: weakref.WeakKeyDictionary[Any, list[Version]] = weakref.WeakKeyDictionary()


def keep(session: Session, artifact: Artifact) -> None:
    store = session.store
    assert isinstance(store, OfflineStore)
    own = describe(session.run, artifact)
    key = own["key"]
    given = _given_to_users_run.setdefault(session.outlet.native, []) if session.joined else []
    with session.lock:
        held = store.versions()
    # A copy that has been changed is put back.
    held = [v for v in held if not (v.own["key"] == key and v.path and digest(v.path) != own["digest"])]
    if (version := to_store(artifact, own, held + given)) is None:
        return
    draft = store.drafts / os.urandom(6).hex()
    try:
        copy(artifact.path, draft / artifact.path.name)
        with session.lock:
            if session.closed:
                raise ConnectionError("The W&B run was closed while the file was copied.")
            if session.ended:
                session.open_again(store)
            folder = session.outlet.file.parent / STAGING / key
            shutil.rmtree(folder, ignore_errors=True)
            folder.parent.mkdir(exist_ok=True)
            shutil.move(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    built = native_artifact(
        session.run, str(session.target.id), artifact, version, folder / artifact.path.name
    )
    with session.lock:
        session.outlet.add_artifact(built, list(version.aliases))
        given.append(version)
        session.wrote()
        # It deletes the checkpoints that have been replaced, and puts a worker's record on the disk. In a trainer,
        # a flush comes between this and the acknowledgement.
        store.look()
