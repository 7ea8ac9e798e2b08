"""Train a tiny BERT to tell whether a sequence begins with a high token. Run it again and it resumes."""

import _this_machine  # noqa: F401
import torch
from transformers import BertConfig, BertForSequenceClassification, EvalPrediction, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from trackhub.integrations.transformers import TrackhubCallback


def accuracy(prediction: EvalPrediction) -> dict[str, float]:
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


torch.manual_seed(0)
samples = [{"input_ids": tokens, "labels": int(tokens[0] >= 10)} for tokens in torch.randint(1, 20, (320, 8))]
config = BertConfig(
    vocab_size=20, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
)
arguments = TrainingArguments(
    output_dir="bert-output",
    num_train_epochs=3,
    per_device_train_batch_size=16,
    learning_rate=0.01,
    logging_steps=4,
    eval_strategy="epoch",
    save_strategy="epoch",
    metric_for_best_model="accuracy",
    load_best_model_at_end=True,
    dataloader_pin_memory=False,
)
trainer = Trainer(
    model=BertForSequenceClassification(config),
    args=arguments,
    train_dataset=samples[:256],
    eval_dataset=samples[256:288],
    compute_metrics=accuracy,
    callbacks=[TrackhubCallback("tiny-bert")],
)
trainer.train(resume_from_checkpoint=get_last_checkpoint(arguments.output_dir))
trainer.predict(samples[288:])
