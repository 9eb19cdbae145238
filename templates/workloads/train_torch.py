"""Fits a line on the device named by the argument, with every rank that torchrun started."""

import os
import sys

import torch
import torch.distributed as dist

device, ranks = sys.argv[1], int(sys.argv[2])
torch.manual_seed(0)
model = torch.nn.Linear(1, 1).to(device)
if ranks > 1:
    dist.init_process_group("gloo")
    assert dist.get_world_size() == ranks, f"{dist.get_world_size()} ranks, not {ranks}"
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x = torch.linspace(-1, 1, 64, device=device).unsqueeze(1)
loss = torch.tensor(float("inf"))
for _ in range(200):
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(model(x), 3 * x + 1)
    loss.backward()
    optimizer.step()
print(f"rank {os.environ.get('RANK', 0)} on {device}: loss {loss.item():.6f}")
assert loss.item() < 1e-3, "the loss did not fall"
if ranks > 1:
    dist.destroy_process_group()
print("Test PASSED")
