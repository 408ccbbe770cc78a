import jax
import numpy as np
import pytest
from flax import traverse_util

from jaxacts import catalog
from jaxacts.experiments.models import MODELS, NIN, ResNet18


def build_model(network, activation, **options):
    return network(catalog.linen_factory(activation), catalog.gain(activation), **options)


def get_param_shapes(model, image_shape=(32, 32, 3)):
    variables = jax.eval_shape(
        model.init, jax.random.key(0), np.zeros((1, *image_shape), np.float32)
    )
    return jax.tree.map(lambda leaf: leaf.shape, traverse_util.flatten_dict(variables["params"]))


def test_resnet18_has_standard_parameter_counts():
    def count_params(**options):
        param_shapes = get_param_shapes(build_model(ResNet18, "relu", **options))
        return sum(np.prod(shape) for shape in param_shapes.values())

    assert count_params() == 11_173_962
    assert count_params(imagenet_stem=True, num_classes=1000) == 11_689_512


def test_nin_kernel_shapes_match_paper():
    param_shapes = get_param_shapes(build_model(NIN, "relu"))
    assert [param_shapes[f"conv{depth}", "kernel"] for depth in range(1, 9)] == [
        (5, 5, 3, 192),
        (1, 1, 192, 160),
        (1, 1, 160, 96),
        (5, 5, 96, 192),
        (1, 1, 192, 192),
        (1, 1, 192, 192),
        (3, 3, 192, 192),
        (1, 1, 192, 192),
    ]
    assert sum(np.prod(shape) for shape in param_shapes.values()) == 966_986


@pytest.mark.parametrize(("name", "layer_count"), [("nin", 8), ("nin_bn", 8), ("resnet18", 17)])
def test_each_activation_layer_has_separate_slopes(name, layer_count):
    param_shapes = get_param_shapes(build_model(MODELS[name], "mrelu"))
    assert sum(path[-1] == "activation_slopes" for path in param_shapes) == layer_count


@pytest.mark.parametrize("name", [name for name in MODELS if name != "gpt"])
@pytest.mark.parametrize("image_shape", [(1, 1, 1), (8, 8, 1), (28, 28, 1), (33, 20, 3)])
def test_logits_are_float32_for_any_image_shape(name, image_shape):
    model = build_model(MODELS[name], "brelu", num_classes=7, width=0.01, dtype="bfloat16")
    x = np.zeros((2, *image_shape), np.float32)
    logits, _ = jax.eval_shape(model.init_with_output, jax.random.key(0), x)
    assert (logits.shape, logits.dtype) == ((2, 7), np.float32)


def test_gain_scales_initial_weights_and_preserves_variance():
    x = np.random.default_rng(0).normal(size=(8, 32, 32, 3)).astype(np.float32)

    def initialize_and_apply(activation):
        model = build_model(NIN, activation, width=0.5)
        init = jax.jit(model.init, compiler_options={"xla_backend_optimization_level": 0})
        variables = init(jax.random.key(0), x)
        apply = jax.jit(lambda v, x: model.apply(v, x, capture_intermediates=True))
        logits, collections = apply(variables, x)
        return variables["params"], logits, collections["intermediates"]["conv3"]["__call__"][0]

    selu_params, _, _ = initialize_and_apply("selu")
    brelu_params, logits, conv3_output = initialize_and_apply("brelu")
    ratio = catalog.gain("brelu") / catalog.gain("selu")
    np.testing.assert_array_equal(brelu_params["conv1"]["kernel"], selu_params["conv1"]["kernel"])
    np.testing.assert_allclose(
        brelu_params["conv4"]["kernel"], ratio * selu_params["conv4"]["kernel"], atol=1e-6
    )
    assert 0.6 < np.mean(np.square(conv3_output)) < 1.4
    assert (np.asarray(logits)[:, 1::2] > 0).any(), (
        "a bipolar output layer would make odd-index logits nonpositive"
    )


@pytest.mark.peer
def test_imagenet_stem_matches_pytorch():
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2, 70, 64, 3)).astype(np.float32)
    model = build_model(ResNet18, "relu", width=0.25, imagenet_stem=True)
    variables = jax.tree.map(
        lambda leaf: np.float32(leaf + (leaf.ndim == 1) * rng.uniform(0, 0.2, leaf.shape)),
        jax.jit(model.init)(jax.random.key(0), x),
    )
    params, stats = jax.tree.map(torch.tensor, (variables["params"], variables["batch_stats"]))

    def apply_conv_norm(y, conv, stride=1):
        kernel, bn = params[conv]["kernel"].permute(3, 2, 0, 1), conv.replace("conv", "bn")
        y = functional.conv2d(y, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        return functional.batch_norm(
            y, stats[bn]["mean"], stats[bn]["var"], params[bn]["scale"], params[bn]["bias"]
        )

    y = apply_conv_norm(torch.tensor(x).permute(0, 3, 1, 2), "conv1", 2).relu()
    y = functional.max_pool2d(y, 3, 2, 1)
    for name in (f"layer{stage}_{block}" for stage in range(1, 5) for block in range(2)):
        stride = 2 if f"{name}_downsample_conv" in params else 1
        branch = apply_conv_norm(y, f"{name}_conv1", stride).relu()
        shortcut = apply_conv_norm(y, f"{name}_downsample_conv", 2) if stride == 2 else y
        y = (apply_conv_norm(branch, f"{name}_conv2") + shortcut).relu()
    expected = y.mean((2, 3)) @ params["classifier"]["kernel"] + params["classifier"]["bias"]
    np.testing.assert_allclose(jax.jit(model.apply)(variables, x), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("network", [NIN, pytest.param(ResNet18, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_remat_preserves_random_numbers_and_gradients(network):
    x = np.random.default_rng(0).normal(size=(4, 8, 8, 3)).astype(np.float32)
    rngs = dict(
        zip(("params", "dropout", "rrelu"), jax.random.split(jax.random.key(0), 3), strict=True)
    )
    models = [
        build_model(network, "rrelu", width=0.03, use_remat=use_remat)
        for use_remat in (False, True)
    ]

    def compute_gradient(model):
        def compute_loss(x):
            return model.init_with_output(rngs, x, train=True)[0].var()

        return jax.jit(
            jax.grad(compute_loss), compiler_options={"xla_backend_optimization_level": 0}
        )(x)

    expected, actual = map(compute_gradient, models)
    np.testing.assert_allclose(actual, expected, atol=1e-3 * np.abs(expected).max())


def test_remat_bounds_mrelu_memory_relative_to_relu():
    def measure_temp_bytes(activation, use_remat):
        model = build_model(NIN, activation, width=0.25, use_remat=use_remat)
        x = jax.ShapeDtypeStruct((64, 32, 32, 3), np.float32)
        variables = jax.eval_shape(model.init, jax.random.key(0), x)
        compute_gradient = jax.jit(jax.grad(lambda variables, x: model.apply(variables, x).var()))
        return compute_gradient.lower(variables, x).compile().memory_analysis().temp_size_in_bytes

    assert measure_temp_bytes("mrelu", True) < 1.25 * measure_temp_bytes("relu", False)
