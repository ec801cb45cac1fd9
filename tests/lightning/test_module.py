"""`CLODModule` under a user's `Trainer`."""

import json
import os
import socket

import pytest
import torch
from helpers import CLASSES, has_equal_state, load_samples, spawn_cli
from pytorch_lightning import Trainer
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Subset

from clod_torch import CLOD, CLODDataModule, ClodError, CLODModule, VOCAveragePrecision, read_image
from clod_torch.config import DataConfig
from clod_torch.lightning.batches import locate_batch, stack_image_labels

# Lightning runs this script again for rank 1. Each rank writes its results as JSON.
DDP_SCRIPT = """
import json, sys
from pathlib import Path
from pytorch_lightning import Trainer
from torch.utils.data import DataLoader, Subset
from clod_torch import CLOD, CLODDataModule, CLODModule
from clod_torch.config import DataConfig

root, detection_directory, classification_directory, list_path = map(Path, sys.argv[1:])
trainer = Trainer(
    accelerator="cpu", devices=2, strategy="ddp", logger=False, enable_progress_bar=False
)
module, classifier = (
    CLODModule(CLOD.load(path)) for path in (detection_directory, classification_directory)
)
data = CLODDataModule(DataConfig(root=root), batch_size=4)
single_image = CLODDataModule(DataConfig(root=root, split=str(list_path)))
dataset = data.test_dataloader().dataset

def make_loader(indices):
    return DataLoader(Subset(dataset, indices), 2, collate_fn=lambda pairs: tuple(zip(*pairs)))

results = {
    "data module": trainer.test(module, data),
    "classification": trainer.validate(classifier, make_loader(range(len(dataset)))),
    "padded loader": trainer.test(module, make_loader(range(3))),
    "only padding": trainer.test(module, single_image),
    "no batches": trainer.test(module, single_image.predict_dataloader()),
    "predictions": [len(batch) for batch in trainer.predict(module, single_image) or []],
}
Path(__file__).with_name(f"rank{trainer.global_rank}.json").write_text(json.dumps(results))
trainer.strategy.barrier()
"""


def create_trainer(**options):
    return Trainer(accelerator="cpu", logger=False, enable_progress_bar=False, **options)


def collate_tuples(pairs):
    return tuple(zip(*pairs, strict=True))


def format_scores(prefix, scores):
    """Return the values that the module must log, given those of the `test` command."""
    values = {"map": scores["map"], "images": scores["images"]}
    values |= {f"ap/{name}": ap for name, ap in scores["ap"].items()}
    return pytest.approx({f"{prefix}/{name}": value for name, value in values.items()}, abs=1e-5)


def compute_scores(model, pairs):
    images, targets = collate_tuples(pairs)
    result = VOCAveragePrecision(CLASSES)(model(images), targets)
    ap = zip(CLASSES, result["ap"], strict=True)
    class_ap = {name: value.item() for name, value in ap if not value.isnan()}
    return {"map": result["map"].item(), "images": len(pairs), "ap": class_ap}


def read_scores(directory):
    return json.loads((directory / "scores.json").read_text())


@pytest.fixture
def pairs(dataset_root):
    """The first three test images, with torchvision's minimal targets."""
    return [
        (read_image(sample.path), {key: sample.target[key] for key in ("boxes", "labels")})
        for sample in load_samples(dataset_root, "test")[:3]
    ]


def test_module_logs_the_scores_of_the_test_command(model, dataset_root, scores):
    data = CLODDataModule(DataConfig(root=dataset_root))
    assert create_trainer().test(CLODModule(model), data) == [format_scores("test", scores)]


def test_module_scores_and_predicts_for_classification(classification_directory, dataset_root):
    model = CLOD.load(classification_directory)
    data = CLODDataModule(DataConfig(root=dataset_root), task="classification")
    trainer, module = create_trainer(limit_predict_batches=1), CLODModule(model)
    expected = format_scores("val", read_scores(classification_directory))
    assert trainer.validate(module, data) == [expected]
    images, _ = next(iter(data.predict_dataloader()))
    torch.testing.assert_close(trainer.predict(module, data), [model.classifier(images)])


def test_module_scores_each_loader_and_each_call_separately(model, pairs):
    trainer, module = create_trainer(), CLODModule(model)
    subsets = pairs[:1], pairs[1:]
    loaders = [DataLoader(subset, collate_fn=collate_tuples) for subset in subsets]
    actual, _ = trainer.validate(module, loaders)
    for index, subset in enumerate(subsets):
        prefix = f"val_{index}"
        values = {name: value for name, value in actual.items() if name.startswith(prefix)}
        assert values == format_scores(prefix, compute_scores(model, subset))
    expected = format_scores("test", compute_scores(model, subsets[1]))
    assert trainer.test(module, loaders[1]) == [expected]


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_module_predicts_as_the_model_does(model, pairs, precision):
    trainer, images = create_trainer(precision=precision), [image for image, _ in pairs[:2]]
    loaders = [
        DataLoader(images, 2, collate_fn=list),
        DataLoader(pairs[:2], 2, collate_fn=collate_tuples),
    ]
    actual = trainer.predict(CLODModule(model), loaders)
    torch.testing.assert_close(actual, [[model(images)]] * 2, atol=0, rtol=0)


