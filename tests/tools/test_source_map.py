import itertools

from hypothesis import given
from hypothesis import strategies as st

from qairt._core.source_map import Node, NodeOrigin, SourceMap, TensorOrigin


def nodes(text):
    """`name Operator input,input output`, with semicolons between nodes."""
    fields = (part.split() for part in text.split(";"))
    return [Node(n, op, tuple(i.split(",")), tuple(o.split(","))) for n, op, i, o in fields]


def followed(source, *graphs, renamed=None):
    source_map = SourceMap.from_source(nodes(source), ["x"])
    for graph in graphs:
        source_map = source_map.follow(nodes(graph), ["x"], renamed)
    return source_map


def origins(*graphs, **options):
    return {
        name: "for " * origin.inserted + " ".join(origin.nodes)
        for name, origin in followed(*graphs, **options).origins.items()
    }


BLOCK = "conv Conv x,w c; bn BatchNormalization c b; relu Relu b y"


def test_nodes_that_compute_on_constants_or_shapes_are_left_out():
    source_map = followed("s Shape x n; g Gather n k; t Transpose w v; r Reshape x,k y")
    assert source_map.source == (Node("r", "Reshape", ("x",), ("y",)),)
    assert source_map.find_producer("y").name == "r"


def test_a_layout_change_is_inserted_and_a_batch_norm_is_fused():
    lowered = "T Transpose x a; conv_token_1 Conv2d a p; relu Relu p q; T_token_2 Transpose q y"
    assert origins(BLOCK, lowered) == {
        "T": "for conv",
        "conv_token_1": "conv bn",
        "relu": "relu",
        "T_token_2": "for relu",
    }


def test_nodes_named_after_tensors_divide_a_residual_block():
    source = (
        "c1 Conv x t1; r1 Relu t1 t2; c2 Conv t2 t3; add Add t2,t3 t4; r2 Relu t4 t5;"
        "c3 Conv t5 t6; r3 Relu t6 y"
    )
    blocked = "t2_nchwc Conv x a; t3_nchwc Conv a,a b; y_nchwc Conv b c; Out ReorderOutput c y"
    assert origins(source, blocked) == {
        "t2_nchwc": "c1 r1",
        "t3_nchwc": "c2 add r2",
        "y_nchwc": "c3 r3",
        "Out": "for r3",
    }


def test_a_bias_belongs_to_the_product_and_not_to_the_reshape_after_it():
    fused = "in Reshape x a; mm/Fusion Gemm a b; out Reshape b y"
    assert origins("mm MatMul x t; bias Add t y", fused) == {
        "in": "for mm",
        "mm/Fusion": "mm bias",
        "out": "for bias",
    }


def test_a_fusion_takes_the_nodes_that_share_its_input():
    source = "conv Conv x t; gate Sigmoid t g; mul Mul t,g u; pad Pad u p; pool MaxPool p y"
    fused = "t_nchwc Conv x a; mul/Fusion QuickGelu a b; pool MaxPool b y"
    assert origins(source, fused) == {
        "t_nchwc": "conv",
        "mul/Fusion": "gate mul",
        "pool": "pad pool",
    }


def test_a_suffix_that_spells_another_nodes_name():
    assert origins("Add Add x t; Add_2 Mul t y", "Add_2 Add x t; Add_2_2 Mul t y") == {
        "Add_2": "Add",
        "Add_2_2": "Add_2",
    }


def test_a_node_that_becomes_moves_of_data_is_not_inserted():
    moves = "n/split Reshape x a; n/swap Transpose a b; n/join Reshape b y"
    assert set(origins("n SpaceToDepth x y", moves).values()) == {"n"}


def test_quantization_is_inserted_and_vanishes_into_the_nodes():
    quantized = (
        "q1 QuantizeLinear x a; d1 DequantizeLinear a r; conv Conv r t;"
        "relu/q QuantizeLinear t q; relu/d DequantizeLinear q y"
    )
    optimized = "q1 QuantizeLinear x a; conv_token_3 QLinearConv a q; relu/d DequantizeLinear q y"
    assert origins(BLOCK, quantized, optimized) == {
        "q1": "for conv",
        "conv_token_3": "conv bn relu",
        "relu/d": "for relu",
    }


def test_expanding_weights_is_inserted_for_their_user():
    assert origins("mm MatMul x,w y", "d DequantizeLinear q v; mm MatMul x,v y")["d"] == "for mm"


def test_a_rescaled_tensor_still_marks_its_node():
    renamed = {"t/16": TensorOrigin("t", scale=16)}
    source_map = followed("a Mul x t; b Sqrt t y", "p Mul x t/16; q Sqrt t/16 y", renamed=renamed)
    assert source_map.origins == {"p": NodeOrigin(("a",)), "q": NodeOrigin(("b",))}
    assert source_map.tensors == renamed


def test_names_that_a_backend_derives():
    source_map = followed(BLOCK)
    assert source_map.find_sources("conv_token_5") == source_map.find_sources("conv/1") == ("conv",)
    assert source_map.find_sources("convolution") == ()


@given(st.lists(st.integers(1, 4), min_size=1, max_size=8), st.booleans())
def test_any_fusion_of_a_chain_is_found(sizes, keeps_names):
    ends = list(itertools.accumulate(sizes, initial=0))

    def link(name, start, end):
        return f"{name} Op {f't{start}' if start else 'x'} t{end}"

    spans = {(f"n{a}_2" if keeps_names else f"f{a}"): (a, b) for a, b in itertools.pairwise(ends)}
    source = ";".join(link(f"n{index}", index, index + 1) for index in range(ends[-1]))
    assert origins(source, ";".join(link(name, *span) for name, span in spans.items())) == {
        name: " ".join(f"n{index}" for index in range(*span)) for name, span in spans.items()
    }


def test_a_long_graph_with_no_name_left():
    source = ";".join(f"n{i} Relu {f't{i}' if i else 'x'} t{i + 1}" for i in range(20_000))
    assert len(followed(source, "all Fused x t20000").find_sources("all")) == 20_000
