"""ONNX graphs for the weights of timm's image classifiers, with timm's names."""

import numpy as np
import onnx
from onnx import helper


class Classifier:
    def __init__(self, name, weights):
        self.name, self.weights, self.nodes = name, weights, []

    def add(self, op_type, name, inputs, output=None, **attributes):
        outputs = [output or f"{name}.out"]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, name, **attributes))
        return outputs[0]

    def convolve(self, x, conv, norm, stride=1, **attributes):
        pads = [self.weights[f"{conv}.weight"].shape[-1] // 2] * 4
        x = self.add(
            "Conv", conv, [x, f"{conv}.weight"], strides=[stride] * 2, pads=pads, **attributes
        )
        statistics = [f"{norm}.{key}" for key in ("weight", "bias", "running_mean", "running_var")]
        return self.add("BatchNormalization", norm, [x, *statistics])

    def finish(self, x, head):
        x = self.add("Flatten", "flatten", [self.add("GlobalAveragePool", "global_pool", [x])])
        self.add("Gemm", head, [x, f"{head}.weight", f"{head}.bias"], "logits", transB=1)
        used = {key for node in self.nodes for key in node.input}
        graph = helper.make_graph(
            self.nodes,
            self.name,
            [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [1, 3, 224, 224])],
            [helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, [1, 1000])],
            [
                onnx.numpy_helper.from_array(a, key)
                for key, a in self.weights.items()
                if key in used
            ],
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def build_resnet(net):
    x = net.add("Relu", "act1", [net.convolve("image", "conv1", "bn1", 2)])
    x = net.add("MaxPool", "maxpool", [x], kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in sorted({key[:8] for key in net.weights if key.startswith("layer")}):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        y, last = x, 3 if f"{block}.conv3.weight" in net.weights else 2
        for i in range(1, last + 1):
            own = stride if i == last - 1 else 1
            y = net.convolve(y, f"{block}.conv{i}", f"{block}.bn{i}", own)
            y = net.add("Relu", f"{block}.act{i}", [y]) if i < last else y
        if f"{block}.downsample.0.weight" in net.weights:
            x = net.convolve(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = net.add("Relu", f"{block}.act{last}", [net.add("Add", f"{block}.add", [x, y])])
    return net.finish(x, "fc")


def build_mobilenet(net):
    net.weights |= {"zero": np.array(0, np.float32), "six": np.array(6, np.float32)}

    def activate(x, conv, norm, stride=1, **attributes):
        y = net.convolve(x, conv, norm, stride, **attributes)
        return net.add("Clip", f"{norm}.act", [y, "zero", "six"])

    x = activate("image", "conv_stem", "bn1", 2)
    x = activate(x, "blocks.0.0.conv_dw", "blocks.0.0.bn1", group=32)
    x = net.convolve(x, "blocks.0.0.conv_pw", "blocks.0.0.bn2")
    for block in sorted({key[:10] for key in net.weights if ".conv_pwl." in key}):
        stride = 2 if block[7:] in ("1.0", "2.0", "3.0", "5.0") else 1
        channels = len(net.weights[f"{block}.conv_dw.weight"])
        y = activate(x, f"{block}.conv_pw", f"{block}.bn1")
        y = activate(y, f"{block}.conv_dw", f"{block}.bn2", stride, group=channels)
        y = net.convolve(y, f"{block}.conv_pwl", f"{block}.bn3")
        x = y if block.endswith(".0") else net.add("Add", f"{block}.add", [x, y])
    return net.finish(activate(x, "conv_head", "bn2"), "classifier")
