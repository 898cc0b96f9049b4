"""A noisy quadratic on weights of every kind of shape, for comparing two optimizers."""

import torch
from torch.nn import Parameter

SHAPES = [(67, 65), (3, 5, 7), (33,), (4, 2, 3, 3), (), (1, 70)]


class Run:
    def __init__(self, make, dtype=torch.float32, device="cpu", shapes=SHAPES, size=0.1, **options):
        generator = torch.Generator().manual_seed(0)
        values = [(size * torch.randn(s, generator=generator)).bfloat16() for s in shapes]
        self.goals = [torch.randn(shape, generator=generator) for shape in shapes]
        self.params = [Parameter(value.to(device, dtype)) for value in values]
        self.start, self.optimizer, self.count = self.weights(), make(self.params, **options), 0
        getattr(self.optimizer, "train", bool)()

    def weights(self):
        return torch.cat([param.detach().cpu().double().flatten() for param in self.params])

    def backward(self):
        self.count += 1
        generator = torch.Generator().manual_seed(self.count)
        for param, goal in zip(self.params, self.goals):
            noise = 0.3 * torch.randn(param.shape, generator=generator)
            param.grad = (param.detach().cpu().float() - goal + noise).to(param)

    def train(self, steps):
        for _ in range(steps):
            self.backward()
            self.optimizer.step()
        return self

    def take_over(self, other, state_dict):
        for param, source in zip(self.params, other.params):
            param.data.copy_(source)
        self.optimizer.load_state_dict(state_dict)
        self.count = other.count
        return self

    def error(self, other):
        """Return the distance to another run's weights, over the distance that those moved."""
        return float(
            (self.weights() - other.weights()).norm() / (other.weights() - other.start).norm()
        )

    def progress(self):
        way = torch.cat([goal.flatten() for goal in self.goals]) - self.start
        return float((self.weights() - self.start) @ way / way.square().sum())
