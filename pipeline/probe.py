"""The warm start: a linear classifier on the pretrained encoder's last layer, to which the head then learns to add."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..storage.targets import IGNORE
from .classification.losses import teacher_logits
from .fitting import Fitted
from .hardware import Worker
from .loader import Loader
from .sampling import Purpose
from .segmentation.pseudo_labels import teacher_bands
from .views import channels_first

PATCHES = 30_000  # of each stream, that the classifier is fitted to
FEW_VIEWS = 256  # where a view gives only one feature, an image is seen again only to make up this many
DECAY = 2e-3
ITERATIONS = 30
UNSURE_SHARE = 0.4  # of each class's patches in the pool, which are left out
POOL_BALANCE, SETTLED_BALANCE = 1.3, 0.6  # times `balance`: to label the pool, and once it has been learnt
LEAST_COVERAGE = 0.5

View = dict[str, Tensor]


class Patches(NamedTuple):
    features: Tensor  # (N, D)
    targets: Tensor  # (N, K) the share of each patch that each class covers
    images: Tensor  # (distinct images, D) the mean feature of a crop of each


class Targets(NamedTuple):
    """How a task's views give the probe its targets."""

    crops: tuple[int, int]  # of each stream: an eighth of what the run will draw, within these bounds
    refits: int  # on the pool's labels by the classifier before
    shares: Callable[[View, Sequence[int], int], Tensor]  # (B, cells, K), from the map's size and K
    relabeled: Callable[[View, Any, Fitted, int], View]  # by a teacher, in passes of so many


def _mask_shares(view: View, grid: Sequence[int], classes: int) -> Tensor:
    side = view["mask"].shape[1] // grid[0]
    masks = F.interpolate(view["mask"][:, None], (grid[0] * side, grid[1] * side), mode="nearest-exact")[:, 0]
    cells = masks.unfold(1, side, side).unfold(2, side, side).flatten(3).flatten(1, 2).long()
    counts = torch.zeros(*cells.shape[:2], IGNORE + 1, device=cells.device)
    return counts.scatter_add_(2, cells, torch.ones_like(cells).float())[..., :classes] / side**2


def _masks_by(view: View, teacher: Any, config: Fitted, each: int) -> View:
    mask = view["mask"]
    for some, rows, band in teacher_bands(teacher, channels_first(view["image"]), config.teacher_scale, each):
        mask[some, rows] = torch.where(mask[some, rows] == IGNORE, IGNORE, band.max(1).indices)
    return view


def _classes_by(view: View, teacher: Any, config: Fitted, each: int) -> View:
    return view | {"label": teacher_logits(teacher, channels_first(view["image"]), each).argmax(1)}


MASKS = Targets((192, 512), 1, _mask_shares, _masks_by)
CLASSES = Targets(
    (2048, 8192), 4, lambda view, _, classes: F.one_hot(view["label"], classes)[:, None].float(), _classes_by
)


