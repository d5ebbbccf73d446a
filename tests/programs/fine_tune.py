"""A healthy Transformers fine-tune. Rank 0 prepares, evaluates and saves, and logs how long each took."""

import json
import os
import time
from pathlib import Path

import torch
import transformers

FOLDER, SECONDS = Path(os.environ["JOB_FOLDER"]), 21
STEPS_APART = 40


def log(name, began):
    with (FOLDER / "parts").open("a") as file:
        print(json.dumps([name, time.time() - began]), file=file)


def prepare_data():
    began, words = time.time(), {}
    while time.time() - began < SECONDS:
        for word in f"the quick brown fox {len(words) % 90}".split():
            words.setdefault(word, len(words))
    torch.save(torch.randint(100, (4_000, 16)), FOLDER / "tokens.pt")
    log("prepare_data", began)


@torch.no_grad()
def evaluate(model):
    began, losses = time.time(), []
    while time.time() - began < SECONDS:
        batch = tokens[:8]
        losses.append(model(input_ids=batch, labels=batch).loss.item())
    log("evaluate", began)


def upload_checkpoint(model):
    began = time.time()
    while time.time() - began < SECONDS:
        model.save_pretrained(FOLDER / "copy")
        time.sleep(0.2)
    log("upload_checkpoint", began)


class OnRank0(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if state.is_world_process_zero and state.global_step in (STEPS_APART, 2 * STEPS_APART):
            evaluate(model)  # evaluate
            upload_checkpoint(model)  # upload_checkpoint


arguments = transformers.TrainingArguments(
    FOLDER / "out", max_steps=3 * STEPS_APART, save_steps=STEPS_APART, use_cpu=True, ddp_backend="gloo",
    per_device_train_batch_size=8, report_to=[], disable_tqdm=True,
)  # fmt: skip
with arguments.main_process_first():
    if arguments.process_index == 0:
        prepare_data()  # prepare_data
tokens = torch.load(FOLDER / "tokens.pt")
config = transformers.GPT2Config(vocab_size=100, n_positions=16, n_embd=64, n_layer=2, n_head=2)
examples = [{"input_ids": each, "labels": each} for each in tokens]
model = transformers.GPT2LMHeadModel(config)
transformers.Trainer(model, arguments, train_dataset=examples, callbacks=[OnRank0()]).train()
torch.distributed.destroy_process_group()
