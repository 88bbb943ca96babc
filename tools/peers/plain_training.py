"""The loop that people use today: eager, PyTorch's defaults, six generator passes, a pool in a list."""

import random
from copy import deepcopy

import torch
from torch.nn.functional import l1_loss, mse_loss

from cyclegan_export.train import augment


def stock(network):
    """A copy to train, with PyTorch's own layers and layout in the place of cgx's."""
    network = deepcopy(network).to(memory_format=torch.contiguous_format).requires_grad_().train()
    for layer in network.modules():
        vars(layer).pop("forward", None)
        if isinstance(layer, torch.nn.InstanceNorm2d):
            layer.__class__ = torch.nn.InstanceNorm2d
    return network


class PlainTrainer:
    """Starts from a new cgx trainer's averaged generators and its discriminators, as stock layers."""

    def __init__(self, trainer):
        self.recipe, self.device = trainer.recipe, trainer.device
        parts = (
            trainer.averaged.ab,
            trainer.averaged.ba,
            trainer.discriminators.a,
            trainer.discriminators.b,
        )
        self.ab, self.ba, self.judge_a, self.judge_b = map(stock, parts)
        self.judges = torch.nn.ModuleList([self.judge_a, self.judge_b])
        self.optimizers = [
            torch.optim.Adam(networks.parameters(), self.recipe.learning_rate, self.recipe.betas)
            for networks in (torch.nn.ModuleList([self.ab, self.ba]), self.judges)
        ]
        self.pools = [], []

    def step(self, batch):
        a, b = (
            torch.from_numpy(pixels).to(self.device).permute(0, 3, 1, 2).contiguous() / 127.5 - 1
            for pixels in (batch.a, batch.b)
        )
        fake_b, fake_a = self.ab(a), self.ba(b)
        self.judges.requires_grad_(False)
        terms = {
            "gan_ab": self._error(self.judge_b, fake_b, 1),
            "gan_ba": self._error(self.judge_a, fake_a, 1),
            "cycle_a": l1_loss(self.ba(fake_b), a),
            "cycle_b": l1_loss(self.ab(fake_a), b),
        }
        loss = (
            terms["gan_ab"]
            + terms["gan_ba"]
            + self.recipe.cycle_weight * (terms["cycle_a"] + terms["cycle_b"])
        )
        if self.recipe.identity_weight:
            loss = loss + self.recipe.identity_weight * (l1_loss(self.ba(a), a) + l1_loss(self.ab(b), b))
        self._descend(self.optimizers[0], loss)

        self.judges.requires_grad_(True)
        for name, judge, real, fake, pool in zip(
            "ab", self.judges, (a, b), (fake_a, fake_b), self.pools, strict=True
        ):
            shown = torch.stack([self._exchange(pool, picture) for picture in fake.detach()])
            terms[f"discriminator_{name}"] = (self._error(judge, real, 1) + self._error(judge, shown, 0)) / 2
        self._descend(self.optimizers[1], terms["discriminator_a"] + terms["discriminator_b"])
        return terms

    def _error(self, judge, pictures, target):
        if self.recipe.augment:
            pictures = augment.augment(pictures, torch.rand(len(pictures), augment.DICE, device=self.device))
        scores = judge(pictures)
        return mse_loss(scores, torch.full_like(scores, target))

    def _exchange(self, pool, picture):
        if len(pool) < self.recipe.pool_size:
            pool.append(picture)
        elif pool and random.random() < 0.5:
            slot = random.randrange(len(pool))
            picture, pool[slot] = pool[slot], picture
        return picture

    @staticmethod
    def _descend(optimizer, loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
