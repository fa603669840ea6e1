"""Finding the secrets in text that is about to be uploaded, without ever repeating one.

A table of our own, because the general scanners do not know Kaggle's tokens, and take the
checksums and special tokens of machine learning for secrets.
"""

import re
from collections.abc import Iterator

from nbhelpers.errors import ParameterError

ADVICE = (
    "Nothing was written. Take it out, and keep it in the platform's secrets: read it with "
    "`google.colab.userdata.get(NAME)` on Colab, or with "
    "`kaggle_secrets.UserSecretsClient().get_secret(NAME)` on Kaggle."
)
# What is known by its shape, wherever it stands.
SHAPES = {
    "a Hugging Face token": r"(hf|api_org)_[A-Za-z0-9]{30,}",
    "a Kaggle token": r"KGAT_[A-Za-z0-9_-]{20,}",
    "a Weights & Biases key": r"wandb_v1_\w{30,}|(?i:wandb|w&b)[\w &.:=(\"'`-]{0,24}?"
    r"(?i:login|key)[ a-z:=(\"'`-]{0,16}\b[0-9a-f]{40}\b",
    "a GitHub or GitLab token": r"gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}",
    "an OpenAI or Anthropic key": r"sk-(ant|proj|svcacct|admin|or)-[\w-]{20,}|sk-[A-Za-z0-9]{32,}",
    "a Google key or token": r"AIza[\w-]{30,}|ya29\.[\w.-]{30,}|GOCSPX-[\w-]{20,}|1//0[\w-]{40,}",
    "an AWS key": r"(AKIA|ASIA)[A-Z0-9]{16}(?![A-Za-z0-9+/])",
    "a Slack token": r"(xox[abeprs]|xapp)-\d[\w-]{10,}",
    "a webhook's address": r"(hooks\.slack\.com/services|discord(app)?\.com/api/webhooks)/\S{30,}",
    "a Telegram token": r"(bot)?\d{8,10}:[\w-]{35}",
    "an API key": r"(gsk|r8|xai|pplx|nvapi)[_-][A-Za-z0-9]{30,}|pypi-AgE[\w-]{30,}",
    "a signed token": r"eyJ[\w-]{10,}\.eyJ[\w-]{10,}\.[\w-]{10,}",
    "a private key": r"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?!(\s|\\n)*(\.\.\.|<))",
    "a signed address": r"((?i:signature)|sig)(=|%3D)(?=[a-zA-Z%+/-]*\d)[A-Za-z0-9%+/~-]{16,}",
}
# What is known by its place, unless it is a placeholder.
PLACES = {
    "a password in an address": r"://[^\s/:@\"']*:(?P<value>[^\s/@\"']+)@",
    "a password": r"(\b(curl|wget)\b.{0,200}? (-u|--user)[ =]?[\"']?[^\s:]+:"
    r"|(?i:auth) ?[=(] ?\(?[\"'][^\"'\n]+[\"'], ?[\"'])(?P<value>[^\s\"']+)",
    "an Authorization header": r"(\bBearer|(?i:authorization)\W{1,6}(Basic|[Tt]oken)) "
    r"(?=[a-z-]*[A-Z0-9])(?P<value>[\w.+/=-]{16,})",
}
# A value for a name: `name = "v"`, `"name": "v"`, `env["NAME"] = "v"`, `getenv("NAME", "v")`,
# `set_name("v")`, and without quotes `NAME=v`, `name: v`, `--name v` and `name is v`.
NAMED = re.compile(
    r"""(?<![\w-])(?P<name>[\w-]{0,60}?(?i:token|key|secret|pass(word|wd|phrase)?|pwd|login))
    (?:
        (?: (\\?["']\]?)?[ ]*(:[ ]*[\w\[\]| ]{1,20})?(:?=|:)\s*\(?\s* | (?<=[A-Z])["'],\s* | \(\s* )
        [rbf]?\\?(?P<quote>"{3}|["'])(?P<quoted>[^\n]{0,2000}?)\\?(?P=quote)
      | [*`]*(?P<sign>[ ]*[=:][ *]*|[ ]is:?[ ]|[ ]+)`?(?P<bare>[^\s"'`,;&()\[\]]++)(?![(\[])
    )""",
    re.VERBOSE,
)
PASSWORD = re.compile(r"(?i)pass(word|wd|phrase)$|^(db|ftp|smtp|mail|email|user)_?(pass|pwd)$")
# Other names, such as `token` and `key`, as often hold a word, so their value must look random.
ONLY_FOR_SECRETS = re.compile(
    r"(?i)secret$|(^|[_-])(api|access|auth|secret|private|bearer|refresh|bot|hf|hub|huggingface|"
    r"kaggle|wandb|github|gh|openai|anthropic|slack|telegram|comet)[_-]?(token|key)$"
)
PLACEHOLDER = re.compile(
    r"(?i:\.\.\.|…|xxx|\*\*\*|^<.*>$|\{.*\}|^%s$|your|(^|[\W_])(here|enter|paste|insert|todo)\b"
    r"|_here$|placeholder|change.?me|replace|redacted|dummy|example$|\.(json|txt|pem|ya?ml|env)$"
    r"|^(my.?)?(pass|password|pwd|secret|token|api.?key|none|null|true|false|str|string)$)"
    r"|^[A-Z]+(_[A-Z]+)+$|^\$\w+$|^(~|\.\.?)?/[a-z._]+/"  # The name of a variable, or a path.
)
# A picture or an archive. Given enough of it, any shape turns up by chance.
BASE64 = re.compile(r"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{1000,}")
JOINED_QUOTES = re.compile(r"(?<=[\w-])[\"'] *\+? *[\"'](?=[\w-])")
ON_A_COMMAND_LINE = re.compile(r"[\s#]*([!%]|export |[A-Z_]+=\S+$)")


