"""The warm start: a linear classifier on the pretrained encoder's last layer, to which the head then learns to add."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...models.catalog import PATCH
from ...models.segmenter import Segmenter
from ...storage.masks import IGNORE
from ..config import Fitted
from ..hardware import Worker
from ..loader import Loader
from ..sampling import Purpose
from .pseudo_labels import teacher_bands
from .views import channels_first

CROPS = (192, 512)  # of each stream: an eighth of what the run will draw, within these bounds
PATCHES = 30_000  # of each stream, that the classifier is fitted to
DECAY = 2e-3
ITERATIONS = 30
UNSURE_SHARE = 0.4  # of each class's patches in the pool, which are left out
POOL_BALANCE, SETTLED_BALANCE = 1.3, 0.6  # times `balance`: to label the pool, and once it has been learnt
LEAST_COVERAGE = 0.5

Views = Iterable[dict[str, Tensor]]


class Patches(NamedTuple):
    features: Tensor  # (N, D)
    targets: Tensor  # (N, K) the share of each patch that each class covers
    images: Tensor  # (distinct images, D) the mean feature of a crop of each


def warm_start(
    network: Segmenter,
    teacher: nn.Module | None,
    loader: Loader,
    log_prior: Tensor,
    config: Fitted,
    worker: Worker,
    warn: Callable[[str], None],
) -> None:
    """Fit the network's probe to the labels, and then again to those and the pool's pseudo-labels."""
    least = min(CROPS[0], max(16, 2 * PATCHES // (config.crop // PATCH) ** 2))  # fewer large crops hold enough patches
    crops = min(max(config.steps * config.batch // 8, least), CROPS[1])
    each = worker.micro_batch(config.micro_batch, config.crop)

    def patches(purpose: Purpose, labeler: nn.Module | None = None) -> Patches:
        views = loader.first_views(purpose, crops, each)
        with worker.autocast(worker.precision(config.precision)):
            return describe(network, _labeled_by(labeler, views, config, each) if labeler else views, config, crops)

    labeled = patches(Purpose.LABELED)
    if not len(labeled.features):
        return
    linear, balance = fit(labeled.features, labeled.targets, log_prior), config.balance
    if config.method != "supervised" and len((pool := patches(Purpose.UNLABELED, teacher)).features):
        is_given = teacher is not None or config.method == "self-training"
        if not is_given and coverage(labeled.images, pool.images) < LEAST_COVERAGE:
            warn("The pool looks unlike the labelled images, so it may teach little. `--baseline` measures how much.")
        elif is_given or len(labeled.images) <= crops // 2:  # else its own guesses would only dilute the labels
            guesses = pool.targets if is_given else surest(linear(pool.features) - POOL_BALANCE * balance * log_prior)
            linear, balance = refit(labeled, pool.features, guesses, log_prior), SETTLED_BALANCE * balance
    linear.bias.sub_(balance * log_prior)
    network.start_from(linear)


def _labeled_by(teacher: nn.Module, views: Views, config: Fitted, each: int) -> Iterator[dict[str, Tensor]]:
    for view in views:
        mask = view["mask"]
        for some, rows, band in teacher_bands(teacher, channels_first(view["image"]), config.teacher_scale, each):
            mask[some, rows] = torch.where(mask[some, rows] == IGNORE, IGNORE, band.max(1).indices)
        yield view


@torch.no_grad()
def describe(network: Segmenter, views: Views, config: Fitted, crops: int) -> Patches:
    """A spread of each crop's patches, without those that are all ignored."""
    features, targets, images, generator = [], [], {}, torch.Generator().manual_seed(config.seed)
    for view in views:
        tokens = network.taps(channels_first(view["image"]))[-1].flatten(2).mT.float()
        cells = view["mask"].unfold(1, PATCH, PATCH).unfold(2, PATCH, PATCH).flatten(3).flatten(1, 2).long()
        counts = tokens.new_zeros(*cells.shape[:2], IGNORE + 1).scatter_add_(2, cells, torch.ones_like(cells).float())
        for own, count, image in zip(tokens, counts[..., : network.classes], view["source"].tolist(), strict=True):
            order = torch.randperm(len(own), generator=generator).to(own.device)
            usable = order[count.sum(1)[order] > 0]
            features.append(own[usable[: PATCHES // crops]])
            targets.append(count[usable[: PATCHES // crops]] / PATCH**2)
            if len(usable):
                images[tuple(image)] = own[usable].mean(0)
    return Patches(torch.cat(features), torch.cat(targets), torch.stack([*images.values()] or [torch.empty(0)]))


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
    mean, spread = features.mean(0), features.std(0, correction=0) + 1e-6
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
