"""No secret is uploaded or repeated, and ordinary code is not taken for one. All are made up."""

import base64
import json
import random

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_raw_cell

from nbhelpers.tools.cli import main
from nbhelpers.tools.credentials import secrets_in

BODY = "q7Lm2Zt9" * 5
HEX = "3fa9c0d1" * 5
TOKEN = "hf_" + BODY[:34]
WORD = "hunter" + "22"
BY_SHAPE = [
    TOKEN,
    "KGAT" + "_" + HEX[:32],
    "wandb" + "_v1_" + BODY,
    "ghp" + "_" + BODY[:36],
    "github" + "_pat_" + BODY,
    "sk" + "-" + BODY,
    "sk" + "-proj-" + BODY,
    "sk" + "-ant-api03-" + BODY,
    "AI" + "za" + BODY[:35],
    "ya29" + "." + BODY,
    "AK" + "IA" + BODY[:16].upper(),
    "xox" + "b-1234567890-" + BODY[:24],
    "https://hooks.slack" + ".com/services/T0000/B0000/" + BODY[:24],
    "https://api.telegram.org/bot" + "123456789:" + BODY[:35] + "/sendMessage",
    "-----BEGIN " + "PRIVATE KEY-----\\n" + BODY,
    "-----BEGIN OPENSSH " + "PRIVATE KEY-----\n" + BODY,
    "eyJ" + BODY + ".eyJ" + BODY + "." + BODY,
    f"https://me:{WORD}@example.com/data.zip",
    f"https://example.com/a.zip?X-Goog-Expires=1&X-Goog-Signature={HEX}",
    f"https%3A%2F%2Fexample.com%2Fa.zip%3FX-Goog-Signature%3D{HEX}",
    f"https://example.com/a.zip?sv=1&sig={BODY}%3D",
    f"https://example.com/a.csv?token={BODY}",
]
BY_PLACE = [
    f'login("hf_" + "{BODY[:34]}")',
    f'{{"username": "me", "key": "{HEX[:32]}"}}',
    f'!echo "{{\\"username\\":\\"me\\",\\"key\\":\\"{HEX[:32]}\\"}}" > kaggle.json',
    f'text = \'{{"username":"me","key":"{HEX[:32]}"}}\'',
    f'os.environ["KAGGLE_KEY"] = "{HEX[:32]}"',
    f'os.environ.setdefault("DB_PASSWORD", "{WORD}")',
    f"%env KAGGLE_KEY={HEX[:32]}",
    f"%env KAGGLE_KEY {HEX[:32]}",
    "%env DB_PASSWORD=swordfish",
    f"!export WANDB_API_KEY={HEX}",
    f"!wandb login {HEX}",
    f"!wandb login --relogin {HEX}",
    f'wandb.login(key="{HEX}")',
    f'wandb.login(\n    key=(\n        "{HEX}"))',
    f'login("{HEX}")',
    f"!tool --password {WORD}",
    f"!ngrok config add-authtoken {BODY[:27]}_{BODY[:21]}",
    f'ngrok.set_auth_token("{BODY[:27]}_{BODY[:21]}")',
    f"!curl -u me:{WORD} https://example.com",
    f'get(url, auth=("me", "{WORD}"))',
    f'headers = {{"Authorization": "Bearer {BODY}"}}',
    f'token: str = "{BODY}"',
    f'connect(user="me", password="{WORD}")',
    'password = "correct horse battery"',
    'password = "$ecure%Pass"',
    'client_secret = "swordfish-and-chips"',
    f'aws_secret_access_key = "{BODY[:20]}/{BODY[:19]}"',
    f'MY_SERVICE_KEY = "{BODY}"',
    f'Client(apiKey="{BODY[:20]}")',
    f"api_key: {BODY}",
    f"My Kaggle key is `{HEX[:32]}`.",
    f"**Password:** {WORD}",
]
HARMLESS = [
    'pad_token = "<pad>"; eos_token = "<|reserved_special_token_250|>"; unk_token = "[UNK]"',
    'token = "hello"; next_token = "internationalization"; token = "extra_id_99"',
    'token = os.environ["HF_TOKEN"]; password = getpass("Password: ")',
    'api_key = userdata.get("OPENAI_API_KEY"); key = client.get_secret("wandb")',
    'key = UserSecretsClient().get_secret("wandb_api_key"); secret = "WANDB_API_KEY"',
    'login("hf_..."); login("hf_' + "x" * 34 + '"); api_key = "YOUR_API_KEY"',
    'password = ""; api_key = "<your key>"; secret = "changeme"; token = "KGAT_your_token_here"',
    "login(token=hf_token); connect(password=password, api_key=args.api_key, secret=secret2)",
    "%env HF_TOKEN=$token\n%env WANDB_API_KEY={key}\n!tool --password $PASSWORD",
    "%env TOKENIZERS_PARALLELISM=false",
    f'revision = "{HEX}"; file_hash = "{HEX}{HEX[:24]}"; cache_key = "{HEX[:32]}"',
    f"!pip install git+https://github.com/wandb/wandb@{HEX}",
    "key = jax.random.key(0); key, dropout_key = split(key); key = jax.random.PRNGKey(42)",
    'key = "block1a_se_reduce/kernel"; label_key = "species"; key = "EfficientNetV2B0"',
    'frame.sort_values(key="validation_accuracy"); frame[["password", "strength"]]',
    'client_secret = "client_secret.json"; private_key = "~/.ssh/id_rsa"',
    'url = f"https://{user}:{password}@example.com"; "postgresql://user:password@localhost:5432"',
    'headers = {"Authorization": f"Bearer {token}"}; serve(signature="serving_default")',
    "The secret is normalization. Keep your password safe. The key: ResNet50. A token is a word.",
    "from huggingface_hub import hf_hub_download  # task-specific-fine-tuning-of-a-language-model",
    "# Forward pass " + "-" * 60 + "\nsort_key = " + "31475590" * 5,
    "forward_pass = 'bidirectional'; num_tokens = 100000000000; max_token=2048",
    f"![](data:image/png;base64,{base64.b64encode(random.Random(0).randbytes(10**5)).decode()})",
]


