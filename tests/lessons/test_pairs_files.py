"""Lesson 21's files: each form that people have, as they save it, and what is refused."""

import json
import re

import pandas as pd
import pytest
from lesson_parts import cells_before_the_model, in_one_process

import nbhelpers

CLEAN = [('Two lines,\nwith a café; and "quotes"', "007"), ("NA", "null")]
CSV = 'prompt,response\n"Two lines,\nwith a café; and ""quotes""",007\nNA,null\n'
LINES = "".join(json.dumps({"prompt": a, "response": b}) + "\n" for a, b in CLEAN)


def messages(*texts, names=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(names, (roles[n % 2], text), strict=True)) for n, text in enumerate(texts)]


FORMS = {
    "pair": lambda a, b: {"prompt": a, "response": b},
    "completion": lambda a, b: {"prompt": a, "completion": b},
    "alpaca": lambda a, b: {"instruction": a, "input": "", "output": b},
    "openai": lambda a, b: {"messages": messages(a, b)},
    "sharegpt": lambda a, b: {
        "conversations": messages(a, b, names=("from", "value"), roles=("human", "gpt"))
    },
    "own": lambda a, b: {"Question": a, "Answer": b},
}
OWN = {"prompt_column": "Question", "response_column": "answer"}


def write(file, records):
    if file.suffix == ".json":
        file.write_text(json.dumps(records, indent=2))
    elif file.suffix == ".jsonl":
        file.write_text("\n".join(map(json.dumps, records)))
    elif file.suffix == ".parquet":
        pd.DataFrame(records).to_parquet(file)
    else:
        cells = pd.DataFrame(records).map(lambda c: json.dumps(c) if isinstance(c, list) else c)
        cells.to_csv(file, index=False, sep="\t" if file.suffix == ".tsv" else ",")
    return file


@pytest.fixture(scope="module")
def read_pairs():
    return cells_before_the_model(21, "reader", "forms")["read_pairs"]


@pytest.fixture
def read(read_pairs, tmp_path):
    def conversations(name, content, **columns):
        if isinstance(content, list):
            write(tmp_path / name, content)
        else:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        pairs = read_pairs(tmp_path / name, **columns)
        return [[tuple(turn.values()) for turn in turns] for turns in pairs.values()]

    return conversations


def as_turns(pairs):
    return [[("user", a, 0), ("assistant", b, 1)] for a, b in pairs]