@pytest.mark.parametrize("precision", ["bf16-true", "16-true", "64-true"])
def test_module_rejects_a_precision_that_casts_the_model(model, run_directory, pairs, precision):
    loader = DataLoader(pairs, collate_fn=collate_tuples)
    with pytest.raises(ClodError, match=f"precision='{precision}'"):
        create_trainer(precision=precision).test(CLODModule(model), loader)
    assert has_equal_state(model, CLOD.load(run_directory))


def test_module_refers_fit_to_the_command(model, dataset_root):
    trainer = create_trainer(max_epochs=1, enable_checkpointing=False)
    with pytest.raises(ClodError, match=r"clod_torch\.fit"):
        trainer.fit(CLODModule(model), CLODDataModule(DataConfig(root=dataset_root)))


@pytest.mark.parametrize("classes", [CLASSES[::-1], CLASSES[1:]])
def test_module_rejects_other_classes(model, dataset_root, classes):
    data = CLODDataModule(DataConfig(root=dataset_root, classes=classes))
    subset = Subset(data.test_dataloader().dataset, [0])
    for source in data, DataLoader(subset, collate_fn=collate_tuples):
        with pytest.raises(ClodError, match=r"classes=model\.classes"):
            create_trainer().test(CLODModule(model), source)


def test_module_rejects_invalid_batches(model, pairs):
    image, target = pairs[0]
    for batch, message in (
        ([image], "not only images"),
        (([image], [target, target]), "1 images but 2 targets"),
        (([image], [0]), "dictionaries with boxes"),
        ((image[None], target), "collate_fn"),
        (image, "not a Tensor"),
    ):
        loader = DataLoader([batch], batch_size=None, collate_fn=lambda batch: batch)
        with pytest.raises(ClodError, match=message):
            create_trainer().test(CLODModule(model), loader)


@pytest.mark.parametrize("sample_count", [1, 6, 7])
@pytest.mark.parametrize("batch_size", [None, 2])
def test_locate_batch_omits_exactly_the_repeated_samples(sample_count, batch_size):
    dataset, samples = list(range(sample_count)), []
    for rank in range(3):
        loader = DataLoader(dataset, batch_size, sampler=DistributedSampler(dataset, 3, rank))
        for batch_index, batch in enumerate(loader):
            values = torch.as_tensor(batch).flatten().tolist()
            samples += values[: len(locate_batch(loader, batch_index, len(values)))]
    assert sorted(samples) == dataset


def test_locate_batch_rejects_padding_that_it_cannot_locate():
    class GroupedBatchSampler(BatchSampler):
        pass

    dataset = list(range(5))
    batch_sampler = GroupedBatchSampler(DistributedSampler(dataset, 2, 0), 2, drop_last=False)
    with pytest.raises(ClodError, match="pads 5 images to 6"):
        locate_batch(DataLoader(dataset, batch_sampler=batch_sampler), 0, 2)


def test_stack_image_labels_takes_indices_rows_and_records():
    expected = torch.tensor([[False, False, True], [True, False, False]])
    records = [{"labels": torch.tensor([2, 2])}, {"labels": torch.tensor([0])}]
    for targets in torch.tensor([2, 0]), [2, 0], expected, records:
        assert torch.equal(stack_image_labels(targets, 3), expected)
    with pytest.raises(ClodError, match=r"0\.\.2"):
        stack_image_labels([3], 3)


def test_module_scores_each_image_once_under_ddp(
    model, dataset_root, run_directory, classification_directory, scores, pairs, tmp_path
):
    (script := tmp_path / "script.py").write_text(DDP_SCRIPT)
    (list_path := tmp_path / "single.txt").write_text("synthetic_0000\n")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    argv = map(str, [dataset_root, run_directory, classification_directory, list_path])
    process = spawn_cli(argv, [script], env=os.environ | environment, timeout=240, cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert "sync_dist" not in process.stderr

    assert scores["images"] % 2
    first_image_scores = [format_scores("test", compute_scores(model, pairs[:1]))]
    expected = {
        "data module": [format_scores("test", scores)],
        "classification": [format_scores("val", read_scores(classification_directory))],
        "padded loader": [format_scores("test", compute_scores(model, pairs))],
        "only padding": first_image_scores,
    }
    rank0, rank1 = (json.loads((tmp_path / f"rank{rank}.json").read_text()) for rank in range(2))
    assert rank0 == expected | {"no batches": first_image_scores, "predictions": [1]}
    assert rank1 == expected | {"no batches": [], "predictions": []}
