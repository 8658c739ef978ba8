"""attach() and publish() are exact, or refuse and change nothing."""

import copy
import types

import gpupool
import numpy as np
import pytest
import torch
from gpupool.torch import attach, is_shared, state_dict, unshared
from torch import nn


def on_meta(build, *arguments):
    with torch.device("meta"):
        return build(*arguments)


def assert_refused(model, bundle, cause, **options):
    def state():
        return [
            (name, id(value), list(map(id, value.values())) if isinstance(value, dict) else None)
            for module in model.modules()
            for name, value in sorted(vars(module).items())
        ], repr(model.state_dict())

    before = state()
    with pytest.raises(gpupool.InvalidError, match=cause):
        attach(model, bundle, **options)
    assert state() == before


def three(*tied):
    model = nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in "abc"})
    for name in tied:
        model[name].weight = model[tied[0]].weight
    return model


def weights(pool, **values):
    tensors = {value: torch.full((1, 1), float(value)) for value in values.values()}
    return pool.publish("b", {f"{name}.weight": tensors[value] for name, value in values.items()}, replace=True)


def test_each_version_decides_what_is_tied(pool):
    model = on_meta(three, "a", "b")
    for values, expected in [
        ({"a": 1, "b": 2, "c": 3}, [1, 2, 3]),
        ({"a": 4, "b": 5, "c": 4}, [4, 5, 4]),
        ({"b": 6, "c": 7}, [6, 6, 7]),
    ]:
        attach(model, weights(pool, **values))
        assert [layer.weight.item() for layer in model.values()] == expected
        assert len(list(model.parameters())) == len(set(expected))
    attach(model, weights(pool, a=8, b=8, c=8))
    assert_refused(model, weights(pool, a=9, b=9), "lacks c.weight")


def test_a_missing_weight_that_is_tied_to_two_different_ones_is_refused(pool):
    assert_refused(on_meta(three, "a", "b", "c"), weights(pool, a=1, b=2), "lacks c.weight.*differ")


class Stateful(nn.Linear):
    def __init__(self, state=None):
        super().__init__(1, 1)
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


def test_extra_state_is_restored_or_refused(pool):
    model, bundle = on_meta(Stateful), pool.publish("b", Stateful(torch.tensor(8)))
    attach(model, bundle)
    assert model.state == 8
    assert_refused(on_meta(Stateful), pool.publish("none", nn.Linear(1, 1)), "lacks _extra_state")
    assert_refused(on_meta(nn.Linear, 1, 1), bundle, "has _extra_state, for which")
    for state in 8.0, {"scale": 8}, None:
        for contents in Stateful(state), Stateful(state).state_dict():
            with pytest.raises(gpupool.InvalidError, match="'_extra_state' cannot be stored"):
                pool.publish("bad", contents)


