"""What MLflow's errors mean for delivery, and what the user can do about them."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator

from trackhub import TrackhubError
from trackhub.plugin import AccessDenied, RunRefused

_DENIED = ("UNAUTHENTICATED", "PERMISSION_DENIED", "CUSTOMER_UNAUTHORIZED")
_QUOTA = "QUOTA_EXCEEDED"
_REFUSED = ("INVALID_PARAMETER_VALUE", "BAD_REQUEST", _QUOTA)
# The last two are how a gateway that answers in JSON names its status.
_STATUS_WORDS = {"was not in a valid JSON format": 200, ": Unauthorized": 401, ": Forbidden": 403}
_MISCONFIGURED = ("MLFLOW_ALLOW_FILE_STORE", "out-of-date database schema", "unsupported URI")
_CREDENTIALS = "MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD"
_PACKAGES = {
    "botocore": "boto3",
    "google": "google-cloud-storage",
    "azure": "azure-storage-blob azure-identity",
}


class Fault(TrackhubError):
    """A fault that may be temporary. Its message says what to check."""


def not_shown(path: str) -> Fault:
    return Fault(
        f"MLflow does not show {path} as it was sent. A gateway may be answering with a login page: "
        f"check {_CREDENTIALS}."
    )


def error_code(error: BaseException) -> str | None:
    """MLflow replaces a code that it does not know, such as a managed service's, but keeps the answer."""
    answer = getattr(error, "json", None)
    own = answer.get("error_code") if isinstance(answer, dict) else None
    return own if own == _QUOTA else getattr(error, "error_code", None)


def http_status(error: BaseException) -> int | None:
    """The errors of batches and of artifact transfers have the response. MLflow's others have only a message."""
    if (response := getattr(error, "response", None)) is not None:
        return getattr(response, "status_code", None)
    message = str(error) if error_code(error) else ""
    if found := re.search(r"failed with error code (\d+) !=", message):
        return int(found[1])
    return next((status for words, status in _STATUS_WORDS.items() if words in message), None)


def is_denied(error: BaseException) -> bool:
    return error_code(error) in _DENIED or http_status(error) in (401, 403)


def is_refusal(error: BaseException) -> bool:
    """Whether the server, or its gateway, objects to what the request holds."""
    objects = error_code(error) in _REFUSED or http_status(error) in (400, 413)
    return objects and not _is_about_a_deleted_run(error)


def _is_about_a_deleted_run(error: BaseException) -> bool:
    # MLflow gives this error no code of its own.
    return bool(error_code(error)) and "must be in" in str(error) and "'active'" in str(error)


def deleted(kind: str, name: str) -> RunRefused:
    return RunRefused(f"The MLflow {kind} {name} was deleted. Restore it with `mlflow {kind}s restore`.")


@contextlib.contextmanager
def translated(place: str | None = None) -> Iterator[None]:
    """`place` names the artifact store or the registry, which can fail while the tracking store works."""
    try:
        yield
    except TrackhubError:
        raise
    except ImportError as error:
        name, version = error.name or "", getattr(sys.modules.get("mlflow"), "__version__", "")
        if name.startswith("mlflow."):
            raise RunRefused(
                f"mlflow {version} lacks what trackhub uses of {name}. Install another version."
            ) from error
        if not isinstance(error, ModuleNotFoundError):
            raise RunRefused(
                f"mlflow {version} does not work with the installed {name.partition('.')[0]}. Upgrade mlflow, or "
                f"install an older release of that. ({error})"
            ) from error
        package = _PACKAGES.get(name.partition(".")[0], name.partition(".")[0])
        raise RunRefused(
            f"MLflow needs the module {name} for {place or 'this store'}. Run: pip install {package}"
        ) from error
    except Exception as error:
        if is_denied(error):
            what = (
                f"access to {place}. Ask for the right to write there, or check"
                if place
                else "the credentials. Check"
            )
            raise AccessDenied(f"MLflow refused {what} {_CREDENTIALS}. ({error})") from error
        if _is_about_a_deleted_run(error):
            raise deleted("run", "of this job") from error
        if error_code(error) and any(text in str(error) for text in _MISCONFIGURED):
            raise RunRefused(str(error)) from error
        if http_status(error) == 200 or type(error).__name__ == "JSONDecodeError":
            raise Fault(
                f"Something other than MLflow answered, such as a gateway's login page. Check {_CREDENTIALS}."
            ) from error
        if place:
            raise Fault(
                f"Check that {place} can be reached and written to. {type(error).__name__}: {error}"
            ) from error
        raise


@contextlib.contextmanager
def ignoring(*codes: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if error_code(error) not in codes:
            raise
