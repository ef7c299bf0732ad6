"""Ren et al.'s tables, as they print them. Cells run through `SETS`, and `NETWORKS` in each."""

from collections.abc import Mapping
from itertools import product
from typing import TypeVar

Label = TypeVar("Label")

SETS = "CIFAR-10", "CIFAR-100", "Tiny ImageNet"
NETWORKS = "ResNet-18", "DenseNet-121", "WideResNet-34"


def _rows(columns: str, rows: Mapping[Label, str]) -> dict[Label, dict[str, str]]:
    return {
        label: dict(zip(columns.split(), row.split(), strict=True)) for label, row in rows.items()
    }


def _cells(columns: str, *by_set: str) -> dict[tuple[str, str], dict[str, str]]:
    cells = (cell for each in by_set for cell in each.split(", "))
    return _rows(columns, dict(zip(product(SETS, NETWORKS), cells, strict=True)))


TABLE_1 = _cells(
    "accuracy", "82.00%, 82.02%, 91.20%", "53.30%, 55.70%, 67.79%", "44.60%, 48.10%, 54.00%"
)
TABLE_2 = _rows(
    "effectiveness accuracy loss forgotten",
    {
        0: "0.80 0.832 0.013 10%",
        0.5: "0.80 0.831 0.015 10%",
        1: "0.867 0.828 0.018 10%",
        2: "1.0 0.826 0.019 10%",
        3: "1.0 0.820 0.025 10%",
        4: "1.0 0.820 0.026 10%",
    },
)
TABLE_3 = _rows(
    "effectiveness accuracy loss forgotten",
    {
        0.3: "0.333 0.830 0.015 1.42%",
        0.35: "0.667 0.832 0.013 4.72%",
        0.4: "1.0 0.826 0.020 10.82%",
        0.45: "1.0 0.812 0.033 20.54%",
        0.5: "1.0 0.774 0.072 31.86%",
        0.55: "1.0 0.756 0.090 44.20%",
    },
)
TABLE_4 = _cells(
    "loss t effectiveness",
    "1.68(±0.15)% 18.10 99.90%, 0.63(±0.11)% 9.45 99.90%, 0.62(±0.22)% 7.14 99.75%",
    "0.36(±0.72)% 2.97 97.50%, 1.00(±1.12)% 4.01 99.00%, 1.30(±0.13)% 8.65 99.90%",
    "1.25(±0.40)% 4.93 99.50%, 1.54(±0.67)% 2.56 95.00%, 1.61(±0.40)% 6.39 99.75%",
)
TABLE_5 = {
    "adi": _cells(
        "loss effectiveness",
        "0.46% 99%, 0.30% 100%, 0.22% 100%",
        "1.16% 92%, 0.85% 95%, 1.08% 98%",
        "0.33% 82%, 0.30% 43%, 0.10% 26%",
    ),
    "uchida": _cells(
        "loss effectiveness",
        "1.06% 99%, 0.99% 100%, 0.55% 100%",
        "0.79% 100%, 1.40% 100%, 1.37% 100%",
        "1.24% 96%, 0.90% 100%, 4.05% 100%",
    ),
    "zhang-content": _cells(
        "loss effectiveness",
        "1.58% 100%, 0.42% 100%, 0.25% 100%",
        "4.42% 100%, 6.17% 100%, 0.17% 100%",
        "3.30% 100%, 2.42% 100%, 0.66% 100%",
    ),
    "zhang-noise": _cells(
        "loss effectiveness",
        "1.35% 100%, 0.52% 100%, 0.23% 100%",
        "5.21% 100%, 6.51% 100%, 0.35% 100%",
        "2.44% 100%, 2.79% 100%, 4.03% 100%",
    ),
    "zhang-unrelated": _cells(
        "loss effectiveness",
        "0.41% 100%, 0.87% 100%, 0.12% 100%",
        "0.55% 100%, 0.43% 100%, 0.33% 100%",
        "0.41% 75%, 0.67% 96%, 0.40% 100%",
    ),
    "ptynet": _cells(
        "loss effectiveness",
        "0.99% 100%, 0.46% 100%, 0.64% 100%",
        "1.12% 100%, 1.19% 100%, 1.68% 100%",
        "0.03% 100%, 0.09% 100%, 0.13% 100%",
    ),
}
TABLE_6 = _rows(
    "effectiveness accuracy",
    {0.5: "0.9333 0.836", 1: "1.0 0.834", 1.5: "1.0 0.829", 2: "1.0 0.826"},
)
TABLE_7 = _rows(
    "effectiveness accuracy",
    {10: "0.166 0.825", 20: "0.222 0.827", 30: "0.185 0.834", 40: "0.196 0.831"},
)
TABLE_8 = _rows(
    "effectiveness accuracy",
    {0: "0 0.8148", 10: "0.1 0.8253", 20: "0.2 0.827", 30: "0.1 0.8368", 40: "0.1 0.8303"},
)
TABLE_9 = _rows(
    "effectiveness accuracy",
    {0: "0 0.8146", 1: "0 0.7362", 2: "0.9 0.6192", 3: "1.0 0.5038", 4: "1.0 0.3381"},
)
