"""The stored form of how the fitted values were prepared."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .._prepare.preparation import Preparation
from .fields import Fields, numbered


def write_preparations(preparations: Sequence[Preparation]) -> dict[str, Any]:
    return numbered(preparation._asdict() for preparation in preparations)


def read_preparations(source: Fields) -> list[Preparation]:
    return [
        Preparation(
            whole_share=fields.number("whole_share", least=0),
            log_base=fields.number("log_base", least=0),
            target_sum=float(fields.array("target_sum", "", finite=False)),
            means=fields.array("means", "*"),
            total_range=fields.array("total_range", "*"),
            floors=fields.array("floors", "*", finite=False),
            detection_rates=fields.array("detection_rates", "*"),
        )
        for fields in source.groups("preparations", "M")
    ]
