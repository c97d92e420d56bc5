"""The one training loop: restore, then step, validate and save."""

import time
from collections.abc import Callable
from contextlib import closing, nullcontext

import torch

from ..storage.errors import check_bad_share
from ..storage.references import Reference
from ..storage.runs import RunState, Score
from . import checkpoints, probe
from .class_shares import ClassShares
from .config import COMPILE_FROM
from .hardware import Worker, reuse_freed_memory
from .learner import Learner
from .loader import Loader
from .methods import METHODS
from .metrics import MetricLog
from .monitor import Monitor
from .networks import load_network, placed
from .plan import Event, Plan
from .tasks import TASKS
from .transfer import start_from
from .validation import Validator

LEAST_PRIOR = 1e-5  # stands in for the share of a class without labels


class Training:
    def __init__(self, plan: Plan, worker: Worker, tell: Callable[[Event], bool]) -> None:
        self._began = time.monotonic()
        reuse_freed_memory()
        self._plan, self._worker, self._config = plan, worker, plan.config
        self._task = TASKS[plan.card.task]
        self._tell = tell if worker.rank == 0 else lambda event: False
        self._state = RunState.find(plan.run) or RunState()
        self._loader = Loader(plan.labeled, plan.pools, plan.config, self._task.weak_view, worker, plan.left_out)
        self._learner = self._start_learner()
        if self._state.checkpoints:
            self._state.step = checkpoints.restore(plan.run, self._state, self._learner)
        self._validator = Validator(plan, worker, self._learner.precision)
        self._shares = ClassShares(plan, self._warn)
        columns, name_of = METHODS[plan.config.method].metrics, self._loader.name_of
        self._monitor = Monitor(plan.config, worker, columns, self._warn, name_of, len(plan.pools), self._shares.add)
        self._monitor.bad |= self._state.skipped
        self._log = MetricLog(plan.run, self._state.step) if worker.rank == 0 else None
        self._saved_at = self._began

    def run(self) -> None:
        config, start = self._config, self._state.step
        log_every = config.log_every or (10 if self._worker.is_gpu else 1)
        self._tell(
            Event(
                "start",
                {
                    "step": start,
                    "workers": self._worker.count,
                    "device": self._worker.device.type,
                    "precision": self._learner.precision,
                },
            )
        )
        try:
            if start == config.steps:  # only its weights were missing
                self._save()
            with closing(self._loader.batches(start)) as batches:
                for number in range(start, config.steps):
                    began = time.monotonic()
                    batch = next(batches)
                    waited = time.monotonic() - began
                    ratios = self._learner.step(number, batch)
                    self._state.step = done = number + 1
                    self._monitor.add(done, ratios, batch, time.monotonic() - began, waited, self._learner.by_class)

                    if number == start:
                        self._state.start_seconds = time.monotonic() - self._began

                    is_last = done == config.steps
                    validates = self._plan.val is not None and (is_last or done % config.validate_every == 0)
                    saves = is_last or validates or done % (config.checkpoint_every or config.steps) == 0
                    saves |= done in config.snapshot_steps
                    if saves or done % log_every == 0:
                        stops = self._read_metrics()
                        reference = self._validate() if validates else self._describe_last() if is_last else None
                        if saves or stops or self._is_time_to_save():
                            self._save(reference)
                        if stops:
                            return
        finally:
            if self._log:
                self._log.close()

    def _start_learner(self) -> Learner:
        plan, config, state, worker = self._plan, self._config, self._state, self._worker
        # Rank 0 chooses for all, and a resumed run keeps the kernels that it started with.
        precision = worker.precision(config.precision or state.precision)  # type: ignore
        repays = worker.is_gpu and worker.has_compiler and config.steps >= COMPILE_FROM
        compiled = next(choice for choice in (config.compile, state.compiled, repays) if choice is not None)
        state.precision, state.compiled = precision, compiled = worker.gather((precision, compiled))[0]
        log_prior = torch.tensor(plan.labeled.manifest.shares, dtype=torch.float32, device=worker.device)
        log_prior = log_prior.clamp(min=LEAST_PRIOR).log()
        teacher = plan.teacher and placed(load_network(plan.teacher), worker, precision)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(config.seed)
            network = self._task.network(plan.card)
            if worker.rank == 0 and not state.checkpoints:
                with plan.pretrained.reading() if plan.pretrained else nullcontext() as path:
                    network.encoder.initialise(path)
                knows_classes = plan.init is not None and start_from(network, plan.init, plan.card)
                if config.probe and self._task.probe and not knows_classes:
                    self._tell(Event("probe", None))
                    network.to(worker.device, memory_format=torch.channels_last).eval()
                    arguments = (teacher, self._loader, log_prior, config, worker, self._warn)
                    probe.warm_start(network, self._task.probe, *arguments)
        return Learner(network, self._task.terms, config, worker, precision, compiled, log_prior, teacher)

    def _read_metrics(self) -> bool:
        """Returns whether the run has been asked to stop."""
        rows = self._monitor.read()
        for dataset in (self._plan.labeled, *self._plan.pools):
            bad = {name: why for name, why in self._monitor.bad.items() if name.endswith(f" in {dataset.location}")}
            check_bad_share(bad, len(dataset), self._config.max_bad)
        for row in rows if self._log else ():
            self._log.add_train(row)  # type: ignore
        return any(self._worker.gather(self._tell(Event("step", rows))))

    def _validate(self) -> Reference | None:
        """Score both models. Returns a reference if one of them is the best so far."""
        val, state, models = self._plan.val, self._state, self._learner.models
        assert val is not None
        key, title = val.manifest.kind.score
        tallies, state.latest = {role: self._validator.score(model) for role, model in models.items()}, []
        for role, tally in tallies.items():
            self._monitor.bad |= {f"{name} in {val.location}": reason for name, reason in tally.skipped.items()}
            scores = self._task.scores(tally.total, self._plan.card.classes)
            figures = {name: value for name, value in scores.items() if isinstance(value, float)}
            state.latest.append(Score(step=state.step, role=role, score=scores[key], scores=figures))
            if self._log:
                self._log.add_val(state.step, role, {"images": tally.images} | scores)
        state.latest.sort(key=lambda score: -score.score)
        self._tell(
            Event("val", {"step": state.step, "title": title, "scores": {s.role: s.score for s in state.latest}})
        )
        if state.best is not None and state.latest[0].score <= state.best.score:
            return None
        state.best = state.latest[0]
        return self._validator.reference(models[state.best.role], tallies[state.best.role])

    def _describe_last(self) -> Reference:
        role = checkpoints.leading_role(self._state, self._learner)
        return self._validator.reference(self._learner.models[role], None)

    def _is_time_to_save(self) -> bool:
        return time.monotonic() - self._saved_at > 60 * self._config.checkpoint_minutes

    def _save(self, reference: Reference | None = None) -> None:
        """Rank 0 saves. The others go on, and meet it again at the next step's first reduction."""
        if self._log:
            state = self._state
            state.seconds += (seconds := time.monotonic() - self._saved_at)
            state.device_seconds += seconds * self._worker.count
            state.labeled_seen, state.unlabeled_seen = self._loader.distinct(state.step)
            state.skipped = self._monitor.bad
            self._saved_at = time.monotonic()
            self._log.flush(state.step, self._shares.take_rows(state.step))
            checkpoints.save(self._plan.run, state, self._learner, self._plan.card, reference)

    def _warn(self, message: str) -> None:
        self._tell(Event("warning", message))
