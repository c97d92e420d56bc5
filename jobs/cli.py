"""The `labelmill` command. Each command parses its arguments and calls the function of the same name."""

import atexit
import gc
import json
import signal
import sys
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer
from typer import Argument, Option

from .. import jobs
from .console import note, print_result, print_yaml

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Workers = Annotated[int | None, Option(help="Worker processes. Default: one for each GPU.", metavar="N")]
PlainWorkers = Annotated[int | None, Option(help="Worker processes. Default: by the size of the job.", metavar="N")]
Settings = Annotated[list[str] | None, Option("--set", help="Change a setting. Repeatable.", metavar="KEY=VALUE")]
Recipe = Annotated[str | None, Argument(help="A built-in name, as `recipes` lists them, or a YAML file.")]
Labeled = Annotated[str, Option("--labeled", "--labelled", help="The labelled data set.", metavar="DATASET")]
_POOLS = Option("--unlabeled", "--unlabelled", help="A pool. Repeatable.", metavar="DATASET")
Steps = Annotated[int | None, Option(help="Length of a run. Default: by the pools' size.", metavar="N")]
ValLabels = Annotated[
    str | None, Option(help="The same model's labels of a labelled set. Default: the run's own.", metavar="LABELS")
]
Model = Annotated[str, Argument(help="A run, a weights file, or an official UniMatch V2 checkpoint.")]
Labels = Annotated[str, Argument(help="The output of `label`.")]


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"labelmill {version('labelmill')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """Pack images, train a student with an EMA teacher, and label the pool. Locations are paths or URLs."""


@app.command()
def demo(
    out: Annotated[str, Option(help="Where to work.", metavar="DIR")] = "labelmill-demo", as_json: Json = False
) -> None:
    """Draw synthetic scenes, then pack, train, label and report on the result."""
    _run("demo", as_json, out)


@app.command()
def pack(
    source: Annotated[str, Argument(help="A folder, a prefix, an archive or a brace pattern of tars.")],
    dataset: Annotated[str, Argument(help="The data set to make, or to add to.")],
    masks: Annotated[
        str | None, Option(help="Masks or VOC XML named as their images are, or a COCO JSON file.", metavar="DIR")
    ] = None,
    split_list: Annotated[
        str | None, Option("--list", help="Lines of 'image' or 'image mask', relative to SOURCE.", metavar="FILE")
    ] = None,
    classes: Annotated[str | None, Option(help="One class name on each line.", metavar="FILE")] = None,
    split: Annotated[str | None, Option(help="The part of a public data set, such as train.", metavar="NAME")] = None,
    ignore: Annotated[list[str] | None, Option(help="A mask value to ignore, as 255 is.", metavar="N")] = None,
    maps: Annotated[
        list[str] | None, Option("--map", help="Turn a mask value into a class.", metavar="FROM=TO")
    ] = None,
    unlabeled: Annotated[bool, Option("--unlabeled", "--unlabelled", help="Leave any labels out.")] = False,
    copy: Annotated[
        bool, Option("--copy", help="Copy images out of WebDataset tars, and not only index them.")
    ] = False,
    task: Annotated[
        str, Option(help="segmentation, detection, change, medical or classification.", metavar="NAME")
    ] = "segmentation",
    shard_size: Annotated[int | None, Option(help="Images in a tar. Default: up to 1,000.", metavar="IMAGES")] = None,
    max_bad: Annotated[float, Option(help="The share of corrupt images past which to fail.", metavar="SHARE")] = 0.1,
    workers: PlainWorkers = None,
    as_json: Json = False,
) -> None:
    """Pack images and labels into WebDataset tars with a Parquet index."""
    _run(
        "pack",
        as_json,
        source,
        dataset,
        masks=masks,
        list=split_list,
        classes=classes,
        split=split,
        ignore=ignore or [],
        map=maps or [],
        unlabeled=unlabeled,
        copy=copy,
        task=task,
        shard_size=shard_size,
        max_bad=max_bad,
        workers=workers,
    )


@app.command()
def inspect(
    location: Annotated[str, Argument(help="A data set, a run, a sweep, labels or a weights file.")],
    verify: Annotated[bool, Option("--verify", help="Read every byte and compare it with its checksum.")] = False,
    as_json: Json = False,
) -> None:
    """Summarise something that Labelmill stored."""
    _run("inspect", as_json, location, verify=verify)


@app.command()
def train(
    recipe: Recipe = None,
    *,
    labeled: Labeled,
    unlabeled: Annotated[list[str] | None, _POOLS] = None,
    val: Annotated[str | None, Option(help="The validation set.", metavar="DATASET")] = None,
    out: Annotated[str, Option(help="The run to start or continue.", metavar="RUN")],
    steps: Steps = None,
    teacher: Annotated[str | None, Option(help="A trained model that labels the pool.", metavar="MODEL")] = None,
    init: Annotated[str | None, Option(help="A trained model to start from.", metavar="MODEL")] = None,
    baseline: Annotated[bool, Option("--baseline", help="Also train on labels alone, and give the gain.")] = False,
    rounds: Annotated[int | None, Option(help="Self-train offline: label, retrain, N times.", metavar="N")] = None,
    stable: Annotated[
        float | None, Option(help="ST++: in each round, learn this share of the pool first.", metavar="SHARE")
    ] = None,
    workers: Workers = None,
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """Train a student and its EMA teacher. Running it again continues the run."""
    datasets = {"labeled": labeled, "unlabeled": unlabeled or [], "val": val}
    how = {"teacher": teacher, "baseline": baseline, "rounds": rounds, "stable": stable, "settings": settings or []}
    _run("train", as_json, recipe, **datasets, **how, init=init, out=out, steps=steps, workers=workers)


@app.command()
def recipes(
    name: Annotated[str | None, Argument(help="Print this one, as YAML.")] = None, as_json: Json = False
) -> None:
    """List the papers' settings, which `train` takes by name."""
    _run("recipes", as_json, name, show=print_yaml if name else print_result)


