"""Models to train, each written once for both libraries. `library` is the module torch or dsgraph."""

import numpy as np


def digits():
    """Scikit-learn's 8x8 digits, shuffled: the images and their labels."""
    from sklearn.datasets import load_digits

    data = load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))
    return (data.images[order, None] / 16).astype(np.float32), data.target[order]


def cross_entropy(scores, one_hot):
    shifted = scores - scores.detach().amax(1, keepdim=True)
    return (shifted.exp().sum(1).log() - (shifted * one_hot).sum(1)).mean()


def digit_classifier(library):
    nn = library.nn

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Conv2d(1, 16, 3, padding=1), nn.Conv2d(16, 32, 3, padding=1)
            self.head = nn.Linear(32 * 2 * 2, 10)

        def scores(self, images):
            for layer in (self.first, self.second):
                images = nn.functional.max_pool2d(layer(images).relu(), 2)
            return self.head(images.flatten(1))

        def forward(self, images, one_hot):
            return cross_entropy(self.scores(images), one_hot)

    return Classifier()


def lstm_cell(gates, cell):
    """Gives the new hidden state and cell."""
    admit, keep, update, show = gates.split(gates.shape[1] // 4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * update.tanh()
    return show.sigmoid() * cell.tanh(), cell


def unrolled_lstm(library, features=32, width=64):
    nn = library.nn

    class Unrolled(nn.Module):
        def __init__(self):
            super().__init__()
            self.from_input, self.from_state = nn.Linear(features, 4 * width), nn.Linear(width, 4 * width)
            self.head = nn.Linear(width, 10)

        def forward(self, sequence, one_hot):
            hidden = cell = library.zeros(sequence.shape[1], width, device=sequence.device)
            for step in range(sequence.shape[0]):
                hidden, cell = lstm_cell(self.from_input(sequence[step]) + self.from_state(hidden), cell)
            return cross_entropy(self.head(hidden), one_hot)

    return Unrolled()


def training_step(library, model, parameters, batch, rate):
    """Forward, backward and plain gradient descent. Gives the loss."""
    loss = model(*batch)
    loss.backward()
    with library.no_grad():
        for parameter in parameters:
            parameter.sub_(parameter.grad, alpha=rate)
            parameter.grad = None
    return loss
