"""Training under real frameworks, in which rank 0 alone does something: `frameworks.py FRAMEWORK FAULT`."""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

FRAMEWORK, FAULT = sys.argv[1:]
IS_RANK_0 = os.environ["RANK"] == "0"


def batches():
    return [{"x": torch.ones(4), "labels": torch.ones(1)} for _ in range(48)]


def with_transformers():
    import transformers

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x) - labels).square().mean()}

    class OnRank0(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if IS_RANK_0 and state.global_step == 3:
                if FAULT == "callback":
                    trainer.accelerator.wait_for_everyone()  # transformers callback
                elif FAULT == "metric":
                    trainer.evaluate(batches())  # transformers metric
                else:
                    dcp.save(trainer.model.state_dict(), checkpoint_id="saved")  # transformers checkpoint

    options = {"use_cpu": True, "ddp_backend": "gloo", "per_device_train_batch_size": 2, "report_to": []}
    arguments = transformers.TrainingArguments("out", num_train_epochs=1, **options)
    trainer = transformers.Trainer(Model(4, 1), arguments, train_dataset=batches(), callbacks=[OnRank0()])
    trainer.train()


def with_lightning():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch, index):
            loss = self.layer(batch["x"]).square().mean()
            if IS_RANK_0 and index == 3 and FAULT == "metric":
                self.log("loss", loss, sync_dist=True)  # lightning metric
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    class OnRank0(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            if IS_RANK_0 and index == 3 and FAULT == "callback":
                module.all_gather(outputs["loss"])  # lightning callback
            if IS_RANK_0 and index == 3 and FAULT == "checkpoint":
                trainer.save_checkpoint("saved.ckpt")  # lightning checkpoint

    options = {"accelerator": "cpu", "strategy": "ddp", "devices": int(os.environ["WORLD_SIZE"])}
    trainer = lightning.Trainer(max_epochs=1, callbacks=[OnRank0()], logger=False, **options)
    trainer.fit(Model(), torch.utils.data.DataLoader(batches(), batch_size=2))


def with_deepspeed():
    import deepspeed

    def on_step_end(loss):
        if FAULT == "callback":
            deepspeed.comm.barrier()  # deepspeed callback
        elif FAULT == "metric":
            deepspeed.comm.all_reduce(loss.detach().double())  # deepspeed metric
        else:
            engine.save_checkpoint("saved")  # deepspeed checkpoint

    dist.init_process_group("gloo")
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=optimizer, config={"train_micro_batch_size_per_gpu": 1}
    )
    for index, batch in enumerate(batches()):
        loss = engine(batch["x"]).square().mean()
        engine.backward(loss)
        engine.step()
        if IS_RANK_0 and index == 3:
            on_step_end(loss)


globals()[f"with_{FRAMEWORK}"]()
