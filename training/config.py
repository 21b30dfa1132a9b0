"""Every setting of the trainer. docs/trainer-config.md is generated from these classes."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PositiveFloat, model_validator


def _none_empty(paths: tuple[str, ...]) -> tuple[str, ...]:
    if "" in paths:
        raise ValueError("a path is empty, as when a shell variable is not set. Give a path, or [] for none")
    return paths


OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str) else value or ())
Paths = Annotated[tuple[str, ...], OneOrMore, AfterValidator(_none_empty)]
Names = Annotated[tuple[str, ...], OneOrMore]
Location = Annotated[str, BeforeValidator(lambda value: "" if value is None else value)]  # empty when not set
Family = Literal["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3"]
Projection = Literal["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
FAMILY_OPTIONS = {
    "window": ("mistral", "qwen2", "qwen3", "gemma2", "gemma3"),
    "full_layers": ("qwen2", "qwen3", "gemma2", "gemma3"),
    "window_rope_theta": ("gemma3",),
    "query_scalar": ("gemma2", "gemma3"),
    "attention_cap": ("gemma2",),
    "logit_cap": ("gemma2", "gemma3"),
}


def setting(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class RopeScaling(Section):
    """`factor` alone is linear scaling. With the other three keys it is Llama 3's."""

    factor: float = Field(gt=0)
    low_freq_factor: float = Field(0, ge=0)
    high_freq_factor: float = Field(0, ge=0)
    original_max_position_embeddings: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _all_or_none(self) -> Self:
        llama3 = (self.low_freq_factor, self.high_freq_factor, self.original_max_position_embeddings)
        if any(llama3) and not all(llama3):
            raise ValueError(f"give factor alone, or all of {', '.join(type(self).model_fields)}")
        return self


class Model(Section):
    family: Family = setting("llama", "Whose block to use: `llama`, `mistral`, `qwen2`, `qwen3`, `gemma2`, `gemma3`.")
    width: int = setting(128, "Size of the residual stream.", gt=0)
    layers: int = setting(4, "Decoder blocks.", gt=0)
    heads: int = setting(4, "Query heads.", gt=0)
    kv_heads: int = setting(4, "Key and value heads. Fewer than `heads` gives grouped-query attention.", gt=0)
    head_dim: int = setting(32, "Size of one head.", gt=0, multiple_of=2)
    mlp_width: int = setting(320, "Hidden size of the gated MLP.", gt=0)
    vocab: int = setting(0, "Embedding rows. 0 takes the tokenizer's size, rounded up to a multiple of 128.", ge=0)
    tie_embeddings: bool = setting(True, "Use the embedding table as the output layer.")
    norm_eps: float = setting(1e-5, "Epsilon of RMSNorm.", gt=0)
    rope_theta: float = setting(10_000.0, "Base of the rotary embedding.", gt=0)
    rope_scaling: RopeScaling | None = setting(None, "`factor` for linear scaling, or the four keys of Llama 3's.")
    window: int | None = setting(None, "Positions that a token sees under a sliding window, itself included.", gt=0)
    full_layers: tuple[int, ...] = setting((), "The layers, from 0, that attend without the window.")
    window_rope_theta: float | None = setting(None, "Gemma 3's rotary base for the layers with a window.", gt=0)
    query_scalar: int | None = setting(None, "Divide attention scores by its root. Default: `head_dim`.", gt=0)
    attention_cap: float | None = setting(None, "Soft cap on attention scores.", gt=0)
    logit_cap: float | None = setting(None, "Soft cap on logits.", gt=0)

    @property
    def is_gemma(self) -> bool:
        return self.family in ("gemma2", "gemma3")

    @property
    def windowed(self) -> list[bool]:
        """For each layer, whether it attends through the sliding window."""
        return [bool(self.window) and layer not in self.full_layers for layer in range(self.layers)]

    @model_validator(mode="after")
    def _heads_form_groups(self) -> Self:
        if self.heads % self.kv_heads:
            raise ValueError(f"heads ({self.heads}) must be a multiple of kv_heads ({self.kv_heads})")
        return self

    @model_validator(mode="after")
    def _options_suit_the_family(self) -> Self:
        """Otherwise transformers would compute something else from the exported model."""
        for option, families in FAMILY_OPTIONS.items():
            if getattr(self, option) and self.family not in families:
                raise ValueError(f"{option} needs one of the families {', '.join(families)}, not {self.family}")
        return self


