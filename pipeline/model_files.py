"""MODEL on the command line: a run or a weights file, pinned by the digest of its weights."""

from dataclasses import dataclass

from ..models.weights import ModelCard, WeightsError, read_card
from ..storage.dataset import Dataset, Manifest
from ..storage.errors import UserError, listed
from ..storage.location import Location, Where
from ..storage.references import Reference
from ..storage.runs import BEST, LAST, RunRecord, file_digest
from ..storage.targets import numbered_classes


@dataclass(frozen=True)
class ModelFile:
    location: Location
    card: ModelCard
    digest: str

    @staticmethod
    def open(where: Where) -> "ModelFile":
        """A run stands for its best weights, or for its last where it had no validation set."""
        location = Location.of(where)
        file = next((file for file in (location, location / BEST, location / LAST) if file.is_file()), None)
        if file is None:
            if RunRecord.find(location):
                raise UserError(f"The run {location} has saved no weights yet. Run its `labelmill train` again.")
            raise UserError(f"{location} is neither a run nor a weights file. Check the path.")
        try:
            with file.reading() as path:
                return ModelFile(file, read_card(path), file_digest(Location(str(path))))
        except WeightsError as error:
            raise UserError(
                f"{file} {error}. Give a run, its {BEST} or {LAST}, or a UniMatch V2 checkpoint."
            ) from error

    @property
    def reference(self) -> Reference | None:
        """What these very weights made of the validation set and the labelled set, if they lie in their run."""
        return Reference.find(self.location.parent, self.digest)


def classes_match(theirs: list[str], classes: list[str]) -> bool:
    """Classes without names match by number."""
    is_unnamed = theirs == numbered_classes(len(theirs)) or classes == numbered_classes(len(classes))
    return theirs == classes or (is_unnamed and len(theirs) <= len(classes))


def has_classes(owner: ModelCard | Manifest, classes: list[str]) -> bool:
    return len(owner.classes) == len(classes) and classes_match(owner.classes, classes)


def require_truth(dataset: Dataset, task: str, classes: list[str], owner: str) -> None:
    """Refuse a data set that cannot score a model of this task and these classes."""
    if not dataset.is_labeled:
        raise UserError(f"{dataset.location} has no labels to score against. Pack it again with them.")
    if dataset.manifest.task != task:
        raise UserError(f"{dataset.location} is for {dataset.manifest.task}, and {owner} for {task}. Use one task.")
    theirs = dataset.manifest.classes
    if not classes_match(theirs, classes):
        raise UserError(
            f"{dataset.location} has {len(theirs)} classes ({listed(theirs, 25)}), and {owner} has {len(classes)} "
            f"({listed(classes, 25)}). Pack both with the same --classes, --ignore and --map."
        )
