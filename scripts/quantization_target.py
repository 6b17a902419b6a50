"""Quantizes ResNet-18 to a target, and measures it on other pictures. From the project's root:

    python -m scripts.quantization_target [DB]

It exits with status 1 if those miss the target on the emulator.
"""

import sys
import time

import numpy as np

import qairt
from tests.quantization import real_data
from tests.support import real_models
from tests.support.graphs import sqnr_db

CHIP = qairt.CompileConfig(backend="HTP", soc_details="SA8775")


def main(target):
    # Other crops of the same pictures: a target holds for data like the calibration set.
    pictures = real_data.crops(real_data.CALIBRATION_PHOTOGRAPHS, 32)
    path, dataset, unseen = real_models.resnet18(), pictures[:24], pictures[24:]
    expected = np.array(qairt.convert(path)(unseen)["logits"])
    for fields in ({}, {"act_precision": 16}, {"target_sqnr_db": target}):
        config, start = qairt.CalibrationConfig(dataset=dataset, **fields), time.perf_counter()
        model = qairt.convert(path, calibration_config=config)
        seconds, report = time.perf_counter() - start, model.quantization_report
        with qairt.compile(model, config=CHIP) as compiled:
            found = sqnr_db(expected, np.array(compiled(unseen, verify="off")["logits"]))
            latency = qairt.estimate(compiled).latency
        print(
            f"{fields}: {found:.1f} dB, an estimated {latency * 1e6:.0f} us, "
            f"{len(report['widened'])} of {report['layers']} layers widened, in {seconds:.0f} s. "
            f"{report['target'] or ''}",
            flush=True,
        )
    return int(found < target)


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]) if sys.argv[1:] else 38))
