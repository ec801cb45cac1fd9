from clod_torch.data.ids import ImageIndex


def test_read_list_accepts_any_reference(tmp_path):
    index = ImageIndex(["000005", "café 1", "a.b", "x/1.jpg", "y/1.jpg"], [None] * 5)
    lines = ["5", "", "JPEGImages\\000005.JPG\t", "cafe\u0301 1.png", "a.b", "/data/y/1.jpg"]
    (tmp_path / "list.txt").write_text("\r\n".join([*lines, "1", "6", '"café 1" -1']), "utf-8-sig")
    assert index.read_list(tmp_path / "list.txt") == ([0, 1, 2, 4], ["1", "6"])


def test_find_distinguishes_coco_ids_from_names():
    index = ImageIndex(["2", "1"], [1, 2])
    assert [index.find(name) for name in ("image_id:1", "1", "1.jpg", "image_id:3")] == [
        0,
        1,
        1,
        None,
    ]
    index = ImageIndex(["a", "b", "c"], ["b", "a", "17"])
    assert [index.find(name) for name in ("a", "a.jpg", "image_id:17")] == [1, 0, 2]
