"""The exceptions that trackhub raises, and those that plugins raise to it."""

from trackhub._base.public import public


@public("trackhub")
class TrackhubError(Exception):
    """The base of trackhub's own exceptions."""

    def __init__(self, *args: object) -> None:
        # Defined here, since `inspect.signature` cannot read the constructor of a built-in exception.
        super().__init__(*args)


@public("trackhub")
class SetupError(TrackhubError, ValueError):
    """A setting, plugin or folder cannot work. The message has the fix."""


@public("trackhub")
class DeliveryError(TrackhubError):
    """A tracker failed, in a run with `strict=True`."""


@public("trackhub.plugin")
class RecordRejected(TrackhubError):
    """Raised by a tracker for a record that it will never accept. The record is skipped with a warning.

    If `on_scalars` raises it, the rows are sent again one at a time, so that only the bad ones are skipped.
    """


@public("trackhub.plugin")
class NoRoom(RecordRejected, OSError):
    """A copy would leave a disk too full. Do not catch it in a hook: the file is then skipped, and delivery goes on."""


@public("trackhub.plugin")
class RunRefused(TrackhubError):
    """Raised by a tracker when retrying cannot help, as with a deleted run.

    Delivery to that tracker stops, and the rest of the run waits for `trackhub sync`.
    """


@public("trackhub.plugin")
class AccessDenied(RunRefused):
    """Raised by a tracker whose server refuses the credentials, which may be renewed at any moment.

    While the run is live, delivery is retried slowly with the trainer's current credentials. Once the run has ended,
    this acts like `RunRefused`.
    """