@pytest.mark.parametrize("secret", BY_SHAPE, ids=range(len(BY_SHAPE)))
def test_a_token_is_known_anywhere(secret):
    for form in ('use("{}")', "# {}", "See {} for more."):
        assert any(secrets_in(form.format(secret)))


@pytest.mark.parametrize("code", BY_PLACE, ids=range(len(BY_PLACE)))
def test_a_literal_is_known_by_what_it_is_given_to(code):
    assert any(secrets_in(code))


@pytest.mark.parametrize("code", HARMLESS, ids=range(len(HARMLESS)))
def test_ordinary_code_is_no_secret(code):
    assert list(secrets_in(code)) == []


def save(*cells):
    defaults = "token = None\nepochs = 1\nconfig = {}\npassword = ''"
    parameters = new_code_cell(defaults, metadata={"tags": ["parameters"]})
    nbformat.write(new_notebook(cells=[parameters, *cells]), "mine.ipynb")


@pytest.fixture
def refusal(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def refusal(*words):
        assert main(["export", "out", "mine.ipynb", *words]) == 2
        said = "".join(capsys.readouterr())
        assert not (tmp_path / "out").exists()
        assert BODY[:8] not in said and WORD not in said
        return said

    return refusal


SVG = {"a.svg": {"image/svg+xml": base64.b64encode(f"<svg>{TOKEN}</svg>".encode()).decode()}}


@pytest.mark.parametrize(
    ("cell", "place"),
    [
        (new_code_cell(f'import x\nlogin("{TOKEN}")'), "line 2 of cell 2 of mine.ipynb"),
        (new_code_cell(f'oops("{TOKEN}"', metadata={"tags": ["parameters"]}), "line 1 of cell 2"),
        (new_markdown_cell(f"# Title\n\n{TOKEN}"), "line 3 of cell 2"),
        (new_raw_cell(TOKEN), "line 1 of cell 2"),
        (new_code_cell("1", metadata={"tags": [TOKEN]}), "the metadata of cell 2"),
        (new_markdown_cell("![](attachment:a.svg)", attachments=SVG), "an attachment of cell 2"),
        (new_code_cell("import utils"), "line 2 of utils.py"),
    ],
)
def test_a_refusal_names_the_place_and_the_platforms_secrets(cell, place, refusal, tmp_path):
    (tmp_path / "utils.py").write_text(f"import os\nKEY = '{TOKEN}'\n")
    save(cell)
    said = refusal("--kaggle", "me")
    assert place in said and "userdata" in said and "UserSecretsClient" in said


@pytest.mark.parametrize(
    ("words", "file", "said"),
    [
        (["-p", "token", TOKEN], "", "the parameter token"),
        (["-p", "epochs", TOKEN], "", "the parameter epochs"),
        (["-p", "password", WORD], "", "the parameter password"),
        (["-p", "password", "swordfish"], "", "the parameter password"),
        (["-p", "config", "{password: swordfish}"], "", "the parameter config"),
        (["-p", "config", f"(password={WORD})"], "", "the parameter config"),
        (["-p", TOKEN, "1"], "", "a parameter's name"),
        (["--repo", f"https://{TOKEN}@github.com/me/mine"], "", "OWNER/NAME"),
        (["-f", "values.yaml"], f"config:\n  api_key: {BODY}", "the parameter config"),
        (["-f", "values.yaml"], f'epochs: 2\npassword: "{WORD}', "See line 2"),
        (["-f", "values.yaml"], f"password: *{WORD}", "See line 1"),
        (["-f", "values.yaml"], f"config: {{password:{WORD}}}", "space after the colon"),
    ],
)
def test_a_value_is_refused_and_not_repeated(words, file, said, refusal, tmp_path):
    (tmp_path / "values.yaml").write_text(file)
    save()
    assert said in refusal(*words)


def test_a_malformed_notebook_is_not_quoted(refusal, tmp_path, caplog):
    cell = {"cell_type": "code", "source": f"login('{TOKEN}')", "metadata": {"tags": TOKEN}}
    notebook = {"cells": [cell], "metadata": {}, "nbformat": 4, "nbformat_minor": 4}
    (tmp_path / "mine.ipynb").write_text(json.dumps(notebook))
    assert "cell 1" in refusal() and BODY[:8] not in caplog.text


@pytest.mark.parametrize("words", [["-p", "token", "=", TOKEN], [f"--token={TOKEN}"]])
def test_a_stray_word_is_not_repeated(words, tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["export", str(tmp_path), "3", *words])
    said = capsys.readouterr().err
    assert "unrecognized arguments" in said and TOKEN not in said
