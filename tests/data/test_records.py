"""Records as people save them, formats that we don't read, and what is kept between runs."""

import csv
import gzip
import io
import json
import os

import pytest

from helpers import TINY_RUN, start_script
from minigpt.data.corpus import prepare
from minigpt.data.sources import Source
from minigpt.data.text import BLOCK, read_text

DOCUMENTS = ['Él dijo: "sí, claro";\ny se fue.', "日本\tand a tab", "long " * 30_000, "007"]
RECORDS = [{"id": index, "body": text} for index, text in enumerate(DOCUMENTS)]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
PDF = b"%PDF-1.4\n%\xe2\xe3\xcf\xd3\n1 0 obj\n<< /Type /Catalog >>\nendobj\n"
RTF = rb"{\rtf1\ansi\deff0 {\fonttbl {\f0 Times;}} Hello, world.\par}"


def table(delimiter=","):
    file = io.StringIO()
    writer = csv.DictWriter(file, ["id", "body"], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(RECORDS)
    return file.getvalue()


SAVED = {
    "a.jsonl": LINES,
    "lines.json": LINES,
    "array.json": json.dumps(RECORDS),
    "array.jsonl": json.dumps(RECORDS, indent=1),
    "indented.JSON": json.dumps(RECORDS, indent=2, ensure_ascii=False),
    "strings.json": json.dumps(DOCUMENTS),
    "a.csv": table(),
    "excel.csv": "\ufeffsep=;\r\nMy table;\r\n\r\n" + table(";").replace("body", " Body ", 1) + ";\r\n",
    "spaced.csv": "id, body\n" + "".join('1, "' + text.replace('"', '""') + '"\n' for text in DOCUMENTS),
    "a.tsv": table("\t"),
}


def documents(path, **options):
    texts = []
    for piece in Source([str(path)], **options):
        if piece.starts_document:
            texts.append("")
        texts[-1] += piece.text
    return texts


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("name", SAVED)
def test_the_same_records_give_the_same_documents_in_every_format(tmp_path, name, suffix):
    content = SAVED[name].encode()
    (path := tmp_path / (name + suffix)).write_bytes(gzip.compress(content) if suffix else content)
    assert documents(path, text_field="body") == documents(tmp_path, text_field="body") == DOCUMENTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.pdf", PDF, "PDF"),
        ("renamed.txt", RTF, "RTF"),
        ("a.pdf.gz", gzip.compress(PDF, mtime=0), "PDF"),
        ("a.docx", b"PK\x03\x04\x14\0", "docx"),
        ("a.csv", b"kind,body\ntext,hello\ntext,again\n", "--text-field.*kind,body"),
        ("wrapped.json", b'{"data": [{"text": "a"}]}', "'data'.*top level"),
        ("config.json", b'{\n"name": "x"\n}', "--text-field.*'name'"),
    ],
)
@pytest.mark.parametrize("encoding", [None, "cp1252"])
def test_markup_is_refused_by_name_and_skipped_in_a_folder(tmp_path, caplog, name, content, message, encoding):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "book.txt").write_text("the only text")
    with pytest.raises(ValueError, match=message):
        documents(tmp_path / name, encoding=encoding)
    assert documents(tmp_path, encoding=encoding) == ["the only text"]
    assert name in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"id,text\n1,fine\n2,one, two\n", "line 3 has 3 cells"),
        ("a.csv", b'id,text\n1,"never closed\n2,two\n', "line 2 is not valid CSV"),
        ("a.json", b'[{"text": "a"},\n{"text": ', "not valid JSON"),
        ("a.json", b'[{"text": "a"}, {"body": "b"}]', "record 2 has no text field"),
        ("a.jsonl", b'{"text": null}', "line 1 has None in its field"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99, mtime=0)[:-9], "damaged gzip"),
        ("a.jsonl", b'{"messages": [{"from": "human", "value": "Hi"}]}', 'message 1 needs a "role"'),
    ],
)
def test_a_damaged_file_is_refused_with_the_place(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        documents(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "codec"),
    [("café!\n", "cp1252"), ("«½» ±±\n", "latin-1"), ("Grüße\n", "cp437"), ("日本語\n", "iso2022_jp")],
)
def test_a_legacy_encoding_is_read_when_named_and_never_guessed(tmp_path, text, codec):
    (path := tmp_path / "a.txt").write_bytes(text.encode(codec))
    assert read_text(path, codec) == text
    if not path.read_bytes().isascii():
        with pytest.raises(ValueError, match="--encoding"):
            read_text(path)


