"""Finding out quickly whether a pretrained model can be had."""

from pathlib import Path

from nbhelpers.datasets import check_reachable
from nbhelpers.errors import UnavailableError


def check_preset(preset: str) -> None:
    """Stop within seconds if a KerasHub `hf://` preset is neither downloaded nor within reach.

    One that is downloaded is used offline. One that the hub refuses is explained.
    """
    if not preset.startswith("hf://"):
        if not Path(preset).exists():
            print(
                f"{preset} is not a folder, so KerasHub will ask Kaggle for it. If it then finds "
                "no config.json, accept the model's licence on Kaggle, and set KAGGLE_API_TOKEN."
            )
        return
    import huggingface_hub as hub
    from huggingface_hub import constants, errors

    name = preset.removeprefix("hf://")
    is_downloaded = isinstance(hub.try_to_load_from_cache(name, "config.json"), str)
    try:
        if constants.HF_HUB_OFFLINE:
            raise OSError("HF_HUB_OFFLINE is set")
        check_reachable(constants.ENDPOINT)
    except OSError as error:
        if not is_downloaded:
            raise UnavailableError(
                f"{preset} has not been downloaded, and {constants.ENDPOINT} is out of reach "
                f"({error}). Connect to the internet (on Kaggle, turn on Internet in the "
                "settings), or set model_preset to a folder that holds the model."
            ) from error
        print(f"{constants.ENDPOINT} is out of reach, so the downloaded {preset} is used.")
        constants.HF_HUB_OFFLINE = True
    if not is_downloaded:
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"))
        except errors.HfHubHTTPError as error:
            raise UnavailableError(
                f"{constants.ENDPOINT} answers {error.response.status_code} for {name}. Check its "
                "name. If it is gated, as Gemma and Llama are, accept its licence on its page, "
                "and set HF_TOKEN to a token of your account."
            ) from error
