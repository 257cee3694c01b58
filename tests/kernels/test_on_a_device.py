"""The plain rung, which is a GPU's last, keeps its tensors on its device."""

import pytest
import torch

from firstlight.kernels.interface import Quantized
from firstlight.kernels.reference import TorchKernels
from firstlight.kernels.self_test import self_test
from tests.support.engine import engine_config
from tests.support.pretend_gpu import DEVICE, PretendGpu
from tests.support.published import make


@pytest.mark.parametrize(("name", "form"), [("qwen3.5-moe-per-expert", "fp8-block"), ("ling", None)])
def test_the_plain_rung_passes_the_self_test_on_a_device(tmp_path, name, form):
    config = engine_config(make(name, form).write(tmp_path))
    with PretendGpu() as gpu:
        self_test(TorchKernels(DEVICE), config)
    assert gpu.waits


def test_weights_are_rounded_on_the_device_and_come_back_to_the_host():
    values, layout = torch.randn(2, 40).bfloat16(), Quantized("int4", 32)
    with PretendGpu() as gpu:
        rounded = TorchKernels(DEVICE).round_weights(values, layout)
    assert len(gpu.waits) == 3  # the weights, the codes and the scales
    assert all(map(torch.equal, rounded, TorchKernels().round_weights(values, layout)))


def test_the_pretend_gpu_keeps_a_gpus_rules():
    with PretendGpu() as gpu:
        x, out = torch.ones(3, device=DEVICE), torch.zeros(2, 3, device=DEVICE)
        with pytest.raises(RuntimeError, match="same device"):
            x + torch.ones(3)
        with gpu.capture() as replay:
            out[1] = (x * 2).exp2()
            with pytest.raises(RuntimeError, match="capturing"):
                x.sum().item()
        x.add_(1)
        replay()
        assert not gpu.waits
        assert out.tolist() == [[0, 0, 0], [16, 16, 16]]
        assert gpu.waits