class Lora(Section):
    rank: int = setting(0, "Rank of the adapters. 0 trains every weight.", ge=0)
    alpha: float = setting(16.0, "Adapters are scaled by `alpha / rank`.", gt=0)
    targets: tuple[Projection, ...] = setting(
        ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
        "The projections that get an adapter.",
        min_length=1,
    )

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


class Data(Section):
    train: Paths = setting((), "Sources: each a file, folder, glob, folder of shards or Hugging Face dataset.")
    weights: tuple[PositiveFloat, ...] = setting((), "Each source's share of the rows. Default: by its size.")
    eval: Paths = setting((), "Held-out sources. Without them, the end of each file of `train` is held out.")
    holdout: float = setting(0.01, "The share of `train` to hold out when there is no `eval`.", gt=0, lt=1)
    tokenizer: str | None = setting(None, "`bytes`, or a Hugging Face name or folder. Default: the model's or shards'.")
    text_field: Names = setting((), "The field of a record that holds its text, or several to try. Default: `text`.")
    skip_bad: bool = setting(False, "Skip and count bad records, instead of stopping at the first.")
    pack: bool = setting(True, "Fill rows with several conversations, and mask attention between documents.")

    @model_validator(mode="after")
    def _a_weight_for_each_source(self) -> Self:
        if self.weights and len(self.weights) != len(self.train):
            raise ValueError(
                f"give one of weights for each source in train: {len(self.train)}, not {len(self.weights)}"
            )
        return self


class Optimizer(Section):
    name: Literal["adamw", "muon"] = setting("adamw", "`muon` takes the layers' matrices, and leaves AdamW the rest.")
    lr: float = setting(3e-4, "Peak learning rate.", gt=0)
    muon_rms: float = setting(0.2, "Size of Muon's update, in learning rates. AdamW's is about 0.2.", gt=0)
    warmup: int = setting(100, "Steps of linear warm-up.", ge=0)
    schedule: Literal["cosine", "wsd"] = setting("cosine", "After warm-up: a cosine, or `wsd`: stable, then linear.")
    decay: float = setting(0.2, "Under `wsd`, the share of `steps` over which the rate falls.", ge=0, le=1)
    final_lr_ratio: float = setting(0.1, "The last step's share of the peak rate.", ge=0, le=1)
    beta1: float = setting(0.9, "Decay of Adam's first moment.", ge=0, lt=1)
    beta2: float = setting(0.95, "Decay of Adam's second moment.", ge=0, lt=1)
    weight_decay: float = setting(0.1, "Applies to matrices only.", ge=0)
    clip: float = setting(1.0, "Largest global gradient norm.", gt=0)
    z_loss: float = setting(0.0, "Weight of the squared log of the softmax's sum, such as 1e-4.", ge=0)


class Compute(Section):
    dtype: Literal["auto", "bfloat16", "float32"] = setting("auto", "`auto` is bfloat16 where the hardware has it.")
    attention: Literal["auto", "splash", "cudnn", "xla"] = setting("auto", "`auto` takes the fastest that fits.")
    remat: Literal["none", "matmuls", "full"] = setting("none", "Keep all activations, matmul results only, or none.")
    microbatch: int | None = setting(None, "Most rows on a device at once. Gradients accumulate over the rest.", gt=0)
    loss_chunk: int = setting(512, "Positions of a row whose logits exist at once.", gt=0)
    scan: bool | None = setting(None, "Compile one layer and loop over it. Default: except for up to 8 on a CPU.")
    splash_block: int | None = setting(None, "Block size of splash attention. Default: by TPU.", gt=0, multiple_of=128)
    tpu_flags: bool = setting(True, "Give libtpu the flags of Google's recipes for this generation of TPU.")
    deterministic: bool = setting(True, "On a GPU, use only kernels that give the same bits in every run.")
    optimize: bool = setting(True, "`false` compiles sooner and runs slower, which suits a run of seconds.")