class Loose(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent = nn.LSTM(2, 2)
        self.normed = nn.utils.weight_norm(nn.Linear(2, 2))
        self.shift, self.tables = torch.rand(2), {"a": [torch.rand(2)]}

    def forward(self):
        return self.normed(self.recurrent(torch.ones(1, 2))[0]) + self.shift + self.tables["a"][0]


def test_tensors_that_are_plain_attributes_are_restored_or_refused(pool):
    original, model = Loose(), on_meta(Loose)
    bundle = pool.publish("b", original)
    attach(model, bundle)
    assert model().equal(original()) and is_shared(model)
    assert list(state_dict(bundle)) == list(original.state_dict())

    only_state = pool.publish("state", original.state_dict())
    assert_refused(on_meta(Loose), only_state, "lacks shift, tables.a.0;")
    model = on_meta(Loose)
    with pytest.warns(UserWarning, match="leaves shift, tables.a.0 on the meta device"):
        assert attach(model, only_state, strict=False) == ["shift", "tables.a.0"]
    assert unshared(model) == ["shift", "tables.a.0"]


def test_an_attribute_that_is_a_view_of_a_weight_is_restored_or_refused(pool):
    def build():
        layer = nn.Linear(2, 2)
        layer.transposed = layer.weight.detach().T
        return layer

    original, model = build(), build()
    assert_refused(model, pool.publish("state", original.state_dict()), "transposed is a view of a weight")
    attach(model, pool.publish("b", original))
    assert model.transposed.equal(original.transposed) and model.transposed.data_ptr() == model.weight.data_ptr()


class Folding(nn.Module):
    def __init__(self, in_place=True):
        super().__init__()
        self.weight, self.delta = nn.Parameter(torch.ones(1)), nn.Parameter(torch.full((1,), 10.0))
        self.folded, self.in_place = False, in_place

    def train(self, mode=True):
        if self.folded == mode:
            change = -self.delta.data if mode else self.delta.data
            self.weight.data = self.weight.data.add_(change) if self.in_place else self.weight.data + change
            self.folded = not mode
        return super().train(mode)


@pytest.mark.parametrize("in_place", [True, False])
@pytest.mark.parametrize("private", [(), "weight"])
def test_a_layer_that_folds_its_adapter_on_eval_does_so_once(pool, in_place, private):
    folded, unfolded = pool.publish("folded", Folding(in_place).eval()), pool.publish("not", Folding(in_place))
    for model in Folding(in_place), Folding(in_place).eval(), on_meta(Folding, in_place):
        attach(model, folded, private=private)
        assert (model.weight.item(), model.folded) == (11, True) and is_shared(model, private=private)
    unknown = pool.publish("state", Folding().eval().state_dict())
    for bundle in unfolded, unknown:
        assert_refused(Folding(in_place), bundle, "would write to weight", private=private)
    assert_refused(Folding(in_place).eval(), unfolded, "folded was False", private=private)


def test_what_a_layer_derives_on_eval_comes_from_the_new_weights(pool):
    class Caching(nn.Linear):
        def train(self, mode=True):
            self.doubled = None if mode else self.weight * 2
            return super().train(mode)

    original, model = Caching(2, 2), on_meta(Caching, 2, 2)
    attach(model, pool.publish("b", original.state_dict()))
    assert model.doubled.equal(original.weight * 2)


def test_channels_last_is_kept_and_other_frameworks_still_read_row_major(pool):
    def build():
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 1))

    original, model = build().to(memory_format=torch.channels_last), on_meta(build)
    bundle = pool.publish("b", original)
    attach(model, bundle)
    assert [each.stride() for each in model.parameters()] == [each.stride() for each in original.parameters()]
    assert model(image := torch.rand(1, 3, 8, 8)).equal(original(image)) and is_shared(model)
    assert np.array_equal(bundle["0.weight"].numpy(), original[0].weight.detach().numpy())


class Marked(nn.Parameter):
    pass


def test_a_parameter_keeps_its_class_and_attributes_unless_those_are_data(pool):
    bundle, model = pool.publish("b", nn.Linear(1, 1)), nn.Linear(1, 1)
    model.weight = Marked(model.weight.data)
    model.bias.no_decay = True
    attach(model, bundle)
    assert type(model.weight) is Marked and model.bias.no_decay and is_shared(model)
    model.weight.scale = torch.ones(1)
    assert_refused(model, bundle, "weight cannot be attached.*other tensors")
    with pytest.raises(gpupool.InvalidError, match=r"weight cannot be stored.*shared\(\)"):
        pool.publish("bad", model)


def test_a_bundle_for_other_layers_is_refused(pool):
    assert_refused(nn.Linear(1, 1, bias=False), pool.publish("bias", nn.Linear(1, 1)), "has bias, for which")
    state = nn.Linear(1, 1).state_dict()
    assert_refused(nn.Linear(1, 1), pool.publish("scale", state | {"weight_scale": torch.ones(1)}), "has weight_scale")
    integers = state | {"weight": torch.ones(1, 1, dtype=torch.int8)}
    assert_refused(nn.Linear(1, 1), pool.publish("int8", integers), "weight is torch.int8")


def test_a_refusal_leaves_a_frozen_config_whole(pool):
    class Frozen(dict):
        def update(self, *_):
            raise TypeError("frozen")

    model = on_meta(Loose)
    model.config = Frozen(size=2)
    assert_refused(model, pool.publish("b", Loose().state_dict()), "lacks shift")
    assert model.config == {"size": 2}


