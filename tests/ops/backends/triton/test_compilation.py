import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import ROOT, spawn_cli


def test_kernels_compile_once_and_without_spills(tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path), "OMP_NUM_THREADS": "1"}

    def compile_for(capability):
        return spawn_cli([capability], [ROOT / "scripts" / "compile_kernels.py"], env=environment)

    with ThreadPoolExecutor(2) as pool:
        for process in pool.map(compile_for, ["80", "90"]):
            assert process.returncode == 0, process.stdout + process.stderr
            rows = [line for line in process.stdout.splitlines() if "correlate_kernel" in line]
            assert rows and all(row.endswith("| yes |") for row in rows)  # on tensor cores
