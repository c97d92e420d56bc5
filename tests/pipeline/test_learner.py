import itertools

import pytest
import torch
from builders import CLASSES, PLAIN, TINY
from labelmill.models.segmenter import Segmenter
from labelmill.models.weights import ModelCard
from labelmill.pipeline.config import Config
from labelmill.pipeline.default_recipe import Data
from labelmill.pipeline.fitting import fitted
from labelmill.pipeline.hardware import Worker
from labelmill.pipeline.learner import Learner
from labelmill.pipeline.loader import Loader
from labelmill.pipeline.monitor import Monitor
from labelmill.pipeline.segmentation import losses, views
from labelmill.storage.dataset import Dataset
from labelmill.storage.errors import UserError
from torch.utils._python_dispatch import TorchDispatchMode

CPU = Worker(torch.device("cpu"))


def start(sets, worker=CPU, **settings):
    config = fitted(Config(**TINY | PLAIN | {"steps": 10, "burn_in": 0, "threshold": 0.3} | settings), Data(17, 45))
    torch.manual_seed(0)
    network = Segmenter(
        ModelCard("segmentation", config.encoder, CLASSES, config.crop, represents=config.method == "u2pl")
    )
    network.encoder.initialise()
    loader = Loader(Dataset.open(sets.labeled), [Dataset.open(sets.pool)], config, views.weak_view, worker)
    log_prior = torch.tensor([0.7, 0.2, 0.1], device=worker.device).log()
    return Learner(network, losses, config, worker, config.precision, bool(config.compile), log_prior), loader


def trained(sets, steps=3, **settings):
    learner, loader = start(sets, **settings)
    ratios = [learner.step(n, batch) for n, batch in enumerate(itertools.islice(loader.batches(0), steps))]
    return learner, [{name: float(pair[0] / pair[1]) for name, pair in step.items()} for step in ratios]


def copy_of(learner):
    return {name: tensor.clone() for name, tensor in learner.state().items() if name != "loss_scale"}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ohem": True, "ohem_threshold": 0.2, "ohem_min_kept": 500},
        {"dice": True},
        {"method": "u2pl"},
        {"method": "augseg"},
    ],
    ids=str,
)
def test_micro_batch_keeps_the_global_batch(sets, options):
    whole, one, three = (trained(sets, micro_batch=size, **options)[1] for size in (4, 1, 3))
    for expected, *others in zip(whole, one, three, strict=True):
        assert expected["kept"] > 0
        assert others == [pytest.approx(expected, rel=1e-3)] * 2


def test_cutmix_pastes_from_another_image_at_micro_batch_one(sets, monkeypatch):
    monkeypatch.setattr(views, "recolour", lambda image, rng: image.float())
    learner, loader = start(sets, micro_batch=1)
    seen = []
    learner.student.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    batch = next(loader.batches(0))
    batch.unlabeled["image"] = torch.arange(4, dtype=torch.uint8).view(4, 1, 1, 1).expand(4, 42, 42, 3)
    learner.step(0, batch)
    assert {len(images) for images in seen} == {1}
    sources = {tuple(images.unique().int().tolist()) for images in seen[4:]}
    assert sources & {(0, 1), (2, 3)}
    assert sources <= {(0,), (1,), (2,), (3,), (0, 1), (2, 3)}


def test_the_teacher_is_the_average_of_the_students(sets):
    learner, loader = start(sets, ema=0.6)
    students = []
    for number, batch in enumerate(itertools.islice(loader.batches(0), 3)):
        learner.step(number, batch)
        students.append({name: tensor.clone() for name, tensor in learner.student.state_dict().items()})
    expected = {n: 0.6 * (students[0][n] + students[1][n]) / 2 + 0.4 * students[2][n] for n in students[0]}
    torch.testing.assert_close(dict(learner.teacher.state_dict()), expected)


def test_the_update_is_plain_adamw(sets):
    learner, loader = start(sets, method="supervised")
    network = Segmenter(ModelCard("segmentation", "tiny-untrained", CLASSES, 42))
    network.load_state_dict(learner.student.state_dict())
    groups = [{"params": network.encoder.parameters(), "lr": 2e-4}, {"params": network.head.parameters(), "lr": 8e-3}]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.01, foreach=False)
    schedule = torch.optim.lr_scheduler.PolynomialLR(optimizer, 10, 0.9)
    for number, batch in enumerate(itertools.islice(loader.batches(0), 5)):
        assert len(batch.labeled["image"]) == 8
        logits = network(batch.labeled["image"].permute(0, 3, 1, 2))
        logits = torch.nn.functional.interpolate(logits, 42, mode="bilinear", align_corners=True)
        loss = torch.nn.functional.cross_entropy(logits, batch.labeled["mask"].long(), ignore_index=255)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        assert learner.step(number, batch)["loss"][0].item() == pytest.approx(loss.item(), rel=1e-4)


@pytest.mark.parametrize("ohem", [False, True])
def test_an_all_ignored_batch_adds_zero(sets, ohem):
    learner, loader = start(sets, ohem=ohem)
    batch = next(loader.batches(0))
    batch.labeled["mask"].fill_(255)
    batch.unlabeled["mask"].fill_(255)
    ratios = learner.step(0, batch)
    assert (ratios["loss"][0], ratios["gradient_norm"][0]) == (0, 0)
    assert all(tensor.isfinite().all() for tensor in learner.state().values())


