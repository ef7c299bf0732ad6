"""Where a marked copy may be written, and in which form."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from certmark.data.images import Shape
from certmark.errors import InputError
from certmark.files import PathLike, check_output, write_atomically
from certmark.models.canaries import fixed_canaries
from certmark.models.classifier import Classifier
from certmark.models.client import settled
from certmark.models.conversion import to_onnx
from certmark.models.exporting import as_onnx_file
from certmark.models.onnx_files import read_graph
from certmark.models.state_dicts import Weights
from certmark.models.storage import check_weights_output, save_model
from certmark.models.weight_tensors import graph_with, learnt_tensors


def check_copy_output(original: Classifier, out: PathLike, inputs: Iterable[Path | None]) -> Path:
    if original.runtime.module is None or _is_onnx(Path(out)):
        return check_output(out, suffixes=[".onnx"], inputs=[*inputs, *original.files])
    _spare_original(original, path := check_weights_output(original, out, inputs))
    return path


def save_copy(marked: Classifier, path: Path, shape: Shape | None) -> None:
    """`marked.files` are those of the model that it was made from."""
    if not _is_onnx(path):
        save_model(marked, path)
    elif marked.runtime.module is None and marked.files and _is_onnx(marked.files[0]):
        whole = read_graph(marked.files[0], None).graph  # the graph that runs may lack outputs
        write_atomically(path, graph_with(whole, learnt_tensors(marked)))
    elif shape is None:
        raise InputError("the model does not say its input shape; give --input-shape or --data")
    else:
        model = settled(marked, fixed_canaries(shape))
        model = model if model.runtime.graph else to_onnx(model, shape)
        write_atomically(path, as_onnx_file(model, shape))


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _spare_original(original: Classifier, path: Path) -> None:
    """By its tensors, since the caller may have loaded the module from that file themselves."""
    own, same = original.module.state_dict(), False
    with suppress(InputError):  # a new file, or one that holds no weights
        weights = Weights.read(path)
        for place, tensors in weights.entries.items():
            with suppress(InputError, KeyError):  # they are of another model
                held = replace(weights, entries={place: tensors}).for_module(original.module)
                same |= all(held[name].to(each).equal(each) for name, each in own.items())
    if same:
        raise unmarked_in_the_way(path)


def unmarked_in_the_way(path: Path) -> InputError:
    return InputError(
        f"{path} holds the unmarked model, which the key needs for every later copy and for a "
        "dispute; it is never overwritten, so choose another --out"
    )