def test_what_a_module_reaches_through_other_objects_is_not_stored_but_follows_its_weights(pool):
    def build():
        model = nn.Linear(2, 2)
        model.optimiser = torch.optim.Adam(model.parameters())
        model.trainer = types.SimpleNamespace(data=torch.ones(1000, device="cpu"))
        return model

    original, model = build(), on_meta(build)
    original(torch.ones(2)).sum().backward()
    original.optimiser.step()
    bundle = pool.publish("b", original)
    attach(model, bundle)
    assert list(bundle) == ["weight", "bias"] and model.optimiser.param_groups[0]["params"][0] is model.weight
    model.trainer.data = torch.ones(1, device="meta")
    assert_refused(model, bundle, "lacks trainer.data")


def test_a_cache_is_not_attached_without_its_position(pool):
    def build(position):
        model = nn.Linear(1, 1)
        model.cache, model.position = torch.full((4,), float(position)), position
        return model

    assert_refused(build(0), pool.publish("b", build(3)), "cache .* goes with position = 3, but the model has 0")


def test_a_module_as_the_first_release_stored_it(pool):
    layer = on_meta(nn.Linear, 1, 1)
    layer.register_buffer("table", torch.empty(2, device="meta"), persistent=False)
    blocks = {"weight": torch.ones(1, 1), "bias": torch.ones(1), "table": torch.arange(2.0)}
    bundle = pool.publish("b", blocks, metadata={"gpupool.non_persistent": '["table"]'})
    attach(layer, bundle)
    assert (layer.table.tolist(), list(state_dict(bundle))) == ([0, 1], ["weight", "bias"])


def test_a_state_dict_may_be_given_other_arrays(pool):
    state = nn.Linear(1, 1).state_dict()
    state["step"] = 7
    assert pool.publish("b", state)["step"].numpy() == 7


def test_a_state_dict_that_is_not_the_weights_is_refused(pool):
    original = nn.Linear(2, 2)
    original.register_state_dict_post_hook(lambda module, state, *_: state.update(weight=state["weight"].T))
    assert_refused(copy.deepcopy(original), pool.publish("b", original), "no usable weight")


def test_a_write_changes_only_the_model_that_it_is_made_to(pool):
    original, first, second = nn.Linear(64, 64), on_meta(nn.Linear, 64, 64), on_meta(nn.Linear, 64, 64)
    bundle = pool.publish("b", original)
    for view in bundle["weight"].torch(), torch.from_dlpack(bundle["bias"]), state_dict(bundle)["weight"]:
        view.zero_()
    attach(first, bundle), attach(second, bundle)
    first.weight += 1
    assert (unshared(first), unshared(second)) == (["weight"], [])
    assert first.weight.equal(original.weight + 1) and second.weight.equal(original.weight)
    first.load_state_dict(original.state_dict())
    assert unshared(first) == ["weight"]


class Boxes(torch.Tensor):
    pass


def with_a_format():
    boxes = torch.ones(4).as_subclass(Boxes)
    boxes.format = "xywh"
    return boxes


def with_storage_of(size):
    tensor = torch.ones(1 << 20)
    tensor.untyped_storage().resize_(size)
    return tensor


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: torch.masked.masked_tensor(torch.ones(4), torch.ones(4, dtype=torch.bool)), "MaskedTensor"),
        (lambda: torch._subclasses.FakeTensorMode().from_tensor(torch.ones(4)), "FakeTensor"),
        (lambda: torch._efficientzerotensor(4), "no memory"),
        (lambda: with_storage_of(0), "no memory"),
        (lambda: with_storage_of(4), "no memory"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), "nested"),
        (lambda: torch.quantize_per_tensor(torch.ones(4), 0.5, 0, torch.qint8), "scale"),
        (lambda: torch.ones(4).to_mkldnn(), "layout"),
        (nn.UninitializedParameter, "UninitializedParameter"),
        (with_a_format, "format"),
        (lambda: [with_a_format()], "format"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_a_tensor_that_is_more_or_less_than_its_elements_is_refused(pool, make, cause):
    with pytest.raises(gpupool.InvalidError, match=f"'x' cannot be stored.*{cause}"):
        pool.publish("b", {"x": make()})
    with pytest.raises(gpupool.InvalidError, match=cause):
        pool.array(make())


def test_a_tensor_inside_a_transform_is_refused_and_a_bare_subclass_is_not(pool):
    with pytest.raises(gpupool.InvalidError, match="no memory"):
        torch.vmap(pool.array)(torch.ones(2, 2))
    assert pool.array(torch.ones(2).as_subclass(Boxes)).numpy().tolist() == [1, 1]
