"""What `export` prints."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stillhouse.run.exports.variants import Exported


def of_export(file: Exported, int8: bool | None) -> list[str]:
    speedup, smaller = file.float_milliseconds / file.milliseconds, file.float_bytes / file.bytes
    lines = [
        f"Wrote {file.path}, and measured it against student.onnx in {file.runtime}",
        f"size     {file.bytes / 1e6:.2f} MB, against {file.float_bytes / 1e6:.2f} MB ({smaller:.2f}x smaller)",
        f"latency  {file.milliseconds:.3f} ms, against {file.float_milliseconds:.3f} ms ({speedup:.2f}x as fast)",
        f"answers  the same on {file.agreement:.0f}% of {file.images} built-in images, "
        f"with logits {file.difference:.1f}% apart",
    ]
    if int8 and speedup < 1.05:
        lines.append("On this machine int8 is no faster than student.onnx. Time both on the target device.")
    return lines
