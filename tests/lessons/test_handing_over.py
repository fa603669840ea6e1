"""The models that lessons 17 and 21 leave, in processes that know nothing of the course."""

import json
import sys

import numpy as np
import pytest
from conftest import run
from lesson_parts import in_one_process

from nbhelpers.tools.lessons import tagged
from scripts.cells import twin_of

pytestmark = pytest.mark.slow
SMOL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
THREE_TURNS = [
    {"role": role, "content": text, "weight": int(role == "assistant")}
    for role, text in [
        *(("user", "Mend this.\n\ndef f():\n    return 12345"), ("assistant", " It's fine.\n")),
        *(("user", "Café (naïve)?"), ("assistant", '{"a": [1, 22]}')),
        *(("user", "Is 7 odd?"), ("assistant", "Yes")),
    ]
]
WITH_KERAS_HUB = """
import os, sys
os.environ["KERAS_BACKEND"] = "jax"
sys.path.insert(0, sys.prefix + "/keras-for-hub")
sys.modules["nbhelpers"] = None
{cells}
folder, conversations, length = json.loads(sys.argv[1])
model = keras_hub.models.CausalLM.from_preset(folder)
ours = [text for text, _ in replies(model, folder, conversations, length)]

chat = Chat(json.loads(Path(folder, "chat.json").read_text()), model.preprocessor.tokenizer)
text = chat.text_of(conversations[0], ask=True).removeprefix("<bos>")
fresh = keras_hub.models.CausalLM.from_preset(folder)
fresh.compile(sampler="greedy")
plain = fresh.generate(text, length, [chat.end_id], strip_prompt=True)
print(json.dumps([ours, plain.replace(chat.end, "").strip()]))
"""
WITH_TRANSFORMERS = """
import json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer

folder, tokenizers, turns, tokens = json.loads(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
seen = {"logits": model(torch.tensor([tokens])).logits[0, -3:].tolist(), "tokens": []}
for tokenizer in map(AutoTokenizer.from_pretrained, tokenizers):
    laid_out = tokenizer.apply_chat_template(turns, return_dict=False) if turns else None
    seen["tokens"].append(laid_out)
    seen["ends"] = [tokenizer.eos_token_id, model.generation_config.eos_token_id]
print(json.dumps(seen))
"""


@pytest.fixture(scope="session")
def transformers(tmp_path_factory):
    """Runs WITH_TRANSFORMERS in an environment of its own, since the course needs no PyTorch."""
    folder = tmp_path_factory.mktemp("transformers")
    packages = "torch==2.13.0", "transformers>=5,<6", "sentencepiece", "protobuf"
    install = folder / "bin" / "python", "-m", "pip", "install", "--quiet", *packages
    for command in ((sys.executable, "-m", "venv", folder), install):
        assert (done := run(*command)).returncode == 0, done.stderr
    return lambda *given: printed(folder / "bin" / "python", WITH_TRANSFORMERS, *given)


def printed(python, script, *given):
    done = run(python, "-c", script, json.dumps(given, default=str))
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def logits_of(tokens):
    inputs = "{'token_ids': np.array([t]), 'padding_mask': np.ones((1, len(t)), bool)}"
    return f"(lambda t: [t, np.asarray(lm({inputs}))[0, -3:]])({tokens})"


@pytest.mark.parametrize("family", ["SmolLM2", "llama", "qwen", "qwen3", "gemma", "gemma3"])
def test_lesson_21s_model_works_elsewhere(family, tiny_presets, transformers, tmp_path):
    pairs = [
        {"prompt": f"Say.\n\nIs {n} odd?", "response": ["No", "Yes"][n % 2]} for n in range(80)
    ]
    (tmp_path / "pairs.json").write_text(json.dumps(pairs))
    parameters = {"pairs_file": "pairs.json", "preset": "quick"}
    if family != "SmolLM2":
        parameters |= {"model_preset": tiny_presets / family, "epochs": 10, "learning_rate": 0.03}
    show = logits_of(f"encode({THREE_TURNS})[0]") + ", chat.end_id, LENGTH + 16"
    show += ", [turns[:-1] for turns in held_out.values()], before['answers'], after['answers']"
    [report] = in_one_process(21, tmp_path, {"parameters": parameters, "show": show})
    (tokens, logits), end, length, questions, untuned, tuned = report
    folder = tmp_path / "outputs" / "21_instruction_tuning"

    cells = [tagged(twin_of(21), tag)[0].source for tag in ("imports", "chat", "answer", "reply")]
    script = WITH_KERAS_HUB.format(cells="\n".join(cells).replace("from nbhelpers", "# "))
    ours, plain = printed(sys.executable, script, folder / "merged", questions, length)
    assert ours == tuned != untuned and plain == tuned[0]

    assert (folder / "hugging_face").exists() == (family != "qwen3")
    if family != "qwen3":
        tokenizers = [SMOL.removeprefix("hf://")] * (family == "SmolLM2") + [
            folder / "hugging_face"
        ]
        theirs = transformers(folder / "hugging_face", tokenizers, THREE_TURNS, tokens)
        assert theirs["tokens"] == [tokens] * len(tokenizers) and theirs["ends"] == [end, end]
        np.testing.assert_allclose(theirs["logits"], logits, atol=1e-3)


@pytest.mark.parametrize("family", ["GPT-2", "gemma"])
def test_lesson_17s_model_works_in_transformers(family, tiny_presets, transformers, tmp_path):
    parameters = {"replicas": 1} | (
        {"model_preset": tiny_presets / family} if family == "gemma" else {}
    )
    show = logits_of("test_rows[0].tolist()") + ", preprocessor.tokenizer.end_token_id"
    [((tokens, logits), end)] = in_one_process(
        17, tmp_path, {"parameters": parameters, "show": show}
    )
    exported = tmp_path / "outputs" / "17_finetune_language_model" / "hugging_face"
    theirs = transformers(exported, [exported], None, tokens)
    assert theirs["ends"] == [end, end]
    np.testing.assert_allclose(theirs["logits"], logits, atol=1e-3)
