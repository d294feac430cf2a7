"""A table of good and bad calls, each with the one verdict that every route must give it.

A row changes some arguments of a good call: on 2 ranks with 4 experts, 6 tokens of 256 bfloat16
with a top-k of 2. Its verdict is None if the call is accepted, and otherwise a pattern for the
error, which holds the cause and the limit. A row may name a `Difference`, and nothing else may
differ between the routes.
"""

import enum
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from ferry_ep import Rules

RANKS, EXPERTS, TOKENS, HIDDEN, TOPK = 2, 4, 6, 256, 2
MAX_ROWS, MAX_INT32 = 2**31 - 2, 2**31 - 1
ACCEPTED = None


class Difference(NamedTuple):
    """Why some ways of making a call give it another verdict."""

    reason: str
    verdicts: dict
    """By a tag of the way. `test_verdicts.py` lists the ways and their tags."""


class Row(NamedTuple):
    name: str
    changes: dict | Callable
    """The arguments that replace the good ones, or a function from a `Batch` to those."""
    verdict: str | None = ACCEPTED
    differences: tuple = ()
    earlier: dict | Callable | None = None
    """Changes to the earlier dispatch, whose plan this call takes."""
    communicator: str = "exact"


class Word(str, enum.Enum):
    RANK = "rank"
    FP8 = "fp8"
    COLUMN = "column"


NO_RULES = Difference(
    "The portable route has one order of sums, and routes by ids only.",
    {"portable": "the portable route takes no rules but max_tokens"},
)
NO_WAIT_TIMES = Difference(
    "An all-to-all does not say whom it waited for, and no operator writes to its inputs.",
    {"portable": "it takes no waited=", "gradients": "waited is not filled in with gradients"},
)
NO_OVERFLOW_FLAG = Difference(
    "An all-to-all's host waits and can raise, and no operator writes to its inputs.",
    {"portable": "it takes no overflow=", "gradients": "overflow is not set with gradients"},
)
ONLY_TORCH = Difference(
    "Only the native module reads other frameworks' tensors. An operator takes torch's.",
    dict.fromkeys(("portable", "fake", "gradients"), "but must be a torch tensor"),
)
NO_DERIVATIVE = Difference(
    "Autograd has no formula for a sum that is written in place, reordered or weighted anew.",
    {"gradients": "out, topk_idx and topk_weights cannot be given where gradients are recorded"},
)
HALVES_RECORD_NOTHING = Difference(
    "The halves are no operators, so they refuse whatever requires a gradient.",
    {"halves": "_send records no gradient"},
)
NATIVE_LIMIT = Difference(
    "The kernels' tables have a fixed size. The routes in torch have no such tables.",
    {"portable": ACCEPTED, "fake": ACCEPTED},
)
IN_PLACE = Difference(
    "The kernels write whole rows of out while they read. The routes in torch copy into it last.",
    {"portable": ACCEPTED, "fake": ACCEPTED},
)
NO_VALUES = Difference("A meta tensor has no values to check.", {"meta": ACCEPTED})
MADE_UP_ROUTING = Difference(
    "A fake group makes up a routing that fits the capacity, and keeps no ids in its plans.",
    {"fake": ACCEPTED},
)


def not_an_integer(name, least, most):
    return rf"{name} is .*, but must be an integer from {least} to {most}$"


def with_mask(name, changes, verdict=ACCEPTED):
    """A row that is routed by a mask. The portable route names a row's own fault before that."""

    def arguments(t):
        given = {"layout": "rank", "to_ranks": t.mask} | changes(t)
        rules = {field: given.pop(field) for field in Rules._fields if field in given}
        return given | {"rules": Rules(**rules)}

    return Row(f"a mask {name}", arguments, verdict, () if verdict else (NO_RULES,))


def with_plan(name, changes, verdict=ACCEPTED, differences=(), earlier=None):
    return Row(f"a plan {name}", changes, verdict, differences, earlier or {})


