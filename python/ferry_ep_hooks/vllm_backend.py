"""Adds ``--moe-backend ferry`` to vLLM, as one of its back ends that dispatch and combine."""

from __future__ import annotations

from weakref import WeakValueDictionary

from ferry_ep_hooks import when_imported
from ferry_ep_hooks.sleep import set_asleep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

NAME = "ferry"
_EXPERTS = "ferry_ep.vllm_experts:FerryExperts"
_MOE = "vllm.model_executor.layers.fused_moe"
_UNSUPPORTED = {
    "use_ubatching": "--enable-dbo",
    "enable_elastic_ep": "--enable-elastic-ep",
    "enable_fault_tolerance": "--enable-fault-tolerance",
}

communicators: WeakValueDictionary[object, Any] = WeakValueDictionary()
"""Those of the layers, in the order in which every rank made them."""


def set_layers_asleep(reason: str, asleep: bool) -> None:
    set_asleep(list(communicators.values()), reason, asleep)


def install() -> None:
    when_imported("vllm.config.kernel", _accept_name)
    when_imported("vllm.config.speculative", _refuse_other_drafts)
    when_imported(f"{_MOE}.oracle.base", _offer_experts)
    when_imported(f"{_MOE}.oracle.unquantized", _as_triton("map_unquantized_backend"))
    when_imported(f"{_MOE}.oracle.fp8", _as_triton("_resolve_fp8_backend"))
    when_imported(f"{_MOE}.prepare_finalize.passthrough", _adapt_passthrough)


def _experts_class() -> Any:
    import pkgutil

    return pkgutil.resolve_name(_EXPERTS)


def _accept_name(kernel: Any) -> None:
    validate, bind = kernel.validate_moe_backend, kernel.bind_passthrough_all2all_backend

    def bind_for_ferry(backend: str, parallel: Any) -> None:
        if backend != NAME:
            bind(backend, parallel)
            return
        flags = [flag for name, flag in _UNSUPPORTED.items() if getattr(parallel, name)]
        if parallel.all2all_backend not in ("allgather_reducescatter", "passthrough"):
            flags.append("--all2all-backend")
        if flags:
            raise ValueError(
                f"--moe-backend {NAME} dispatches and combines by itself, and does not go with "
                f"{' or '.join(flags)}. Leave out one or the other"
            )
        parallel.all2all_backend = "passthrough"

    kernel.validate_moe_backend = lambda name: None if name == NAME else validate(name)
    kernel.bind_passthrough_all2all_backend = bind_for_ferry


def _refuse_other_drafts(speculative: Any) -> None:
    """A draft model shares its target's all-to-all back end."""
    usual = speculative.SpeculativeConfig.apply_draft_overrides

    def check(draft: Any, target: Any) -> Any:
        names = {draft.moe_backend, target.kernel_config.moe_backend} - {None}
        if NAME in names and len(names) > 1:
            raise ValueError(
                f"--moe-backend {NAME} must serve both the model and its draft. Leave moe_backend "
                "out of --speculative-config"
            )
        return usual(draft, target)

    speculative.SpeculativeConfig.apply_draft_overrides = check


def _as_triton(function: str) -> Callable[[Any], None]:
    """Under Triton's name, vLLM leaves the weights as checkpoints store them."""

    def adapt(oracle: Any) -> None:
        usual = getattr(oracle, function)
        setattr(oracle, function, lambda name: usual("triton" if name == NAME else name))

    return adapt


def _offer_experts(base: Any) -> None:
    usual = base.MoEKernelOracle.return_or_raise

    def choose(oracle: Any, *args: Any, **keywords: Any) -> Any:
        if oracle.moe_config.moe_backend == NAME:
            keywords |= {"kernel_classes": [_experts_class()], "backend_name": NAME}
        return usual(oracle, *args, **keywords)

    base.MoEKernelOracle.return_or_raise = choose


def _adapt_passthrough(passthrough: Any) -> None:
    usual = passthrough.PassThroughPrepareAndFinalize.post_init_setup

    def set_up(stages: Any, experts: Any) -> None:
        if experts.moe_config.moe_backend == NAME:
            _refuse_other_experts(experts)
            if experts.moe_config.skip_final_all_reduce:
                _leave_reduction_to_model(stages)
        usual(stages, experts)

    passthrough.PassThroughPrepareAndFinalize.post_init_setup = set_up


def _refuse_other_experts(experts: Any) -> None:
    """Some quantisations ignore ``--moe-backend``. They would add up only this rank's experts."""
    if not isinstance(experts, _experts_class()):
        raise ValueError(
            f"--moe-backend {NAME} takes unquantised experts, or FP8 in blocks of 128 x 128, "
            f"but this model's quantisation needs {type(experts).__name__}"
        )


def _leave_reduction_to_model(stages: Any) -> None:
    """Some models, such as DeepSeek-V3.2, add up the tensor-parallel ranks' outputs themselves.

    vLLM then asserts that the outputs are partial sums. With one such rank, a whole sum is one too.
    """
    from vllm.distributed import get_tensor_model_parallel_world_size

    if get_tensor_model_parallel_world_size() > 1:
        raise ValueError(
            f"--moe-backend {NAME} gives whole sums, but this model would add them up again over "
            "its tensor-parallel ranks. Use --data-parallel-size in place of --tensor-parallel-size"
        )
    stages.output_is_reduced = lambda: False
