"""Tiny models that need the host for a part."""

import numpy as np

from tests.support.graphs import normal, parse


def around_det(batch=2):
    """A MatMul on each side of a Det, which the NPU lacks."""
    return parse(
        f"around (float[{batch},4,3,3] x) => (float[{batch},5] y)"
        "{ a = MatMul(x, w)  d = Det(a)  t = Tanh(d)  y = MatMul(t, v) }",
        w=normal(3, 3, seed=1),
        v=normal(4, 5, seed=2),
    )


def detector():
    """Convolutions give 16 boxes and their scores. NMS chooses, and Gather picks the boxes."""
    corners = np.float32([[i // 4, i % 4, i // 4 + 1.5, i % 4 + 1.5] for i in range(16)])
    return parse(
        """detector (float[1,3,8,8] x) => (int64[n,3] chosen, float[1,n,4] found) {
            f = Conv<strides=[2,2]>(x, w)  r = Relu(f)
            b = Conv(r, wb)  b2 = Reshape(b, by4)  b3 = Transpose<perm=[0,2,1]>(b2)
            boxes = Add(b3, corners)
            s = Conv(r, ws)  s2 = Reshape(s, by1)  scores = Sigmoid(s2)
            chosen = NonMaxSuppression(boxes, scores, most, overlap, least)
            index = Gather<axis=1>(chosen, two)  found = Gather<axis=1>(boxes, index) }""",
        w=normal(8, 3, 2, 2, seed=1) / 3,
        wb=normal(4, 8, 1, 1, seed=2) / 30,
        ws=normal(1, 8, 1, 1, seed=3),
        by4=np.int64([1, 4, 16]),
        by1=np.int64([1, 1, 16]),
        corners=corners[None],
        most=np.int64([5]),
        overlap=np.float32([0.1]),
        least=np.float32([0.05]),
        two=np.int64(2),
    )


def gated():
    """Only the rows that `keep` marks reach the second layer, whose shape so follows the data."""
    return parse(
        """gated (float[6,8] x, bool[6] keep) => (float[n,4] y) {
            a = MatMul(x, w)  rows = Compress<axis=0>(a, keep)
            b = MatMul(rows, v)  size = Shape<end=1>(b)  count = Cast<to=1>(size)
            y = Add(b, count) }""",
        w=normal(8, 8, seed=1),
        v=normal(8, 4, seed=2),
    )


def gated_inputs(rows):
    return {"x": normal(6, 8), "keep": np.arange(6) < rows}
