"""DeepEP's figures, which no script here reruns. docs/performance.md says how they were taken."""

from __future__ import annotations

# Microseconds on one H100 that eight ranks share. V1's are the best of 4 to 16 SMs, and V2's of 4
# to 14.
V1 = {"Rank, FP8 dispatch": 1687, "Rank, BF16 dispatch": 3354, "Rank, combine": 3009}
V2 = {
    "Rank, FP8 dispatch": 1550,
    "Rank, BF16 dispatch": 2899,
    "Rank, combine": 2906,
    "Expert, FP8 dispatch": 1800,
    "Expert, BF16 dispatch": 3343,
    "Expert, fast combine": 3367,
}
# Microseconds for a layout, a dispatch and a combine, eager and back to back with set_num_sms(14),
# by the number of tokens.
V1_ROUND_TRIP = {64: 229, 512: 923}
# Microseconds for a round trip with the ranks run one after another, by the number of tokens.
V1_DECODE = {1: 31, 16: 36, 128: 60}
# The GB/s that DeepEP publishes for V1 on H800s with 400 Gb/s NICs, by ranks.
V1_PUBLISHED = {8: {"dispatch": 153, "combine": 158}, 64: {"dispatch": 51, "combine": 50}}
