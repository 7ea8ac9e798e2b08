"""Post-training a tiny random language model with TRL: first SFT, then GRPO. Nothing is downloaded.

Then try `trackhub show grpo` and `trackhub fetch grpo completions`.
"""

from typing import Any

import _this_machine  # noqa: F401
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

import trackhub.integrations.transformers  # noqa: F401  Below `trackhub run`, this line is not needed.

WORDS = ["<pad>", "<eos>", "say", "yes", "no", "maybe"]
SETTINGS = {
    "report_to": "trackhub",
    "max_steps": 4,
    "logging_steps": 1,
    "learning_rate": 0.01,
    "per_device_train_batch_size": 4,
    "save_steps": 2,
    "use_cpu": True,
    "bf16": False,
    "disable_tqdm": True,
}


def make_tokenizer() -> PreTrainedTokenizerFast:
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def make_model() -> LlamaForCausalLM:
    set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), pad_token_id=0, eos_token_id=1, **sizes))


def agreement(completions: list[str], **_: Any) -> list[float]:
    return [float(text.count("yes")) for text in completions]


def sft(model: LlamaForCausalLM, **settings: Any) -> SFTTrainer:
    return SFTTrainer(
        model,
        SFTConfig("output/sft", **SETTINGS | {"run_name": "sft"} | settings),
        train_dataset=Dataset.from_dict({"text": ["say yes", "say no maybe"] * 8}),
        processing_class=make_tokenizer(),
    )


def grpo(model: LlamaForCausalLM, **settings: Any) -> GRPOTrainer:
    sampling = {"num_generations": 4, "max_completion_length": 4, "log_completions": True}
    prompts = Dataset.from_dict({"prompt": ["say", "say yes"] * 4})
    return GRPOTrainer(
        model,
        agreement,
        GRPOConfig("output/grpo", **SETTINGS | sampling | {"run_name": "grpo"} | settings),
        train_dataset=prompts,
        eval_dataset=prompts.take(1),
        processing_class=make_tokenizer(),
    )


if __name__ == "__main__":
    policy = make_model()
    sft(policy).train()
    grpo(policy).train()
