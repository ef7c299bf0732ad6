"""The standard data sets by name, downloaded once into a cache and checked at each use."""
# ruff: noqa: E501

import os
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from certmark.errors import RunError, one_line
from certmark.files import cache_folder
from certmark.progress import log, progress

_SECONDS_OF_SILENCE = 60


@dataclass(frozen=True)
class Published:
    name: str
    size: int
    sha256: str


@dataclass(frozen=True)
class StandardSet:
    address: str
    files: tuple[Published, ...]


# Sizes and checksums as `tensorflow/datasets` records them. It has none for Tiny ImageNet, whose
# checksum is the one on which several projects that use the archive agree.
SETS = {
    "mnist": StandardSet("https://storage.googleapis.com/cvdf-datasets/mnist", (
        Published("train-images-idx3-ubyte.gz", 9912422, "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"),
        Published("train-labels-idx1-ubyte.gz", 28881, "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"),
        Published("t10k-images-idx3-ubyte.gz", 1648877, "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"),
        Published("t10k-labels-idx1-ubyte.gz", 4542, "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"),
    )),
    "fashion-mnist": StandardSet("http://fashion-mnist.s3-website.eu-central-1.amazonaws.com", (
        Published("train-images-idx3-ubyte.gz", 26421880, "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84"),
        Published("train-labels-idx1-ubyte.gz", 29515, "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845"),
        Published("t10k-images-idx3-ubyte.gz", 4422102, "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073"),
        Published("t10k-labels-idx1-ubyte.gz", 5148, "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5"),
    )),
    "cifar10": StandardSet("https://www.cs.toronto.edu/~kriz", (
        Published("cifar-10-binary.tar.gz", 170052171, "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"),
    )),
    "cifar100": StandardSet("https://www.cs.toronto.edu/~kriz", (
        Published("cifar-100-binary.tar.gz", 168513733, "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec"),
    )),
    "svhn": StandardSet("http://ufldl.stanford.edu/housenumbers", (
        Published("train_32x32.mat", 182040794, "435e94d69a87fde4fd4d7f3dd208dfc32cb6ae8af2240d066de1df7508d083b8"),
        Published("test_32x32.mat", 64275384, "cdce80dfb2a2c4c6160906d0bd7c68ec5a99d7ca4831afa54f09182025b6a75b"),
    )),
    "tiny-imagenet": StandardSet("https://cs231n.stanford.edu", (
        Published("tiny-imagenet-200.zip", 248100043, "6198c8ae015e2b3e007c7841da39ec069199b9aa3bfa943a462022fe5e43c821"),
    )),
}  # fmt: skip


def standard_name(text: str) -> str | None:
    """The set that `text` names, however it is written: `CIFAR-10`, `fashion_mnist`."""
    names = {name.replace("-", ""): name for name in SETS}
    return names.get(re.sub(r"[-_ ]", "", text.lower()))


def fetch(name: str) -> list[Path]:
    return fetch_files(name, SETS[name])


def fetch_files(name: str, published: StandardSet) -> list[Path]:
    """The set's files in the cache. Those that are missing or changed are downloaded."""
    import pooch  # slow to import

    folder = cache_folder() / name
    mirror = os.environ.get("CERTMARK_DATA_MIRROR")
    address = f"{mirror.rstrip('/')}/{name}" if mirror else published.address
    files = {file.name: file for file in published.files}
    registry = {file.name: file.sha256 for file in files.values()}
    cache = pooch.Pooch(folder, f"{address}/", registry)
    pooch.get_logger().setLevel("WARNING")  # it would print a mirror's address, password and all
    for file in files.values():
        try:
            cache.fetch(file.name, downloader=partial(_download, file))
        except (OSError, ValueError) as error:
            source = "CERTMARK_DATA_MIRROR" if mirror else address
            raise RunError(
                f"cannot get {file.name} from {source}: {one_line(error)}; "
                f"try again, or put a copy in {folder}"
            ) from error
    return [folder / file for file in files]


def _download(file: Published, url: str, draft: str, _: object) -> None:
    """pooch's own downloader would take any amount, and has no progress for a log."""
    import httpx

    log.info("Downloading %s (%.1f MB)", file.name, file.size / 1e6)
    try:
        with (
            httpx.stream(
                "GET",
                url,
                headers={"Accept-Encoding": "identity"},
                follow_redirects=True,
                timeout=_SECONDS_OF_SILENCE,
            ) as reply,
            Path(draft).open("wb") as out,
            progress(f"Downloading {file.name}", file.size) as advance,
        ):
            if not reply.is_success:
                raise OSError(f"the server answered {reply.status_code}")
            for block in reply.iter_raw():
                if out.tell() + len(block) > file.size:
                    raise OSError(f"the server sent more than the file's {file.size:,} bytes")
                advance(out.write(block))
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise OSError(one_line(error)) from error