class Mesh(Section):
    data: int | None = setting(None, "Replicas of the weights. Default: the devices left over.", gt=0)
    fsdp: int | None = setting(None, "Ways to split the weights. Default: as many as divide `model.width`.", gt=0)
    tensor: int = setting(1, "Ways to split heads, the MLP and the vocabulary.", gt=0)


class Checkpoint(Section):
    dir: Location = setting("", "Shared by all hosts. Default: the launcher's, else `checkpoints` in the output.")
    every: int | None = setting(None, "A fixed interval in steps. Default: chosen from the measured save time.", gt=0)
    hours_between_preemptions: float = setting(4.0, "The mean that the chosen interval assumes.", gt=0)
    keep: int = setting(3, "Newest checkpoints to keep: at least 2, as only training on proves one sound.", ge=2)
    keep_every: int | None = setting(None, "Also save each multiple of this step, and keep it for good.", gt=0)


class Eval(Section):
    every: int = setting(500, "Steps between evaluations.", gt=0)
    batches: int | None = setting(16, "Batches, shared out among the held-out sources. `null` reads all.", gt=0)


class Log(Section):
    every: int = setting(10, "Steps between progress lines and metric records.", gt=0)
    tensorboard: bool = setting(True, "Write events to `tensorboard` in the output folder.")
    wandb: str | None = setting(None, "A Weights & Biases project to report to.")
    peak_tflops: float | None = setting(None, "Peak of one device, for MFU on hardware that is not built in.", gt=0)


class Profile(Section):
    start: int | None = setting(None, "The first step to trace, into `profile` in the output folder.", gt=0)
    steps: int = setting(3, "Steps to trace.", gt=0)


class Sample(Section):
    prompt: str = setting("The ", "Text to continue at the end; the user's message for chat data.", min_length=1)
    tokens: int = setting(64, "Tokens to generate. 0 prints no sample.", ge=0)


class Export(Section):
    dir: Location = setting("", "Where to write a Hugging Face model. A relative path is in the output folder.")
    dtype: Literal["float32", "bfloat16"] = setting("float32", "Type of the exported weights.")
    adapters: bool = setting(False, "Under LoRA, write the adapters alone, in PEFT's format.")


class Config(Section):
    steps: int = setting(1000, "Optimizer steps.", gt=0)
    epochs: float | None = setting(None, "Sets `steps` to this many passes over the training rows.", gt=0)
    batch: int = setting(16, "Rows in a step, over all hosts.", gt=0)
    context: int = setting(64, "Tokens in a row.", gt=0)
    seed: int = setting(0, "Decides the initial weights and the order of rows.", ge=0, lt=2**31)
    pretrained: Location = setting("", "A Hugging Face name or folder to start from. It sets `model`.")
    continue_from: Location = setting("", "Another run's checkpoint, as `FOLDER/STEP`, to go on from.")
    output_dir: Location = setting("", "A local folder. Default: `LAUNCHER_OUTPUT_DIR`, else `outputs/CONFIG`.")
    model: Model = Model()
    lora: Lora = Lora()
    data: Data = Data()
    optimizer: Optimizer = Optimizer()
    compute: Compute = Compute()
    mesh: Mesh = Mesh()
    checkpoint: Checkpoint = Checkpoint()
    eval: Eval = Eval()
    log: Log = Log()
    profile: Profile = Profile()
    sample: Sample = Sample()
    export: Export = Export()

    @model_validator(mode="after")
    def _lora_has_a_base(self) -> Self:
        if self.lora.rank and not self.pretrained:
            raise ValueError("lora.rank needs a model to adapt: set pretrained=NAME")
        if self.export.adapters and not self.lora.rank:
            raise ValueError("export.adapters needs adapters to export: set lora.rank, or use the lora config")
        return self

    def replace(self, settings: dict[str, Any]) -> Self:
        """A copy with other values, given under their dotted names."""
        config = self
        for name, value in settings.items():
            section, _, key = name.rpartition(".")
            update = {section: getattr(config, section).model_copy(update={key: value})} if section else {key: value}
            config = config.model_copy(update=update)
        return config


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under the dotted names that users type."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
