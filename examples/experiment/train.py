"""Trains a network with one hidden layer to tell a disc from the ring around it. It needs only Python.

reach job submit --dir examples/experiment --sweep HIDDEN=1,2,8 --follow -- python3 train.py
"""

import json
import math
import os
import random
from pathlib import Path

EPOCHS = 30
LEARNING_RATE = 0.05

Point = tuple[float, float, float]


def sample(count: int) -> list[tuple[Point, float]]:
    """Each point has a constant third input, for the bias."""
    points = [(random.uniform(-2, 2), random.uniform(-2, 2), 1.0) for _ in range(count)]
    return [(point, float(math.hypot(point[0], point[1]) < 1.6)) for point in points]


class Network:
    def __init__(self, hidden: int) -> None:
        self.inner = [[random.gauss(0, 1) for _ in range(3)] for _ in range(hidden)]
        self.outer = [0.0] * (hidden + 1)

    def predict(self, point: Point) -> tuple[list[float], float]:
        hidden = [math.tanh(sum(w * x for w, x in zip(weights, point))) for weights in self.inner] + [1.0]
        return hidden, 1 / (1 + math.exp(-sum(w * h for w, h in zip(self.outer, hidden))))

    def learn(self, point: Point, label: float) -> float:
        """One step of gradient descent. Returns the loss before it."""
        hidden, chance = self.predict(point)
        step = LEARNING_RATE * (label - chance)
        for unit, weights in enumerate(self.inner):
            slope = self.outer[unit] * (1 - hidden[unit] ** 2)
            self.inner[unit] = [w + step * slope * x for w, x in zip(weights, point)]
        self.outer = [w + step * h for w, h in zip(self.outer, hidden)]
        return -math.log(max(chance if label else 1 - chance, 1e-12))


def main() -> None:
    random.seed(1)
    training, held_out = sample(400), sample(400)
    hidden = int(os.environ.get("HIDDEN", "8"))
    network = Network(hidden)
    for epoch in range(1, EPOCHS + 1):
        loss = sum(network.learn(point, label) for point, label in training) / len(training)
        if epoch % 15 == 0:
            print(f"epoch {epoch}: loss {loss:.3f}")
    accuracy = sum(round(network.predict(point)[1]) == label for point, label in held_out) / len(held_out)
    Path("metrics.json").write_text(json.dumps({"hidden": hidden, "accuracy": accuracy}) + "\n")


if __name__ == "__main__":
    main()
