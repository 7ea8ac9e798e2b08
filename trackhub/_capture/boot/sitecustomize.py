"""Python runs this as it starts, since `trackhub run` puts this folder on PYTHONPATH.

Every Python that the command starts runs it, so it must work on old versions, and where trackhub is not installed.
"""

import atexit
import os
import sys


def _run_hidden_sitecustomize():  # type: () -> None
    """Run the `sitecustomize` that this one hides."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    own = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", own)


def _begin(plan):  # type: (str) -> None
    try:
        from trackhub._capture.watch import begin
    except Exception:
        if plan.partition(":")[0] == str(os.getpid()):
            reason = sys.executable + " cannot import trackhub. Install it there.\n"
            atexit.register(sys.stderr.write, "trackhub: nothing was captured, since " + reason)
    else:
        begin(plan)


try:
    _run_hidden_sitecustomize()
finally:
    if os.environ.get("TRACKHUB_CAPTURE"):
        _begin(os.environ["TRACKHUB_CAPTURE"])
