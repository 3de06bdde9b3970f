"""A tracker as SORT is, in NumPy: a Kalman filter for each track, SciPy's assignment on overlaps, births and deaths."""

import numpy as np
from scipy.optimize import linear_sum_assignment


def overlaps(a, b):
    a, b = np.expand_dims(a, 1), np.expand_dims(b, 0)
    sides = np.maximum(0.0, np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2]))
    shared = sides[..., 0] * sides[..., 1]
    return shared / ((a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1) - shared)


def measured(boxes):
    """Centre, area and aspect ratio."""
    width, height = (boxes[:, 2:] - boxes[:, :2]).T
    return np.c_[boxes[:, 0] + width / 2, boxes[:, 1] + height / 2, width * height, width / height]


def corners(means):
    width = np.sqrt(means[:, 2] * means[:, 3])
    half = np.stack([width, means[:, 2] / width], axis=1) / 2
    return np.hstack([means[:, :2] - half, means[:, :2] + half])


class Tracker:
    motion, sensor = np.eye(7) + np.eye(7, k=4), np.eye(4, 7)
    drift, noise = np.diag([1, 1, 1, 1, 0.01, 0.01, 1e-4]), np.diag([1.0, 1, 10, 10])

    def __init__(self):
        self.means, self.covariances = np.empty((0, 7)), np.empty((0, 7, 7))
        self.ids, self.misses, self.count = np.empty(0, int), np.empty(0, int), 0

    def predict(self):
        self.means[self.means[:, 2] + self.means[:, 6] <= 0, 6] = 0
        self.means = self.means @ self.motion.T
        self.covariances = self.motion @ self.covariances @ self.motion.T + self.drift
        self.misses += 1

    def correct(self, tracks, boxes):
        covariances = self.covariances[tracks]
        gains = covariances @ self.sensor.T @ np.linalg.inv(self.sensor @ covariances @ self.sensor.T + self.noise)
        self.means[tracks] += np.einsum("nij,nj->ni", gains, measured(boxes) - self.means[tracks, :4])
        self.covariances[tracks] = (np.eye(7) - gains @ self.sensor) @ covariances
        self.misses[tracks] = 0

    def update(self, detections):
        boxes = detections[detections[:, 4] > 0.5, :4]
        self.predict()
        table = overlaps(boxes, corners(self.means))
        matches = np.empty((0, 2), dtype=int)
        if min(table.shape) > 0:
            matches = np.array(linear_sum_assignment(-table)).T
            matches = matches[table[matches[:, 0], matches[:, 1]] >= 0.3]
        self.correct(matches[:, 1], boxes[matches[:, 0]])
        born = boxes[np.setdiff1d(np.arange(len(boxes)), matches[:, 0])]
        alive = self.misses <= 1
        self.means = np.concatenate([self.means[alive], np.pad(measured(born), ((0, 0), (0, 3)))])
        first = np.tile(np.diag([10.0] * 4 + [1e4] * 3), (len(born), 1, 1))
        self.covariances = np.concatenate([self.covariances[alive], first])
        self.ids = np.r_[self.ids[alive], self.count + np.arange(len(born))]
        self.misses = np.append(self.misses[alive], np.zeros(len(born), int))
        self.count += len(born)
        return np.column_stack([corners(self.means), self.ids])[self.misses == 0]


def build():
    return Tracker().update


def samples():
    random = np.random.default_rng(0)
    starts, speeds = random.uniform(0, 120, (12, 2)), random.normal(0, 2, (12, 2))
    frames = []
    for time, share in enumerate([0.6, 0.8, 0.8, 0, 0.9, 1, 0.5, 0, 0, 0.7, 0.7, 1]):
        corner = starts + time * speeds + random.normal(0, 0.5, (12, 2))
        rows = np.c_[corner, corner + np.array([20, 30]), random.random(12) < share]
        frames.append((random.permutation(rows).astype(np.float32),))
    return frames
