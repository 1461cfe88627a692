"""What a monitor file or an export holds, in words. No model is loaded."""

import os
from typing import Any

from oddlens.decisions import Decision
from oddlens.files import FORMAT
from oddlens.loading import locate
from oddlens.preprocess import Preprocess
from oddlens.runtime import ExportedMonitor
from oddlens.storage import read_monitor_header

_MOST_NAMES = 20


def describe(name: str | os.PathLike[str]) -> dict[str, str]:
    path = locate(name)
    facts = {"file": f"{path} ({path.stat().st_size / 1e6:.2f} MB, format {FORMAT})"}
    if path.suffix.lower() == ".onnx":
        exported = ExportedMonitor(path, "cpu")
        record = exported.record
        facts["model"] = f"{record.model}, in the file, in {'int8' if record.int8 else 'float32'}"
        facts["outputs"] = ", ".join(output.name for output in exported.session.get_outputs())
        facts["scores"] = ", ".join(record.scores)
        return facts | _common(record.task, record.class_names, record.decision)
    header = read_monitor_header(path)
    model = header.model
    source = "in the file" if model.config else f"from {model.spec}" if model.spec else "to be given with --model"
    facts["model"] = f"{_part(model.config) if model.config else model.name}, {source}"
    facts["fingerprint"] = model.fingerprint[:16]
    facts |= {"head": " + ".join(header.wiring.heads)} if header.wiring.heads else {}
    facts["input"] = _input(header.preprocess)
    facts["scores"] = "; ".join(f"{name} = {_part(config)}" for name, config in header.scores.items())
    return facts | _common(header.wiring.task, header.class_names, header.decision)


def _common(task: str, names: tuple[str, ...], decision: Decision | None) -> dict[str, str]:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    alarm = "none: run `oddlens calibrate`"
    if decision:
        budget = f"{decision.false_alarms:g} of normal {decision.per}s"
        alarm = f"above {decision.threshold:.4g}, for {budget}, from {decision.frames} frames"
    return {"task": task, "classes": ", ".join(names[:_MOST_NAMES]) + more or "unnamed", "alarm": alarm}


def _input(preprocess: Preprocess) -> str:
    size = f"height + width {'=' if preprocess.enlarge else 'at most'} {preprocess.span}"
    size = "{}x{}".format(*preprocess.size) if preprocess.size else f"{size}, in multiples of {preprocess.multiple}"
    return f"{size}; mean {preprocess.mean}, std {preprocess.std}"


def _part(config: Any) -> str:
    if isinstance(config, list):
        return f"[{', '.join(map(_part, config))}]"
    if not isinstance(config, dict):
        return f"{config:g}" if isinstance(config, float) else str(config)
    given = {key: value for key, value in config.items() if key != "kind" and value is not None}
    arguments = (_part(value) if isinstance(value, dict) else f"{key}={_part(value)}" for key, value in given.items())
    return f"{config.get('kind')}({', '.join(arguments)})"
