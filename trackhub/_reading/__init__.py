"""Reading recorded runs: finding them, summing up their journals, and comparing them."""

from trackhub._base.former_names import finder

__getattr__ = finder("_reading")
