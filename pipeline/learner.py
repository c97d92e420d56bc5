"""A student, its EMA teacher and their optimiser: one training step, with no wait for the device."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .config import Fitted
from .hardware import Precision, Worker
from .loader import Batch
from .loss_scale import LossScale
from .methods import load_method
from .methods.method import Step, Term


def ema_decay(step: int, cap: float) -> float:
    """A plain average of the students so far, until that decays more slowly than `cap`."""
    return min(1 - 1 / (step + 1), cap)


def lr_factor(step: int, steps: int) -> float:
    return (1 - step / steps) ** 0.9


class Learner:
    def __init__(
        self,
        network: Any,
        config: Fitted,
        worker: Worker,
        precision: Precision,
        compiled: bool,
        log_prior: Tensor,
        frozen_teacher: nn.Module | None = None,
    ) -> None:
        """`network` has an `encoder` and a `head`. Every worker starts from rank 0's weights.

        A frozen teacher gives the pseudo-labels. The EMA is kept all the same, because it often scores best.
        """
        self.config, self.worker = config, worker
        self._log_prior, self._frozen_teacher = log_prior, frozen_teacher
        self._memory: dict[str, Tensor] = {}
        self.by_class: Tensor | None = None  # the latest step's
        self.precision: Precision = precision
        self._compiled, self._scale = compiled, LossScale(worker.device, precision == "fp16")
        self.student: Any = network.to(worker.device, memory_format=torch.channels_last)
        self.student.encoder.freeze(1 if config.freeze_encoder else config.frozen_share)
        self.student.encoder.recomputes = config.recompute
        self._trained = {name: p for name, p in self.student.named_parameters() if p.requires_grad}
        self._student_flat = _flatten(list(self._trained.values()))
        self._parallel: nn.Module = self.student
        if worker.count > 1:
            self._parallel = DistributedDataParallel(
                self.student, broadcast_buffers=False, gradient_as_bucket_view=True
            )

        frozen = {id(p): p for p in self.student.parameters() if not p.requires_grad}  # shared, not copied
        self.teacher: Any = copy.deepcopy(self.student, frozen).requires_grad_(False).eval()
        self._teacher_flat = _flatten([self.teacher.get_parameter(name) for name in self._trained])
        if compiled:
            for block in (*self.student.encoder.vit.blocks, *self.teacher.encoder.vit.blocks):
                block.compile(dynamic=False)

        rates = {self.student.encoder: config.lr, self.student.head: config.lr * config.head_lr_factor}
        groups = [{"params": [p for p in m.parameters() if p.requires_grad], "peak": lr} for m, lr in rates.items()]
        self.optimizer: Any = torch.optim.AdamW(groups, weight_decay=config.weight_decay, fused=True)

    @property
    def models(self) -> dict[str, nn.Module]:
        return {"teacher": self.teacher, "student": self.student}

    def step(self, number: int, batch: Batch) -> dict[str, Tensor]:
        """Train on one batch. Returns each metric's numerator and denominator, still on the device."""
        config = self.config
        teacher = self._frozen_teacher or self.teacher
        step = Step(config, batch, teacher, self.worker, self._log_prior, number, self._compiled, self._memory)
        with self.worker.autocast(self.precision):
            terms = load_method(config.method if config.uses_pool(number) else "supervised")(step)
        self._backward(step, terms)
        self.by_class = step.by_class

        norm = torch.nn.utils.get_total_norm([p.grad for p in self._trained.values()]) / self._scale.factor
        is_finite = norm.isfinite()
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * lr_factor(number, config.steps)
        self.optimizer.found_inf = (~is_finite).float()  # the fused kernel then changes nothing
        self.optimizer.grad_scale = self._scale.factor if self.precision == "fp16" else None
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._teacher_flat.lerp_(self._student_flat, is_finite * (1 - ema_decay(number, config.ema)))

        overflowed = self._scale.update(is_finite)  # which is routine in fp16, and is logged as a norm of zero
        step.record("gradient_norm", torch.where(overflowed, 0, norm), torch.ones_like(norm))
        return {name: torch.stack([part.detach().float() for part in parts]) for name, parts in step.ratios.items()}

    def _backward(self, step: Step, terms: Sequence[Term]) -> None:
        """Accumulate the gradient of the global loss, one micro-batch at a time, and reduce it once."""
        workers = self.worker.count
        divisors = self.worker.total(torch.stack([term.divisor for term in terms])).clamp(min=1)
        passes = [
            (number, slice(start, start + size))
            for number, term in enumerate(terms)
            for size in [max(1, step.micro_batch // term.together) * term.together]
            for start in range(0, term.rows, size)
        ]
        means = torch.zeros(len(terms), device=self.worker.device)
        for number, rows in passes:
            holds_back = isinstance(self._parallel, DistributedDataParallel) and (number, rows) != passes[-1]
            with self._parallel.no_sync() if holds_back else nullcontext():  # type: ignore
                with self.worker.autocast(self.precision):
                    # Times the number of workers, because DDP and the log both average over them.
                    mean = terms[number].total(self._parallel, rows) * workers / divisors[number]
                (terms[number].weight * self._scale.factor * mean).backward()
            means[number] += mean.detach()
        one = means.new_ones(())
        step.record("loss", torch.stack([t.weight * mean for t, mean in zip(terms, means, strict=True)]).sum(), one)
        for term, mean in zip(terms, means, strict=True):
            step.record(f"loss_{term.name}", mean, one)

    def state(self) -> dict[str, Tensor]:
        tensors = {f"student.{name}": tensor for name, tensor in self.student.state_dict().items()}
        tensors["loss_scale"] = self._scale.state
        tensors |= {f"memory.{name}": tensor for name, tensor in self._memory.items()}
        for name, parameter in self._trained.items():
            tensors[f"teacher.{name}"] = self.teacher.get_parameter(name)
            tensors |= {f"{slot}.{name}": tensor for slot, tensor in self.optimizer.state[parameter].items()}
        return tensors

    @torch.no_grad()
    def restore(self, tensors: Mapping[str, Tensor]) -> None:
        if bool(tensors["loss_scale"][0] > 1) == (self.precision == "fp16"):  # unless the precision has changed
            self._scale.state.copy_(tensors["loss_scale"])
        remembered = (name for name in tensors if name.startswith("memory."))
        self._memory = {name.partition(".")[2]: tensors[name].to(self.worker.device, copy=True) for name in remembered}
        self.student.load_state_dict({name: tensors[f"student.{name}"] for name in self.student.state_dict()})
        for name, parameter in self._trained.items():
            self.teacher.get_parameter(name).copy_(tensors[f"teacher.{name}"])
            # The fused kernel walks raw memory, so each moment must be laid out as its parameter is.
            moments = {m: torch.empty_like(parameter).copy_(tensors[f"{m}.{name}"]) for m in ("exp_avg", "exp_avg_sq")}
            self.optimizer.state[parameter] = moments | {
                "step": tensors[f"step.{name}"].to(parameter.device, copy=True)
            }


def _flatten(parameters: Sequence[Tensor]) -> Tensor:
    """Move the parameters into one buffer, so that the EMA is one kernel. Each keeps its memory layout."""
    sizes = [-(-p.numel() // 64) * 64 for p in parameters]  # kernels are faster on aligned addresses
    flat = parameters[0].new_zeros(sum(sizes))
    for parameter, piece in zip(parameters, flat.split(sizes), strict=True):
        parameter.data = piece.as_strided(parameter.shape, parameter.stride()).copy_(parameter.data)
    return flat
