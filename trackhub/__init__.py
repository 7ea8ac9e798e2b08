"""Log from any trainer to any experiment tracker."""

import pluggy

hookimpl = pluggy.HookimplMarker("trackhub")
