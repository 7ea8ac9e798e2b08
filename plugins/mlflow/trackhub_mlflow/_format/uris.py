"""Telling paths, databases and servers apart, without importing MLflow."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from trackhub.plugin import SetupError, writable_folder

_SQLITE = re.compile(r"sqlite(?:\+\w+)?:///([^?]*)(\?.*)?", re.DOTALL)
# Two letters at least, since "D:" is a drive.
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/")
_DRIVE = re.compile(r"[A-Za-z]:[\\/]")
_FIX = "Set MLFLOW_TRACKING_URI, or the mlflow tracker's tracking_uri option, to another place."


def scheme(uri: str) -> str:
    """Return the scheme without a database's driver, or "" for a path."""
    if uri in ("databricks", "databricks-uc"):
        return uri
    if uri.startswith(("arn:", "uc:")):
        return uri.partition(":")[0]
    match = _SCHEME.match(uri)
    return match[1].lower().partition("+")[0] if match else "file" if uri.startswith("file:") else ""


def is_database(uri: str) -> bool:
    return scheme(uri) in ("sqlite", "postgresql", "mysql", "mssql")


def absolute(given: str) -> str:
    """Return a URI that means the same in any working folder."""
    if path := sqlite_path(given):
        _, mark, query = given.partition("?")
        return sqlite_uri(_absolute(path)) + mark + query
    if scheme(given) == "sqlite":
        raise SetupError(f"{given!r} names no database file. Write sqlite:///mlflow.db, with three slashes.")
    if scheme(given) == "file":
        return _absolute(folder(given)).as_uri()
    if scheme(given):
        return given.rstrip("/")
    if re.fullmatch(r"[\w.-]+:\d+(/.*)?", given):
        raise SetupError(
            f"The MLflow address {given!r} has no scheme. Write http://{given} or https://{given}."
        )
    if _DRIVE.match(given) and os.name != "nt":
        raise SetupError(f"{given} is a Windows path, which this machine does not have. {_FIX}")
    path = _absolute(Path(given))
    return sqlite_uri(path) if path.suffix in (".db", ".sqlite", ".sqlite3") else path.as_uri()


def check_usable(uri: str) -> None:
    """Raise `SetupError` for a store that the installed MLflow cannot open."""
    if scheme(uri) == "file":
        if os.environ.get("MLFLOW_ALLOW_FILE_STORE", "").lower() not in ("true", "1"):
            raise SetupError(
                f"{folder(uri)} is a folder, and MLflow keeps runs in a folder only if you set "
                "MLFLOW_ALLOW_FILE_STORE=true. Set that, or use a database such as sqlite:///mlflow.db."
            )
        writable_folder(folder(uri), fix=_FIX)
    if is_database(uri) and not all(map(importlib.util.find_spec, ("sqlalchemy", "alembic"))):
        raise SetupError(
            f"mlflow-skinny alone cannot open {without_credentials(uri)}. "
            "Run `pip install mlflow`, or set MLFLOW_TRACKING_URI to an MLflow server."
        )
    if path := sqlite_path(uri):
        writable_folder(path.parent, fix=_FIX)
        if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
            raise SetupError(f"Cannot write to the database {path}. {_FIX}")


def exists(uri: str) -> bool:
    """False for a local store that opening would create."""
    path = folder(uri) if scheme(uri) == "file" else sqlite_path(uri)
    return path is None or path.exists()


def sqlite_path(uri: str) -> Path | None:
    match = _SQLITE.fullmatch(uri)
    if not match or match[1] in ("", ":memory:"):
        return None
    return Path(unquote(match[1]) if "%" in match[1] and _sqlalchemy_unquotes() else match[1])


def sqlite_uri(path: Path) -> str:
    text = path.as_posix()
    if re.search("[%?]", text) and _sqlalchemy_unquotes():
        text = text.replace("%", "%25").replace("?", "%3F")
    return f"sqlite:///{text}"


def without_credentials(uri: str) -> str:
    if scheme(uri) in ("file", "sqlite"):
        return uri
    # A database needs its user's name, and can find the password elsewhere. In HTTP, a name left in the
    # URI would override MLflow's credential variables.
    uri = (
        re.sub(r"://([^:/@]*):[^?]*@", r"://\1@", uri)
        if is_database(uri)
        else re.sub(r"://[^/]*@", "://", uri)
    )
    base, _, query = uri.partition("?")
    kept = [part for part in query.split("&") if part and not re.search("(?i)passw|pwd|token|secret", part)]
    return f"{base}?{'&'.join(kept)}" if kept else base


def with_credentials(uri: str, variable: str) -> str:
    """Credentials are never stored, so a later sync takes them from a variable for the same place."""
    current = os.environ.get(variable, "").rstrip("/")
    return current if without_credentials(current) == uri else uri


def folder(uri: str) -> Path:
    return Path(unquote(urlsplit(uri).path))


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path.expanduser()))


def _sqlalchemy_unquotes() -> bool:
    try:
        return not importlib.metadata.version("sqlalchemy").startswith(("1.", "2.0."))
    except importlib.metadata.PackageNotFoundError:
        return False
