"""TRL's and verl's names for our keys, for error messages and for the manual.

TRL's are the fields of `GRPOConfig` and the arguments of `GRPOTrainer` in 1.20. verl's are the keys
of its `ppo_trainer` config in 0.8, without `actor_rollout_ref.` in front.
"""

from typing import NamedTuple


class Names(NamedTuple):
    """One of our keys, the others' names for it with spaces between, and any difference."""

    ours: str
    trl: str
    verl: str
    note: str = ""


NAMES = [
    Names("run.dir", "output_dir", "trainer.default_local_dir"),
    Names("run.seed", "seed", "data.seed"),
    Names(
        "run.resume_from",
        "resume_from_checkpoint",
        "trainer.resume_from_path",
        "Only for a fork: the same command resumes",
    ),
    Names("run.deterministic", "full_determinism", ""),
    Names("run.loggers", "report_to", "trainer.logger"),
    Names("model.name", "model", "model.path"),
    Names("model.dtype", "bf16", "rollout.dtype"),
    Names("model.lora.rank", "peft_config", "model.lora_rank"),
    Names("model.lora.alpha", "", "model.lora_alpha"),
    Names("model.lora.targets", "", "model.target_modules"),
    Names("model.lora.init", "", "model.lora_adapter_path"),
    Names("data.train", "train_dataset", "data.train_files"),
    Names("data.validation", "eval_dataset", "data.val_files"),
    Names("data.prompt_field", "", "data.prompt_key"),
    Names("data.max_prompt_tokens", "", "data.max_prompt_length rollout.prompt_length"),
    Names("data.overlong", "", "data.filter_overlong_prompts data.truncation", "None is ever cut"),
    Names("data.shuffle", "shuffle_dataset", "data.shuffle"),
    Names("data.chat_template", "", "model.custom_chat_template", "A file"),
    Names("data.template_args", "chat_template_kwargs", "data.apply_chat_template_kwargs"),
    Names(
        "environment.tools",
        "tools",
        "rollout.multi_turn.tool_config_path rollout.multi_turn.function_tool_path",
        "A list of file.py:function, or of verl's files",
    ),
    Names("environment.factory", "environment_factory", "", "As file.py:Class"),
    Names(
        "environment.max_turns",
        "max_tool_calling_iterations",
        "rollout.multi_turn.max_assistant_turns",
        "One more than TRL's",
    ),
    Names("environment.max_result_characters", "", "rollout.multi_turn.max_tool_response_length"),
    Names("environment.parser", "", "rollout.multi_turn.format"),
    Names("rewards", "reward_funcs", "custom_reward_function.path", "As file.py:function"),
    Names("rewards.model", "", "reward.reward_model.model_path", "In TRL, a name in reward_funcs"),
    Names("rewards.weight", "reward_weights", ""),
    Names(
        "algorithm.name",
        "loss_type importance_sampling_level",
        "algorithm.adv_estimator actor.policy_loss.loss_mode",
    ),
    Names(
        "algorithm.aggregation",
        "",
        "actor.loss_agg_mode",
        "TRL's losses dapo, grpo and dr_grpo have token_mean, sequence_mean and constant",
    ),
    Names(
        "algorithm.scale",
        "scale_rewards multi_objective_aggregation",
        "algorithm.norm_adv_by_std_in_grpo",
        "TRL's normalize_then_sum is each_reward",
    ),
    Names("algorithm.clip_low", "epsilon", "actor.clip_ratio_low actor.clip_ratio"),
    Names("algorithm.clip_high", "epsilon_high", "actor.clip_ratio_high"),
    Names("algorithm.dual_clip", "delta", "actor.clip_ratio_c"),
    Names(
        "algorithm.sapo_temperatures",
        "sapo_temperature_pos sapo_temperature_neg",
        "actor.tau_pos actor.tau_neg",
    ),
    Names(
        "algorithm.kl_coef",
        "beta",
        "actor.kl_loss_coef actor.use_kl_loss algorithm.kl_ctrl.kl_coef",
        "0 turns KL off",
    ),
    Names(
        "algorithm.kl_estimator", "", "actor.kl_loss_type algorithm.kl_penalty", "low_var_kl is k3"
    ),
    Names("algorithm.kl_target", "", "algorithm.kl_ctrl.target_kl"),
    Names("algorithm.teacher", "", "distillation.teacher_models", "One teacher for all rows"),
    Names("algorithm.teacher_coef", "", "distillation.distillation_loss_coef"),
    Names("algorithm.entropy_coef", "entropy_coef", "actor.entropy_coeff"),
    Names("algorithm.entropy_target", "entropy_target use_adaptive_entropy", "", "null is off"),
    Names("algorithm.entropy_coef_delta", "entropy_coef_delta", "", "For a step, not an update"),
    Names("algorithm.entropy_coef_max", "entropy_coef_max", ""),
    Names(
        "algorithm.importance_cap",
        "vllm_importance_sampling_clip_max vllm_importance_sampling_correction",
        "algorithm.rollout_correction.rollout_is_threshold",
        "As in TRL's modes that truncate. null turns it off",
    ),
    Names(
        "algorithm.importance_level",
        "vllm_importance_sampling_mode",
        "algorithm.rollout_correction.rollout_is algorithm.rollout_correction.rollout_rs",
        "TRL's default is sequence, with an importance_mask of [0, 3]",
    ),
    Names(
        "algorithm.importance_mask",
        "vllm_importance_sampling_clip_min",
        "algorithm.rollout_correction.rollout_rs_threshold",
        "Both bounds, as in TRL's modes that mask",
    ),
    Names("algorithm.router_aux_coef", "router_aux_loss_coef", "", "0 by default"),
    Names("algorithm.mask_truncated", "mask_truncated_completions", ""),
    Names("algorithm.dynamic_sampling", "", "algorithm.filter_groups.enable"),
    Names("rollout.engine", "use_vllm", "rollout.name"),
    Names("rollout.layout", "vllm_mode", "hybrid_engine", "colocate is resident, server separate"),
    Names("rollout.sleep", "vllm_enable_sleep_mode", "rollout.free_cache_engine"),
    Names("rollout.memory_share", "vllm_gpu_memory_utilization", "rollout.gpu_memory_utilization"),
    Names(
        "rollout.tensor_parallel", "vllm_tensor_parallel_size", "rollout.tensor_model_parallel_size"
    ),
    Names("rollout.vllm", "", "rollout.engine_kwargs.vllm"),
    Names(
        "rollout.prompts_per_step",
        "generation_batch_size",
        "data.train_batch_size",
        "TRL counts completions, so divide by num_generations",
    ),
    Names("rollout.group_size", "num_generations", "rollout.n"),
    Names(
        "rollout.max_new_tokens",
        "max_completion_length",
        "data.max_response_length rollout.response_length",
    ),
    Names("rollout.top_p", "top_p", "rollout.top_p"),
    Names("rollout.top_k", "top_k", "rollout.top_k", "null, not 0 or -1, turns it off"),
    Names("train.steps", "max_steps", "trainer.total_training_steps", "Batches, not updates"),
    Names("train.epochs", "num_train_epochs", "trainer.total_epochs"),
    Names("train.learning_rate", "learning_rate", "actor.optim.lr"),
    Names("train.schedule", "lr_scheduler_type", "actor.optim.lr_scheduler_type"),
    Names("train.warmup_steps", "warmup_steps", "actor.optim.lr_warmup_steps"),
    Names("train.warmup_ratio", "", "actor.optim.lr_warmup_steps_ratio"),
    Names("train.betas", "adam_beta1 adam_beta2", "actor.optim.betas"),
    Names("train.epsilon", "adam_epsilon", ""),
    Names("train.max_grad_norm", "max_grad_norm", "actor.grad_clip actor.optim.clip_grad"),
    Names(
        "train.minibatches",
        "steps_per_generation gradient_accumulation_steps",
        "actor.ppo_mini_batch_size",
        "The updates in a batch: TRL's first over its second, or verl's batch size over this",
    ),
    Names("train.passes", "num_iterations", "actor.ppo_epochs"),
    Names(
        "train.microbatch_tokens",
        "per_device_train_batch_size",
        "actor.ppo_max_token_len_per_gpu actor.ppo_micro_batch_size_per_gpu",
        "In tokens, and chosen for you by default",
    ),
    Names("train.rematerialize", "gradient_checkpointing", "model.enable_gradient_checkpointing"),
    Names("validation.every_steps", "eval_steps", "trainer.test_freq"),
    Names("validation.samples", "num_generations_eval", "rollout.val_kwargs.n"),
    Names("validation.temperature", "", "rollout.val_kwargs.temperature"),
    Names("checkpoint.every_steps", "save_steps", "trainer.save_freq"),
    Names("checkpoint.keep_latest", "save_total_limit", "trainer.max_actor_ckpt_to_keep"),
    Names("checkpoint.metric", "metric_for_best_model", ""),
    Names("checkpoint.mode", "greater_is_better", ""),
    Names("cluster.processes", "", "trainer.nnodes"),
]