@app.command("eval")
def evaluate(
    model: Model,
    dataset: Annotated[str, Argument(help="A labelled data set.")],
    workers: Workers = None,
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """Score a model, overall and by class."""
    _run("eval", as_json, model, dataset, workers=workers, settings=settings or [])


@app.command()
def label(
    model: Model,
    pool: Annotated[str, Argument(help="A data set, a folder or prefix of images, tars, or one image.")],
    labels: Annotated[str, Argument(help="Where the labels and their statistics go.")],
    workers: Workers = None,
    limit: Annotated[int | None, Option(help="Label only the pool's first images.", metavar="N")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Estimate hours, bytes and requests. Writes nothing.")] = False,
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """Label a pool. Running it again does only what is missing."""
    _run("label", as_json, model, pool, labels, workers=workers, limit=limit, dry_run=dry_run, settings=settings or [])


@app.command()
def stats(
    labels: Annotated[str, Argument(help="The output of `label`; or a run, for its validation set alone.")],
    threshold: Annotated[
        float | None, Option(help="The confidence to keep. Default: 0.95; boxes 0.5.", metavar="T")
    ] = None,
    precision: Annotated[float | None, Option(help="Find each class's threshold for this.", metavar="P")] = None,
    val: ValLabels = None,
    similar: Annotated[bool, Option("--similar", help="Also find near-duplicates, leaks and odd images.")] = False,
    as_json: Json = False,
) -> None:
    """Summarise the confidence of a labelled pool, and estimate its accuracy."""
    _run("stats", as_json, labels, threshold=threshold, precision=precision, val=val, similar=similar)


@app.command()
def select(
    labels: Labels,
    dataset: Annotated[str, Argument(help="The data set to make.")],
    by: Annotated[str, Option(help="reliable, balanced, unsure, odd or errors.", metavar="RANKING")] = "reliable",
    count: Annotated[int | None, Option(help="How many images to take. Default: all.", metavar="N")] = None,
    share: Annotated[float | None, Option("--share", help="Or this share of the pool.", metavar="SHARE")] = None,
    min_confidence: Annotated[float, Option(help="Only images with this mean confidence.", metavar="T")] = 0,
    classes: Annotated[
        list[str] | None, Option("--class", help="Only images that show one of these. Repeatable.", metavar="NAME")
    ] = None,
    dedupe: Annotated[bool, Option("--dedupe", help="Leave out near-duplicates.")] = False,
    keep_leaks: Annotated[bool, Option("--keep-leaks", help="Keep near-copies of validation images.")] = False,
    as_json: Json = False,
) -> None:
    """Filter and rank labelled images, and make a data set of them without copying any."""
    filters = {"min_confidence": min_confidence, "classes": classes or [], "dedupe": dedupe, "keep_leaks": keep_leaks}
    _run("select", as_json, labels, dataset, by=by, count=count, share=share, **filters)


@app.command()
def scale(
    recipe: Recipe = None,
    *,
    labeled: Labeled,
    unlabeled: Annotated[list[str], _POOLS],
    val: Annotated[str, Option(help="The validation set.", metavar="DATASET")],
    out: Annotated[str, Option(help="The sweep to start, continue or extend.", metavar="SWEEP")],
    sizes: Annotated[str, Option(help="Pool sizes in images. Labels alone are always run.", metavar="N,N,...")],
    seeds: Annotated[int, Option(help="Runs for each size.", metavar="N")] = 3,
    steps: Steps = None,
    equal_epochs: Annotated[bool, Option("--equal-epochs", help="Give a smaller pool fewer steps.")] = False,
    workers: Annotated[int | None, Option(help="Runs at once. Default: one for each GPU.", metavar="N")] = None,
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """Measure what the pool adds at several sizes, and forecast a larger one."""
    datasets = {"labeled": labeled, "unlabeled": unlabeled, "val": val, "out": out}
    how = {"sizes": sizes, "seeds": seeds, "steps": steps, "equal_epochs": equal_epochs, "settings": settings or []}
    _run("scale", as_json, recipe, **datasets, **how, workers=workers)


@app.command()
def report(
    source: Annotated[str, Argument(help="A run, labels or a sweep.")],
    out: Annotated[str | None, Option(help="Default: report.html inside SOURCE.", metavar="FILE.html")] = None,
    val: ValLabels = None,
    as_json: Json = False,
) -> None:
    """Write one HTML page, which opens offline."""
    _run("report", as_json, source, out=out, val=val)


@app.command()
def export(
    source: Annotated[str, Argument(help="Labels or a labelled data set; for onnx, a run or a weights file.")],
    dest: Annotated[str, Argument(help="A folder or prefix; for coco, csv and onnx, it may be a file.")],
    form: Annotated[
        str | None,
        Option(
            "--format", help="png, coco, nifti, csv, overlay, cityscapes or onnx. Default: by task.", metavar="NAME"
        ),
    ] = None,
    threshold: Annotated[float | None, Option(help="Leave out what is below this confidence.", metavar="T")] = None,
    precision: Annotated[float | None, Option(help="Or below each class's threshold for this.", metavar="P")] = None,
    val: ValLabels = None,
    workers: PlainWorkers = None,
    as_json: Json = False,
) -> None:
    """Write labels, or a model, in a form that other tools read."""
    kept = {"threshold": threshold, "precision": precision, "val": val}
    _run("export", as_json, source, dest, format=form, **kept, workers=workers)


def _run(command: str, as_json: bool, *arguments: Any, show: Any = print_result, **options: Any) -> None:
    try:
        with redirect_stdout(sys.stderr):  # Ray prints its notices, and stdout is for the result alone
            result = getattr(jobs, command)(*arguments, **options)
    except (jobs.UserError, OSError) as error:
        note(f"Error: {error}", "red")
        sys.exit(2)
    except KeyboardInterrupt:
        note("Stopped. Run the same command again to continue.")
        sys.exit(130)
    if as_json:
        print(json.dumps(result))
    else:
        show(result)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a stopped job lets go of its output
    sys.stdout.reconfigure(errors="replace")  # type: ignore
    gc.set_threshold(50_000)  # the default spends a tenth of `pack` looking for cycles among tuples
    atexit.register(gc.freeze)  # or the interpreter takes a second to collect torch's modules as it ends
    app(prog_name="labelmill")
