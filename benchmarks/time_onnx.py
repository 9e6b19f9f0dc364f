"""Prints each ONNX file's milliseconds for one image on one thread. It shares no code with the runner's own timing."""

import json
import statistics
import sys
import time

import numpy as np
import onnxruntime

_ROUNDS, _CALLS = 30, 10


def latencies(paths: list[str]) -> list[float]:
    """The files take turns, so that drift meets them all alike."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    sessions = [onnxruntime.InferenceSession(path, settings) for path in paths]
    times: list[list[float]] = [[] for _ in paths]
    for _ in range(_ROUNDS):
        for session, own in zip(sessions, times, strict=True):
            [given] = session.get_inputs()
            feed = {given.name: np.random.default_rng(0).standard_normal((1, *given.shape[1:]), np.float32)}
            for _ in range(_CALLS):
                start = time.perf_counter()
                session.run(None, feed)
                own.append(time.perf_counter() - start)
    return [1000 * statistics.median(each) for each in times]


if __name__ == "__main__":
    print(json.dumps(latencies(sys.argv[1:])))
