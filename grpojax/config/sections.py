"""Config keys, with their types, defaults and meanings. docs/configuration.md is made of them."""

from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _all_linear(value: Any) -> Any:
    named = [value] if value == "all-linear" else value
    if isinstance(named, list) and "all-linear" in named:
        return [*get_args(Projection), *(name for name in named if name != "all-linear")]
    return value


_Number = BeforeValidator(_no_boolean)
Count = Annotated[int, Field(ge=1), _Number]
Natural = Annotated[int, Field(ge=0), _Number]
Positive = Annotated[float, Field(gt=0), _Number]
NonNegative = Annotated[float, Field(ge=0), _Number]
Share = Annotated[float, Field(ge=0, le=1), _Number]
Decay = Annotated[float, Field(ge=0, lt=1), _Number]
Auto = Literal["auto"]
Projection = Literal[
    "q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj",
    "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", "out_proj",
    "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "per_layer_input_gate", "per_layer_projection",
]  # fmt: skip
Target = Literal[Projection, "experts", "kv_b_proj"]


class Section(BaseModel):
    """A frozen group of keys that refuses any other."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class RunConfig(Section):
    """Where a run is kept, and when it stops."""

    dir: str = "runs/run"
    """The run folder. A config file's default is `runs/<its name>` in the working folder.

    It may be a bucket's URL, and may hold `{overrides}`.
    """
    seed: Natural = 42
    """Every random choice derives from this."""
    stop_after: Count | None = None
    """Save and stop after this step. The plan and the schedule stay as they are."""
    time_limit_minutes: Positive | None = None
    """Save and exit with status 75 before this start has run so long."""
    stall_minutes: Positive | None = 10
    """Exit when one wait for the devices has lasted so long. Compiling does not count."""
    resume_from: str | None = None
    """A checkpoint or a run folder to continue in this folder, with settings that may differ."""
    deterministic: bool = False
    """On GPUs, also choose deterministic kernels. CPU runs always are."""
    keep_groups: Natural | Literal["all"] = 8
    """Groups of each step written to `samples/`."""
    loggers: list[Literal["tensorboard", "wandb", "mlflow"]] = []
    """Where metrics go besides `metrics.jsonl`."""
    own_loop: bool = False
    """`grpojax.Trainer` sets this, and `grpojax train` refuses such a run."""


class LoraConfig(Section):
    """Train low-rank adapters and freeze the rest."""

    rank: Count = 16
    """The adapters' rank."""
    alpha: Positive = 32
    """An adapter's output is scaled by alpha / rank."""
    targets: Annotated[list[Target], Field(min_length=1), BeforeValidator(_all_linear)] = list(
        get_args(Projection)[:7]
    )
    """The projections that get adapters. The default, or `all-linear`, is all that the model has.

    Gated DeltaNet's are `in_proj_{qkv,z,b,a}` and `out_proj`. The head gets none.
    A mixture's experts get them only by name, as in `[all-linear, experts]`. So does latent
    attention's `kv_b_proj`, whose adapter vLLM does not apply.
    """
    init: str | None = None
    """A PEFT adapter to start from. It sets rank, alpha and targets."""
    revision: str | None = None
    """That adapter's hub branch, tag or commit."""


class ModelConfig(Section):
    """The model to train."""

    name: str
    """A hub id, a model's folder, a run's folder, or `RUN/checkpoints/N`."""
    revision: str | None = None
    """A hub branch, tag or commit. A run's stored config has the commit that it used."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """The compute type; `auto` is bfloat16 on GPUs. Trained weights are always float32."""
    loops: Count | None = None
    """How often a looped model runs its layers; null takes the checkpoint's own."""
    quantize: Literal["nf4"] | None = None
    """Hold the frozen projections in 4 bits. Needs `model.lora`."""
    lora: LoraConfig | None = None
    vision: bool | Auto = "auto"
    """Load the vision tower. `auto` does, but for Qwen3.5 only if the rows have images."""
    freeze_vision: bool = True
    """Keep the vision tower and its projection as they are. `false` trains them too."""


