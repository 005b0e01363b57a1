"""What devices and ranks assume of PyTorch, as far as a CPU can show it."""

import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from onnx_kit import Function, images, read
from stillhouse import cli
from stillhouse.graph.hardware import Hardware
from stillhouse.training import ranks

LOWEST = torch.finfo(torch.float32).min
EDGE = torch.arange(14) == 0


@pytest.mark.parametrize(
    "step",
    [
        lambda x: F.max_pool2d(F.pad(x, (0, 1, 0, 1), value=LOWEST), 3, 2),
        lambda x: x.masked_fill(EDGE, LOWEST).softmax(3) * x,
        lambda x: x.clamp(LOWEST, -LOWEST),
        lambda x: F.scaled_dot_product_attention(x, x, x, torch.zeros(14, 14).masked_fill(EDGE, LOWEST)),
        lambda x: x * (x + (LOWEST * EDGE[:, None]).type_as(x)).softmax(3),
    ],
    ids=["padding", "fill", "bounds", "attention", "a masked row"],
)
def test_the_extremes_of_float32_run_in_bfloat16(step):
    module = Function(lambda x, conv, head: head(step(conv(x)).mean((2, 3))), nn.Conv2d(3, 4, 3), nn.Linear(4, 3))
    hardware = Hardware(torch.device("cpu"), bfloat16=True)
    network = hardware.frozen(read(module, input_shape=(3, 16, 16)).graph)
    with hardware.autocast():
        found = network(images())
    torch.testing.assert_close(found.float(), module(images()), atol=0.02, rtol=0)


def test_tf32_is_off_only_while_answers_must_be_exact():
    convolutions = torch.backends.cudnn.conv
    with Hardware(torch.device("cuda", 0), bfloat16=False).exact():
        assert convolutions.fp32_precision == "ieee"
    assert convolutions.fp32_precision == "tf32"


@pytest.mark.parametrize(("has_nccl", "backend"), [(True, "cpu:gloo,cuda:nccl"), (False, "gloo")])
def test_nccl_is_asked_for_only_where_pytorch_has_it(has_nccl, backend, monkeypatch):
    def stop(asked, **_):
        raise ConnectionError(asked)

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(dist, "init_process_group", stop)
    with pytest.raises(ConnectionError, match=f"^{backend}$"), ranks.joined():
        pass


def test_tensors_are_gathered_as_bytes(monkeypatch):
    def gather(sent, received, group):
        assert isinstance(sent, bytes)
        received[:] = sent, sent

    monkeypatch.setattr(dist, "gather_object", gather)
    assert [state["x"].tolist() for state in ranks.Ranks(0, 2).gathered({"x": torch.ones(1)})] == [[1], [1]]


@pytest.mark.parametrize(("rank", "count", "more"), [(0, 2, 1), (1, 2, 0), (0, 1, 0)])
def test_only_the_first_of_several_ranks_takes_all_cores(rank, count, more, monkeypatch):
    threads = torch.get_num_threads()
    monkeypatch.setattr(ranks, "_cores", lambda: threads + 1)
    with ranks.Ranks(rank, count).on_all_cores():
        assert torch.get_num_threads() == threads + more
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(("rank", "status", "exits_with"), [(0, 3, 3), (1, 3, 0), (0, 2, 2), (1, 2, 2)])
def test_under_torchrun_the_first_rank_states_the_exit_status(rank, status, exits_with, monkeypatch, capsys):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("RANK", str(rank))
    monkeypatch.setattr(sys, "argv", ["stillhouse"])
    monkeypatch.setattr(cli, "run", lambda _: status)
    with pytest.raises(SystemExit, match=str(exits_with)):
        cli.main()
    assert (f"exit status is {status}" in capsys.readouterr().err) == (rank == 0)
