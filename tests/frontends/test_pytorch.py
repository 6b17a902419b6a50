"""PyTorch's modules, exported programs and files."""

import collections
import copy
import pickle
import random
import warnings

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


def test_a_data_loader_is_example_enough():
    loader = torch.utils.data.DataLoader(torch.cat([X, -X]))
    model = qairt.convert(Net(), calibration_config=qairt.CalibrationConfig(dataset=loader))
    assert sqnr_db(expect(Net(), -X), model(-X)["output"]) > 20


class Gated(nn.Module):
    def forward(self, x, gate, gain: float = 2.0, mode: str = "plain"):
        y = x * gate * gain
        return {"y": -y if mode == "negative" else y, "total": y.sum()}


@pytest.mark.parametrize(
    ("samples", "gain"), [((X, X), 2), ({"gate": X, "x": X, "mode": "negative"}, -2)]
)
def test_torchscript_takes_settings_and_gives_a_dict(samples, gain):
    model = qairt.convert(torch.jit.script(Gated()), samples=samples)
    assert sqnr_db(X * (X + 1) * gain, model([X, X + 1])["y"]) > 100


@pytest.mark.parametrize("samples", [{"x": X}, (X, X)])
def test_a_modules_input_can_be_made_a_constant(samples):
    model = qairt.convert(Gated(), samples=samples, constant_inputs={"gate": X + 1})
    assert sqnr_db(2 * X * (X + 1), model(X)["y"]) > 100


def test_settings_must_agree_and_reach_compare():
    with pytest.raises(ValueError, match=r"Sample 1 .* differs from the first in 'gain'"):
        qairt.convert(Gated(), samples=[(X, X, 2.0), (X, X, 3.0)])
    assert qairt.compare(Gated(), {"x": X, "gate": X, "gain": 3.0}).samples == 1


def test_nested_tensors_are_inputs_of_their_own():
    lstm, x, state = nn.LSTM(8, 8), X[0, :, :1], (X[0, :1, :1], X[0, 1:2, :1])
    model = qairt.convert(lstm, samples=(x, state))
    result = model({"input": x, "hx_0": state[0], "hx_1": state[1]})
    assert sqnr_db(expect(lstm, x, state)[0], result["output_0"]) > 100


def test_an_encoder_takes_a_padding_mask():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
    inputs = {"src": X[0], "src_key_padding_mask": (torch.arange(8) > 5).expand(3, 8)}
    result = qairt.convert(encoder, samples=inputs)(inputs)
    assert sqnr_db(encoder.eval()(**inputs).detach(), result["output"]) > 100
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_branch_on_an_open_size_is_noticed():
    module = Function(lambda x: 2 * x if x.shape[0] > 2 else 5 * x)
    with pytest.raises(qairt.QairtError, match=r"differs from PyTorch.* inputs of \[2, 8\]"):
        qairt.convert(module, samples=[X[0, 0], X[0, 0, :2]])


def test_a_program_names_its_open_sizes_and_may_write_into_its_input(cache_dir):
    x, shapes = X[0].clone(), [{0: torch.export.Dim.DYNAMIC}]
    program = torch.export.export(Function(lambda x: x.mul_(2) + 1), (x,), dynamic_shapes=shapes)
    with pytest.warns(qairt.QairtWarning, match="writes into its input"):
        model = qairt.convert(program)
    assert model.input_tensors[0].shape == model.output_tensors[0].shape == ("x_0", 8, 8)
    assert sqnr_db(2 * X[0] + 1, model(x)["output"]) > 100


def test_weights_and_the_random_state_are_left_alone():
    table = nn.Embedding(4, 4, max_norm=0.1).eval()
    weights, state = table.weight.clone(), torch.get_rng_state()
    with pytest.raises(ValueError, match="changes 'weight' on each call"):
        qairt.convert(table, samples=torch.arange(4))
    qairt.convert(Function(lambda x: x + torch.rand_like(x)), samples=X)
    assert torch.equal(table.weight, weights)
    assert torch.equal(torch.get_rng_state(), state)


def test_attention_with_a_learnt_bias_is_exported_quietly():
    import transformers

    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 9}
    module, ids = transformers.T5EncoderModel(transformers.T5Config(**sizes)), torch.arange(4)[None]
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        result = qairt.convert(module, samples=ids)(ids)
    assert sqnr_db(expect(module, ids).last_hidden_state, result["last_hidden_state"]) > 100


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
    assert "[2, 3, 8, 8]" in run_qairt("inspect", script, "--shape", "image=2,3,8,8")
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