class DataConfig(Section):
    """The rows, and how they become prompts."""

    train: Any
    """A file, folder, glob, `{hub, config, split, revision}`, `{task, ...}`, or a list of them.

    `{source, name, weight}` around each makes a mixture.
    """
    validation: Any = None
    """The same, or a number of prompts to hold out of `train`."""
    transform: str | None = None
    """`file.py:function` that maps each row first, or drops it by returning None."""
    prompt_field: str = "auto"
    """`auto` takes `prompt`, else the only one of `messages`, `question` and `problem`."""
    answer_field: str = "auto"
    """`auto` tries `answer`, `ground_truth`, `reward_model.ground_truth`, `solution`."""
    chat: bool = True
    """A string prompt becomes a user message, if the model has a chat template."""
    prefill: bool = False
    """Continue a final assistant message. Otherwise one is refused, as it may be the answer."""
    system_prompt: str | None = None
    """Put in front of each conversation that has no system message."""
    chat_template: str | None = None
    """A Jinja file that replaces the model's chat template. Exports carry it."""
    template_args: dict[str, Any] = {}
    """Passed to the chat template, such as `enable_thinking`."""
    processor_args: dict[str, Any] = {}
    """Passed to the image processor, such as `do_image_splitting` or `max_pixels`."""
    max_prompt_tokens: Count = 1024
    """The longest prompt allowed."""
    overlong: Literal["error", "drop"] = "error"
    """Refuse longer prompts, or drop them and say how many."""
    shuffle: bool = True
    """Reshuffle the rows each epoch."""


class RewardConfig(Section):
    """One entry of the `rewards` list. A bare string is short for `{function: it}`."""

    function: str | None = None
    """A built-in name, `file.py:function` or `package.module:function`."""
    model: str | None = None
    """In place of `function`: a classifier with one label, as a hub id, a folder or a run."""
    revision: str | None = None
    """That model's hub branch, tag or commit."""
    overlong: Literal["error", "cut"] = "error"
    """At a text past that model's context, stop the run, or score the text's end and count it."""
    name: str | None = None
    """Its name in the logs; the function's or the model's own by default."""
    weight: Annotated[float, _Number] = 1.0
    """Its factor in the total reward."""
    sources: Annotated[list[str], Field(min_length=1)] | None = None
    """Only for the rows of these named sources, or `data_source` values; all by default."""
    args: dict[str, Any] = {}
    """Further keywords for the function."""
    factory: bool = False
    """Call `function` with `args` to get the reward function."""
    as_messages: bool = False
    """Give a function of TRL's kind lists of messages, also where the rows' prompts are text."""
    workers: Natural | Auto = "auto"
    """Processes that share its calls; 0 is the trainer's. `auto` is 0, but up to 8 for `math`.

    For `code` it is the solutions that run at once, and `auto` is twice the cores, up to 32.
    """
    timeout_seconds: Positive = 600
    """The deadline for one batch. Past it the run saves and stops."""

    @model_validator(mode="before")
    @classmethod
    def _from_string(cls, value: Any) -> Any:
        return {"function": value} if isinstance(value, str) else value

    @property
    def reference(self) -> str:
        """The function, or else the model."""
        return self.function or self.model or ""


class FunctionConfig(Section):
    """A function with further keywords. Without any, `file.py:function` alone will do."""

    function: str
    """`file.py:function` or `package.module:function`."""
    args: dict[str, Any] = {}
    """Further keywords for the function."""


