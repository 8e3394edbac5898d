import pytest

pytestmark = pytest.mark.engine


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_device_checks_pass(tmp_path, device):
    import gpu_checks
    import torch

    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    gpu_checks.main(tmp_path, device)
    assert (tmp_path / "gpu_checks.json").exists()
