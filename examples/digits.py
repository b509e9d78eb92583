"""The data and the model that the small examples share."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset, random_split


def datasets():
    """scikit-learn's digits: 1,437 to train on, and 360 held out."""
    digits = load_digits()
    data = TensorDataset(torch.tensor(digits.data).float() / 16, torch.tensor(digits.target))
    return random_split(data, [1437, 360], torch.Generator().manual_seed(0))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))


@torch.no_grad()
def report(model, held_out):
    images, labels = held_out[:]
    guesses = model(images.to(next(model.parameters()).device)).argmax(1).cpu()
    print(f"Accuracy: {(guesses == labels).float().mean():.1%} on {len(labels)} held-out digits")