def in_nvfp4(name, changes, verdict=ACCEPTED):
    def arguments(t):
        return {"quantize": "nvfp4", "global_scale": t.ones(1, dtype="float32")} | changes(t)

    return Row(f"NVFP4 {name}", arguments, verdict)


def with_gradient(name, changes, verdict):
    return Row(f"a gradient {name}", changes, verdict, (HALVES_RECORD_NOTHING,))


BAD_CAPACITY = not_an_integer("capacity", 0, MAX_ROWS)
BAD_ALIGNMENT = not_an_integer("alignment", 1, 2**20)
BAD_EXPERTS = not_an_integer("num_experts", 1, MAX_INT32)
BAD_SMS = not_an_integer("num_sms", 1, MAX_INT32)
BAD_BLOCK = not_an_integer("block", 1, MAX_INT32)
BAD_MAX_TOKENS = not_an_integer("max_tokens", 0, MAX_INT32)
BAD_LAYOUT = "layout is .*, but must be one of 'expert', 'rank', 'masked'$"
BAD_FORMAT = "quantize is .*, but must be one of 'fp8', 'fp8_pow2', 'fp8_ue8m0', 'mxfp8', 'nvfp4'$"
BAD_SCALE_LAYOUT = "scale_layout is .*, but must be one of 'row', 'column', 'swizzled'$"
SCALE_LAYOUTS = ("row", "column", "swizzled")
NEEDS_GLOBAL_SCALE = "nvfp4 needs a global_scale, and no other format takes one"
SMALL_BLOCK = "block is 1, but one smaller than the group needs the rank layout and the order of"
FIXED = "a plan fixes topk_idx, topk_weights, layout, alignment, capacity and num_experts"
FIXED_RULES = "a plan fixes the rules"
MASKED = {"layout": "masked", "capacity": 16}

