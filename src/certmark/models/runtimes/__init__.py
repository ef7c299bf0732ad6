"""What runs a model. A runtime declares what it is, so that no caller has to tell them apart."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from certmark.data.images import Batch
from certmark.errors import CertmarkError, InputError, RunError, one_line
from certmark.lazy import torch, torch_in_use
from certmark.models.meter import Meter
from certmark.models.spec import Record, Spec

if TYPE_CHECKING:
    from certmark.models.classifier import Classifier
    from certmark.noise import Noise

Keep = Callable[[slice, Any], None]
"""Takes the outputs for some rows of a batch, as the model gave them."""
Refused = Callable[[int], None]

# Timed on ResNet-20: a batch that stays in a CPU's cache is the fastest.
_BATCH_PIXELS = {"cpu": 2**17, "cuda": 2**22}
_MOST_REFUSALS_IN_A_ROW = 32  # beyond, the model is broken rather than choosy


class ModelFailure(RunError):
    """The model's own code raised an error."""


class Diffusion(Record):
    """The one step of a diffusion model that serves as a denoiser."""

    weights_sha256: str
    """Of the file, as a model hub shows it."""
    time_step: int
    """Counted from 0."""
    sigma: float
    """Of the noise that the model expects at that step, on pixels from 0 to 1."""
    precision: str

    @property
    def summary(self) -> str:
        return (
            f"time step {self.time_step} (σ = {self.sigma:g}) of the diffusion model whose weights "
            f"have SHA-256 {self.weights_sha256}, in {self.precision}"
        )


class Runtime:
    """A subclass provides `run`, or `ask` if its answers come in parts, and overrides what it
    knows. The defaults describe a model that certmark cannot see into."""

    name: str
    workers = 1
    """How many threads may usefully call `run` at once."""
    address: str | None = None
    """If images leave the machine, where to. It is safe to print."""
    variant: bytes | None = None
    """Tells apart models whose addresses differ only in what is not printed."""
    is_8_bit = False
    """Whether pixels are rounded to 8 bits on their way to it."""
    takes_pictures = False
    """Whether it is sent picture files, which it may scale and crop again."""
    graph: bytes | None = None
    """The ONNX graph that runs. Unlike code, it cannot change during a job."""
    constant_batch: int | None = None
    """The size to which every batch is padded, if its kernels were compiled for one."""
    module: torch.nn.Module | None = None
    """The PyTorch module that runs, through which there are gradients."""
    save_folder: Callable[[torch.nn.Module, Path], None] | None = None
    """If its makers keep such a module as a folder, writes one."""
    obstacle: InputError | None = None
    """Why it cannot be run at all, if only its file's weights can be read."""
    base: Classifier | None = None
    """The model that it hands its images on to."""
    front: Runtime | None = None
    """What works on them before that."""

    @cached_property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def on_gpu(self) -> bool:
        return torch_in_use() and self.device.type == "cuda"

    @property
    def sha256(self) -> str | None:
        return None

    @property
    def precision(self) -> str:
        """The narrowest type that it computes in."""
        return "unknown"

    @property
    def tolerance(self) -> float:
        """How far rounding alone can move a logit, as a share of the logits' usual spread."""
        if self.address is not None:  # a server's GPU rounds differently at each batch size
            return 0.01
        return 0.05 if self.precision.endswith("16") else 1e-3

    @property
    def diffusion(self) -> Diffusion | None:
        return None

    @property
    def mixes_images(self) -> bool:
        """Whether it is known to let one image of a batch change the answer to another."""
        return False

    @property
    def short_of_memory(self) -> bool:
        """Whether it has had to cut a batch into pieces."""
        return False

    def on(self, device: torch.device) -> Runtime:
        """A runtime for one job: on `device` if it can be, and with nothing remembered."""
        return self

    def with_module(self, module: torch.nn.Module) -> Runtime:
        raise InputError("this model is not a PyTorch module")

    def in_precision(self, precision: str) -> Runtime:
        raise InputError(f"this model cannot be run in {precision}; leave out --precision")

    def for_noise(self, noise: Noise, precision: str | None) -> Runtime:
        """If it is a denoiser that serves many noises, the one for this job."""
        return self

    def completed(self, spec: Spec) -> Spec:
        """`spec` with what the model says of itself. Refuses what the model cannot take."""
        return spec

    def layers_behind(self, batch: Batch) -> dict[str, frozenset[object]] | None:
        """For each output, the layers with weights that it is computed by, if that can be seen."""
        return None

    def batch_size(self, dimension: int) -> int:
        """The most images of so many pixel values that the model is given at once."""
        return max(4, min(4096, _BATCH_PIXELS["cuda" if self.on_gpu else "cpu"] // dimension))

    def hold_batch_size(self) -> None:
        """From now on, give the model no larger batch than it has answered."""

    def run(self, batch: Batch) -> Any:
        """The outputs for a batch that is already scaled, normalised and laid out."""
        raise NotImplementedError

    def forward(self, inputs: torch.Tensor) -> Any:
        """The same for a batch that is on its device. A runtime that uses a GPU provides it."""
        return self.run(inputs.numpy())

    def attempt(self, batch: Batch) -> Any:
        """What `run` gives, or else the `ModelFailure`."""
        try:
            return self.run(batch)
        except (CertmarkError, MemoryError):
            raise
        except (Exception, SystemExit) as error:
            failure = ModelFailure(one_line(error))
            failure.__cause__ = error
            return failure

    def ask(self, batch: Batch, meter: Meter, keep: Keep, refused: Refused | None = None) -> None:
        """Answer any number of images. `meter` is charged before each attempt, and `keep` is given
        the outputs as they come. With `refused`, an image that the model fails on goes there."""

        def charged(rows: slice) -> slice:
            meter.charge(rows.stop - rows.start)
            return rows

        def attempt(rows: slice) -> Any:
            return self.attempt(batch[rows])

        def report_failures() -> None:
            """Not sooner: those that turn out to be an outage must not be kept as refusals."""
            while refused and failures:
                refused(failures.pop())

        def settle(rows: slice, outputs: Any) -> None:
            if not isinstance(outputs, ModelFailure):
                report_failures()
                keep(rows, outputs)
            elif refused is None or len(failures) >= _MOST_REFUSALS_IN_A_ROW:
                raise outputs
            elif rows.stop - rows.start == 1:
                failures.append(rows.start)
            else:
                middle = (rows.start + rows.stop) // 2
                for half in slice(rows.start, middle), slice(middle, rows.stop):
                    settle(half, attempt(charged(half)))

        failures, size = list[int](), self.batch_size(batch[0].size)
        parts = [slice(at, min(at + size, len(batch))) for at in range(0, len(batch), size)]
        with ExitStack() as stack:
            # One worker is this thread, to which a user's function or a CUDA context may be tied.
            threaded = self.workers > 1 and len(parts) > 1
            pool = stack.enter_context(ThreadPoolExecutor(self.workers)) if threaded else None
            attempts = (pool.map if pool else map)(attempt, map(charged, parts))
            for rows, outputs in zip(parts, attempts, strict=True):
                settle(rows, outputs)
        report_failures()
