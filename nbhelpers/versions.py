"""The versions that set-up may install. A test keeps them equal to those in pyproject.toml."""

# pyproject.toml says how each bound is chosen.
BOUNDS = {
    "tensorflow": ">=2.19.1,<2.23",
    "keras": ">=3.13.2,<3.17",
    "jax": ">=0.7.2,<0.13",
    "numpy": ">=2.1.3,<2.6",
    "scipy": ">=1.16.3,<1.19",
    "tensorflow-datasets": ">=4.9.10,<4.10",
    "tensorflow-metadata": ">=1.17.2,<1.22",
    "importlib-resources": "<8",
    "matplotlib": "<3.12",
    "pillow": "<14",
    "orbax-checkpoint": "<0.13",
    "grain": ">=0.2.18,<0.3",
    "scikit-learn": ">=1.6.1,<1.11",
    "huggingface-hub": "<2",
    "safetensors": "<0.9",
    "regex": "",  # Its versions are dates, which promise nothing.
    "kagglehub": "<2",
    "kagglesdk": "==0.1.28",
    "sentencepiece": "<0.3",
    "jinja2": "<4",  # For chat templates.
}
TPU_TENSORFLOW = "2.19.1"  # The last release known to find a TPU. It has no Python 3.13 wheel.
WORKING_TPU_TENSORFLOWS = ("2.18.0", TPU_TENSORFLOW)  # Google's own TPU images have the first.
METADATA_FOR_PROTOBUF_5 = "tensorflow-metadata==1.17.2"
# What TensorFlow's own client imports to look up a Cloud TPU's name. Its error message asks for
# cloud-tpu-client instead, which pins an API client of 2020.
TPU_NAME_NEEDS = {"google-api-python-client": "<3", "oauth2client": "<5"}
LEAST_KERAS = (3, 10)  # Before it, metrics fail under TPUStrategy.
# As it is imported, TensorFlow sets an attribute on np.issubdtype, which this NumPy made a builtin.
NUMPY_THAT_BREAKS_TENSORFLOW = (2, 6)
LAST_TENSORFLOW_THAT_IT_BREAKS = (2, 22, 1)  # The newest that we have tried.
# No KerasHub imports under Keras 3.16, and its tokenisers fail with tokenizers 1.0.
KERAS_HUB_PINS = {"keras-hub": "0.32.0", "keras": "3.15.1", "tokenizers": "0.22.2"}


def bounded(*packages: str) -> list[str]:
    """A requirement for each package, such as "numpy>=2.1.3,<2.6"."""
    return [package + BOUNDS[package] for package in packages]


# KerasHub is installed without its declared dependencies, one of which would replace TensorFlow.
KERAS_HUB_NEEDS = bounded(
    "regex", "kagglehub", "kagglesdk", "sentencepiece", "huggingface-hub", "safetensors", "jinja2"
)
