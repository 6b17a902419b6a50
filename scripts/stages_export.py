"""Export the detector that `stages.py` runs: DETR ResNet-50, ending in NonMaxSuppression.

It needs PyTorch, `transformers`, `timm` and `onnx`, but not open-qairt:

    python scripts/stages_export.py build/detr.onnx
"""

import sys
from pathlib import Path

import onnx
import torch
import transformers

SIZE = 224
POSTPROCESSING = """<ir_version: 8, opset_import: ["": 17]>
post (float[1,100,4] all_boxes, float[1,91,100] all_scores) => (int64[n] labels, float[1,n,4] boxes)
<int64[1] most = {20}, float[1] overlap = {0.5}, float[1] least = {0.7}, int64 one = {1},
 int64 two = {2}>
{
    [nms] kept = NonMaxSuppression<center_point_box=1>(all_boxes, all_scores, most, overlap, least)
    [pick_labels] labels = Gather<axis=1>(kept, one)
    [pick_indices] indices = Gather<axis=1>(kept, two)
    [pick_boxes] boxes = Gather<axis=1>(all_boxes, indices)
}"""


class Detr(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.DetrForObjectDetection.from_pretrained(
            "facebook/detr-resnet-50", attn_implementation="eager"
        )

    def forward(self, image):
        found = self.model(image)
        return found.pred_boxes, found.logits.softmax(-1)[..., :-1].transpose(1, 2)


def main(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    joints = ["all_boxes", "all_scores"]
    with torch.no_grad():
        torch.onnx.export(
            Detr().eval(),
            (torch.zeros(1, 3, SIZE, SIZE),),
            path,
            input_names=["image"],
            output_names=joints,
            opset_version=17,
            dynamo=False,
        )
    parts = onnx.load(path), onnx.parser.parse_model(POSTPROCESSING)
    onnx.save(onnx.compose.merge_models(*parts, [(name, name) for name in joints]), path)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
