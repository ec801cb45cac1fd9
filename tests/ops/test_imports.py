import subprocess
import sys


def test_ops_and_models_import_without_lightning():
    code = (
        "import sys, clod_torch.config; assert 'torch' not in sys.modules;"
        "from clod_torch import ops, CLOD, RBFSVM; assert 'pytorch_lightning' not in sys.modules"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
