"""The three methods, as presets of one loop."""

from pathlib import Path
from typing import Any

from stillhouse.errors import InputError
from stillhouse.settings.options import Settings, flag, read_config, validated

PRESETS: dict[str, dict[str, Any]] = {
    "auto": {},
    "feedback": {
        "arbitrary": False,
        "recentre": False,
        "synthesis": "generator",
        "synthesis_steps": 10,
        "synthesis_learning_rate": 5e-3,
        "synthesis_share": 0.55,
        "statistics": "absolute",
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
        "recentre": False,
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
_TARGETS = ("speedup", "shrink", "student", "target_agreement")
_LENGTHS = ("budget", "steps")


def differences_from_preset(settings: Settings) -> dict[str, Any]:
    """What a user would have to give to get these settings."""
    preset = Settings(**PRESETS[settings.method])
    given = {name: value for name, value in settings if name in settings.model_fields_set and name != "resume"}
    has_two_defaults = FROM_SCRATCH[settings.method] if settings.student else ()
    return {name: value for name, value in given.items() if value != getattr(preset, name) or name in has_two_defaults}


def from_scratch(settings: Settings) -> Settings:
    """For a student with random weights. What the user gave stays."""
    given = settings.model_fields_set
    recipe = {name: value for name, value in FROM_SCRATCH[settings.method].items() if name not in given}
    return Settings.model_construct(given, **dict(settings) | recipe)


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
        values["speedup"] = 2.0
    if not values.keys() & set(_LENGTHS):
        values["budget"] = "10m"
    settings = validated(Settings, PRESETS[validated(Settings, values).method] | values)
    if not settings.arbitrary and settings.synthesis != "generator":
        raise InputError("without arbitrary images, only --synthesis generator has anything to start from")
    if settings.plan and settings.target_agreement:
        raise InputError("--plan and --target-agreement exclude each other: give one")
    if settings.images and not settings.arbitrary:
        raise InputError("--images would go unused: this method trains on synthesized images only")
    # Only what the user gave counts as set.
    return Settings.model_construct(set(values), **dict(settings))