class RolloutConfig(Section):
    """How completions are sampled, and where."""

    engine: Literal["auto", "jax", "vllm"] = "auto"
    """`auto` is vLLM on a GPU host that has it, else JAX. A resumed run keeps its choice."""
    layout: Literal["auto", "inline", "separate", "resident"] = "auto"
    """In the trainer's process (JAX only), on devices of its own, or on the trainer's in turns."""
    devices: Count | Annotated[list[Natural], Field(min_length=1)] | Auto = "auto"
    """How many of the visible GPUs the engines get, or which. On CPUs, how many processes."""
    tensor_parallel: Count | Auto = "auto"
    """Devices for each engine replica. `auto` goes by the cache that vLLM needs for a batch."""
    kv_cache: Literal["auto", "fp8"] = "auto"
    """The type of vLLM's keys and values. `auto` is the model's; `fp8` holds twice the tokens."""
    cpu_cores: Count | None = None
    """Keep this many CPU cores for the engines, and the rest for the trainer."""
    memory_share: Annotated[float, Field(gt=0, lt=0.9)] | Auto = "auto"
    """A resident engine's share of each GPU. `auto`: all that is free if it sleeps, else 0.35."""
    sleep: bool | Auto = "auto"
    """A resident engine frees its memory while the trainer works. `auto`: vLLM on GPUs does."""
    offload: bool | Auto = "auto"
    """The trainer's state waits in host memory during rollouts. `auto`: if the engine needs it."""
    python: str | None = None
    """The worker's interpreter. Its environment needs only vLLM."""
    prompts_per_step: Count = 8
    """Groups in a step."""
    group_size: Count = 8
    """Completions in a group."""
    max_new_tokens: Count = 512
    """The most tokens after a prompt, tools' results included. Unset, it fits given answers."""
    stop: list[Annotated[str, Field(min_length=1)]] = []
    """Strings that end a turn, which keeps the token that completes one."""
    temperature: Positive = 1.0
    """Logits are divided by this, in the engine and in the learner."""
    top_p: Annotated[float, Field(gt=0, le=1), _Number] = 1.0
    """Sample from the likeliest tokens that hold this much. The learner normalizes over them."""
    top_k: Annotated[int, Field(ge=1, le=2048), _Number] | None = None
    """Sample from this many of the likeliest tokens at most. With `top_p`, null is 512."""
    max_staleness: Natural = 0
    """The most policy versions by which a trained token may lag."""
    slice_tokens: Count | Auto | None = None
    """The most that a completion grows in one round. `auto`: the least that staleness allows."""
    lockstep: bool | Auto = "auto"
    """Episodes take their turns together, which repeats. `auto`: on CPUs, or if deterministic."""
    max_logprob_gap: Positive | Auto = "auto"
    """Stop at a larger mean gap to the learner. `auto`: 0.01; bfloat16 0.15; an fp8 cache 0.3."""
    timeout_seconds: Positive = 1800
    """A worker that neither answers nor samples a token for this long counts as hung."""
    max_restarts: Natural = 3
    """Restarts of a dead or hung worker for one request, before the run saves and stops."""
    vllm: dict[str, Any] = {}
    """Passed to `vllm.LLM`, but for what other keys set."""

    @property
    def most_candidates(self) -> int | None:
        """The top-k that applies. Top-p needs one, since each token's set is stored."""
        return self.top_k or (512 if self.top_p < 1 else None)

    @property
    def round_tokens(self) -> int:
        """The most that a completion grows in one round."""
        if self.slice_tokens == "auto":
            return self.least_slice
        return min(self.slice_tokens or self.max_new_tokens, self.max_new_tokens)

    @property
    def rounds(self) -> int:
        """The rounds that the longest completion takes."""
        return -(-self.max_new_tokens // self.round_tokens)

    @property
    def least_slice(self) -> int:
        """The shortest slices in which the longest completion ends before it is too stale."""
        return -(-self.max_new_tokens // (self.max_staleness + 1))

    @property
    def is_sliced(self) -> bool:
        """Whether a completion may take several rounds."""
        return self.round_tokens < self.max_new_tokens

    @property
    def width(self) -> int:
        """The devices of a replica, which is one until a plan decides otherwise."""
        return 1 if self.tensor_parallel == "auto" else self.tensor_parallel


class MeshConfig(Section):
    """How the trainer's devices are arranged."""

    replica: Count | Auto = "auto"
    """Copies of the weights. With `fsdp` also `auto`, each host gets one if that fits."""
    fsdp: Count | Auto = "auto"
    """Devices that split the weights and the batch; `auto` takes all that are left."""
    context: Count | Auto = "auto"
    """Devices that share each row's tokens, and split weights too. `auto`: the fewest that fit."""
    tensor: Count = 1
    """Devices that split each layer's heads and MLP."""


class TrainConfig(Section):
    """The optimizer and the length of the run."""

    steps: Count | None = None
    """The number of steps. Set this or `epochs`; with neither, one epoch."""
    epochs: Positive | None = None
    """Plans floor(epochs × rows / prompts_per_step) steps."""
    learning_rate: Positive = 1e-6
    """AdamW's peak learning rate."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate decays after warm-up. No step has a rate of 0."""
    warmup_steps: Natural = 0
    """Steps over which the rate rises to its peak."""
    warmup_ratio: Share = 0.0
    """The same as a share of the planned steps, rounded up."""
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    """Adam's decay rates."""
    epsilon: Positive = 1e-8
    """Adam's ε."""
    weight_decay: NonNegative = 0.0
    """Decoupled weight decay, on every trainable tensor."""
    max_grad_norm: Positive | None = 1.0
    """Clip the gradient to this global norm."""
    minibatches: Count = 1
    """Optimizer updates that one pass over a step's batch makes."""
    passes: Count = 1
    """Passes over each step's batch."""
    microbatch_tokens: Count | Auto = "auto"
    """Tokens in one packed row. It changes memory, and the result only by rounding."""
    rematerialize: bool | Literal["partly", "fully", "offload"] | Auto = "auto"
    """Compute each layer again in the backward pass. `auto` takes the fastest way that fits.

    `partly` keeps those of its products for which the GPUs have room, and `fully` not even
    attention's results. `offload` also moves the layers' inputs to host memory.
    """
    mesh: MeshConfig = MeshConfig()


class ValidationConfig(Section):
    """Scoring held-out rows. With validation data it always runs at step 0 and at the end."""

    every_steps: Count | None = None
    """Also validate at this period."""
    samples: Count = 1
    """Completions for each row."""
    temperature: NonNegative = 0.0
    """0 is greedy."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample from the likeliest tokens that hold this much probability."""
    top_k: Count | None = None
    """Sample from this many of the likeliest tokens."""
    max_new_tokens: Count | None = None
    """The longest completion; `rollout.max_new_tokens` by default."""
    pass_reward: str | None = None
    """The reward that decides pass@k, by reaching 1; the first function by default."""


class CheckpointConfig(Section):
    """When to save, and what to keep. A run always saves when it ends or stops."""

    every_steps: Count | None = None
    """Save at this period."""
    every_minutes: Positive | None = 15
    """Save when the last save is this old."""
    keep_latest: Count = 2
    """The newest checkpoints to keep."""
    keep_best: Natural = 0
    """The best checkpoints to keep as well."""
    metric: str = "validation/reward"
    """What ranks checkpoints: a key of `validation.jsonl` or `metrics.jsonl`."""
    mode: Literal["max", "min"] = "max"
    """Whether more or less is better."""

    @property
    def is_ranked(self) -> bool:
        """Whether the user has asked for `metric` at all."""
        return bool(self.keep_best) or self.metric not in ("validation/reward", "validation/loss")


class ClusterConfig(Section):
    """Several hosts. Under `srun` and in a Kubernetes JobSet, the first three are found unasked."""

    coordinator: Annotated[str, Field(pattern=r"^.+:\d{1,5}$")] | None = None
    """`host:port` of process 0."""
    processes: Count | None = None
    """The number of trainer processes, one for each host. 1 keeps this one alone."""
    process_id: Natural | None = None
    """This process's number."""
    heartbeat_seconds: Count = 60
    """How soon the others give up on a process that died."""
    connect_seconds: Count = 300
    """How long a start waits for the other hosts, before it names those that are missing."""
    certificate: str | None = None
    """A PEM file with a key and its certificate. The coordinator admits only hosts that have it."""
