"""The values in force in a run that `helm upgrade` can change. Pod 0 keeps this in the checkpoint folder."""

from dataclasses import dataclass

from pilothouse_pod.records.checkpoint_records import FOLDER
from pilothouse_pod.spec.allocation import Allocation

ACCEPTED_FILE = f"{FOLDER}/accepted.json"


@dataclass(frozen=True, kw_only=True)
class Accepted:
    release: str  # the JobSet's UID. Another release starts from its own allocation
    allocation: Allocation
    refused: str = ""  # the revision of the last change, if that was refused. It stays so, whatever is saved later
    refusal: str = ""

    @property
    def revision(self) -> str:
        return self.allocation.run.revision