def warm_start(
    network: Any,
    targets: Targets,
    teacher: nn.Module | None,
    loader: Loader,
    log_prior: Tensor,
    config: Fitted,
    worker: Worker,
    warn: Callable[[str], None],
) -> None:
    """Fit the network's probe to the labels, and then again to those and the pool's pseudo-labels."""
    fewest, most = targets.crops
    if targets is MASKS:  # fewer large crops hold enough patches
        fewest = min(fewest, max(16, 2 * PATCHES // (config.crop // 14) ** 2))
    crops = min(max(config.steps * config.batch // 8, fewest), most)
    each = worker.micro_batch(config.micro_batch, config.crop)

    def patches(purpose: Purpose, labeler: nn.Module | None = None) -> Patches:
        count = crops if targets is MASKS else min(crops, max(FEW_VIEWS, loader.images(purpose)))
        views = loader.first_views(purpose, count, each)
        views = (targets.relabeled(view, labeler, config, each) for view in views) if labeler else views
        with worker.autocast(worker.precision(config.precision)):
            return describe(network, views, targets, config.seed, count)

    labeled = patches(Purpose.LABELED)
    if not len(labeled.features):
        return
    linear, balance = fit(labeled.features, labeled.targets, log_prior), config.balance
    if config.method != "supervised" and len((pool := patches(Purpose.UNLABELED, teacher)).features):
        is_given = teacher is not None or config.method == "self-training"
        if not is_given and coverage(labeled.images, pool.images) < LEAST_COVERAGE:
            warn("The pool looks unlike the labelled images, so it may teach little. `--baseline` measures how much.")
        elif is_given or len(labeled.images) <= crops // 2:  # else its own guesses would only dilute the labels
            for _ in range(1 if is_given else targets.refits):
                guesses = (
                    pool.targets if is_given else surest(linear(pool.features) - POOL_BALANCE * balance * log_prior)
                )
                linear = refit(labeled, pool.features, guesses, log_prior)
            balance *= SETTLED_BALANCE
    linear.bias.sub_(balance * log_prior)
    network.start_from(linear)


@torch.no_grad()
def describe(network: Any, views: Iterable[View], targets: Targets, seed: int, crops: int) -> Patches:
    """A spread of each crop's patches, without those that are all ignored."""
    features, shares, images, generator = [], [], {}, torch.Generator().manual_seed(seed)
    for view in views:
        last = network.taps(channels_first(view["image"]))[-1]
        tokens, cells = last.flatten(2).mT.float(), targets.shares(view, last.shape[2:], network.classes)
        for own, share, image in zip(tokens, cells, view["source"].tolist(), strict=True):
            order = torch.randperm(len(own), generator=generator).to(own.device)
            usable = order[share.sum(1)[order] > 0]
            features.append(own[usable[: PATCHES // crops]])
            shares.append(share[usable[: PATCHES // crops]])
            if len(usable):
                images[tuple(image)] = own[usable].mean(0)
    return Patches(torch.cat(features), torch.cat(shares), torch.stack([*images.values()] or [torch.empty(0)]))


def coverage(labeled: Tensor, pool: Tensor) -> float:
    """How often a labelled image's nearest other is in the pool, over how often it would be if both were alike."""
    nearness = F.normalize(labeled) @ F.normalize(torch.cat([labeled, pool])).T
    nearness.diagonal().fill_(-2)
    return float((nearness.argmax(1) >= len(labeled)).float().mean()) * (len(labeled) + len(pool) - 1) / len(pool)


def refit(labeled: Patches, features: Tensor, guesses: Tensor, log_prior: Tensor) -> nn.Linear:
    """The pool shows what each class looks like, and has no say in how common it is: that would feed on itself."""
    own = labeled.targets / labeled.targets.sum()
    guesses = guesses / guesses.sum()
    guesses = guesses * (own.sum(0) / guesses.sum(0).clamp(min=1e-9)).clamp(max=2)
    targets = torch.cat([own / 2, guesses])
    linear = fit(torch.cat([labeled.features, features]), targets, log_prior)
    linear.bias.add_(((own.sum(0) + 1e-6) / (targets.sum(0) / targets.sum() + 1e-6)).log())
    return linear


def fit(features: Tensor, targets: Tensor, log_prior: Tensor) -> nn.Linear:
    """Logistic regression by L-BFGS. It starts from the prior, where a class without any patch stays."""
    mean, spread = features.mean(0), features.std(0, correction=0)
    spread = spread.clamp(min=0.1 * float(spread.mean()) + 1e-6)  # a channel that is mostly off must not be amplified
    inputs, targets = ((features - mean) / spread).T, (targets / targets.sum()).T.contiguous()
    weight = features.new_zeros(len(log_prior), len(mean), requires_grad=True)
    bias = features.new_zeros(len(log_prior), 1, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=ITERATIONS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        guesses = (weight @ inputs + bias + log_prior[:, None]).log_softmax(0)
        value = DECAY * (weight.square().sum() + 0.01 * bias.square().sum()) - (targets * guesses).sum()
        value.backward()
        return value.detach()

    optimizer.step(loss)
    linear = nn.Linear(len(mean), len(log_prior), device=features.device).requires_grad_(False)
    linear.weight.copy_(weight.detach() / spread)
    linear.bias.copy_(bias.detach()[:, 0] + log_prior - linear.weight @ mean)
    return linear


def surest(logits: Tensor) -> Tensor:
    """(N, K) one-hot labels, with zeros for the least sure of each class. One threshold would drop the rare ones."""
    confidence, label = logits.softmax(1).max(1)
    chosen = torch.zeros_like(logits)
    for number in label.unique():
        own = label == number
        chosen[:, number] = own & (confidence >= confidence[own].quantile(UNSURE_SHARE))
    return chosen
