"""Controls: any finding here is a false alarm."""

import time

import torch
from torch import nn
from torch.utils.data import DataLoader

from cases import case
from cases.workload import Trainer, loader, prefetched


@case(None)
def plain():
    Trainer(paced=False).fit(loader(200))


@case(None)
def slow_reads_hidden_by_workers():
    Trainer(paced=False).fit(loader(200, lambda index: time.sleep(0.0005), num_workers=3))


@case(None)
def slow_reads_hidden_by_a_prefetch_thread():
    Trainer(paced=False).fit(prefetched(loader(200, lambda index: index % 32 or time.sleep(0.008))))


@case(None)
def no_loader():
    trainer, batch = Trainer(paced=False), next(iter(loader(1)))
    for _ in range(200):
        trainer.step(*batch)


@case(None)
def no_optimizer():
    model = nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 1))
    for _ in range(2000):
        model(torch.ones(32, 512)).mean().backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 1e-4 * weight.grad
                weight.grad = None


@case(None)
def thousands_of_steps_a_second():
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))
    optimizer, x, total = torch.optim.Adam(model.parameters()), torch.randn(8, 16), 0
    for _ in range(10_000):
        optimizer.zero_grad()
        loss = model(x).pow(2).mean()
        loss.backward()
        optimizer.step()
        total += loss.item()


@case(None)
def accumulation_and_clipping():
    trainer = Trainer(paced=False)
    for number, batch in enumerate(loader(200), 1):
        trainer.loss(*batch).backward()
        if number % 4 == 0:
            nn.utils.clip_grad_norm_(trainer.model.parameters(), 1.0)
            trainer.optimizer.step()
            trainer.optimizer.zero_grad()


@case(None)
def rare_validation_and_checkpoints():
    trainer = Trainer(paced=False)
    for epoch in range(2):
        trainer.fit(loader(100))
        trainer.validate(loader(4))
        torch.save(trainer.model.state_dict(), "checkpoint.pt")
        print(f"epoch {epoch}")


@case(None)
def a_frozen_encoder():
    trainer, encoder = Trainer(paced=False), nn.Conv2d(3, 3, 5, padding=2).eval()
    for pixels, labels in loader(160):
        with torch.no_grad():
            latents = encoder(pixels)
        trainer.step(latents, labels)


@case(None)
def a_few_cheap_recompiles():
    """Padding would stop them, and cost more than they do."""
    trainer = Trainer(paced=False)
    activation = torch.compile(lambda x: x.tanh(), backend="eager", dynamic=False)
    for step, (pixels, labels) in enumerate(loader(600)):
        size = 29 + step % 4
        trainer.step(activation(pixels[:size]), labels[:size])


@case(None)
def a_language_model():
    layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
    model = nn.Sequential(nn.Embedding(500, 64), layer, nn.Linear(64, 500))
    optimizer = torch.optim.AdamW(model.parameters())
    texts = [{"input_ids": torch.randint(500, (48,))} for _ in range(2400)]
    for batch in DataLoader(texts, 16):
        scores = model(batch["input_ids"][:, :-1]).transpose(1, 2)
        nn.functional.cross_entropy(scores, batch["input_ids"][:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
