"""Following a training run from where it was started: showing its events, and stopping it on a signal."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ..pipeline.fitting import Fitted
from ..pipeline.plan import Event
from ..storage.claims import Claim
from .console import Bar, note, progress, warn


class Watcher:
    def __init__(self, config: Fitted, claim: Claim, stack: ExitStack, on_step: Callable[[int], object] | None) -> None:
        self._config, self._claim, self._stack, self._on_step = config, claim, stack, on_step
        self._bar: Bar | None = None
        self.start: int | None = None  # the step at which this command took the run up
        self.is_stopping = False

    def show(self, event: Event) -> bool:
        """Returns whether the run should save and stop."""
        config, content = self._config, event.content
        if event.kind == "start" and self.start is None:
            self.start = content["step"]
        if self._on_step and event.kind != "warning":
            if event.kind == "step":
                self._claim.report("Training", content[-1]["step"], config.steps, 0)
                self._on_step(content[-1]["step"])
        elif event.kind == "start":
            step = content["step"]
            burn_in = f", the first {config.burn_in} on labels alone" if config.burn_in else ""
            note(
                f"{config.method} with {config.encoder}: {config.steps} steps{burn_in}; crop {config.crop}, batch "
                f"{config.batch}, {content['precision']} on {content['workers']} x {content['device']}."
                + (f" Continuing from step {step}." if step else "")
            )
            self._bar = self._bar or self._stack.enter_context(progress("Training", config.steps, step, self._claim))
        elif event.kind == "step" and self._bar:
            row = content[-1]
            kept = "labels alone" if row.get("kept") is None else f"kept {row['kept']:.0%}"
            self._bar.show(row["step"], f"loss {row['loss']:.3f}, {kept}")
        elif event.kind == "probe":
            note("Fitting a linear probe to start from.")
        elif event.kind == "val":
            scores = ", ".join(f"{score:.2f} ({role})" for role, score in content["scores"].items())
            note(f"Step {content['step']}: {content['title']} {scores}")
        elif event.kind == "warning":
            warn(content)
        return self.is_stopping

    def poll(self) -> None:
        """For a wait in which there is nothing to save."""
        if self.is_stopping:
            raise KeyboardInterrupt

    @contextmanager
    def saving_on_signals(self) -> Iterator[None]:
        """Ctrl-C or SIGTERM makes a run that has started save first. A second signal ends it at once."""

        def stop(*_: Any) -> None:
            if self.is_stopping or self.start is None:
                raise KeyboardInterrupt
            self.is_stopping = True
            note("Saving a checkpoint before stopping. Signal again to stop at once.")

        is_main = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM) if is_main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
        self.poll()
