"""On the path of a test cluster's processes, this makes them fail as the files in the folder $FAULTS say.

hold-step, hold-shard   The first worker to reach that step or shard writes its pid to `held`, and waits for it to go.
crash-shard             A process that starts on that shard ends at once.
most-images             The network runs out of memory on more images than that.
full-disk               The disk fills while a file whose name holds that text is written.
"""

import errno
import importlib.machinery
import os
import sys
import time
from contextlib import contextmanager
from pathlib import Path

FAULTS = Path(os.environ["FAULTS"])


def setting(name):
    try:
        return (FAULTS / name).read_text()
    except FileNotFoundError:
        return None


def hold(name, value):
    if setting(name) == str(value):
        try:
            (FAULTS / name).unlink()
        except FileNotFoundError:
            return
        (FAULTS / "pid").write_text(str(os.getpid()))
        (FAULTS / "pid").rename(FAULTS / "held")
        while setting("held"):
            time.sleep(0.05)


def before(owner, name, action):
    original = getattr(owner, name)
    setattr(owner, name, lambda self, *args, **options: (action(*args), original(self, *args, **options))[1])


def on_shard(unit):
    (FAULTS / f"labelled-by-{os.getpid()}").touch()
    hold("hold-shard", unit.number)
    if setting("crash-shard") == str(unit.number):
        (FAULTS / f"crashed-{os.getpid()}").touch()
        os._exit(1)


def on_forward(images, *_):
    if len(images) > int(setting("most-images") or len(images)):
        raise sys.modules["torch"].OutOfMemoryError("CUDA out of memory")


def patch_location(module):
    original = module.Location.writing

    @contextmanager
    def writing(self):
        with original(self) as path:
            yield path
            if (text := setting("full-disk")) and text in self.url:
                os.truncate(path, path.stat().st_size // 2)
                raise OSError(errno.ENOSPC, "No space left on device")

    module.Location.writing = writing


PATCHES = {
    "labelmill.pipeline.learner": lambda m: before(m.Learner, "step", lambda number, _: hold("hold-step", number)),
    "labelmill.pipeline.workers": lambda m: before(m.Labeler, "__call__", on_shard),
    "labelmill.models.segmenter": lambda m: before(m.Segmenter, "forward", on_forward),
    "labelmill.storage.location": patch_location,
}
if os.environ.get("ANOTHER_VERSION"):
    import importlib.metadata

    version = importlib.metadata.version
    importlib.metadata.version = lambda name: "0.0.1" if name == "labelmill" else version(name)


class Patcher:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in PATCHES:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (execute(module), PATCHES[name](module))
        return spec


sys.meta_path.insert(0, Patcher)
