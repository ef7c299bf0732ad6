"""A licensor fine-tunes a timm model and marks it. A thief fine-tunes the marked copy.

python benchmarks/licensor.py PHOTOS WORK

PHOTOS has train/ and val/, each with class folders, as Imagenette has. Finished stages are kept in
WORK and marking resumes, so run it again after an interruption. Needs the `timm` extra.
"""

import argparse
import io
import json
import logging
import time
from pathlib import Path

import timm
import torch
from torch.nn import functional
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import certmark
from certmark.files import write_atomically

CLASSES = 3
OWNERS_PHOTOS, THIEFS_PHOTOS, TEST_PHOTOS = slice(500), slice(500, 700), slice(None)


def link_photos(source, target, share):
    for folder in sorted(each for each in source.iterdir() if each.is_dir())[:CLASSES]:
        (target / folder.name).mkdir(parents=True, exist_ok=True)
        for photo in sorted(folder.iterdir())[share]:
            if not (link := target / folder.name / photo.name).exists():
                link.symlink_to(photo.resolve())


def fine_tune(model, folder, epochs):
    """By plain PyTorch, as its users do: all layers, AdamW, random crops and mirror images."""
    settings = timm.data.resolve_model_data_config(model)
    augment = transforms.Compose(
        [
            transforms.RandomResizedCrop(settings["input_size"][1:], scale=(0.5, 1)),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(settings["mean"], settings["std"]),
        ]
    )
    batches = DataLoader(datasets.ImageFolder(folder, augment), 16, shuffle=True, drop_last=True)
    optimizer = torch.optim.AdamW(model.parameters())
    rates = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-4, epochs * len(batches))
    model.train()
    for _ in range(epochs):
        for images, labels in batches:
            scores = model(images.to(memory_format=torch.channels_last))
            functional.cross_entropy(scores, labels).backward()
            optimizer.step()
            optimizer.zero_grad()
            rates.step()
    return model.eval()


def save(content, path):
    file = io.BytesIO()
    torch.save(content, file)
    write_atomically(path, file.getvalue())


def main(given):
    work, owners, thiefs = given.work, given.work / "owner", given.work / "thief"
    link_photos(given.photos / "train", owners / "train", OWNERS_PHOTOS)
    link_photos(given.photos / "val", owners / "test", TEST_PHOTOS)
    link_photos(given.photos / "train", thiefs, THIEFS_PHOTOS)
    key, record = work / "owner.key", work / "results.json"
    results = json.loads(record.read_text()) if record.exists() else {}

    def opened(name):
        return certmark.load_model(f"timm:{given.model}", weights=work / f"{name}.pt")

    def train():
        model = timm.create_model(given.model, pretrained=True, num_classes=CLASSES)
        save(fine_tune(model, owners / "train", 1).state_dict(), work / "unmarked.pt")
        return {}

    def mark():
        out = work / "marked.pt"
        sizes = {"steps": given.steps, "coins": given.coins, "reserve": given.reserve}
        made = certmark.mark(opened("unmarked"), owners, key=key, out=out, overwrite=True, **sizes)
        shown = "accuracy_before", "accuracy_after", "images", "coins", "log10_p", "notes"
        return {name: getattr(made, name) for name in shown}

    def steal():
        model = timm.create_model(
            given.model, num_classes=CLASSES, checkpoint_path=work / "marked.pt"
        )
        tensors = fine_tune(model, thiefs, given.thief_epochs).half().state_dict()
        tensors = {f"module.{name}": tensor for name, tensor in tensors.items()}
        save({"epoch": given.thief_epochs, "state_dict": tensors}, work / "stolen.pt")
        return {}

    def verify(name):
        found = certmark.verify(opened(name), key, queries_only=True)
        return {
            "accuracy": certmark.inspect(opened(name), owners).accuracy,
            "match": found.match,
            "log10_p": found.log10_p,
            "log10_p_from_labels": certmark.verify(opened(name), key, labels_only=True).log10_p,
        }

    stages = {"train": train, "mark": mark, "steal": steal}
    for name in "stolen", "marked", "unmarked":
        stages[f"verify {name}"] = lambda name=name: verify(name)
    for name, stage in stages.items():
        if name not in results:
            torch.manual_seed(0)
            start = time.process_time()
            results[name] = stage() | {"cpu_seconds": round(time.process_time() - start)}
            write_atomically(record, json.dumps(results, indent=2).encode())
        print(name, results[name], flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", default="resnet18.a1_in1k")
    for option in "--steps", "--coins", "--reserve":
        parser.add_argument(option, type=int, help="for `mark`; by default its own choice")
    parser.add_argument("--thief-epochs", type=int, default=3)
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("certmark").setLevel(logging.INFO)
    main(parser.parse_args())
