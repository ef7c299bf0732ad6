from types import SimpleNamespace

import pytest
import torch
from torch import distributed as dist

from certmark import InputError, devices, process_group

CUDNN, MATMUL = torch.backends.cudnn, torch.backends.cuda.matmul
FLAGS = CUDNN, CUDNN.conv, CUDNN.rnn, MATMUL, torch.backends.mkldnn.matmul
CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize(
    "choose",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: setattr(CUDNN.conv, "fp32_precision", "ieee"),
    ],
)
def test_full_precision_suits_old_flags_and_new_and_puts_them_back(choose):
    with devices.full_precision(CUDA):  # so that this test's own choices are put back too
        CUDNN.allow_tf32 = True
        choose()
        before = [each.fp32_precision for each in FLAGS]
        with devices.full_precision(CUDA):
            with CUDNN.flags(enabled=False):
                pass
            assert not CUDNN.allow_tf32 and not MATMUL.allow_tf32
            assert {each.fp32_precision for each in FLAGS} == {"ieee"}
        assert [each.fp32_precision for each in FLAGS] == before
    assert CUDNN.allow_tf32 and torch.get_float32_matmul_precision() == "highest"


@pytest.fixture
def second_of_two_gpus(monkeypatch):
    for name, value in {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "current_device": lambda: 1,
        "set_device": lambda _: None,
        "get_device_properties": lambda index: SimpleNamespace(uuid=f"card {index}"),
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)


@pytest.mark.parametrize(("other", "nccl"), [("card 0", True), ("card 1", False), ("none", False)])
def test_nccl_is_only_for_ranks_with_a_gpu_each(second_of_two_gpus, monkeypatch, other, nccl):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    (store := dist.HashStore()).set("gpu/0", other)
    assert ("nccl" in process_group._backend(store, 1, 2)) == nccl


def test_ranks_cannot_all_be_sent_to_one_gpu(second_of_two_gpus, monkeypatch):
    assert devices.choose_device("cuda:0") == CUDA
    monkeypatch.setattr(devices, "current_group", lambda: process_group.ProcessGroup(1, 2))
    assert devices.choose_device("cuda").index == devices.choose_device("cuda:1").index == 1
    with pytest.raises(InputError, match="its own GPU"):
        devices.choose_device("cuda:0")