def test_a_non_finite_gradient_changes_nothing_and_repeats_stop_the_run(sets):
    (learner, _), loader = trained(sets, steps=2), start(sets)[1]
    before, warnings = copy_of(learner), []
    monitor = Monitor(learner.config, CPU, [], warnings.append, loader.name_of, 1, print)
    learner.student.head.finish[0].bias.register_hook(lambda gradient: gradient * torch.nan)
    for number, batch in enumerate(itertools.islice(loader.batches(2), 5), 2):
        monitor.add(number + 1, learner.step(number, batch), batch, 0, 0, None)
    torch.testing.assert_close(copy_of(learner), before, rtol=0, atol=0)
    with pytest.raises(UserError, match=f"not finite in 5 steps.*{loader.name_of(batch.samples[0])}"):
        monitor.read()
    assert len(warnings) == 5


def test_a_frozen_encoder_stays_as_it_was_and_is_shared(sets):
    fresh, (learner, _) = start(sets)[0], trained(sets, freeze_encoder=True)
    torch.testing.assert_close(learner.student.encoder.state_dict(), fresh.student.encoder.state_dict(), rtol=0, atol=0)
    assert learner.teacher.encoder.vit.pos_embed is learner.student.encoder.vit.pos_embed
    assert not torch.equal(learner.teacher.head.classify.weight, fresh.teacher.head.classify.weight)


@pytest.mark.parametrize("method", ["unimatch-v2", "unimatch-v1", "u2pl", "augseg"])
@pytest.mark.parametrize(("precision", "kernel"), [("fp32", "scaled_dot_product"), ("bf16", "bmm")])
def test_a_step_never_reads_from_the_device(sets, precision, kernel, method):
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            name = function.overloadpacket.__name__
            by_mask = name in ("index", "index_put", "index_put_") and any(
                getattr(i, "dtype", None) == torch.bool for i in args[1]
            )
            seen.add("boolean index" if by_mask else name)
            return function(*args, **kwargs or {})

    extras = {"ohem": True, "steer": True, "balance": 0.5, "teacher_scale": 1.5}
    learner, loader = start(sets, method=method, precision=precision, **extras)
    batch, seen = next(loader.batches(0)), set()
    with Spy():
        learner.step(0, batch)
    assert "_fused_adamw_" in seen
    assert any(kernel in name for name in seen)
    assert not seen & {"_local_scalar_dense", "is_nonzero", "nonzero", "masked_select", "bincount", "boolean index"}


@pytest.mark.parametrize("workers", [2, 3, 4])
def test_workers_together_hold_the_batch_of_one(sets, workers):
    def batch(rank, count):
        config, worker = (
            fitted(Config(**TINY | {"batch": 8, "burn_in": 2}), Data(17, 45)),
            Worker(CPU.device, rank, count),
        )
        loader = Loader(Dataset.open(sets.labeled), [Dataset.open(sets.pool)], config, views.weak_view, worker)
        return next(loader.batches(5))

    whole, parts = batch(0, 1), [batch(rank, workers) for rank in range(workers)]
    for stream, key in itertools.product(("labeled", "unlabeled"), ("image", "mask")):
        assert torch.equal(torch.cat([getattr(part, stream)[key] for part in parts]), getattr(whole, stream)[key])
    assert [rng.random() for part in parts for rng in part.rngs] == [rng.random() for rng in whole.rngs]


def test_bf16_follows_fp32(sets):
    for exact, rounded in zip(trained(sets)[1], trained(sets, precision="bf16")[1], strict=True):
        assert rounded["loss_labeled"] == pytest.approx(exact["loss_labeled"], rel=0.03)


def test_recomputing_activations_changes_nothing(sets):
    torch.testing.assert_close(copy_of(trained(sets, recompute=True)[0]), copy_of(trained(sets)[0]), rtol=0, atol=0)


def test_fp16_follows_fp32_and_backs_off_after_an_overflow(sets, monkeypatch):
    for exact, rounded in zip(trained(sets)[1], trained(sets, precision="fp16")[1], strict=True):
        assert rounded == pytest.approx(exact, rel=0.05)
    monkeypatch.setattr("labelmill.pipeline.loss_scale.FIRST", 2.0**40)
    fresh, (learner, steps) = start(sets)[0], trained(sets, steps=2, precision="fp16")
    assert [step["gradient_norm"] for step in steps] == [0, 0]
    assert learner.state()["loss_scale"].tolist() == [2.0**38, 0]
    torch.testing.assert_close(learner.student.state_dict(), fresh.student.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_compiled_blocks_follow_eager(sets):
    for eager, compiled in zip(trained(sets)[1], trained(sets, compile=True)[1], strict=True):
        assert compiled == pytest.approx(eager, rel=1e-3)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("method", ["unimatch-v2", "unimatch-v1", "u2pl", "augseg"])
def test_a_gpu_follows_the_cpu_without_synchronising(sets, method):
    learner, loader = start(sets, Worker(torch.device("cuda", 0)), ohem=True, method=method)
    batches = list(itertools.islice(loader.batches(0), 3))
    ratios = [learner.step(0, batches[0])]
    torch.cuda.set_sync_debug_mode("error")
    try:
        ratios += [learner.step(number, batches[number]) for number in (1, 2)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    expected = [step["loss"] for step in trained(sets, ohem=True, method=method)[1]]
    assert [step["loss"][0].item() for step in ratios] == pytest.approx(expected, rel=0.02)
