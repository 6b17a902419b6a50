"""The emulator takes seconds per inference: benchmarks/quantizers.py runs the full sets."""

import numpy as np
import pytest

import qairt
from tests.quantization import real_data
from tests.quantization.helpers import quantize
from tests.support import real_models
from tests.support.graphs import on_cpu


@pytest.mark.parametrize(("chipset", "name"), [("SM8650", "chelsea"), ("QCS6490", "coffee")])
def test_resnet18_in_8_bits_keeps_the_top_class_of_an_unseen_photograph(chipset, name):
    path, photograph = real_models.resnet18(), real_models.photograph(name)
    model = quantize(path, real_data.photographs(real_data.CALIBRATION_PHOTOGRAPHS), algorithms=[])
    config = qairt.CompileConfig(backend="HTP", soc_details=f"chipset:{chipset}")
    with qairt.compile(model, config=config) as compiled:
        result = compiled(photograph)
    assert (result.run.chipset, result.run.cpu_nodes) == (chipset, ())
    assert result["logits"].argmax() == on_cpu(path, {"image": photograph})["logits"].argmax()


def test_minilm_in_w8a16_keeps_the_embeddings_of_unseen_padded_sentences():
    config = qairt.CalibrationConfig(
        dataset=real_data.sentences(real_data.CALIBRATION_SENTENCES),
        act_precision=16,
        algorithms=[],
    )
    path = real_models.minilm()
    model = qairt.convert(path, define_symbol=real_models.MINILM_SYMBOLS, calibration_config=config)
    cosines = []
    with qairt.compile(model) as compiled:
        for inputs in real_data.sentences(real_data.HELD_OUT_SENTENCES[1:4]):
            result = compiled(inputs)
            assert result.run.cpu_nodes == ()
            expected, found = (
                real_data.embedding(outputs["last_hidden_state"], inputs)
                for outputs in (on_cpu(path, inputs), result)
            )
            cosines.append(expected @ found)
    assert np.mean(cosines) >= 0.995
    assert min(cosines) >= 0.98
