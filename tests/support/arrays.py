from base64 import b64encode

import numpy as np


def u32(numbers):
    return np.array(list(numbers), np.uint32)


def u64(numbers):
    return np.array(list(numbers), np.uint64)


def b64(numbers):
    return b64encode(u32(numbers).tobytes()).decode()
