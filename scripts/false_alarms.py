"""Runs real models on ordinary inputs with default settings, and counts the AccuracyErrors.

    python -m scripts.false_alarms [--count 200] [--only minilm]

The exit status is 1 if there is one, or if a call was not verified.
"""

import argparse
import re
import sys

import numpy as np

import qairt
from tests.quantization import real_data
from tests.support import real_models, speech, varied_inputs


def load_resnet18(count, bits):
    dataset = real_data.photographs(real_data.CALIBRATION_PHOTOGRAPHS)
    calibration = bits and qairt.CalibrationConfig(dataset=dataset, act_precision=bits)
    model = qairt.convert(real_models.resnet18(), calibration_config=calibration)
    return model, varied_inputs.crop_photographs(count), None


def load_minilm(count, bits):
    dataset = real_data.sentences(real_data.CALIBRATION_SENTENCES)
    model = qairt.convert(
        real_models.minilm(),
        define_symbol=real_models.MINILM_SYMBOLS,
        calibration_config=bits and qairt.CalibrationConfig(dataset=dataset, act_precision=bits),
    )
    return model, varied_inputs.pick_sentences(count), None


def load_silero(count, _):
    model = qairt.convert(
        real_models.silero_vad(),
        constant_inputs={"sr": np.array(speech.RATE)},
        input_tensor_config=[
            {"name": "input", "shape": (1, speech.CONTEXT + speech.FRAME)},
            {"name": "state", "shape": (2, 1, 128)},
        ],
    )
    return model, speech.make_frames()[:count], {"stateN": "state"}


ROWS = {
    "resnet18 fp16": (load_resnet18, None),
    "resnet18 w8a8": (load_resnet18, 8),
    "minilm fp16": (load_minilm, None),
    "minilm w8a16": (load_minilm, 16),
    "silero_vad fp16": (load_silero, None),
}


def collect_verdicts(model, inputs, state):
    """A compiled model is not repaired, so each alarm shows."""
    with qairt.compile(model) as compiled:
        unread = iter(inputs)
        while True:
            try:
                yield from (result.run.verified for result in compiled.map(unread, state=state))
                return
            except qairt.AccuracyError as error:
                print(error, file=sys.stderr)
                yield error.result.run.verified


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--only", default="", help="a part of a row's name")
    flags = parser.parse_args()
    print("| Model | Inputs | Passed | Alarms | Layers inspected | Lowest SQNR, dB |")
    print("|---|---|---|---|---|---|")
    is_quiet = True
    for name, (load, bits) in ROWS.items():
        if flags.only in name:
            verdicts = list(collect_verdicts(*load(flags.count, bits)))
            statuses, reasons = zip(*verdicts, strict=True)
            counts = [len(verdicts), statuses.count("passed"), statuses.count("failed")]
            inspected = sum("no layer is at fault" in reason for reason in reasons)
            lowest = min(map(int, re.findall(r"SQNR of (-?\d+) dB", " ".join(reasons))))
            print("|", " | ".join(map(str, [name, *counts, inspected, lowest])), "|", flush=True)
            is_quiet &= counts[0] == counts[1]
    return not is_quiet


if __name__ == "__main__":
    sys.exit(main())
