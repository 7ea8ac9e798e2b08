"""Which version of an artifact is the newer, whatever order the versions arrive in."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from trackhub._base.public import public
from trackhub._contract.data import Artifact


@public("trackhub.plugin")
class VersionRank(NamedTuple):
    """Where an artifact stands among the versions that a tracker holds."""

    is_newest: bool
    """Whether no stored version is newer. A checkpoint that is not the newest of its slot is not stored."""
    aliases: list[str]
    """The artifact's aliases that no newer version has. Take these from the other versions."""


@public("trackhub.plugin")
def rank_version(artifact: Artifact, stored: Iterable[tuple[Sequence[float], Iterable[str]]]) -> VersionRank:
    """Compare an artifact with the `(order, aliases)` of each stored version of the same name and slot.

    Versions come out of order when an old attempt is synced late, and when delivery starts over. Only `order`
    tells which is newer: a clock can step back, and after a rewind so can the step.
    """
    newer = [aliases for order, aliases in stored if tuple(order) > artifact.order]
    taken = {alias for aliases in newer for alias in aliases}
    return VersionRank(not newer, [alias for alias in artifact.aliases if alias not in taken])