def refuse_secrets(text: str, place: str) -> None:
    """`place` says where the text is from, as in "cell 3 of mine.ipynb"."""
    for line, kind in secrets_in(text):
        where = f"line {line} of {place}" if "\n" in text or place.startswith("cell") else place
        raise ParameterError(f"There seems to be {kind} in {where}. {ADVICE}")


def refuse_secret_values(name: str, value: object, place: str) -> None:
    """The same for a value that has a name, and for those inside it."""
    if isinstance(value, dict):
        for key, inner in value.items():
            refuse_secret_values(str(key), inner, place)
    elif isinstance(value, list | tuple):
        for inner in value:
            refuse_secret_values(name, inner, place)
    else:
        refuse_secrets(str(value), place)
        refuse_secrets(f"{name} = {str(value)!r}", place)


def secrets_in(text: str) -> Iterator[tuple[int, str]]:
    """The line and the kind of each secret."""
    text = BASE64.sub("...", text)

    def line_of(match: re.Match[str]) -> int:
        return match.string.count("\n", 0, match.end()) + 1

    joined = JOINED_QUOTES.sub("", text)
    for kind, shape in SHAPES.items():
        for match in re.finditer(rf"(?:(?<![A-Za-z0-9])|(?<=\\n))(?:{shape})", joined):
            if not re.search(r"(?i)x{8}|your[_-]?(\w+[_-])?(token|key|api)", match[0]):
                yield line_of(match), kind
    for kind, pattern in PLACES.items():
        for match in re.finditer(pattern, text):
            if not PLACEHOLDER.search(match["value"]):
                yield line_of(match), kind
    lines, position = text.split("\n"), 0
    while named := NAMED.search(text, position):
        position = named.end("name")  # The value may hold another name, as JSON in quotes does.
        if _is_secret(named, lines[line_of(named) - 1]):
            yield line_of(named), "a password, key or token"


def _is_secret(match: re.Match[str], line: str) -> bool:
    name, value = match["name"], match["quoted"] or (match["bare"] or "").rstrip(".}")
    is_random = _looks_random(value)
    if PLACEHOLDER.search(value) and not (is_random and not re.search(r"[_.]|(?i:x{8})", value)):
        return False
    is_literal = match["quote"] and match.string[match.end("name")] != "("  # It may be a prompt.
    if match["bare"]:  # In Python that is a variable, and in prose the next word.
        is_set = match["sign"].strip() or name.startswith("--") or line.startswith("%env")
        is_no_word = re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[^_.]{7,}", value)
        is_literal = is_set and (ON_A_COMMAND_LINE.match(line) or is_no_word)
    if is_literal and PASSWORD.search(name):
        return len(value) >= 4
    if is_literal and ONLY_FOR_SECRETS.search(name):
        return len(value) >= 8 and " " not in value
    if match["bare"] and "_" in value and match["sign"].strip():
        return False
    if re.search(r"(?i)key$", name) and not ONLY_FOR_SECRETS.search(name):
        # A cache_key is often a checksum, and a key often names a layer or a file.
        is_digest = re.search(r"(?i)cache|hash|sum|public", name)
        return is_random and not is_digest and bool(re.fullmatch(r"[A-Za-z0-9-]{20,}", value))
    return is_random


def _looks_random(value: str) -> bool:
    """Whether it has a long stretch that changes between digits and letters, or between cases."""
    if not re.fullmatch(r"[\w.+/=:-]{12,}", value, re.ASCII) or not re.search("[A-Za-z]", value):
        return False
    if re.fullmatch(r"[0-9a-f-]{32,}", value):
        return True
    return any(
        len(re.findall(r"\d[A-Za-z]|[A-Za-z]\d", part)) >= 3
        or len(re.findall(r"[a-z][A-Z]", part)) > len(part) / 5
        or (len(part) >= 24 and not part.isalpha())
        for part in re.findall(r"[A-Za-z0-9]{12,}", value)
    )
