"""Trains a small classifier with Hugging Face's Trainer, and resumes from its last checkpoint.

    paceline local --machines 2 --checkpoint-dir /tmp/out -- python3 train.py --folder /tmp/out

It has dropout, so it ends with the weights of an undisturbed run only if every rank's random state
is restored too.
"""

import argparse
import hashlib
import os

import torch
from torch import nn
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

FEATURES, CLASSES, BATCH = 20, 5, 64


def make_batch(seed: int, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Points scattered around one fixed centre for each class."""
    centres = torch.randn(CLASSES, FEATURES, generator=torch.Generator().manual_seed(0))
    random = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (size,), generator=random)
    return centres[labels] + 1.5 * torch.randn(size, FEATURES, generator=random), labels


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        hidden = [nn.Linear(FEATURES, 2048), nn.ReLU(), nn.Dropout(0.1)]
        self.layers = nn.Sequential(*hidden, nn.Linear(2048, CLASSES))

    def forward(self, features: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": nn.functional.cross_entropy(self.layers(features), labels)}


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small classifier with Trainer.")
    parser.add_argument("--folder", required=True, help="for the checkpoints")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-steps", type=int, default=8)
    args = parser.parse_args()

    settings = TrainingArguments(
        args.folder,
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=args.steps,
        learning_rate=1e-3,
        per_device_train_batch_size=BATCH,
        save_steps=args.save_steps,
        save_total_limit=2,
        disable_tqdm=True,
        report_to=[],
    )
    torch.manual_seed(0)
    classifier = Classifier()
    points = [{"features": x, "labels": y} for x, y in zip(*make_batch(seed=2, size=12800))]
    trainer = Trainer(classifier, settings, train_dataset=points)
    # `resume_from_checkpoint=True` would fail when there is none yet.
    os.makedirs(args.folder, exist_ok=True)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(args.folder))

    model = classifier.layers.eval()
    weights = [parameter.tolist() for parameter in model.parameters()]
    features, labels = make_batch(seed=1, size=2000)
    accuracy = (model(features).argmax(1) == labels).float().mean()
    digest = hashlib.sha256(repr(weights).encode()).hexdigest()[:16]
    print(f"done: rank {settings.process_index} accuracy {accuracy:.3f} weights {digest}")


if __name__ == "__main__":
    main()