@pytest.mark.parametrize("codec", ["utf-8", "utf-16", "utf-32"])
@pytest.mark.parametrize("shift", range(4))
def test_a_character_may_straddle_the_end_of_a_block(tmp_path, codec, shift):
    text = "a" * shift + "😃" * (BLOCK // 4 + 9) + "\nthe end"
    (path := tmp_path / "a.txt").write_bytes(text.encode(codec))
    assert read_text(path) == text


@pytest.mark.parametrize("pattern", ["*.train", "*.validation", "bpe-*.json", "*.sha256"])
@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 4 * 2], lambda data: bytes(len(data))])
def test_a_damaged_file_in_the_cache_is_made_again(corpus, tmp_path, monkeypatch, pattern, damage):
    def prepared():
        result = prepare(Source([str(corpus)]), vocab_size=300)
        return result.fingerprint, result.train.tolist(), result.validation.tolist()

    monkeypatch.setenv("MINIGPT_CACHE", str(tmp_path))
    first = prepared()
    path = next(tmp_path.rglob(pattern))
    path.write_bytes(damage(path.read_bytes()))
    assert prepared() == first


def test_a_run_that_read_a_table_as_plain_text_still_resumes(cli, tmp_path):
    (path := tmp_path / "a.csv").write_text("id,text\n" + "1,some words\n" * 99)
    run = tmp_path / "run"
    cli("train", "--data", path, "--out", run, *TINY_RUN, "--tokenizer", "char", "--plain-text", "--stop-after", 1)
    settings = json.loads((run / "training.json").read_text())
    del settings["recipe"]["plain_text"]
    (run / "training.json").write_text(json.dumps(settings))
    assert cli("train", "--out", run, "--resume", "--json").json["steps"] == 10


def test_a_run_that_skipped_a_folders_parquet_still_resumes(cli, corpus, tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "a.txt").write_bytes(corpus.read_bytes())
    run = tmp_path / "run"
    cli("train", "--data", data, "--out", run, *TINY_RUN, "--tokenizer", "char", "--stop-after", 1)
    settings = json.loads((run / "training.json").read_text())
    del settings["recipe"]["val_data"]
    (run / "training.json").write_text(json.dumps(settings))
    pytest.importorskip("pandas").DataFrame({"text": ["more"] * 9}).to_parquet(data / "b.parquet")
    assert cli("train", "--out", run, "--resume", "--json").json["steps"] == 10


def test_plain_text_keeps_the_markup_and_skips_gzipped_files(tmp_path):
    (tmp_path / "a.csv").write_text("id,text\n1,one\n")
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress(b"two"))
    assert documents(tmp_path) == ["one", "two"]
    assert documents(tmp_path, plain_text=True) == ["id,text\n1,one\n"]


def test_redirected_output_is_utf_8_in_any_locale():
    program = "from minigpt.cli.parsing import command\nwith command(): print('\\u0435\\u0436')"
    output = start_script("-c", program, env=os.environ | {"PYTHONIOENCODING": "cp1252"}).communicate()[0]
    assert output.strip() == "еж".encode()


CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("length", [3, BLOCK])
@pytest.mark.parametrize(("mark", "way_out"), [(b"", "--encoding"), (b"\xef\xbb\xbf", "restore")])
@pytest.mark.parametrize("ending", [b"", b" and more"])
def test_a_cut_character_is_named_with_its_offset(tmp_path, pack, length, mark, way_out, ending):
    (path := tmp_path / "a.txt").write_bytes(pack(mark + ("é" * length).encode() + b"\xc3" + ending))
    with pytest.raises(ValueError, match=f"not valid UTF-8 at byte offset {len(mark) + 2 * length} .*{way_out}"):
        read_text(path)


def test_messages_in_a_string_are_a_conversation(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": json.dumps(CHAT)}))
    with (tmp_path / "b.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages"], [json.dumps(CHAT)]])
    assert list(Source([str(tmp_path)]).conversations()) == [(CHAT, {})] * 2


def test_the_choice_between_text_and_messages_is_named_once(tmp_path, caplog):
    (tmp_path / "a.json").write_text(json.dumps([{"text": "one", "messages": CHAT}] * 2))
    assert documents(tmp_path) == ["one", "one"]
    assert caplog.text.count("--text-field messages") == 1
    assert list(Source([str(tmp_path)], text_field="messages").conversations()) == [(CHAT, {})] * 2


@pytest.mark.parametrize("texts", [['"Hi," he said', "b"], ['"Open quote', "b", 'He is 6"'], ['"a"', 'a "b"']])
def test_quotation_marks_survive_in_a_tsv_with_or_without_quoting(tmp_path, texts):
    (path := tmp_path / "a.tsv").write_text("id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
    assert documents(path) == texts
    for rows in ([["id", "text"]] + [[1, text] for text in texts], [["text"], ["\n".join(texts)]]):
        with path.open("w", newline="") as file:
            csv.writer(file, delimiter="\t").writerows(rows)
        assert documents(path) == [row[-1] for row in rows[1:]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[{"text": "a"},\n{"text": ', "not valid JSON"),
        ("a.json", '{"text": {"0": "a", "1": "b"}}', 'orient="records"'),
        ("a.jsonl", '{"messages": []}', "empty conversation"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": null}]}', "has null"),
        ("a.csv", "id,text\n1,a\n2\n", "add its 'text' cell"),
    ],
)
def test_a_damaged_file_in_a_folder_is_an_error_that_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    (tmp_path / "book.txt").write_text("some text")
    with pytest.raises(ValueError, match=message):
        documents(tmp_path)
