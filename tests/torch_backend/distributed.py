"""Two processes under DistributedDataParallel or FSDP equal one process on the whole batch."""

import os
import subprocess
import sys

import pytest
import torch
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard

import jitnet as jn

RANKS = 2
WIDTH = 600  # so that a layer's gradient fills a bucket of 1 MB


class Block(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, outputs)

    def forward(self, x):
        return self.linear(self.norm(x)).tanh()


class Network(nn.Sequential):
    def forward(self, x):  # Dynamo skips a frame of torch's own
        for block in self:
            x = block(x)
        return x


def network():
    torch.manual_seed(0)
    return Network(Block(WIDTH), Block(WIDTH), Block(4))


def train(net, share=slice(None)):
    optimizer, generator = torch.optim.SGD(net.parameters(), 0.01), torch.Generator().manual_seed(1)
    for _ in range(3):
        x, y = (torch.randn(8, n, generator=generator)[share] for n in (WIDTH, 4))
        optimizer.zero_grad()
        nn.functional.mse_loss(net(x), y).backward()
        optimizer.step()


def run_rank(kind, rank, folder):
    store = distributed.FileStore(f"{folder}/store", RANKS)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    net, settings = network(), {"backend": jn.torch.backend, "options": {"fallback": False}}
    if kind == "fsdp":
        mesh = distributed.device_mesh.init_device_mesh("cpu", (RANKS,))
        for block in net:
            block.compile(**settings)
            fully_shard(block, mesh=mesh)
        parallel = fully_shard(net, mesh=mesh)
    elif kind == "ddp-outside":
        parallel = nn.parallel.DistributedDataParallel(torch.compile(net, **settings))
    else:  # small buckets, at which Dynamo splits the graph
        parallel = nn.parallel.DistributedDataParallel(net, bucket_cap_mb=1)
        parallel = torch.compile(parallel, **settings)
    train(parallel, slice(rank * 4, rank * 4 + 4))
    assert jn.stats().launches
    weights = [x.full_tensor() if kind == "fsdp" else x for x in net.parameters()]
    torch.save([x.detach() for x in weights], f"{folder}/{rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.parametrize("kind", ["ddp-inside", "ddp-outside", "fsdp"])
def test_two_processes_equal_one(kind, tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "JITNET_THREADS": "1"}
    commands = ([sys.executable, __file__, kind, str(n), tmp_path] for n in range(RANKS))
    ranks = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [rank.wait(120) for rank in ranks] == [0] * RANKS
    finally:
        for rank in ranks:
            rank.kill()
    train(whole := network())
    for n in range(RANKS):
        torch.testing.assert_close(torch.load(tmp_path / f"{n}.pt"), [*whole.parameters()])


if __name__ == "__main__":
    run_rank(sys.argv[1], int(sys.argv[2]), sys.argv[3])
