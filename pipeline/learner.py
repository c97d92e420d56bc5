"""A student, its EMA teacher and their optimiser: one training step, with no wait for the device."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from itertools import pairwise
from types import ModuleType
from typing import Any

import torch
from timm.layers.norm_act import convert_sync_batchnorm
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..models.encoder import batch_norms
from .fitting import Fitted
from .hardware import GPU_MICRO_BATCH, Precision, Worker
from .loader import Batch
from .loss_scale import LossScale
from .methods import load_method
from .methods.method import Step, Term
from .optimizers import lr_factor, make_optimizer
from .sampling import Purpose, slot_rng


def ema_decay(step: int, cap: float) -> float:
    """A plain average of the students so far, until that decays more slowly than `cap`."""
    return min(1 - 1 / (step + 1), cap)


class Learner:
    def __init__(
        self,
        network: Any,
        terms: ModuleType,
        config: Fitted,
        worker: Worker,
        precision: Precision,
        compiled: bool,
        log_prior: Tensor,
        frozen_teacher: nn.Module | None = None,
    ) -> None:
        """Every worker starts from rank 0's weights.

        A frozen teacher gives the pseudo-labels. The EMA is kept all the same, because it often scores best.
        """
        self.config, self.worker, self._terms = config, worker, terms
        self._log_prior, self._frozen_teacher = log_prior, frozen_teacher
        self._memory: dict[str, Tensor] = {}
        self.by_class: Tensor | None = None  # the latest step's
        self.precision: Precision = precision
        self._compiled, self._scale = compiled, LossScale(worker.device, precision == "fp16")
        self.student: Any = _placed(network, config, worker)
        self._trained = {name: p for name, p in self.student.named_parameters() if p.requires_grad}
        learning = {id(x) for norm in batch_norms(self.student) if norm.training for x in norm.buffers()}
        self._statistics = {
            n: x for n, x in self.student.named_buffers() if id(x) in learning and x.is_floating_point()
        }
        self._student_flat = _flatten([*self._trained.values(), *self._statistics.values()])
        self._statistics_flat = self._student_flat[sum(map(_aligned, self._trained.values())) :]
        self._pass: nn.Module = _Pass(self.student)
        if worker.count > 1:
            options = {"broadcast_buffers": False, "gradient_as_bucket_view": True, "find_unused_parameters": True}
            self._pass = DistributedDataParallel(self._pass, **options)  # type: ignore

        averaged = self._trained | self._statistics
        shared = {id(x): x for name, x in self.student.state_dict(keep_vars=True).items() if name not in averaged}
        self.teacher: Any = copy.deepcopy(self.student, shared).requires_grad_(False).eval()
        self._averages = {name: x for name, x in self.teacher.state_dict(keep_vars=True).items() if name in averaged}
        self._teacher_flat = _flatten([self._averages[name] for name in averaged])
        for block in (*self.student.encoder.blocks, *self.teacher.encoder.blocks) if compiled else ():
            block.compile(dynamic=False)

        groups = [
            {
                "params": [p for name, p in self._trained.items() if name.startswith("encoder.") == is_encoder],
                "peak": lr,
            }
            for is_encoder, lr in ((True, config.lr), (False, config.lr * config.head_lr_factor))
        ]
        self.optimizer = make_optimizer(groups, config)

    @property
    def models(self) -> dict[str, nn.Module]:
        return {"teacher": self.teacher, "student": self.student}

    def step(self, number: int, batch: Batch) -> dict[str, Tensor]:
        """Train on one batch. Returns each metric's numerator and denominator, still on the device."""
        config, worker, statistics = self.config, self.worker, self._statistics_flat.clone()
        teacher = self._frozen_teacher or self.models[config.labels_from]
        step = Step(config, batch, teacher, worker, self._log_prior, number, self._terms, self.teacher)
        step.compiled, step.memory = self._compiled, self._memory
        if teacher is self.student:
            teacher.eval()
        with worker.autocast(self.precision):
            terms = load_method(config.method if config.uses_pool(number) else "supervised")(step)
        if teacher is self.student:
            teacher.train()
        with torch.random.fork_rng([worker.device] * worker.is_gpu):  # for the network's own dropout
            torch.manual_seed(slot_rng(config.seed, Purpose.NETWORK, number, worker.rank).integers(1 << 62))
            self._backward(step, terms)
        self.by_class = step.by_class

        gradients = [p.grad for p in self._trained.values() if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients) / self._scale.factor
        is_finite = norm.isfinite()
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * lr_factor(number, config.steps, config.schedule, config.warmup)
        self.optimizer.found_inf = (~is_finite).float()  # the fused kernel then changes nothing
        self.optimizer.grad_scale = self._scale.factor if self.precision == "fp16" else None
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self._statistics:
            mean = worker.total(self._statistics_flat) / worker.count
            self._statistics_flat.copy_(torch.where(is_finite, mean, statistics))
        self._teacher_flat.lerp_(self._student_flat, is_finite * (1 - ema_decay(number, config.ema)))

        overflowed = self._scale.update(is_finite)  # which is routine in fp16, and is logged as a norm of zero
        step.record("gradient_norm", torch.where(overflowed, 0, norm), torch.ones_like(norm))
        return {name: torch.stack([part.detach().float() for part in parts]) for name, parts in step.ratios.items()}

    def _backward(self, step: Step, terms: Sequence[Term]) -> None:
        """Accumulate the gradient of the global loss, one micro-batch at a time, and reduce it once."""
        losses = [loss for term in terms for loss in term.losses]
        # Over the number of workers, because DDP and the log both average over them.
        divisors = self.worker.total(torch.stack([loss.divisor.double() for loss in losses])).clamp(min=1)
        divisors = (divisors / self.worker.count).float().split([len(term.losses) for term in terms])
        passes = [(n, rows) for n, term in enumerate(terms) for rows in self._passes(term, step)]
        means, one = {}, divisors[0].new_ones(())
        for number, rows in passes:
            holds_back = isinstance(self._pass, DistributedDataParallel) and (number, rows) != passes[-1]
            with self._pass.no_sync() if holds_back else nullcontext():  # type: ignore
                with self.worker.autocast(self.precision):
                    own = list(
                        zip(terms[number].losses, self._pass(terms[number].total, rows) / divisors[number], strict=True)
                    )
                weighted = torch.stack([loss.weight * mean for loss, mean in own]).sum()
                (self._scale.factor * weighted).backward()
            for name, mean in (("loss", weighted), *((f"loss_{loss.name}", mean) for loss, mean in own)):
                means[name] = means.get(name, 0) + mean.detach()
        for name, mean in means.items():
            step.record(name, mean, one)

    def _passes(self, term: Term, step: Step) -> list[slice]:
        if not self._statistics:
            size = max(1, step.micro_batch // term.together) * term.together
            return [slice(start, start + size) for start in range(0, term.rows, size)]
        # Batch statistics need several images. Where they are synchronised, all workers must make as many passes.
        config, slots = self.config, step.batch.slots[term.stream]
        count = min(
            slots.fewest_groups, -(-slots.total // (self.worker.count * (config.micro_batch or GPU_MICRO_BATCH)))
        )
        ends = (term.rows // config.group * number // count * config.group for number in range(count + 1))
        return [slice(*own) for own in pairwise(ends)]

    def state(self) -> dict[str, Tensor]:
        tensors = {f"memory.{name}": tensor for name, tensor in self._memory.items()}
        return tensors | {"loss_scale": self._scale.state} | self._in_place()

    @torch.no_grad()
    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        if bool(tensors["loss_scale"][0] > 1) == (self.precision == "fp16"):  # unless the precision has changed
            self._scale.state.copy_(tensors["loss_scale"])
        remembered = (name for name in tensors if name.startswith("memory."))
        self._memory = {name.partition(".")[2]: tensors[name].to(self.worker.device, copy=True) for name in remembered}
        for name, tensor in self._in_place().items():
            tensor.copy_(tensors[name])

    def _in_place(self) -> dict[str, Tensor]:
        tensors = {f"student.{name}": tensor for name, tensor in self.student.state_dict().items()}
        tensors |= {f"teacher.{name}": tensor for name, tensor in self._averages.items()}
        for name, parameter in self._trained.items():
            tensors |= {f"{slot}.{name}": tensor for slot, tensor in self.optimizer.state[parameter].items()}
        return tensors


class _Pass(nn.Module):
    """What DDP wraps, so that a term may use any part of the student."""

    def __init__(self, student: nn.Module) -> None:
        super().__init__()
        self.student = student

    def forward(self, total: Callable[[Any, slice], Tensor], rows: slice) -> Tensor:
        return total(self.student, rows).reshape(-1)


def _placed(network: Any, config: Fitted, worker: Worker) -> nn.Module:
    network.encoder.freeze(1 if config.freeze_encoder else config.frozen_share)
    network.encoder.recomputes, network.encoder.freezes_norms = config.recompute, config.freeze_norm
    if worker.is_gpu and worker.count > 1:
        network = convert_sync_batchnorm(network)
    network.to(worker.device, memory_format=torch.channels_last)
    for buffer in network.buffers():
        worker.share(buffer)
    return network.train()


def _aligned(tensor: Tensor) -> int:
    """Kernels are faster on aligned addresses."""
    return -(-tensor.numel() // 64) * 64


def _flatten(tensors: Sequence[Tensor]) -> Tensor:
    """Move the tensors into one buffer, so that the EMA is one kernel. Each keeps its memory layout."""
    sizes = list(map(_aligned, tensors))
    flat = tensors[0].new_zeros(sum(sizes))
    for tensor, piece in zip(tensors, flat.split(sizes), strict=True):
        tensor.data = piece.as_strided(tensor.shape, tensor.stride()).copy_(tensor.data)
    return flat
