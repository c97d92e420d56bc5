"""Small synthetic sources for the tasks beside segmentation."""

import nibabel
import numpy as np
from builders import CLASSES, COLOURS, put, scene

AFFINE = np.array([[0, -1.5, 0, 10], [2, 0, 0, -20], [0, 0, 3, 5], [0, 0, 0, 1]])
_SHARED = {"batch": 4, "precision": "fp32", "threshold": 0.3}
SETTINGS = {
    "change": _SHARED | {"encoder": "tiny-untrained", "crop": 42, "lr": 2e-4},
    "medical": _SHARED | {"crop": 32, "lr": 1e-2},
    "classification": _SHARED | {"encoder": "tiny-untrained", "crop": 28, "lr": 2e-4},
    "detection": _SHARED
    | {"encoder": "resnet18.a1_in1k", "crop": 64, "rois": 16, "lr": 2e-4, "batch": 2, "threshold": 0.05},
}


def voc_xml(boxes, size=(60, 45)):
    corners = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    objects = (f"<object><name>{name}</name><bndbox>{corners.format(*box)}</bndbox></object>" for name, box in boxes)
    return f"<annotation><size><width>{size[0]}</width><height>{size[1]}</height></size>{''.join(objects)}</annotation>"


def put_nifti(path, values, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(values, affine).to_filename(path)


def change(folder, number):
    after, mask = scene(number)
    put(folder / f"A/{number}.png", np.where(mask[..., None] > 0, COLOURS[0], after).astype(np.uint8))
    put(folder / f"B/{number}.png", after)
    put(folder / f"label/{number}.png", np.uint8(255) * (mask > 0))


def medical(folder, number):
    masks = np.stack([scene(10 * number + depth, (20, 26))[1] for depth in range(3)], axis=2)
    noise = np.random.default_rng(number).normal(0, 30, masks.shape)
    put_nifti(folder / f"imagesTr/case_{number}.nii.gz", np.float32(1000 + 400.0 * masks + noise))
    put_nifti(folder / f"labelsTr/case_{number}.nii.gz", masks)


def classification(folder, number):
    noise = np.random.default_rng(number).integers(-40, 35, (6, 8, 3)).repeat(4, 0).repeat(4, 1)
    put(folder / f"{CLASSES[number % 3]}/{number}.png", (COLOURS[number % 3] + noise).astype(np.uint8))


def detection(folder, number):
    image, mask = scene(number)
    places = {CLASSES[value]: np.nonzero(mask == value) for value in (1, 2)}
    boxes = [(name, (x.min(), y.min(), x.max() + 1, y.max() + 1)) for name, (y, x) in places.items()]
    put(folder / f"JPEGImages/{number}.jpg", image if number % 6 else np.full_like(image, number))
    put(folder / f"Annotations/{number}.xml", voc_xml(boxes if number % 6 else []))


def write(task, folder, numbers):
    for number in numbers:
        globals()[task](folder, number)
    return folder
