"""The part of bench/measure/training that needs PyTorch. It stays for all rounds, since starting it takes seconds.

Each line of standard input is a JSON list: a method of Trainer, and its arguments. The answer is a line with the
seconds that the call took, until the GPU had finished.
"""
from __future__ import annotations

import json
import sys
import time
from typing import Any

import numpy
import safetensors.torch
import torch
import torchvision

SIDE, STRIDE = 192, 3  # a file has 192 x 192 pixels of 3 bytes, of which the network sees 64 x 64
BATCH, CLASSES = 1000, 100
TENSOR_MIB = 16


class Images:
    """Its index is a path, so that the same worker processes can serve every directory."""

    def __getitem__(self, path: str) -> tuple[Any, int]:
        with open(path, "rb") as file:
            pixels = numpy.frombuffer(file.read(), numpy.uint8).reshape(SIDE, SIDE, 3)
        return pixels[::STRIDE, ::STRIDE].copy(), hash(path.rpartition("/")[0]) % CLASSES


class Trainer:
    def __init__(self) -> None:
        torch.backends.cudnn.benchmark = True
        self.model = torchvision.models.resnet18(num_classes=CLASSES).to("cuda", memory_format=torch.channels_last)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.9)
        self.half = torch.bfloat16 if torch.cuda.is_bf16_supported() else torch.float16
        self.order: list[str] = []
        self.loaders: dict[int, Any] = {}

    def epoch(self, workers: int, paths: list[str]) -> None:
        self.order[:] = paths
        if workers not in self.loaders:
            self.loaders[workers] = torch.utils.data.DataLoader(
                Images(), BATCH, sampler=self.order, num_workers=workers, persistent_workers=True, pin_memory=True,
                multiprocessing_context="fork")
        for pixels, labels in self.loaders[workers]:
            images = pixels.to("cuda", non_blocking=True).permute(0, 3, 1, 2) / 255
            with torch.autocast("cuda", self.half):
                loss = torch.nn.functional.cross_entropy(self.model(images), labels.to("cuda", non_blocking=True))
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()

    def save(self, path: str, mib: int) -> None:
        tensors = {f"layer{number}": torch.rand(TENSOR_MIB << 18) for number in range(mib // TENSOR_MIB)}
        (safetensors.torch.save_file if path.endswith(".safetensors") else torch.save)(tensors, path)

    def load(self, path: str) -> object:
        if path.endswith(".safetensors"):
            return safetensors.torch.load_file(path, device="cuda")
        return [tensor.to("cuda") for tensor in torch.load(path, mmap=True, weights_only=True).values()]


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("trainer: PyTorch finds no GPU")
    trainer = Trainer()
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        began = time.monotonic()
        getattr(trainer, method)(*arguments)
        torch.cuda.synchronize()
        print(time.monotonic() - began, flush=True)


if __name__ == "__main__":
    main()
