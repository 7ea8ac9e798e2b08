"""Tiny models and data sets for Ultralytics, which stays offline. Import this before Ultralytics."""

import csv
import os
import shutil
import tempfile
from pathlib import Path

if "TESTS_YOLO_CONFIG" not in os.environ:  # Child processes share their parent's.
    _config = tempfile.TemporaryDirectory(prefix="trackhub-yolo-", ignore_cleanup_errors=True)
    os.environ["TESTS_YOLO_CONFIG"] = os.environ["YOLO_CONFIG_DIR"] = _config.name
os.environ.update(OMP_NUM_THREADS="1")

import numpy
import ultralytics
import yaml
from PIL import Image, ImageDraw
from ultralytics.utils import USER_CONFIG_DIR, torch_utils

BUILT_INS = ("dvc", "mlflow", "tensorboard", "wandb")
CLASSES = ["blue", "green", "red"]
# Unequal, so that a transposed confusion matrix shows.
VALIDATION_COUNTS = [1, 2, 5]
IS_OLDEST = ultralytics.__version__ == "8.3.0"

torch_utils.NUM_THREADS = 1
if IS_OLDEST:
    numpy.trapz = numpy.trapezoid  # It calls this by a name that the environment's NumPy lacks.
if not (USER_CONFIG_DIR / "Arial.ttf").exists():
    from matplotlib.font_manager import findfont

    shutil.copy(findfont("DejaVu Sans"), USER_CONFIG_DIR / "Arial.ttf")  # Or it would be downloaded.
    ultralytics.settings.update(sync=False, **dict.fromkeys(BUILT_INS, False))

_HEADS = {
    "classify": [-1, 1, "Classify", ["nc"]],
    "detect": [[2], 1, "Detect", ["nc"]],
    "segment": [[2], 1, "Segment", ["nc", 8, 8]],
    "pose": [[2], 1, "Pose", ["nc", "kpt_shape"]],
}
_SHAPES = {
    "detect": "0.5 0.5 0.5 0.5",
    "segment": "0.25 0.25 0.75 0.25 0.75 0.75 0.25 0.75",
    "pose": "0.5 0.5 0.5 0.5 0.5 0.5 2",
}


def tiny_model(task="classify", widths=(8, 8, 8)):
    layers = [[-1, 1, "Conv", [width, 3, 2]] for width in widths]
    description = {"nc": 3, "kpt_shape": [1, 3], "backbone": layers, "head": [_HEADS[task]]}
    Path(f"tiny-{task}.yaml").write_text(yaml.safe_dump(description), encoding="utf-8")
    return ultralytics.YOLO(os.path.abspath(f"tiny-{task}.yaml"), task=task)


def data_set(task):
    root = Path(f"data-{task}").absolute()
    if not root.exists():
        for split, counts in {"train": [4, 4, 4], "val": VALIDATION_COUNTS, "test": [3, 1, 2]}.items():
            for label, count in enumerate(counts):
                for index in range(count):
                    _add_sample(root, task, split, label, index)
    if task == "classify":
        return str(root)
    splits = {split: f"images/{split}" for split in ("train", "val", "test")}
    description = {"path": str(root), "names": CLASSES, "kpt_shape": [1, 3], "flip_idx": [0], **splits}
    (root / "data.yaml").write_text(yaml.safe_dump(description), encoding="utf-8")
    return str(root / "data.yaml")


def _add_sample(root, task, split, label, index):
    image = Image.new("RGB", (64, 64), (20 * index,) * 3)
    ImageDraw.Draw(image).rectangle((16, 16, 48, 48), fill=CLASSES[label])
    folder = root / split / CLASSES[label] if task == "classify" else root / "images" / split
    folder.mkdir(parents=True, exist_ok=True)
    image.save(folder / f"{label}-{index}.png")
    if task != "classify":
        (root / "labels" / split).mkdir(parents=True, exist_ok=True)
        (root / "labels" / split / f"{label}-{index}.txt").write_text(f"{label} {_SHAPES[task]}\n", "utf-8")


def common_arguments(task):
    # Under pytest, Ultralytics puts a relative project among its own installed files.
    return {"data": data_set(task), "imgsz": 64, "device": "cpu", "project": os.path.abspath("yolo")}


def train(model, **arguments):
    """Three batches an epoch."""
    small = {
        "epochs": 3,
        "batch": 4,
        "nbs": 4,
        "workers": 0,
        "amp": False,
        "plots": False,
        "pretrained": False,
    }
    return model.train(**common_arguments(model.task) | small | arguments)


def dictate_fitness(trainer, scores):
    """A tiny model's own fitness hardly moves."""
    get_stats = trainer.validator.get_stats
    trainer.validator.get_stats = lambda: get_stats() | {"fitness": scores[trainer.epoch]}


def outside_tests():
    """Variables for a script in which the built-in loggers run. They are off under pytest and in GitHub Actions."""
    left_out = "PYTEST_CURRENT_TEST", "GITHUB_ACTIONS"
    variables = {name: value for name, value in os.environ.items() if name not in left_out}
    return variables | {"PYTHONPATH": str(Path(__file__).parent)}


def history(folder="yolo/train"):
    """Ultralytics' own results.csv, as series."""
    with Path(folder, "results.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, skipinitialspace=True))
    names = rows[0].keys() - {"epoch", "time"}
    return {name: [(int(row["epoch"]), float(row[name])) for row in rows] for name in names}


def rounded(points):
    """To the digits of results.csv."""
    return [(step, float(f"{value:.{5 if IS_OLDEST else 6}g}")) for step, value in points]
