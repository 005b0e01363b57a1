"""Teachers that are Python code: the built-in architectures, the user's factories, and trusted pickles."""

import importlib
import importlib.util
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from stillhouse.errors import InputError, first_line
from stillhouse.models import architectures
from stillhouse.models.checkpoint import Checkpoint
from stillhouse.models.sizing import built_within_limit, check_file
from stillhouse.models.source import Source
from stillhouse.models.weights import build_to_fit, load_into


def builtin_module(name: str, classes: int, channels: int) -> nn.Module:
    module = architectures.build(name, classes, channels)
    if module is None:
        raise InputError(
            f"there is no builtin:{name}. There are cifar-resnetD (D = 8, 14, 20, 32, 44, 56, 110, ...) "
            "and wrn-D-K (such as wrn-16-1 and wrn-40-2)"
        )
    return module


def builtin_teacher(name: str, checkpoint: Checkpoint | None) -> Source:
    if checkpoint is None:
        raise InputError(f"builtin:{name} is an architecture only: give its trained weights with --weights")
    module, channels = build_to_fit(lambda classes, channels: builtin_module(name, classes, channels), checkpoint)
    return Source(module, input_shape=(3, 32, 32) if channels == 3 else None)


@contextmanager
def _importable(folder: Path) -> Iterator[None]:
    """The user's file may import its neighbours, as it would if run as a script."""
    sys.path.insert(0, str(folder.resolve()))
    try:
        yield
    finally:
        sys.path.remove(str(folder.resolve()))


def factory_module(spec: str) -> nn.Module:
    """Call `path/to/file.py:factory` or `package.module:factory` with no arguments."""
    home, _, name = spec.rpartition(":")
    is_file = home.endswith(".py")
    if is_file and not Path(home).is_file():
        raise InputError(f"the file {home} does not exist")
    try:
        with _importable(Path(home).parent if is_file else Path.cwd()):
            if is_file:
                found = importlib.util.spec_from_file_location(f"_stillhouse_{Path(home).stem}", home)
                assert found is not None
                assert found.loader is not None
                code = sys.modules[found.name] = importlib.util.module_from_spec(found)
                found.loader.exec_module(code)
            else:
                code = importlib.import_module(home)
            return built_within_limit(lambda: _checked(getattr(code, name)(), spec))
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"could not build {spec}: {type(error).__name__}: {first_line(error)}") from error


def _checked(built: object, spec: str) -> nn.Module:
    if not isinstance(built, nn.Module):
        raise InputError(f"{spec} returned a {type(built).__name__}, not a torch.nn.Module")
    return built


def factory_teacher(spec: str, checkpoint: Checkpoint | None) -> Source:
    if checkpoint is None:
        raise InputError(f"{spec} needs its trained weights: give them with --weights")
    return Source(load_into(factory_module(spec), checkpoint))


def pickled_teacher(path: Path, trust: bool) -> Source:
    """A whole pickled module, TorchScript or an exported program. Opening any of them can run code."""
    if not trust:
        raise InputError(
            f"opening {path} as a whole model could run code that is hidden in it: add --trust if you trust its "
            "author. If it holds only weights, name the architecture as TEACHER and give the file with --weights"
        )
    check_file(path)
    try:
        if path.suffix == ".pt2":
            program = torch.export.load(path).module()
            # It is already in evaluation mode, and refuses to be told so.
            program.__dict__.pop("train", None)
            program.__dict__.pop("eval", None)
            return Source(program)
        if zipfile.is_zipfile(path) and any(n.endswith("/constants.pkl") for n in zipfile.ZipFile(path).namelist()):
            return Source(torch.jit.load(path, map_location="cpu"))
        with _importable(Path.cwd()):
            module = torch.load(path, map_location="cpu", weights_only=False)
    except Exception as error:
        raise InputError(f"could not open {path}: {first_line(error)}") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"{path} holds weights but no model: name the architecture, and give the file with --weights")
    return Source(module)
