"""A language model on a device: by a worker, which keeps its cache, and by qnn-net-run."""

import pytest

import qairt
from tests.devices.rig.device import CHIPSET
from tests.language.models import write_random_model


def test_a_device_gives_the_reply_of_this_machine(rig, tmp_path):
    write_random_model(tmp_path, num_hidden_layers=1)
    with qairt.LanguageModel.build(tmp_path, soc_details=CHIPSET, context_length=16) as llm:
        here = llm.generate("Hello", max_new_tokens=2)
        first, second = (
            llm.generate("Hello", max_new_tokens=2, device=rig.with_python) for _ in "12"
        )
        assert here.token_ids == first.token_ids == second.token_ids
        assert first.run.device is not None
        assert (first.run.verified.status, second.run.verified.status) == ("passed", "skipped")
        assert second.reused_tokens == 4
        if rig.kind == "adb":
            with pytest.warns(qairt.QairtWarning, match="cannot stay with the NPU"):
                slow = llm.generate("H", max_new_tokens=2, device=rig.without_python)
            assert slow.token_ids == llm.generate("H", max_new_tokens=2).token_ids
