"""Starting a network from a trained model, whose classes, head or task may be others."""

from torch import nn

from ..models.weights import ModelCard
from ..storage.errors import UserError
from .model_files import ModelFile, has_classes
from .networks import load_tensors

LEAST_FILLED = 0.8  # of the encoder's parameters; a classifier's has a few last layers of its own


def start_from(network: nn.Module, model: ModelFile, card: ModelCard) -> bool:
    """Take all of the model's tensors that fit. Returns whether those include its classifier."""
    theirs = {_plain(name): tensor for name, tensor in load_tensors(model).items()}
    knows_classes = has_classes(model.card, card.classes) and (model.card.task, model.card.head) == (
        card.task,
        card.head,
    )
    of_classes = () if knows_classes else ("probe.", "head.classify.", "head.offsets.")
    fitting = {
        name: theirs[key]
        for name, own in network.state_dict().items()
        if (key := _plain(name)) in theirs and theirs[key].shape == own.shape and not name.startswith(of_classes)
    }
    filled = [name in fitting for name, _ in network.named_parameters() if name.startswith("encoder.")]
    if sum(filled) < LEAST_FILLED * len(filled):
        raise UserError(f"The encoder of --init {model.location} does not fit this network. Leave --init out.")
    network.load_state_dict(fitting, strict=False)
    return knows_classes


def _plain(name: str) -> str:
    """timm wraps and flattens an encoder to tap it, which changes its tensors' names."""
    return name.replace("encoder.net.model.", "encoder.net.").replace("_", ".")
