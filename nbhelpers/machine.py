"""What this machine is, found without the network and without importing TensorFlow."""

import os
import re
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

GOOGLE_PCI_VENDOR = "0x1ae0"  # Google's virtual disks and network cards share it.
TPU_PCI_DEVICES = {
    "0x0027": "v2/v3",
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "TPU7x",
    "0x0083": "TPU8i",
    "0x007c": "TPU8t",
}
DEVICE_FILES = Path("/dev")
CHIP_FILES = ("accel[0-9]*", "vfio/[0-9]*")  # How a driver offers a chip up to v4, and a later one.
TENSORFLOW_BUILDS = ("tensorflow", "tensorflow-cpu", "tensorflow-tpu")
PACKAGES = (
    *TENSORFLOW_BUILDS,
    *("keras", "jax", "jaxlib", "libtpu", "numpy", "scipy", "protobuf", "ml-dtypes", "h5py"),
    *("tensorflow-datasets", "tensorflow-metadata", "importlib-resources", "matplotlib", "pillow"),
    *("orbax-checkpoint", "keras-hub", "tokenizers", "huggingface-hub", "safetensors", "grain"),
    *("scikit-learn", "google-api-python-client", "oauth2client"),
)


@dataclass(frozen=True)
class Machine:
    platform: str  # "Colab", "Kaggle", "TPU VM" or "local"
    chip: str | None
    python: tuple[int, int]
    packages: dict[str, str]

    @property
    def hosted(self) -> bool:
        """Whether this is a disposable runtime, whose packages we may change."""
        return self.platform in ("Colab", "Kaggle")

    @property
    def tensorflow_builds(self) -> list[str]:
        return [name for name in TENSORFLOW_BUILDS if name in self.packages]

    def release(self, package: str) -> tuple[int, ...]:
        """A version as numbers; the empty tuple for a package that is not installed."""
        return tuple(map(int, re.findall(r"\d+", self.packages.get(package, ""))[:3]))


def find_chip() -> str | None:
    for device in sorted(Path(os.getenv("NBHELPERS_PCI_DIR", "/sys/bus/pci/devices")).glob("*")):
        try:
            vendor, kind = ((device / name).read_text().strip() for name in ("vendor", "device"))
        except OSError:
            continue
        if vendor == GOOGLE_PCI_VENDOR and kind in TPU_PCI_DEVICES:
            return TPU_PCI_DEVICES[kind]
    # Colab defines its variable on every runtime, and leaves it empty on those without a TPU.
    if os.getenv("COLAB_TPU_1VM") == "1":
        return "unidentified"
    # Kaggle's is part of its image, with or without a chip. Other hardware has such files too.
    has_files = any(any(DEVICE_FILES.glob(pattern)) for pattern in CHIP_FILES)
    return "unidentified" if os.getenv("ISTPUVM") and has_files else None


def installed_versions() -> dict[str, str]:
    versions = {}
    for name in PACKAGES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return versions


def inspect_machine() -> Machine:
    chip = find_chip()
    # Kaggle comes first because its images are built on Colab's, variables included.
    if os.getenv("KAGGLE_KERNEL_RUN_TYPE") or os.getenv("ISTPUVM"):
        platform = "Kaggle"
    elif "COLAB_RELEASE_TAG" in os.environ or "COLAB_TPU_1VM" in os.environ:
        platform = "Colab"
    else:
        platform = "TPU VM" if chip else "local"
    return Machine(platform, chip, sys.version_info[:2], installed_versions())