UNSUPPORTED = {
    "off_policy_mask_threshold": (
        "algorithm.importance_level: geometric with a mask drops episodes of either advantage"
    ),
    "top_entropy_quantile": "Every sampled token is trained on",
    "entropy_coef_min": "Under algorithm.entropy_target, the bonus's weight may fall to 0",
    "sync_ref_model ref_model_sync_steps ref_model_mixup_alpha": (
        "The reference is the initial model. A new stage, with model.name=RUN, takes a new one"
    ),
    "min_p repetition_penalty generation_kwargs": (
        "Training can change its sampling only by rollout.temperature, top_p and top_k"
    ),
    "optim optim_args optimizers": "The optimizer is AdamW",
    "push_to_hub hub_model_id": "Upload the folder that `grpojax export` writes",
}
"""Keys of TRL's that have no counterpart, with what holds here instead."""


def translate(key: str) -> str | None:
    """Say what we call a key of TRL's or verl's, in whichever section it was put."""
    parts = key.split(".")
    for theirs, instead in UNSUPPORTED.items():
        if {parts[-1], f"{parts[-1]}s"} & set(theirs.split()):
            return f"It is not supported. {instead}."
    for start in range(len(parts)):
        tail = ".".join(parts[start:])
        for names in NAMES:
            for whose, theirs in (("TRL", names.trl), ("verl", names.verl)):
                if any(_means(tail, name) for name in theirs.split()):
                    note = f" {names.note}." if names.note else ""
                    return f"{whose}'s {tail} is {names.ours} here.{note}"
    return None


def _means(tail: str, name: str) -> bool:
    """A lone word such as `path` or `name` is too common to stand for a longer key."""
    is_telling = "." in tail or "_" in tail or tail in ("lr", "n", "nnodes")
    return tail == name or (is_telling and name.endswith(f".{tail}"))
