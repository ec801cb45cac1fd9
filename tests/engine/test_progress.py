import sys
from types import SimpleNamespace

from clod_torch.engine import progress


def test_progress_bar_writes_a_line_every_30_seconds_to_a_log(capsys, monkeypatch):
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    with progress.ProgressBar(desc="detect", total=100) as bar:
        for bar.n in range(1, 101):
            clock.seconds += 1
            bar.refresh()
            bar.clear()
    output = capsys.readouterr().err
    assert "\r" not in output
    counts = [line.split("|")[2].split()[0] for line in output.splitlines()]
    assert counts == ["30/100", "60/100", "90/100", "100/100"]


def test_progress_bar_redraws_one_line_in_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with progress.ProgressBar(desc="detect", total=2) as bar:
        bar.update(2)
    output = capsys.readouterr().err
    assert output.count("\n") == 1 and "0/2" in output and "2/2" in output.split("\r")[-1]
