"""The tokenizer of the benchmarks' mission-conditioned agent. The peers' environment imports it too."""

import zlib

import numpy as np

VOCABULARY, LENGTH = 256, 8


def tokenize_mission(mission: str) -> np.ndarray:
    numbers = [zlib.crc32(word.encode()) % VOCABULARY for word in mission.split()[:LENGTH]]
    return np.array(numbers + [0] * (LENGTH - len(numbers)), np.int64)