@pytest.mark.parametrize("suffix", ["json", "jsonl", "csv", "tsv", "parquet"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_in_every_kind_of_file(form, suffix, read):
    records = [FORMS[form](*pair) for pair in CLEAN]
    assert read(f"a.{suffix}", records, **(OWN if form == "own" else {})) == as_turns(CLEAN)


@pytest.mark.parametrize(
    "change", [str, "\ufeff\n{}\n \n".format, lambda text: text.replace("\n", "\r\n")]
)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", CSV),
        ("a.CSV", CSV.replace(",007", ";007").replace("A,", "A;").replace("t,r", "t; R") + ";\n"),
        ("a.json", LINES),
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(name, text, change, read):
    assert read(name, change(text)) == as_turns(CLEAN)


SYSTEM, HI, HELLO = ("system", "Be brief", 0), ("user", "Hi", 0), ("assistant", "Hello", 1)
UNTAUGHT = ("assistant", "Hello", 0)
CHAT = messages("Hi", "Hello")


@pytest.mark.parametrize(
    ("record", "turns"),
    [
        ({"system": "Be brief", "messages": CHAT}, [SYSTEM, HI, HELLO]),
        ({"system": "Be brief", "prompt": "Hi", "response": "Hello"}, [SYSTEM, HI, HELLO]),
        ({"messages": [{"role": "developer", "content": "Be brief"}, *CHAT]}, [SYSTEM, HI, HELLO]),
        ({"messages": [CHAT[0], CHAT[1] | {"weight": 0}, *CHAT]}, [HI, UNTAUGHT, HI, HELLO]),
        ({"prompt": [*CHAT, CHAT[0]], "completion": CHAT[1:]}, [HI, UNTAUGHT, HI, HELLO]),
        ({"messages": messages([{"type": "text", "text": "Hi"}], "Hello")}, [HI, HELLO]),
        ({"prompt": "Hi", "response": 42}, [HI, ("assistant", "42", 1)]),
        ({"prompt": "Hi", "response": 0}, [HI, ("assistant", "0", 1)]),
        ({"prompt": "Hi", "completion": "    pass"}, [HI, ("assistant", "    pass", 1)]),
        ({"instruction": "Say", "input": 0, "output": "Hello"}, [("user", "Say\n\n0", 0), HELLO]),
        ({"instruction": "Hi", "output": "Hello", "history": [["Hi", "Hello"]]}, [HI, HELLO] * 2),
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_field_is_used(record, turns, name, read, capsys):
    if name == "a.parquet" and isinstance(record.get("messages", CHAT)[0]["content"], list):
        record = {"messages": CHAT}  # A Parquet column cannot hold both lists and texts.
    assert read(name, [record]) == [turns] and not capsys.readouterr().out


@pytest.mark.parametrize(
    ("record", "named"),
    [
        ({"prompt": "Hi", "response": "Hello", "context": "x", "empty": ""}, "['context']"),
        ({"prompt": "Hi", "response": "Hello", "input": "x"}, "['input']"),
        ({"messages": [CHAT[0] | {"name": "x"}, CHAT[1]], "prompt": "x"}, "['name', 'prompt']"),
        ({"messages": [*CHAT, CHAT[0]]}, "['turns after the last response"),
    ],
)
def test_or_else_it_is_named(record, named, read, capsys):
    assert read("a.json", [record]) == [[HI, HELLO]]
    assert f"will not see {named}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.csv", CSV + "\nHello, \n", "line 6, has an empty response"),
        ("a.csv", CSV.replace("response", "answer"), "Set prompt_column and response_column"),
        ("a.csv", CSV + 'a,"b\nc,d\n', "unexpected end of data"),
        ("a.csv", "prompt,response\nHello, you,Hi\na,b", "Expected 2 fields in line 2, saw 3"),
        ("a.csv", "prompt,response,system\na,b\nc,d,e", "line 2 has fewer cells"),
        ("a.csv", "prompt,response,Prompt\na,b,c", "have one name"),
        ("a.tsv", 'prompt\tresponse\n"a\tb\nc\td\n"e\tf\ng\th', "by line 4"),
        ("a.tsv", 'prompt\tresponse\n"a\tb\nc\td\ne"\tf\ng\th', "line 2 opens a quote"),
        ("a.csv", CSV.encode("cp1252"), "is not UTF-8"),
        ("a.csv", CSV.encode("utf-16"), "is not UTF-8"),
        ("a.parquet", CSV, "Cannot read"),
        ("a.jsonl", LINES + '{"prompt": "a",\n', "line 3 is not one whole record"),
        ("a.jsonl", LINES + '{"prompt": "a", "response": NaN}', "line 3, has an empty response"),
        ("a.json", "[1, 2]", "record 1, is not a record"),
        ("a.json", [{"messages": messages("a", roles=["bot"])}], "the role 'bot'"),
        ("a.json", [{"messages": CHAT[:1]}], "needs a response"),
        ("a.json", [{"messages": "Hi"}], "in place of a list"),
        ("a.json", [{"messages": [CHAT[0], CHAT[1] | {"weight": 2}]}], "must be 0 or 1"),
        ("a.json", [{"messages": CHAT, "tools": [{"type": "function"}]}], "calls of tools"),
        ("a.json", [{"messages": messages([{"type": "image_url"}], "a")}], "not text"),
        ("a.json", [{"messages": messages("a", roles=["system"]) + CHAT, "system": "b"}], "two sy"),
    ],
)
def test_any_other_gets_its_cause(name, content, said, read):
    with pytest.raises(nbhelpers.DataError, match=re.escape(said)):
        read(name, content)


def test_bad_records_are_left_out_only_on_request_and_are_counted(read_pairs, tmp_path, capsys):
    file = write(tmp_path / "a.jsonl", [FORMS["alpaca"]("Hi", text) for text in ("a", "", "b")])
    with pytest.raises(nbhelpers.DataError, match=r"1 of 3 cannot be used.*skip_bad_records"):
        read_pairs(file)
    lenient = cells_before_the_model(21, "reader", "forms", skip_bad_records=True)["read_pairs"]
    assert [turns[1]["content"] for turns in lenient(file).values()] == ["a", "b"]
    assert re.search("Left out 1 of 3.*line 2, has an empty response", capsys.readouterr().out)


@pytest.mark.slow
def test_the_lesson_trains_alike_on_a_file_in_each_format(tiny_presets, tmp_path):
    pairs = [(f"Is {n} odd?", ["No", "Yes"][n % 2]) for n in range(80)]
    suffixes, runs = ["csv", "jsonl", "json", "parquet", "json", "tsv"], []
    for form, suffix in zip(FORMS, suffixes, strict=True):
        file = write(tmp_path / f"{form}.{suffix}", [FORMS[form](*pair) for pair in pairs])
        parameters = {"pairs_file": file, "model_preset": tiny_presets / "llama"}
        parameters |= OWN if form == "own" else {}
        show = "step, before['loss'], after['loss']"
        runs.append({"parameters": parameters, "until": "train", "show": show})
    first, *others = in_one_process(21, tmp_path, *runs)
    assert first[0] == 2 * 64 // 8 and first[2] < first[1] and others == [first] * 5
