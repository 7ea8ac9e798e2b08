"""The exceptions that trackhub raises, and those that plugins raise to it."""

from trackhub._base.public import public


@public("trackhub")
class TrackhubError(Exception):
    """The base of trackhub's own exceptions."""

    def __init__(self, *args: object) -> None:
        # Spelled out, since `inspect.signature` cannot read a built-in's.
        super().__init__(*args)


@public("trackhub")
class SetupError(TrackhubError, ValueError):
    """A setting, plugin or folder cannot work. The message has the fix."""


@public("trackhub")
class DeliveryError(TrackhubError):
    """A tracker failed, in a run with `strict=True`."""


@public("trackhub.plugin")
class RecordRejected(TrackhubError):
    """Raised by a tracker for a record that it will never accept. The record is passed over with a warning.

    From `on_scalars`, the rows come again one at a time, so that only the bad ones are passed over.
    """


@public("trackhub.plugin")
class NoRoom(RecordRejected, OSError):
    """A copy would take a disk's reserve. Let it leave the hook: the file is passed over, and the rest goes on."""


@public("trackhub.plugin")
class RunRefused(TrackhubError):
    """Raised by a tracker when retrying cannot help, as with a deleted run.

    Delivery to that tracker stops, and the rest of the run waits for `trackhub sync`.
    """


@public("trackhub.plugin")
class AccessDenied(RunRefused):
    """Raised by a tracker whose server refuses the credentials, which may be renewed at any moment.

    It is retried slowly while the run lives, with the trainer's current credentials. After that it is a refusal.
    """
