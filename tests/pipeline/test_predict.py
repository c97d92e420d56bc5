import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from builders import scene
from labelmill.models.openvino import is_available
from labelmill.pipeline.config import Config
from labelmill.pipeline.hardware import Worker
from labelmill.pipeline.inference import predict_all
from labelmill.pipeline.model_files import ModelFile
from labelmill.pipeline.networks import load_network, load_predictor
from labelmill.pipeline.segmentation import bands, predict
from labelmill.storage.dataset import Dataset
from torch.nn import functional as F


@pytest.fixture(scope="module")
def model(run):
    file = ModelFile.open(run)
    return load_network(file), file.card


def predictor(model, **settings):
    return predict.MaskPredictor(*model, Config(precision="fp32", **settings), Worker(torch.device("cpu")))


@torch.no_grad()
def probabilities(network, image, scale=1):
    pixels = torch.tensor(image.copy()).permute(2, 0, 1)[None].float()
    size = [14 * max(1, int(side * scale / 14 + 0.5)) for side in image.shape[:2]]
    logits = network(F.interpolate(pixels, size, mode="bilinear", align_corners=True))
    return F.interpolate(logits, image.shape[:2], mode="bilinear", align_corners=True)[0].softmax(0)


def assert_describes(prediction, expected):
    assert (prediction.mask == expected.argmax(0).numpy()).mean() > 0.9995
    np.testing.assert_allclose(prediction.confidence / 10_000, expected.amax(0), atol=3e-4)
    np.testing.assert_allclose(prediction.entropy, torch.special.entr(expected).sum(0), atol=2e-3)


def test_window_positions_on_cityscapes():
    assert predict.window_starts(1024, 798) == [0, 226]
    assert predict.window_starts(2048, 798) == [0, 532, 1064, 1250]
    assert predict.window_starts(798, 798) == predict.window_starts(100, 798) == [0]


@pytest.mark.parametrize("size", [(60, 45), (5, 3), (131, 77)])
def test_whole_image_in_bands(model, size, monkeypatch):
    monkeypatch.setitem(bands.BAND_LOGITS, "cpu", 2000)
    image = scene(5, size)[0]
    assert_describes(next(predictor(model)([image])), probabilities(model[0], image))


@pytest.mark.parametrize("size", [(131, 77), (71, 100), (120, 30), (42, 42)])
def test_windows_equal_one_full_size_sum(model, size):
    image, total = scene(5, size)[0], torch.zeros(3, size[1], size[0])
    for top in predict.window_starts(size[1], 42):
        for left in predict.window_starts(size[0], 42):
            total[:, top : top + 42, left : left + 42] += probabilities(
                model[0], image[top : top + 42, left : left + 42]
            )
    assert_describes(next(predictor(model, inference="window")([image])), total / total.sum(0))


def test_flip_and_scales_average_probabilities(model):
    network, image = model[0], scene(5)[0]
    views = [probabilities(network, image, s) + probabilities(network, image[:, ::-1], s).flip(-1) for s in (0.5, 1.5)]
    assert_describes(next(predictor(model, flip=True, scales=[0.5, 1.5])([image])), sum(views) / 4)


def test_large_images_go_by_window_and_small_ones_whole(model):
    sizes = set()
    with model[0].encoder.register_forward_pre_hook(lambda _, inputs: sizes.add(tuple(inputs[0].shape[2:]))):
        predictor(model)([scene(0, (280, 140))[0]])
        predictor(model)([scene(0, (13_000, 42))[0]])
    assert sizes == {(140, 280), (42, 42)}


def test_batches_by_size_visit_each_image_once_with_the_same_result(model, sets):
    def masks(batch):
        own = predictor(model, micro_batch=batch)
        outcomes = list(predict_all(own, Dataset.open(sets.pool).scan(["image"]), lambda p, _: p.mask, 2))
        assert len(outcomes) == 17
        return {sample.row.name: mask for sample, mask in outcomes}

    alone, batched = masks(1), masks(4)
    assert all((alone[name] == batched[name]).mean() > 0.999 for name in alone)


@pytest.mark.parametrize("inference", ["whole", "window"])
def test_an_embedding_is_its_own_images_in_any_batch(model, inference):
    images, own = [scene(seed, (131, 77))[0] for seed in range(3)], predictor(model, inference=inference, flip=True)
    together, alone = [p.embedding for p in own(images)], [next(own([image])).embedding for image in images]
    np.testing.assert_allclose(together, alone, atol=1e-3)
    assert np.linalg.norm(np.float32(together), axis=1) == pytest.approx(1, abs=1e-2)
    assert not np.allclose(alone[0], alone[1], atol=1e-3)


@pytest.mark.skipif(not is_available(), reason="needs OpenVINO, which is installed on x86 Linux")
def test_openvino_gives_torchs_predictions_and_reports_nothing(run, model):
    compiled = load_predictor(ModelFile.open(run), Config(compile=True, precision="fp32"), Worker(torch.device("cpu")))
    for size, count in (((131, 77), 3), ((5, 3), 1), ((518, 518), 1)):
        images = [scene(seed, size)[0] for seed in range(count)]
        for image, ours, theirs in zip(images, compiled(images), predictor(model)(images), strict=True):
            assert_describes(ours, probabilities(model[0], image))
            np.testing.assert_allclose(ours.embedding, theirs.embedding, atol=2e-3)
    with ThreadPoolExecutor(2) as threads:  # as an actor with two units calls it
        images = [scene(seed, (131, 77))[0] for seed in range(40)]
        masks = list(threads.map(lambda image: next(compiled([image])).mask, images))
    assert all(np.array_equal(mask, next(compiled([image])).mask) for mask, image in zip(masks, images, strict=True))
    assert sys.modules["openvino"]
    assert not [name for name, module in sys.modules.items() if module and name.startswith("openvino_telemetry")]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize(
    "settings", [{}, {"inference": "window", "flip": True}, {"precision": "fp16"}, {"compile": True}]
)
def test_a_gpu_gives_the_cpus_masks(run, model, settings):
    images = [scene(seed, (131, 77))[0] for seed in range(11)]
    on_gpu = load_predictor(ModelFile.open(run), Config(**settings), Worker.alone("gpu"))
    on_cpu = predictor(model, **{key: value for key, value in settings.items() if key != "precision"})
    assert (
        np.mean([ours.mask == theirs.mask for ours, theirs in zip(on_gpu(images), on_cpu(images), strict=True)]) > 0.995
    )
