import pytest
from layout_fixtures import write_file

from clod_torch import ClodError
from clod_torch.io import yolo
from clod_torch.io.yolo_metadata import read_names
from clod_torch.structures import ImageSize

#: Spellings of the shape with the corners 0.1, 0.2, 0.5, 0.8, each with its `kpt_shape`.
BOX = "0.3 0.5 0.4 0.6"
POLYGON = "0.1 0.2 0.5 0.3 0.4 0.8"
SHAPES = [
    (None, BOX),
    (None, POLYGON),
    ([2, 3], f"{BOX} 0.2 0.3 2 0 0 0"),
    ([3, 3], f"{BOX} 0.2 0.3 2 0 0 0 0.4 0.4 1"),
    ([2, 2], f"{BOX} 0.2 0.3 0.9 0.9"),
]


def read_yaml_names(tmp_path, kpt_shape=None):
    return read_names(write_file(tmp_path / "data.yaml", f"names: [cat]\nkpt_shape: {kpt_shape}"))


def read_rows(tmp_path, rows, keypoint_columns=0):
    path = write_file(tmp_path / "a.txt", rows)
    return yolo.read_results({"a": path}, path, keypoint_columns)


@pytest.mark.parametrize("track_id", ["", " 7"])
@pytest.mark.parametrize("kpt_shape, shape", SHAPES)
def test_every_shape_gives_its_box(tmp_path, kpt_shape, shape, track_id):
    names = read_yaml_names(tmp_path, kpt_shape)
    path = write_file(tmp_path / "label.txt", f"0 {shape}{track_id}")
    annotation = yolo.read_annotation(path, names, ImageSize(10, 100))
    assert annotation.boxes == [pytest.approx([10, 2, 50, 8])]
    results = read_rows(tmp_path, f"0 {shape} 0.75{track_id}", names.keypoint_columns)
    assert results.boxes.tolist() == [pytest.approx([0.1, 0.2, 0.5, 0.8])]
    assert results.scores.tolist() == [0.75]


@pytest.mark.parametrize(
    "kpt_shape, row, cause",
    [
        (None, f"0 {SHAPES[2][1]}", "kpt_shape"),
        (None, f"0 {SHAPES[3][1]}", "kpt_shape"),
        ([4, 3], f"0 {SHAPES[2][1]}", "11 columns, but a box has 17"),
        (None, f"0 {BOX} 0.9", "no confidence"),
        (None, "0 10 20 30 40", "not pixels"),
        (None, f"1 {BOX}", "class 1 is not among"),
        (None, "0 0,3 0,5 0,4 0,6", "'0,3' is not a number"),
    ],
)
def test_invalid_label_names_its_line(tmp_path, kpt_shape, row, cause):
    path = write_file(tmp_path / "a.txt", f"\n{row}")
    with pytest.raises(ClodError, match=f"a.txt: line 2: .*{cause}"):
        yolo.read_annotation(path, read_yaml_names(tmp_path, kpt_shape), ImageSize(10, 10))


@pytest.mark.parametrize(
    "rows, cause",
    [
        (f"0 {BOX}", "save_conf=True"),
        (f"0 {POLYGON}", "save_conf=True"),
        (f"0 {BOX} 1\n0 {BOX} 2", "track id"),
        (f"0 0.9 {BOX}", "confidence were the second column"),
    ],
)
def test_results_without_a_final_confidence_are_refused(tmp_path, rows, cause):
    with pytest.raises(ClodError, match=f"a.txt.*{cause}"):
        read_rows(tmp_path, rows)


@pytest.mark.parametrize("scores", [[1, 1], [-0.5, 3.0], [87, 87, 40]])
def test_scores_need_not_be_probabilities(tmp_path, scores):
    rows = "\n".join(f"0 {BOX} {score}" for score in scores)
    assert read_rows(tmp_path, rows).scores.tolist() == scores


def test_yaml_names_stay_as_written(tmp_path):
    path = write_file(tmp_path / "a.yaml", "names:\n  0: no\n  2: 007\n  1: Null Island")
    assert read_names(path) == {0: "no", 1: "null island", 2: "007"}
    with pytest.raises(ClodError, match="limit"):
        read_names(write_file(path, "nc: 99999999999"))
