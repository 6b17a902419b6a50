"""PyTorch's modules, exported programs and files."""

import collections
import copy
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn

import qairt
from qairt._cli.main import main
from qairt._frontends.pytorch import models
from tests.support.graphs import normal, sqnr_db

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning")
X = torch.from_numpy(normal(1, 3, 8, 8))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 3, 3, padding=1, bias=False), nn.BatchNorm2d(3)

    def forward(self, x):
        return x + self.norm(self.conv(x)).relu()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer1 = nn.Sequential(Block(), nn.Dropout(0.5))
        self.fc = nn.Linear(3, 4)

    def forward(self, image):
        return self.fc(self.layer1(image).mean((2, 3)))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def expect(module, *inputs, **keywords):
    with torch.no_grad():
        return copy.deepcopy(module).eval()(*inputs, **keywords)


def test_a_module_in_training_is_exported_for_evaluation_and_left_as_it_was():
    net = Net()
    before = copy.deepcopy(net.state_dict())
    result = qairt.convert(net, samples=X)({"image": X.clone().requires_grad_()}, backend="HTP")
    assert sqnr_db(expect(net, X), result["output"]) > 40
    assert result.run.verified.status == "passed"
    assert all(part.training for part in net.modules())
    assert all(torch.equal(before[name], value) for name, value in net.state_dict().items())


@pytest.mark.parametrize("form", ["module", "program", "pt2", "script", "traced file"])
def test_every_form_gives_the_same_model_under_the_modules_names(form, tmp_path):
    net, fields = Net().eval(), {"input_tensor_config": [{"name": "image", "shape": (1, 3, 8, 8)}]}
    source = net
    if form in ("program", "pt2"):
        source, fields = torch.export.export(net, (X,)), {}
    if form == "pt2":
        torch.export.save(source, tmp_path / "net.pt2")
        source = tmp_path / "net.pt2"
    elif form == "script":
        source = torch.jit.script(net)
    elif form == "traced file":
        torch.jit.trace(net, X).save(source := tmp_path / "net.pt")
    model = qairt.convert(source, **fields)
    assert sqnr_db(expect(net, X), model({"image": X})["output"]) > 100
    (stage,) = qairt.compile(model).stages
    assert {"layer1.0.conv", "fc"} <= set(stage.nodes)
    assert not [name for name in stage.nodes if name.startswith("layer1.0.conv/")]


def test_keyword_inputs_settings_and_named_outputs():
    class Heads(nn.Module):
        def forward(self, a, unused=None, *, b, twice=False):
            pair = collections.namedtuple("Pair", "low high")(a.minimum(b), a.maximum(b))
            return {"sum": (a + b) * (2 if twice else 1), "none": None, "ends": pair, "a": a}

    a, b = normal(2, 4), normal(2, 4, seed=1).astype(np.float64)
    model = qairt.convert(Heads(), samples={"b": b, "a": a, "twice": True})
    assert [tensor.name for tensor in model.input_tensors] == ["a", "b"]
    result = model({"a": a, "b": b})
    assert list(result.data) == ["sum", "ends_low", "ends_high", "a_output"]
    assert sqnr_db(2 * (a + b), result["sum"]) > 100


def test_a_tuple_is_one_call_and_gives_numbered_outputs():
    class Pair(nn.Module):
        def forward(self, left, right=None):
            return left + right, left - right

    model = qairt.convert(Pair(), samples=(X, X))
    assert [t.name for t in (*model.input_tensors, *model.output_tensors)] == [
        "left",
        "right",
        "output_0",
        "output_1",
    ]


def test_sizes_that_differ_among_the_samples_stay_open():
    net = Net().eval()
    model = qairt.convert(net, samples=[X, torch.cat([X, -X, X])])
    assert model.input_tensors[0].shape == ("image_0", 3, 8, 8)
    assert sqnr_db(expect(net, pair := torch.cat([X, -X])), model(pair)["output"]) > 100


def test_declared_inputs_may_have_another_name_layout_and_type():
    pixels = np.random.default_rng(0).integers(0, 255, (2, 8, 8, 3), np.uint8)
    config = {"name": "input", "shape": (2, 8, 8, 3), "layout": "NHWC", "datatype": "uint8"}
    result = qairt.convert(Net(), input_tensor_config=[config])({"input": pixels})
    expected = expect(Net(), torch.from_numpy(pixels).permute(0, 3, 1, 2).float())
    assert sqnr_db(expected, result["output"]) > 100


def test_calibration_data_is_example_enough():
    data = [torch.from_numpy(normal(1, 3, 8, 8, seed=seed)) for seed in range(4)]
    config = qairt.CalibrationConfig(dataset=data, act_precision=16)
    result = qairt.convert(Net(), calibration_config=config)(X, backend="HTP")
    assert sqnr_db(expect(Net(), X), result["output"]) > 30