# fmt: off
DISPATCHES = [
    Row("the good call", {}),
    Row("no tokens", lambda t: {"x": t.x[:0], "topk_idx": t.ids[:0],
                                "topk_weights": t.weights[:0]}),
    Row("no columns", lambda t: {"x": t.x[:, :0]}),
    Row("x transposed", lambda t: {"x": t.ones(HIDDEN, TOKENS).T}),
    *(Row(f"x of {name}", lambda t, name=name: {"x": t.ones(TOKENS, 8, dtype=name)})
      for name in ("float16", "float32", "float64", "uint8", "int64", "bool", "complex64")),
    Row("x is None", {"x": None}, "x is None, but must be a torch tensor"),
    Row("x is text", {"x": "rows"}, "x is 'rows', but must be a torch tensor"),
    Row("x is a scalar", lambda t: {"x": t.ones()}, "x has 0 dimensions, but must have 2"),
    Row("x is a vector", lambda t: {"x": t.ones(TOKENS)}, "x has 1 dimensions, but must have 2"),
    Row("x is a cube", lambda t: {"x": t.x[None]}, "x has 3 dimensions, but must have 2"),
    Row("x is short", lambda t: {"x": t.x[:5]}, "x has 5 rows, but topk_idx has 6 tokens"),
    Row("x is sparse", lambda t: {"x": t.torch.ones(TOKENS, 8).to_sparse()}, "x is a sparse"),

    Row("a pair", lambda t: {"x": (t.x, t.scales)}),
    Row("a pair as a list", lambda t: {"x": [t.x, t.scales]}),
    Row("a pair by column", lambda t: {"x": (t.x, t.scales), "scale_layout": "column"}),
    Row("a pair without scales", lambda t: {"x": (t.x, None)}),
    Row("a pair of one", lambda t: {"x": (t.x,)}, "x is a sequence of 1, but must be a tensor or"),
    Row("a pair of three", lambda t: {"x": (t.x,) * 3}, "x is a sequence of 3, but must be a"),
    Row("short scales", lambda t: {"x": (t.x, t.scales[:5])}, "scales has 5 rows, but x has 6"),
    Row("flat scales", lambda t: {"x": (t.x, t.scales[:, 0])}, "scales has 1 dimensions"),
    Row("scales is a number", lambda t: {"x": (t.x, 2.0)}, "scales is 2.0, but must be a torch"),

    Row("int32 ids", lambda t: {"topk_idx": t.ids.int()}),
    Row("unused slots", lambda t: {"topk_idx": t.ids * 0 - 1}),
    Row("the widest top-k", lambda t: {"topk_idx": t.ids.repeat(1, 128), "topk_weights": None}),
    Row("no weights", {"topk_weights": None}),
    Row("ids from NumPy", {"topk_idx": np.ones((TOKENS, TOPK), int)}, ACCEPTED, (ONLY_TORCH,)),
    Row("no ids", {"topk_idx": None}, "there is neither topk_idx nor a plan"),
    Row("ids as a list", {"topk_idx": [[0, 1]]}, r"topk_idx is \[\[0, 1\]\], but must be a torch"),
    Row("int16 ids", lambda t: {"topk_idx": t.ids.short()},
        "topk_idx is int16, but must be int32 or int64"),
    Row("flat ids", lambda t: {"topk_idx": t.ids[:, 0]}, "topk_idx has 1 dimensions"),
    Row("a top-k of 0", lambda t: {"topk_idx": t.ids[:, :0], "topk_weights": None},
        "top-k is 0, but must be from 1 to 256"),
    Row("too wide a top-k", lambda t: {"topk_idx": t.ids.repeat(1, 129), "topk_weights": None},
        "top-k is 258, but must be from 1 to 256"),
    Row("an id past the last", lambda t: {"topk_idx": t.ids * 0 + 4},
        "has expert id 4 at token 0, slot 0. Ids must be from 0 to 3", (NO_VALUES,)),
    Row("an id below -1", lambda t: {"topk_idx": t.ids * 0 - 2},
        "has expert id -2 at token 0, slot 0. Ids must be from 0 to 3", (NO_VALUES,)),
    Row("bfloat16 weights", lambda t: {"topk_weights": t.weights.bfloat16()},
        "topk_weights is bfloat16, but must be float32"),
    Row("narrow weights", lambda t: {"topk_weights": t.weights[:, :1]},
        r"topk_weights has the shape \[6, 1\], but must have \[6, 2\]"),

    Row("the expert layout", {"layout": "expert"}),
    Row("the rank layout", {"layout": "rank"}),
    Row("the masked layout", MASKED),
    Row("words from an enum",
        {"layout": Word.RANK, "quantize": Word.FP8, "scale_layout": Word.COLUMN}),
    *(Row(f"layout={value!r}", {"layout": value}, BAD_LAYOUT)
      for value in ("rows", "", 0, b"rank")),
    Row("masked without a capacity", {"layout": "masked"}, "the masked layout needs a capacity"),

    *(Row(f"alignment={value!r}", {"alignment": value}) for value in (1, 16, np.int32(4), True)),
    Row("the largest alignment", {"alignment": 2**20, "layout": "rank"}),
    Row("an alignment in a tensor", lambda t: {"alignment": t.torch.tensor(4)}),
    *(Row(f"alignment={value!r}", {"alignment": value}, BAD_ALIGNMENT)
      for value in (0, -1, 2**20 + 1, 2**31, 2**64, 4.0, "wide")),

    *(Row(f"capacity={value!r}", {"capacity": value}) for value in (24, np.int64(24))),
    Row("a capacity in a tensor", lambda t: {"capacity": t.torch.tensor(24)}),
    Row("a capacity of nothing", lambda t: {"capacity": 0, "topk_idx": t.ids * 0 - 1}),
    Row("a capacity of False", lambda t: {"capacity": False, "topk_idx": t.ids * 0 - 1}),
    *(Row(f"capacity={value!r}", {"capacity": value}, BAD_CAPACITY)
      for value in (-1, MAX_ROWS + 1, 2**63, 24.0, "all")),
    Row("a float capacity in a tensor", lambda t: {"capacity": t.torch.tensor(24.0)}, BAD_CAPACITY),
    Row("a masked capacity past the limit", MASKED | {"capacity": MAX_ROWS // 2 + 1},
        f"capacity is {MAX_ROWS // 2 + 1}, but must be from 0 to {MAX_ROWS // 2}$"),
    Row("too small a capacity", {"capacity": 3}, r"12 rows.* capacity is 3\b", (MADE_UP_ROUTING,)),

    *(Row(f"quantize={name!r} by {order}", {"quantize": name, "scale_layout": order})
      for name in ("fp8", "fp8_pow2", "fp8_ue8m0", "mxfp8") for order in SCALE_LAYOUTS),
    *(in_nvfp4(f"by {order}", lambda t, order=order: {"scale_layout": order} | MASKED)
      for order in SCALE_LAYOUTS),
    in_nvfp4("with a scalar", lambda t: {"global_scale": t.ones(1, dtype="float32")[0]}),
    in_nvfp4("with copies apart", lambda t: {"global_scale": t.ones(6, dtype="float32")[::2]}),
    in_nvfp4("without a global scale", lambda t: {"global_scale": None}, NEEDS_GLOBAL_SCALE),
    in_nvfp4("renamed", lambda t: {"quantize": "mxfp8"}, NEEDS_GLOBAL_SCALE),
    in_nvfp4("left out", lambda t: {"quantize": None}, NEEDS_GLOBAL_SCALE),
    in_nvfp4("with a number", lambda t: {"global_scale": 2.0}, "global_scale is 2.0, but must"),
    in_nvfp4("with a float64 scale", lambda t: {"global_scale": t.ones(1, dtype="float64")},
             "global_scale is float64, but must be float32"),
    *(in_nvfp4(f"with a scale of {shape}",
               lambda t, shape=shape: {"global_scale": t.ones(*shape, dtype="float32")},
               "global_scale must be one number, or a vector of copies of it")
      for shape in ((0,), (2, 2))),
    in_nvfp4("of an odd width", lambda t: {"x": t.x[:, :33]},
             "x has 33 columns, but nvfp4 needs a multiple of 2"),
    *(Row(f"swizzling {columns} of {dtype}",
          lambda t, columns=columns, dtype=dtype: {
              "x": (t.x, t.ones(TOKENS, columns, dtype=dtype)), "scale_layout": "swizzled"},
          None if fits else f"scales has {columns} columns of {dtype}, but swizzling needs")
      for columns, dtype, fits in ((8, "uint8", True), (3, "int32", True), (6, "uint8", False),
                                   (4, "float16", False))),
    Row("part of a group of scales", lambda t: {"x": t.x[:, :130], "quantize": "fp8_ue8m0"}),
    *(Row(f"quantize={value!r}", {"quantize": value}, BAD_FORMAT) for value in ("fp4", "", True)),
    Row("quantised float32", lambda t: {"x": t.x.float(), "quantize": "fp8"},
        "quantize needs x alone and in bfloat16, but it is float32$"),
    Row("a quantised pair", lambda t: {"x": (t.x, t.scales), "quantize": "fp8"},
        "quantize needs x alone and in bfloat16, but it is bfloat16 with scales"),
    *(Row(f"scale_layout={value!r}", {"scale_layout": value}, BAD_SCALE_LAYOUT)
      for value in ("spiral", None)),

    *(Row(f"num_experts={value!r}", {"num_experts": value}) for value in (4, 7, np.int8(9), 4096)),
    *(Row(f"num_experts={value!r}", {"num_experts": value}, BAD_EXPERTS)
      for value in (0, -1, 2**31, 4.0)),
    Row("more experts than the limit", {"num_experts": 4097},
        "num_experts is 4097, but must be from 1 to 4096", (NATIVE_LIMIT,)),
    Row("a placement table", {"num_experts": 4}, communicator="placed"),
    Row("other experts than the table's", {"num_experts": 8},
        "num_experts is 8, but the placement table is for 4", communicator="placed"),

    *(Row(f"heap={value!r}", {"heap": value}) for value in (False, 0, None, np.True_)),
    *(Row(f"num_sms={value!r}", {"num_sms": value}) for value in (1, 1000, np.int64(2))),
    *(Row(f"num_sms={value!r}", {"num_sms": value}, BAD_SMS) for value in (0, -1, 2.0, "2")),
    *(Row(f"zero_spare={value!r}", {"zero_spare": value, "capacity": 24}) for value in (True, 1)),
    Row("waited", lambda t: {"waited": t.waited}, ACCEPTED, (NO_WAIT_TIMES,)),
    Row("int32 waited", lambda t: {"waited": t.waited.int()},
        "waited is int32, but must be int64", (NO_WAIT_TIMES,)),
    Row("short waited", lambda t: {"waited": t.waited[:1]},
        r"waited must have the shape \[2\]", (NO_WAIT_TIMES,)),
    Row("overflow", lambda t: {"overflow": t.counts[:1], "capacity": 24},
        ACCEPTED, (NO_OVERFLOW_FLAG,)),
    Row("int64 overflow", lambda t: {"overflow": t.waited[:1], "capacity": 24},
        "overflow is int64, but must be int32",
        (NO_OVERFLOW_FLAG._replace(verdicts={"gradients": "overflow is not set"}),)),
    Row("overflow without capacity", lambda t: {"overflow": t.counts[:1]},
        "overflow needs a capacity"),

    Row("the default rules", {"rules": Rules()}),
    Row("rules as a tuple", {"rules": tuple(Rules(max_tokens=6))}),
    *(Row(f"rules={value!r}", {"rules": value}, "rules is .*, but must be a ferry_ep.Rules")
      for value in ("exact", (), list(Rules()), {})),
    *(Row(f"max_tokens={value!r}", {"rules": Rules(max_tokens=value)})
      for value in (0, 6, np.int64(6), MAX_INT32)),
    Row("more than max_tokens", {"rules": Rules(max_tokens=5)},
        "there are 6 tokens, but max_tokens is 5"),
    *(Row(f"max_tokens={value!r}", {"rules": Rules(max_tokens=value)}, BAD_MAX_TOKENS)
      for value in (-1, 2**31, 6.0)),
    *(Row(str(rules), {"layout": "rank", "rules": Rules(**rules)}, ACCEPTED, (NO_RULES,))
      for rules in ({"all_weights": 1}, {"order": "last_slot"}, {"block": 1}, {"block": 8})),
    Row("all_weights=None", {"rules": Rules(all_weights=None)}),
    *(Row(f"order={value!r}", {"rules": Rules(order=value)},
          "order is .*, but must be one of 'rank', 'last_slot'$") for value in ("first", None)),
    *(Row(f"block={value!r}", {"rules": Rules(block=value)}, BAD_BLOCK) for value in (0, -1, 2.0)),
    Row("a small block by expert", {"rules": Rules(block=1)}, SMALL_BLOCK),
    Row("a small block by slot", {"layout": "rank", "rules": Rules(order="last_slot", block=1)},
        SMALL_BLOCK),
    Row("counts without a mask", lambda t: {"rules": Rules(counts=t.counts)},
        "there are counts but no to_ranks"),

    with_mask("with ids", lambda t: {}),
    with_mask("with counts", lambda t: {"counts": t.counts}),
    with_mask("with unknown ids", lambda t: {"topk_idx": t.ids + 3}),
    with_mask("alone", lambda t: {"topk_idx": None, "topk_weights": None}),
    with_mask("with a capacity", lambda t: {"capacity": 12}),
    with_mask("by expert", lambda t: {"layout": None}, "to_ranks needs the rank layout"),
    with_mask("by slot", lambda t: {"order": "last_slot"}, "to_ranks has no slots to order"),
    with_mask("with only weights", lambda t: {"topk_idx": None},
              "there are topk_weights but no topk_idx"),
    with_mask("of integers", lambda t: {"to_ranks": t.ids}, "to_ranks is int64, but must be bool"),
    with_mask("for one rank", lambda t: {"to_ranks": t.mask[:, :1]},
              r"to_ranks has the shape \[6, 1\], but must have \[6, 2\]"),
    with_mask("for other tokens", lambda t: {"x": t.x[:5], "topk_idx": None, "topk_weights": None},
              "x has 5 rows, but to_ranks has 6 tokens"),
    with_mask("with int64 counts", lambda t: {"counts": t.counts.long()},
              "counts is int64, but must be int32"),
    with_mask("with short counts", lambda t: {"counts": t.counts[:3]},
              r"counts must have the shape \[4\]"),
    with_mask("and a placement table", lambda t: {},
              "to_ranks cannot be used with a placement table")._replace(communicator="placed"),

    with_plan("alone", {}),
    with_plan("of the rank layout", {}, earlier={"layout": "rank"}),
    with_plan("of the masked layout", {}, earlier=MASKED),
    with_plan("with other rows", lambda t: {"x": t.ones(TOKENS, 3, dtype="float32")}),
    with_plan("with a pair", lambda t: {"x": (t.x, t.scales), "scale_layout": "column"}),
    with_plan("with quantize", {"quantize": "fp8_pow2"}),
    with_plan("with heap", {"heap": False}),
    with_plan("with zero_spare", {"zero_spare": True}, earlier={"capacity": 24}),
    with_plan("with waited", lambda t: {"waited": t.waited}, ACCEPTED, (NO_WAIT_TIMES,)),
    with_plan("with the default rules", {"rules": Rules()}),
    with_plan("with max_tokens=0", {"rules": Rules(max_tokens=0)}),
    with_plan("with ids", lambda t: {"topk_idx": t.ids}, FIXED),
    with_plan("with weights", lambda t: {"topk_weights": t.weights}, FIXED),
    with_plan("with its own layout", {"layout": "expert"}, "a plan fixes .*layout"),
    with_plan("with an alignment", {"alignment": 1}, FIXED),
    with_plan("with a capacity", {"capacity": 0}, FIXED),
    with_plan("with num_experts", {"num_experts": 4}, FIXED),
    with_plan("with a mask", lambda t: {"rules": Rules(t.mask)}, FIXED_RULES),
    with_plan("with counts", lambda t: {"rules": Rules(counts=t.counts)}, FIXED_RULES),
    *(with_plan(f"with {rules}", {"rules": Rules(**rules)}, FIXED_RULES)
      for rules in ({"all_weights": 1}, {"order": "last_slot"}, {"block": 2}, {"max_tokens": 6})),
    with_plan("with a bad format", {"quantize": "fp4"}, BAD_FORMAT),
    with_plan("for other tokens", lambda t: {"x": t.x[:5]}, "x has 5 rows, but the plan has 6"),
    with_plan("that is text", {"plan": "plan"}, "plan is 'plan', but must come from dispatch"),

    with_plan("with a tensor for heap", lambda t: {"heap": t.torch.ones(2)}, "Boolean value of"),

    with_gradient("of float64", lambda t: {"x": t.x.double().requires_grad_()},
                  "x requires a gradient, so it must be bfloat16, float16 or float32"),
    with_gradient("of quantised rows", lambda t: {"x": t.x.requires_grad_(), "quantize": "fp8"},
                  "quantised rows cannot carry one"),
    with_gradient("of scales", lambda t: {"x": (t.x, t.scales.requires_grad_())},
                  "quantised rows cannot carry one"),
]

AMENDS = (NO_DERIVATIVE,)
NOT_EXACT = "takes topk_idx or topk_weights only under the exact reduction, and not in the rank"
NO_WEIGHTS = "the dispatch had no topk_weights; pass them there, or weighted=False here"

COMBINES = [
    Row("the good call", {}),
    Row("the fast reduction", {}, communicator="fast"),
    Row("the rank layout", {}, earlier={"layout": "rank"}),
    Row("the masked layout", {}, earlier=MASKED),
    Row("masked rows in one dimension", lambda t: {"x": t.rows.flatten(0, 1)}, earlier=MASKED),
    Row("spare rows", {}, earlier={"capacity": 24}),
    Row("other columns", lambda t: {"x": t.rows[:, :5]}),
    Row("no columns", lambda t: {"x": t.rows[:, :0]}),
    Row("float16", lambda t: {"x": t.rows.half()}),
    Row("float32", lambda t: {"x": t.rows.float()}),
    Row("float64", lambda t: {"x": t.rows.double()},
        "x is float64, but must be bfloat16, float16 or float32"),
    Row("int32", lambda t: {"x": t.rows.int()}, "x is int32, but must be bfloat16, float16 or"),
    Row("x is None", {"x": None}, "x is None, but must be a torch tensor"),
    Row("x is a pair", lambda t: {"x": (t.rows, t.rows)}, "x is a tuple, but must be a torch"),
    Row("x is a vector", lambda t: {"x": t.rows[:, 0]}, "x has 1 dimensions, but must have 2"),
    Row("x is a cube", lambda t: {"x": t.rows[None]}, "x has 3 dimensions, but must have 2"),
    Row("x is short", lambda t: {"x": t.rows[:1]}, r"x has 1 rows, but its dispatch had \d+$"),
    Row("x for other experts", lambda t: {"x": t.rows.reshape(4, 8, HIDDEN)},
        "x has 4 experts of 8 rows, but its dispatch had 2 of 16", earlier=MASKED),
    Row("no plan", {"plan": None}, "plan is None, but must come from dispatch"),
    Row("the plan is text", {"plan": "plan"}, "plan is 'plan', but must come from dispatch"),

    *(Row(f"weighted={value!r}", {"weighted": value}) for value in (False, 0, None, 1, np.True_)),
    Row("weighted is a vector", lambda t: {"weighted": t.torch.ones(2)}, "Boolean value of"),
    Row("no weights, not weighted", {"weighted": False}, earlier={"topk_weights": None}),
    Row("no weights by rank", {}, earlier={"topk_weights": None, "layout": "rank"}),
    Row("no weights", {}, NO_WEIGHTS, earlier={"topk_weights": None}),

    Row("a bias", lambda t: {"bias": t.x}),
    Row("two biases", lambda t: {"bias": (t.x, t.x)}),
    Row("biases as a list", lambda t: {"bias": [t.x]}),
    Row("only the second bias", lambda t: {"bias": (None, t.x)}),
    Row("no biases", {"bias": ()}),
    Row("three biases", lambda t: {"bias": (t.x,) * 3}, "there are 3 biases, but the limit is 2"),
    Row("a bias is a number", {"bias": 1.0}, "bias is 1.0, but must be a torch tensor"),
    Row("the second bias is a number", lambda t: {"bias": (t.x, 1.0)}, r"(?<!second )bias is 1.0"),
    Row("a float32 bias", lambda t: {"bias": t.x.float()}, "bias is float32, but x is bfloat16"),
    Row("a flat bias", lambda t: {"bias": t.x[0]}, "bias has 1 dimensions, but must have 2"),
    Row("a bias to broadcast", lambda t: {"bias": t.x[:1]},
        r"bias has the shape \[1, 256\], but must have \[6, 256\]"),

    Row("out", lambda t: {"out": t.x}, ACCEPTED, AMENDS),
    Row("out with a pitch", lambda t: {"out": t.ones(TOKENS, 300)[:, :HIDDEN]}, ACCEPTED, AMENDS),
    Row("out is the bias", lambda t: dict.fromkeys(("out", "bias"), t.x), ACCEPTED, AMENDS),
    Row("out from inference mode", lambda t: {"out": t.torch.inference_mode()(t.x.clone)()},
        ACCEPTED, AMENDS),
    Row("out is text", {"out": "here"}, "out is 'here', but must be a torch tensor", AMENDS),
    Row("float32 out", lambda t: {"out": t.x.float()}, "out is float32, but x is bfloat16", AMENDS),
    Row("short out", lambda t: {"out": t.x[:5]},
        r"out has the shape \[5, 256\], but must have \[6, 256\]", AMENDS),
    Row("out is one row repeated", lambda t: {"out": t.x[:1].expand(TOKENS, HIDDEN)},
        "the rows of out overlap each other", AMENDS),
    Row("out has sliding rows", lambda t: {"out": t.x.as_strided((TOKENS, HIDDEN), (8, 1))},
        "the rows of out overlap each other", AMENDS),
    Row("out transposed", lambda t: {"out": t.ones(HIDDEN, TOKENS).T},
        "out has elements 12 bytes apart", (NO_DERIVATIVE, IN_PLACE)),
    Row("out within x", lambda t: {"out": t.rows[:TOKENS]},
        "out overlaps x", (NO_DERIVATIVE, IN_PLACE)),

    Row("ids in another order", lambda t: {"topk_idx": t.ids.flip(1)}, ACCEPTED, AMENDS),
    Row("int32 ids", lambda t: {"topk_idx": t.ids.int()}, ACCEPTED, AMENDS),
    Row("new weights", lambda t: {"topk_weights": 2 * t.weights}, ACCEPTED, AMENDS),
    Row("the first weights", lambda t: {"topk_weights": t.weights}, ACCEPTED, AMENDS,
        {"topk_weights": None}),
    Row("ids under fast", lambda t: {"topk_idx": t.ids}, NOT_EXACT, AMENDS, communicator="fast"),
    Row("weights by rank", lambda t: {"topk_weights": t.weights}, NOT_EXACT, AMENDS,
        {"layout": "rank"}),
    Row("int16 ids", lambda t: {"topk_idx": t.ids.short()},
        "topk_idx is int16, but must be int32 or int64", AMENDS),
    Row("narrow ids", lambda t: {"topk_idx": t.ids[:, :1]},
        r"topk_idx has the shape \[6, 1\], but must have \[6, 2\]", AMENDS),
    Row("float64 weights", lambda t: {"topk_weights": t.weights.double()},
        "topk_weights is float64, but must be float32", AMENDS),
    Row("short weights", lambda t: {"topk_weights": t.weights[:5]},
        r"topk_weights has the shape \[5, 2\], but must have \[6, 2\]", AMENDS),
    Row("ids of another dispatch", lambda t: {"topk_idx": (t.ids + 2) % 4},
        "has expert id 2 at token 0, slot 0, but its dispatch has no such row",
        (NO_DERIVATIVE, MADE_UP_ROUTING)),

    *(Row(f"heap={value!r}", {"heap": value}) for value in (False, None)),
    *(Row(f"num_sms={value!r}", {"num_sms": value}) for value in (1, 1000, np.int64(2))),
    *(Row(f"num_sms={value!r}", {"num_sms": value}, BAD_SMS) for value in (0, -1, 2.0, "2")),
    Row("waited", lambda t: {"waited": t.waited}, ACCEPTED, (NO_WAIT_TIMES,)),
    Row("int32 waited", lambda t: {"waited": t.waited.int()},
        "waited is int32, but must be int64", (NO_WAIT_TIMES,)),
    Row("short waited", lambda t: {"waited": t.waited[:1]},
        r"waited must have the shape \[2\]", (NO_WAIT_TIMES,)),
]
# fmt: on
