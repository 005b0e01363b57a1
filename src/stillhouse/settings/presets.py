"""The three methods, as presets of one loop."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from stillhouse.errors import InputError
from stillhouse.settings.options import Settings, flag, read_config, validated

DEFAULT_LOSS = 2.0

PRESETS: dict[str, dict[str, Any]] = {
    "auto": {},
    "feedback": {
        "arbitrary": False,
        "synthesis": "generator",
        "synthesis_steps": 10,
        "synthesis_learning_rate": 5e-3,
        "synthesis_share": 0.55,
        "student_feedback": "rotation",
        "alpha": 10.0,
        "patience": 50,
        "tau": 20.0,
        "label_weight": 1.0,
        "features": "last",
        "beta": 30.0,
        "mixing": 0.0,
    },
    "balanced": {
        "synthesis": "none",
        "distil_loss": "mse",
        "focal_weight": 1.0,
        "learning_rate": 0.0015,
        "beta": 0.0,
        "mixing": 0.0,
    },
}
# A student with random weights has everything to learn: it needs large steps, and many different images.
_BLANK = {"learning_rate": 0.025, "mixing": 0.5, "tau": 8.0}
_LONGER_ROUNDS = {"synthesis_steps": 20, "synthesis_learning_rate": 2e-3, "generator_width": 32}
FROM_SCRATCH: dict[str, dict[str, Any]] = {
    "auto": _BLANK | {"synthesis": "generator", "synthesis_steps": 20, "synthesis_learning_rate": 5e-3, "beta": 0.0},
    "feedback": _BLANK | _LONGER_ROUNDS | {"synthesis_share": 0.4, "label_weight": 0.1, "beta": 0.5},
    "balanced": _BLANK,
}
# From a few images, a carved student learns best by its answers alone. Each part goes if the user sets its options.
_FEW_IMAGES: dict[tuple[str, ...], dict[str, Any]] = {
    ("distil_loss", "tau", "features", "beta"): {"distil_loss": "relative", "features": "pooled", "beta": 0.7},
    ("mixing",): {"mixing": 0.25},
    ("synthesis", "synthesis_share", "student_feedback", "student_steps", "patience"): {"synthesis": "none"},
}
# One whose layers are whole learns as well in cheaper steps.
_WHOLE_LAYERS: dict[tuple[str, ...], dict[str, Any]] = {("optimizer",): {"optimizer": "adam", "learning_rate": 0.001}}
_TARGETS = ("target_loss", "speedup", "shrink", "student", "target_agreement")
_LENGTHS = ("budget", "steps")


def differences_from_preset(settings: Settings) -> dict[str, Any]:
    """What a user would have to give to get these settings."""
    preset = Settings(**PRESETS[settings.method])
    given = {name: value for name, value in settings if name in settings.model_fields_set and name != "resume"}
    has_two_defaults: Collection[str] = FROM_SCRATCH[settings.method] if settings.student else ()
    if settings.method == "auto" and not settings.student:
        has_two_defaults = {name for names, part in (_FEW_IMAGES | _WHOLE_LAYERS).items() for name in (*names, *part)}
    return {name: value for name, value in given.items() if value != getattr(preset, name) or name in has_two_defaults}


def from_scratch(settings: Settings) -> Settings:
    """For a student with random weights. What the user gave stays."""
    return _with_defaults(settings, FROM_SCRATCH[settings.method])


def from_few_images(settings: Settings, has_whole_layers: bool = False) -> Settings:
    """For the training of a carved student where images are few. What the user gave stays."""
    recipe = _FEW_IMAGES | (_WHOLE_LAYERS if has_whole_layers else {})
    parts = (part for names, part in recipe.items() if settings.model_fields_set.isdisjoint(names))
    return _with_defaults(settings, {name: value for part in parts for name, value in part.items()})


def _with_defaults(settings: Settings, defaults: dict[str, Any]) -> Settings:
    given = settings.model_fields_set
    return Settings.model_construct(given, **dict(settings) | {n: v for n, v in defaults.items() if n not in given})


def resolve_settings(given: dict[str, Any], config: Path | None = None) -> Settings:
    """What is given wins over the config file, which wins over the method's preset."""
    given = {name: value for name, value in given.items() if value is not None}
    stored = read_config(config) if config else {}
    for rivals in (_TARGETS, _LENGTHS):
        if given.keys() & set(rivals):
            stored = {name: value for name, value in stored.items() if name not in rivals}
        if len(chosen := [flag(name) for name in rivals if name in stored | given]) > 1:
            raise InputError(f"{' and '.join(chosen)} exclude each other: give one")
    values = stored | given
    if not values.keys() & {*_TARGETS, "plan"}:
        values["target_loss"] = DEFAULT_LOSS
    if not values.keys() & set(_LENGTHS):
        values["budget"] = "10m"
    settings = validated(Settings, PRESETS[validated(Settings, values).method] | values)
    if not settings.arbitrary and settings.synthesis != "generator":
        raise InputError("without arbitrary images, only --synthesis generator has anything to start from")
    for name in ("target_loss", "target_agreement"):
        if settings.plan and getattr(settings, name):
            raise InputError(f"--plan and {flag(name)} exclude each other: give one")
    if settings.images and not settings.arbitrary:
        raise InputError("--images would go unused: this method trains on synthesized images only")
    # Only what the user gave counts as set.
    return Settings.model_construct(set(values), **dict(settings))
