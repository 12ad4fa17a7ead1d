"""Each algorithm as its differences from the schema's defaults, which are GRPO's."""

from typing import Any

_BY_LOSS = {"metric": "validation/loss", "mode": "min"}
_OF_PAIRS = {"baseline": "none", "aggregation": "sequence_mean"}
PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "grpo": {},
    "rloo": {"algorithm": {"baseline": "leave_one_out", "scale": "none"}},
    "dr_grpo": {"algorithm": {"scale": "none", "aggregation": "constant"}},
    "dapo": {"algorithm": {"clip_high": 0.28, "dynamic_sampling": True, "overlong_buffer": "auto"}},
    "gspo": {
        "algorithm": {
            "objective": "sequence_clip",
            "clip_low": 3e-4,
            "clip_high": 4e-4,
            "aggregation": "sequence_mean",
        }
    },
    "cispo": {"algorithm": {"objective": "cispo", "clip_high": 4.0}},
    "dppo": {"algorithm": {"objective": "dppo"}},
    "sapo": {"algorithm": {"objective": "sapo", "aggregation": "sequence_mean"}},
    "gdpo": {"algorithm": {"scale": "each_reward"}},
    "reinforce_pp": {"algorithm": {"scale": "batch"}},
    "ppo": {
        "algorithm": {
            "baseline": "value",
            "scale": "batch",
            "kl_coef": 0.2,
            "kl_estimator": "k1",
            "kl_target": 6.0,
        },
        "train": {"passes": 4},
    },
    "rltt": {"algorithm": {"objective": "rltt", "aggregation": "sequence_mean", "kl_coef": 0.001}},
    "distill": {"algorithm": {"baseline": "teacher"}},
    "sft": {
        "algorithm": {"baseline": "none", "objective": "cross_entropy"},
        "checkpoint": _BY_LOSS,
    },
    "dpo": {"algorithm": {**_OF_PAIRS, "objective": "dpo"}, "checkpoint": _BY_LOSS},
    "reward_model": {
        "algorithm": {**_OF_PAIRS, "objective": "reward_model"},
        "checkpoint": _BY_LOSS,
    },
}
