import pickle

import pytest
from helpers import CLASSES
from layout_fixtures import CAT, DOG, ImageSpec, write_yolo
from pytorch_lightning import Trainer

from clod_torch import CLODDataModule, ClodError, CLODModule
from clod_torch.config import DataConfig
from clod_torch.lightning import datamodule


def list_names(loader):
    return [sample.path.stem for sample in loader.dataset.samples]


def test_trainer_generates_the_images_in_prepare_data(model, tmp_path):
    root = tmp_path / "synthetic"
    data = CLODDataModule(DataConfig(root=root, synthetic=30), batch_size=1)
    assert not root.exists()
    options = {"logger": False, "enable_progress_bar": False, "limit_predict_batches": 1}
    ((detections,),) = Trainer(accelerator="cpu", **options).predict(CLODModule(model), data)
    assert len(detections["scores"]) and data.classes == CLASSES


def test_loader_downloads_without_a_trainer(tmp_path, monkeypatch):
    images = [ImageSpec("a.jpg", [DOG], "train"), ImageSpec("b.jpg", [DOG], "val")]
    monkeypatch.setattr(datamodule, "download_voc2007", lambda root: write_yolo(root, images))
    data = CLODDataModule(DataConfig(root=tmp_path / "voc", download=True))
    assert not (tmp_path / "voc").exists()
    assert list_names(data.train_dataloader()) == ["a"]


@pytest.mark.parametrize(
    "splits, expected",
    [
        (["train", "val", "test"], ["val", "test"]),
        (["train", "val"], ["val", "val"]),
        (["train", "test"], ["test", "test"]),
        (["test"], ["test", "test"]),
    ],
)
def test_validation_and_test_loaders_select_their_splits(tmp_path, splits, expected):
    write_yolo(tmp_path, [ImageSpec(f"{split}.jpg", [DOG], split) for split in splits])
    data = CLODDataModule(DataConfig(root=tmp_path, classes=["dog"]))
    assert list_names(data.val_dataloader()) + list_names(data.test_dataloader()) == expected
    assert list_names(data.predict_dataloader()) == expected[1:]


def test_validation_loader_has_no_training_images(tmp_path):
    root = tmp_path / "voc"
    CLODDataModule(config := DataConfig(root=root, synthetic=30)).prepare_data()
    (root / "ImageSets" / "Main" / "val.txt").write_text("synthetic_0029\n")
    data = CLODDataModule(config)
    assert "synthetic_0029" in list_names(data.train_dataloader())
    assert list_names(data.val_dataloader()) == list_names(data.test_dataloader())
    # ddp_spawn pickles the data module.
    assert pickle.loads(pickle.dumps(data)).classes == CLASSES


def test_configured_classes_need_not_be_in_the_training_split(tmp_path, caplog):
    write_yolo(tmp_path, [ImageSpec("a.jpg", [DOG], "train"), ImageSpec("b.jpg", [CAT], "val")])
    data = CLODDataModule(DataConfig(root=tmp_path, classes=["bird", "Dog", "cat"]))
    assert data.classes == ["bird", "dog", "cat"]
    for loader, expected in (data.train_dataloader(), [1]), (data.test_dataloader(), [2]):
        _, (target,) = next(iter(loader))
        assert target["labels"].tolist() == expected
    assert "the split train shows no bird, cat" in caplog.text


def test_data_module_rejects_invalid_arguments(tmp_path):
    with pytest.raises(ClodError, match="config must be a DataConfig"):
        CLODDataModule(tmp_path)
    with pytest.raises(ClodError, match="task must be"):
        CLODDataModule(DataConfig(root=tmp_path), task="segmentation")
