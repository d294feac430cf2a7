"""What is declared in both C++ and Python, or in several engines, is the same in each."""

import inspect
from typing import get_args

import ferry_ep
import pytest
from ferry_ep import _native, options
from ferry_ep.engines.interface import Engine
from ferry_ep.formats import WIRE_FORMATS
from support.steps import Step
from support.worlds import on_ranks


@pytest.mark.parametrize("record", [options.DispatchOptions, options.PlanTables, ferry_ep.Rules])
def test_the_binding_refuses_a_record_with_other_fields(record):
    first, second, *rest = fields = record._fields
    _native.require_fields(record.__name__, fields)
    for wrong in ((second, first, *rest), (*fields, "new"), fields[:-1]):
        with pytest.raises(ImportError, match=record.__name__):
            _native.require_fields(record.__name__, wrong)


@pytest.mark.parametrize(
    ("method", "record"),
    [
        ("dispatch", options.DispatchOptions),
        ("dispatch_send", options.DispatchOptions),
        ("combine", options.CombineOptions),
        ("combine_send", options.CombineOptions),
    ],
)
def test_a_calls_keywords_are_its_options(method, record):
    parameters = inspect.signature(getattr(ferry_ep.Communicator, method)).parameters.values()
    keywords = {
        each.name: each.default
        for each in parameters
        if each.kind is each.KEYWORD_ONLY and each.name not in ("zero_spare", "guard")
    }
    for_adapters = ("snapshot", "extra", "extra_out")
    public = [each for each in record()._asdict().items() if each[0] not in for_adapters]
    assert list(keywords.items()) == public


def test_the_native_module_has_every_member_of_an_engine():
    """mypy compares only its stub with the protocol."""
    members = {name for name in dir(Engine) if not name.startswith("_")}
    members |= {"experts", "experts_backward"}  # Other engines compose the layer.
    assert members == {name for name in dir(_native.Communicator) if not name.startswith("_")}


def test_the_type_of_quantize_names_every_wire_format():
    assert get_args(options.Quantize) == tuple(WIRE_FORMATS)


@on_ranks(1, worlds=("threads",))
def test_the_table_of_formats_describes_the_outputs(me):
    from ferry_ep.frameworks.for_numpy import NumPy

    dtypes, ep = NumPy().dtypes, me.communicator(4)
    for name, wire in WIRE_FORMATS.items():
        for extra in (0, wire.group - wire.packing, wire.group, 4 * wire.group):
            hidden = wire.packing + extra
            step = Step(me, ep, quantize=name, hidden=hidden)
            data, scales = step.dispatch().x
            assert step.x[0].dtype == dtypes[wire.source_dtype]
            assert data.dtype == dtypes[wire.element_dtype]
            assert data.shape[1] * wire.packing == hidden
            columns, code = wire.scales(hidden)
            assert (scales.dtype, scales.shape[1]) == (dtypes[code], columns)
