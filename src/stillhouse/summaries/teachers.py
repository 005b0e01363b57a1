"""What `inspect` prints."""

from __future__ import annotations

from typing import TYPE_CHECKING

from stillhouse.summaries.layout import some

if TYPE_CHECKING:
    from stillhouse.api import Inspection


def of_inspection(found: Inspection) -> list[str]:
    description, cuts = found.description, found.cuttable
    convention, framing = description.native.convention, description.framing
    kind = "several labels an image" if description.multi_label else "one class an image"
    whole = f"{some(cuts.whole)} ({cuts.whole_share_of_macs:.1%} of the MACs)" if cuts.whole else "no layer"
    shape, smallest = ("x".join(map(str, sides or ())) for sides in (description.input_shape, cuts.smallest_image))
    return [
        f"input        {shape}, {convention.layout}, {convention.channel_order}, "
        f"0 to {convention.input_range}, mean {list(convention.mean)}, std {list(convention.std)}",
        f"photographs  resized to {framing.resize or 'cover the input'} ({framing.interpolation}), then centre-cropped",
        f"output       {description.native.emits}, {description.outputs}: {kind}",
        f"classes      {description.class_count}: {some(description.classes) if description.classes else 'no names'}",
        f"cost         {found.macs / 1e6:,.1f} M MACs, {found.parameters / 1e6:,.2f} M weights",
        f"batch norms  {found.batch_norms or 'none with statistics for synthesis to go by'}",
        f"can be cut   {cuts.blocks} blocks to drop, {cuts.channel_groups} groups of channels and "
        f"{cuts.head_groups} of attention heads to thin, {cuts.factorable_layers} layers to factor",
        f"image size   {f'can go down to {smallest} inside the student' if smallest else 'is fixed'}",
        f"stays whole  {whole}",
        f"at most      --shrink {cuts.most_shrink}",
    ]