@pytest.mark.parametrize("kind", ["Bert", "Llama"])
def test_a_model_of_transformers_works_as_it_is(kind):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 50}
    config = getattr(transformers, f"{kind}Config")(
        num_hidden_layers=1, num_attention_heads=2, **sizes
    )
    module = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
    tokens = transformers.BatchEncoding(
        {"input_ids": torch.tensor([[3, 9, 27, 0]]), "attention_mask": torch.tensor([[1, 1, 1, 0]])}
    )
    result = qairt.convert(module, samples=tokens)(tokens, backend="HTP")
    expected = expect(copy.deepcopy(module).float(), **tokens).last_hidden_state
    assert sqnr_db(expected, result["last_hidden_state"]) > 30
    assert module.dtype == torch.bfloat16


def test_the_cache_notices_weights_and_code(monkeypatch, cache_dir):
    translations, translate = [], models.translate
    monkeypatch.setattr(models, "translate", lambda *a: translations.append(1) or translate(*a))
    gain, layer = [2.0], nn.Linear(8, 8)
    module = nn.Sequential(layer, Function(lambda x: x * gain[0])).eval()
    for change, count in [
        (lambda: None, 1),
        (lambda: None, 1),
        (lambda: layer.bias.data.add_(1), 2),
        (lambda: gain.insert(0, 3.0), 3),
    ]:
        change()
        assert sqnr_db(expect(module, X), qairt.convert(module, samples=X)(X)["output"]) > 100
        assert len(translations) == count


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1))

    def forward(self, x):
        self.total += 1
        return x * self.total


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (
            Function(lambda x: x if x.sum() > 0 else -x),
            r"(?s)Cannot export the module Function: .*py:\d+: .*x.sum\(\) > 0.*torch.cond",
        ),
        (Function(lambda x: x * random.uniform(1, 9)), "differs from PyTorch: its output 'output'"),
        (Function(lambda x: torch.special.bessel_j0(x)), "Cannot translate .*bessel_j0"),
        (Function(lambda x: (x, "label")), "returns a str as 'output_1'"),
        (Function(nn.functional.dropout), "drops values at random"),
        (Counting(), "changes 'total' on each call"),
        (nn.Linear(5, 5), "(?s)Cannot call the module Linear: .*shapes.*`samples`"),
    ],
)
def test_a_failed_export_gives_its_cause_in_a_few_lines(module, message, capfd):
    random.seed(0)
    with pytest.raises(qairt.QairtError, match=message) as error:
        qairt.convert(module, samples=X)
    assert len(str(error.value).splitlines()) <= 4
    assert capfd.readouterr() == ("", "")


def test_a_module_needs_an_example():
    with pytest.raises(ValueError, match=r"example of its inputs \('image'\)"):
        qairt.convert(Net())
    with pytest.raises(ValueError, match="Did you mean 'image'"):
        qairt.convert(Net(), samples={"imag": X})


def test_a_refusal_names_the_module():
    net = nn.Sequential(collections.OrderedDict(fc=nn.Linear(8, 8), head=Function(torch.det)))
    assert [rejection.node for rejection in qairt.check(net, samples=X).rejected] == ["head"]


class Unpickled:
    def __reduce__(self):
        return pytest.fail, ("The checkpoint was unpickled.",)


@pytest.mark.parametrize("name", ["w.pt", "old.pth", "pytorch_model.bin", "w.safetensors"])
def test_a_checkpoint_is_refused_unopened(name, tmp_path):
    path = tmp_path / name
    if name == "old.pth":
        path.write_bytes(pickle.dumps(Unpickled()))
    elif name.endswith("safetensors"):
        from safetensors.numpy import save_file

        save_file({"w": normal(2)}, path)
    else:
        torch.save({"w": X, "extra": Unpickled()}, path)
    for read in (qairt.convert, qairt.load):
        with pytest.raises(ValueError, match=r"checkpoint: it has weights, but no graph"):
            read(path)


def test_compare_takes_a_module():
    assert "layer1.0.conv" in qairt.compare(Net(), X).table()


def test_commands_take_the_files_and_name_a_cut_one(tmp_path, capsys):
    def run_qairt(*arguments):
        with pytest.raises(SystemExit, match="0"):
            main(list(map(str, arguments)))
        return capsys.readouterr().out

    torch.export.save(torch.export.export(Net().eval(), (X,)), program := tmp_path / "net.pt2")
    torch.jit.script(Net()).save(script := tmp_path / "net.pt")
    assert "PyTorch" in run_qairt("inspect", program)
    run_qairt("compile", script, "--shape", "image=1,3,8,8", "-o", tmp_path / "net.bin")
    np.save(sample := tmp_path / "x.npy", X)
    assert "layer1.0.conv" in run_qairt("profile", program, "--chip", "SM8650")
    for command in ("run", "check", "compare"):
        run_qairt(command, program, "-i", sample)
    run_qairt("quantize", program, "-i", sample, "-o", tmp_path / "q.onnx")
    assert sqnr_db(expect(Net(), X), qairt.load(tmp_path / "net.bin")(X)["output"]) > 40
    for path in (program, script):
        path.write_bytes(path.read_bytes()[:-200])
        with pytest.raises(ValueError, match="Damaged file"):
            qairt.convert(path)
