"""Lightning starts its own ranks: rankwatch run -- python examples/with_lightning.py"""

import lightning
import torch


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(32, 1)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.layer(batch).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    trainer = lightning.Trainer(
        strategy="ddp", devices=2, max_epochs=2, logger=False, enable_checkpointing=False
    )
    trainer.fit(Regression(), torch.utils.data.DataLoader(torch.ones(320, 32), batch_size=16))
