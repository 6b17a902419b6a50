"""State stays on the device between runs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from qairt._core.errors import WorkerLostError
from qairt.api._placement import find_target
from tests.support.sessions import accumulator_program, open_session, step


def test_buffers_hold_state_until_their_worker_is_lost(rig, tmp_path):
    program = accumulator_program("QNN", tmp_path)
    session = open_session(program, find_target(rig.with_python))
    ones, state = np.ones((1, 2), np.float32), session.allocate(program.graphs[0].inputs[0])
    state.write(10 * ones)
    for _ in range(3):
        assert step(session, program, ones, state, state)["after"].size == 0
    assert_allclose(state.read(), 13 * ones, 2e-3)
    rig.kill(rig.workers())
    for _ in range(2):
        with pytest.raises(WorkerLostError, match="state in its buffers is gone"):
            step(session, program, ones, state, state)
    assert state.is_lost
