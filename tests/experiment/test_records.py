"""A language model's data in JSON Lines, JSON and Parquet, as people save those."""

import copy
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from nni_compress.calibration.own_text import chat_ids
from nni_compress.errors import ConfigError
from nni_compress.experiment.data.records import read_records
from nni_compress.experiment.data.texts import read_windows
from tests.gguf_files.support import tokenizer_of

ASKED, SAID = "Ça va,\u2028naïve 🦙?", "Oui,\nmerci."
CHAT = [{"role": "user", "content": ASKED}, {"role": "assistant", "content": SAID}]
RECORDS = [{"text": ASKED, "id": 1}, {"messages": CHAT}, {"text": SAID}]
LINES = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in RECORDS)
SAVED = {
    "clean": LINES.encode(),
    "crlf": LINES.replace("\n", "\r\n").encode(),
    "cr": LINES.replace("\n", "\r").encode(),
    "no last newline": LINES.rstrip().encode(),
    "blank lines": ("\n \n" + LINES.replace("\n", " \n\t\n\n")).encode(),
    "byte order mark": LINES.encode("utf-8-sig"),
    "joined files": b"".join((line + "\n").encode("utf-8-sig") for line in LINES.split("\n")),
    "utf-16": LINES.encode("utf-16"),
    "utf-16 without a mark": LINES.encode("utf-16-be"),
    "escaped": "\n".join(map(json.dumps, RECORDS)).encode(),
    "indented": "\n".join(json.dumps(each, indent=2) for each in RECORDS).encode(),
    "a list": json.dumps(RECORDS).encode(),
    "an indented list": json.dumps(RECORDS, indent=1).encode(),
    "under a key": json.dumps({"version": 2, "data": RECORDS}).encode(),
    "bare values": json.dumps([ASKED, CHAT, SAID]).encode(),
    "capitals": LINES.replace('"text"', '"Text "').replace('"user"', '"User"').encode(),
    "empty records": (LINES + '{"text": " "}\n{"messages": []}\n[]').encode(),
}


def values_in(path, key=None):
    return [record.value for record in read_records(path, key)]


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("name", ["data.jsonl", "DATA.JSON"])
def test_a_file_gives_the_clean_result_however_it_was_saved(way, name, tmp_path):
    (tmp_path / name).write_bytes(SAVED[way])
    assert values_in(tmp_path / name) == [ASKED, CHAT, SAID]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT, "text": "something else"},
        {"conversations": [{"from": "human", "value": ASKED}, {"from": "gpt", "value": SAID}]},
        {
            "messages": [
                {**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in CHAT
            ]
        },
        {"instruction": ASKED, "input": "", "output": SAID},
        {"prompt": ASKED, "completion": SAID},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        {"question": ASKED, "answer": SAID},
    ],
)
def test_each_form_of_a_chat_in_json_and_in_parquet(record, tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "a.parquet")
    assert values_in(tmp_path / "a.jsonl") == values_in(tmp_path / "a.parquet") == [CHAT]


def test_a_system_prompt_an_input_and_another_key(tmp_path):
    record = {
        "system": "Be brief.",
        "instruction": "Add.",
        "input": "1, 2",
        "output": "3",
        "x": "y",
    }
    (file := tmp_path / "a.jsonl").write_text(json.dumps(record))
    assert [turn["content"] for turn in values_in(file)[0]] == ["Be brief.", "Add.\n\n1, 2", "3"]
    assert values_in(file, "x") == ["y"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"text": "a"}\n\n{"body": "b"}', "line 3: it has 'body', but must have 'text'"),
        (b'{"text": "a"}\r\n{"text": null}', "line 2: 'text' is null"),
        (b'{"text": "a"}\n{"text": 5}', "line 2: 'text' is 5, but must be text"),
        (b'{"text": "a"}\n{"text": "b\n{"text": "c"}', "line 2: this isn't JSON"),
        (b'{"text": "a"\n{"text": "c"}', "line 2: .* in the record from line 1"),
        (b"{'text': 'a'}", "line 1: this isn't JSON"),
        (b'{"text": "a"}\n{"text": "caf\xe9"}', "line 2: this isn't UTF-8"),
        (b'{"text": "\\ud83d"}', "line 1: 'text' has half of a character"),
        (b'[\n{"text": "a"},\n\n{"txt": "b"}\n]', r"line 4 \(record 2\): it has 'txt'"),
        (b'{"messages": [{"role": "user"}]}', "line 1: message 1 is"),
        (b'{"messages": "hello"}', "line 1: its chat is 'hello'"),
        (b"[" * 100_000, "line 1: this JSON can't be read"),
        (b"\n\n", "has no text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_is_named_by_its_file_and_line(data, message, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(data)
    with pytest.raises(ConfigError, match=f"a.jsonl.* {message}"):
        read_records(tmp_path / "a.jsonl")


def test_bad_parquet_is_named_too(tmp_path):
    pq.write_table(pa.table({"text": ["a", None]}), file := tmp_path / "a.parquet")
    with pytest.raises(ConfigError, match="a.parquet, row 2: 'text' is null"):
        read_records(file)
    file.write_bytes(file.read_bytes()[:-20])
    with pytest.raises(ConfigError, match="can't read .*a.parquet' as Parquet"):
        read_records(file)


def test_chats_go_through_the_template_and_texts_are_kept_apart(tmp_path):
    (file := tmp_path / "a.jsonl").write_text(LINES, encoding="utf-8")
    tokenizer = tokenizer_of()
    windows = read_windows(file, tokenizer, 1)
    text = tokenizer.decode(windows(torch.arange(len(windows)))["input_ids"].flatten())
    chat = tokenizer.apply_chat_template(CHAT, tokenize=False)
    assert text == f"{ASKED}<|im_end|>{chat}{SAID}<|im_end|>"


def test_no_more_records_are_tokenised_than_are_needed(tmp_path):
    (file := tmp_path / "a.jsonl").write_text(LINES * 500, encoding="utf-8")
    assert 10 <= len(read_windows(file, tokenizer_of(), 64, enough=10)) <= 11


@pytest.mark.parametrize(
    ("record", "key", "expected"),
    [
        ({"prompt": "Write.", "text": SAID}, None, SAID),
        ({"body": SAID, "entities": [{"text": "Paris"}]}, "body", SAID),
        ({"prompt": ASKED, "chosen": CHAT}, None, CHAT),
    ],
)
def test_a_record_with_several_texts_gives_the_right_one(record, key, expected, tmp_path):
    (file := tmp_path / "a.jsonl").write_text(json.dumps(record))
    assert values_in(file, key) == [expected]


def test_a_template_writes_the_same_date_on_every_day():
    tokenizer = copy.deepcopy(tokenizer_of())
    tokenizer.chat_template = "{{ 'On ' + strftime_now('%Y') }}"
    assert tokenizer.decode(chat_ids(tokenizer, CHAT)) == "On 15 January 2025"
