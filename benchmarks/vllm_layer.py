"""vLLM's tokens a second with the fused layer, and with its own experts around the drop-in.

The model has eight of Qwen3-30B's layers, with random weights, and two ranks share one GPU under
MPS. Each way of running it gets new processes, which decode in full CUDA graphs.
"""

from __future__ import annotations

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import figures
from figures import Figures

RANKS, PROMPT_TOKENS, NEW_TOKENS, BATCHES, TURNS = 2, 512, 128, (1, 16, 64), 3
WAYS = {
    "--moe-backend ferry": {"moe_backend": "ferry"},
    "deepep_low_latency": {"all2all_backend": "deepep_low_latency", "moe_backend": "triton"},
    "deepep_v2": {"all2all_backend": "deepep_v2", "moe_backend": "triton"},
}
MODEL = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "num_hidden_layers": 8,
    "vocab_size": 4096,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
ENVIRONMENT = {
    "FERRY_DEEP_EP": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_DISABLE_PYNCCL": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "WORLD_SIZE": str(RANKS),
    "LOCAL_RANK": "0",
}


def start_engine(way: str, folder: Path) -> Any:
    from vllm import LLM

    return LLM(
        model=str(folder),
        load_format="dummy",
        skip_tokenizer_init=True,
        data_parallel_size=RANKS,
        enable_expert_parallel=True,
        distributed_executor_backend="external_launcher",
        disable_nccl_for_dp_synchronization=True,
        max_model_len=PROMPT_TOKENS + NEW_TOKENS,
        max_num_batched_tokens=1024,
        max_num_seqs=max(BATCHES),
        enable_prefix_caching=False,
        kv_cache_memory_bytes=1 << 30,
        gpu_memory_utilization=0.1,
        attention_backend="TRITON_ATTN",
        compilation_config={
            "mode": 0,
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "cudagraph_capture_sizes": list(BATCHES),
        },
        **WAYS[way],
    )


def measure(engine: Any) -> dict[str, float]:
    """Tokens a second, of both ranks."""
    import torch
    from vllm import SamplingParams

    draws = torch.Generator().manual_seed(int(os.environ["RANK"]))

    def seconds(batch: int, given: int, new: int) -> float:
        ids = torch.randint(4096, (batch, given), generator=draws).tolist()
        how = SamplingParams(max_tokens=new, ignore_eos=True, detokenize=False)
        times = []
        for _ in range(TURNS + 1):
            start = time.perf_counter()
            got = engine.generate([{"prompt_token_ids": each} for each in ids], how, use_tqdm=False)
            times.append(time.perf_counter() - start)
            if any(len(each.outputs[0].token_ids) != new for each in got):
                raise SystemExit("a request ended early")
        return statistics.median(times[1:])

    rates = {"Prefill": RANKS * 16 * PROMPT_TOKENS / seconds(16, PROMPT_TOKENS, 1)}
    for batch in BATCHES:
        rates[f"Decode, {batch} a rank"] = (
            RANKS * batch * NEW_TOKENS / seconds(batch, 1, NEW_TOKENS)
        )
    return rates


def run_ranks(way: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as name, socket.create_server(("127.0.0.1", 0)) as unused:
        folder, port = Path(name), str(unused.getsockname()[1])
        unused.close()
        (folder / "config.json").write_text(json.dumps(MODEL), encoding="utf-8")
        ranks = [
            subprocess.Popen(
                [sys.executable, sys.argv[0], f"--rank-of={way}", f"--folder={folder}"],
                # NCCL refuses two ranks on one GPU, unless it takes them for two hosts'.
                env=os.environ
                | ENVIRONMENT
                | {"RANK": str(rank), "NCCL_HOSTID": f"rank{rank}", "MASTER_PORT": port},
                stdout=sys.stderr,
            )
            for rank in range(RANKS)
        ]
        statuses = [each.wait() for each in ranks]
        if any(statuses):
            raise SystemExit(f"vLLM failed with {way}")
        rates: dict[str, float] = json.loads((folder / "0.json").read_text(encoding="utf-8"))
        return rates


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rank-of", choices=WAYS, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    figures.add_option(parser)
    arguments = parser.parse_args()
    if arguments.rank_of:
        rates = json.dumps(measure(start_engine(arguments.rank_of, arguments.folder)))
        (arguments.folder / f"{os.environ['RANK']}.json").write_text(rates, encoding="utf-8")
        return
    import one_gpu

    out = Figures(one_gpu.hardware(), arguments.json)
    for way in WAYS:
        out.add("rates", {"Back end": f"`{way}`", **run_ranks(way)})


if __name__ == "__main__":
    main()
