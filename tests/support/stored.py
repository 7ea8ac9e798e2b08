"""One shape for what any tracker holds, filled by each plugin's `<name>_store.stored_runs(folder)`.

Those readers use the tracker's own tools and files, and none of the plugin's code.
"""

from dataclasses import dataclass, field


@dataclass
class Stored:
    id: str  # trackhub's
    name: str
    status: str  # finished, failed, killed or running
    series: dict = field(default_factory=dict)  # name as stored -> [(step, value)], duplicates kept
    params: dict = field(default_factory=dict)  # flattened with "/"
    summary: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)  # artifact file's base name -> [bytes of each stored copy]
    media: dict = field(default_factory=dict)  # name as stored -> [step of each stored rich value]
