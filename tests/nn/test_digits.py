"""A small convolutional network learns to read handwritten digits."""

import numpy as np
from devices import counted
from sklearn.datasets import load_digits

import jitnet as jn
from jitnet import nn

TRAINING, BATCH, EPOCHS = 1280, 32, 12


def test_a_cnn_reads_held_out_digits():
    digits, shuffler = load_digits(), np.random.default_rng(0)
    images, labels = (digits.images[:, None] / 16).astype("float32"), digits.target
    seen, held_out = np.split(shuffler.permutation(len(labels)), [TRAINING])

    jn.seed(0)
    net = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 4 * 4, 10)),
    )
    optimizer = jn.optim.AdamW(net.parameters(), lr=5e-3)
    scheduler = jn.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)

    @jn.jit
    def step(images, labels):
        optimizer.zero_grad()
        nn.cross_entropy(net(images), labels).backward()
        optimizer.step()

    with counted() as moved:
        for _ in range(EPOCHS):
            for batch in shuffler.permutation(seen).reshape(-1, BATCH):
                step(images[batch], labels[batch])
            scheduler.step()
    assert moved.traces == 1

    guesses = jn.jit(net.eval())(images[held_out]).numpy().argmax(1)
    accuracy = np.mean(guesses == labels[held_out])
    print(f"{accuracy:.2%} of {len(held_out)} held-out digits")
    assert accuracy > 0.97
