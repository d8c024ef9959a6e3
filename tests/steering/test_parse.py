"""Every way in which people write the file gives the commands that they meant, or a refusal."""

import codecs
import json
import re
from pathlib import Path

import pytest

from chainer_ext._steering.command import UnreadableError
from chainer_ext._steering.parse import document

RATE = ("adjust_hyperparams", {"hyperparam": {"lr": 0.25}}, None)
STOP = ("stop", None, ("epoch", 12))
LINES = "set lr=0.25\nstop at epoch 12\n"
FULL = json.dumps(
    [
        {
            "name": name,
            "request": {
                "created_at": "2031-03-04T05:06:07.000008",
                "status": "OPEN",
                "body": body,
                "schedule": at and {"key": at[0], "value": at[1]},
            },
            "response": None,
        }
        for name, body, at in (RATE, STOP)
    ],
    indent=4,
)


def parse(content, receivers=()):
    return document.parse(content.encode() if isinstance(content, str) else content, receivers)


def meaning(content, receivers=()):
    commands = parse(content, receivers)
    assert [command.problem for command in commands if command.problem] == []
    return [(command.name, command.body, command.schedule) for command in commands]


@pytest.mark.parametrize("text", [LINES, FULL], ids=["lines", "json"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_any_encoding_and_line_end_reads_the_same(text, line_end, encoding):
    assert meaning(text.replace("\n", line_end).encode(encoding)) == [RATE, STOP]


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + b"set lr=0.25\n" + codecs.BOM_UTF8 + b"stop at epoch 12\r\n\x1a",
        ("# d\xe9j\xe0 vu\n" + LINES).encode("cp1252"),
        ("# 学習率を下げる\n" + LINES).encode("cp932"),
    ],
)
def test_what_windows_tools_write_is_read(content):
    assert meaning(content) == [RATE, STOP]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_japanese_body_keeps_its_text(encoding):
    assert meaning('tell "学習を止める"\n'.encode(encoding)) == [("tell", "学習を止める", None)]


@pytest.mark.parametrize("letters", ["½", "×", "5€", "é", "±1", "\ufffd", "学"])
def test_valid_utf_8_is_read_as_utf_8(letters):
    assert meaning(f"# {letters}\nstop\n") == [("stop", None, None)]
    assert meaning(f'tell "{letters}"\n') == [("tell", letters, None)]


@pytest.mark.parametrize(("letters", "encoding"), [("止める", "cp932"), ("5€", "cp1252")])
def test_a_command_in_another_encoding_fails_alone_and_names_the_cause(letters, encoding):
    tell, stop = parse(f'tell "{letters}"\nstop # {letters}\n'.encode(encoding))
    assert "save it as UTF-8" in tell.problem
    assert (stop.name, stop.problem) == ("stop", None)


def test_json_that_another_encoding_breaks_names_the_cause():
    with pytest.raises(UnreadableError, match=r"line 1.*save it as UTF-8"):
        parse("[{“name”: “stop”}]".encode("cp1252"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", ["set lr=0.25", "\ufeffset lr=0.25\r\n"])
def test_a_line_is_appended_in_the_files_own_encoding(text, encoding):
    data = text.encode(encoding)
    assert meaning(data + document.encode_line("stop at epoch 12", after=data)) == [RATE, STOP]


@pytest.mark.parametrize(
    "text",
    [
        "[/* a */ {name: 'set', body: {hyperparam: {lr: .25,},},}, # b\n"
        " {name: 'stop', schedule: {key: 'epoch', value: 12}}, // c\n]",
        "[{“name”: “set”, “body”: {‘hyperparam’: {„lr“: 0.25}}}, “stop at epoch 12”]",
        '{"name": "set", "body": {"hyperparam": {"lr": 25e-2}}}\n'
        '{"name": "stop", "schedule": {"epoch": 12}}\n',
        '{"NAME": "Adjust_Hyperparams", "Request": {"Body": {"hyperparam": {"lr": 0.25}}}},\n'
        '{"Name": "STOP", "request": {}, "Schedule": {"Key": "Epochs", "VALUE": " 12 "}}',
        "[{'name': 'set', 'body': {'hyperparam': {'lr': 0.25}}, 'response': None}, None]\n"
        "{'name': 'stop', 'schedule': [12.0, 'epoch']}",
        '["set lr=0.25"]stop at epoch 12',
        'set lr=0.25\n[{"name": "stop", "schedule": "epoch:12", "note": "for the night"}]',
        "# first\n\n\t Set  LR=0.25   # why\n  Stop  AT  Epoch  12".replace("LR=", "lr = "),
        '"set lr=0.25" \r\n"stop at epoch 12" \r\n',
        'adjust_hyperparams {"hyperparam": {"lr": 0.25}}\nstop null at epoch 12',
        "set\xa0lr=0.25\nstop\xa0at epoch\xa012",
        "ｓｅｔ　ｌｒ＝０．２５\nｓｔｏｐ　ａｔ　ｅｐｏｃｈ　１２",
        'set lr=0.25\n{"ｎａｍｅ": "stop", "schedule": {"key": "ｅｐｏｃｈ", "value": "１２"}}',
        f"```json\n{FULL}\n```\n",
        f"```\n{LINES}```",
    ],
)
def test_what_is_typed_by_hand_means_what_the_full_form_does(text):
    assert meaning(text) == [RATE, STOP]


@pytest.mark.parametrize("text", ["", " \n", "[]", "null", "[null]", "# nothing yet", "\ufeff"])
def test_a_file_with_no_commands_has_none(text):
    assert parse(text) == []


def test_a_body_keeps_its_text_and_its_letter_case():
    text = 'Tell {"To": "Zoë # at epoch 3", "n": [1, true]} at iteration 7 # later'
    body = {"To": "Zoë # at epoch 3", "n": [1, True]}
    assert meaning(text) == [("Tell", body, ("iteration", 7))]


def test_a_receiver_may_take_the_name_of_a_short_form():
    assert meaning("snapshot\nSet a=1", {"snapshot"})[0] == ("snapshot", None, None)


@pytest.mark.parametrize(
    ("text", "mention"),
    [
        ("stop at epoch", "epoch"),
        ("stop at 3", "unit"),
        ("stop at week 3", "week"),
        ("stop at epcoh 3", "did you mean epoch"),
        ("stop at epoch 2.5", "whole number"),
        ("stop at epoch -1", "whole number"),
        ("stop at iteration 1,000", "1,000"),
        ("stop at iteration 1.000", "1.000"),
        ("stop at iteration 1 000", "1 000"),
        ("stop at iteration 10²", "10²"),
        ("stop at epoch 3 at epoch 4", "epoch 4"),
        ("stop after epoch 3", "after epoch 3"),
        ("stop epoch 3", "at epoch N"),
        ("set", "KEY=VALUE"),
        ("set lr 0.1", "KEY=VALUE"),
        ("set lr=0.1 lr=0.2", "twice"),
        ("until 50", "unit"),
        ('mark {"a": }', "not JSON"),
        ('{"name": "stop", "shedule": {"epoch": 3}}', "did you mean schedule"),
        ('{"name": "stop", "epoch": 3}', "did you mean schedule"),
        ('{"name": "stop", "schedule": {"key": "epoch"}}', "schedule"),
        ('{"name": "stop", "schedule": {"key": "epoch", "value": true}}', "True"),
        ('{"name": "stop", "schedule": "epoch 1", "request": {"schedule": "epoch 2"}}', "twice"),
        ('{"name": "stop", "request": "now"}', "must be an object"),
        ('{"body": 1}', "name"),
        ("[3]", "expected an entry"),
        ('[["stop"]]', "a list"),
        pytest.param("set " + "a=1 " * 3000, "characters long", id="a long line"),
        pytest.param(json.dumps(dict.fromkeys(range(101))), "100 keys", id="many keys"),
    ],
)
def test_an_ambiguous_command_is_never_guessed_at(text, mention):
    (command,) = parse(text)
    assert mention in command.problem


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n {"name": "stop"},\n {"name": "sna', 'line 3, column 11: the " here is never closed'),
        ('[\n {"name": "stop"}\n', "line 2, column 18: the text ends before the closing ]"),
        ('[{"name": "a"}\n {"name": "b"}]', "line 2, column 2: a comma is missing"),
        ('[{"name": "a",\n  "name": "b"}]', "line 2, column 3: the key 'name' is given twice"),
        ('[{"name": "stop"}]\n]', "line 2, column 1: ']' stands outside"),
        ('"name": "stop",\n"schedule": null', "line 1, column 1"),
        ('[{"name": "a"}\nstop\n]', "line 2, column 1: 'stop' stands inside the list"),
        ('[\n set lr=1\n{"name": "a"}]', "line 2, column 2: 'set lr=1' stands inside the list"),
        ('[{name: "a"\n body: 1}]', "line 2, column 2: a comma is missing"),
        ("[{name: stop}]", "line 1, column 9"),
        ("stop\nsnap\x00shot\n", "line 2, column 5: the control character"),
        ("stop\n\x1b[1msnapshot", "line 2, column 1: the control character"),
        ("set lr=0.25\r\n".encode("utf-16") + b"stop at epoch 12\n", "save it as UTF-8"),
        (b"set lr=0.25\n" + "stop at epoch 12\r\n".encode("utf-16-le"), "control character"),
        pytest.param("[" * 65 + "]" * 65, "nested over 64", id="just too deep"),
        pytest.param("[" * 10**6, "nested over 64", id="far too deep"),
        pytest.param("[" + "1," * 2_000_000 + "]", "over 2000000 values", id="data in its place"),
        pytest.param("x\n" * 20_001, "over 20000 commands", id="a log in its place"),
    ],
)
def test_a_broken_file_is_refused_with_its_place(content, message):
    with pytest.raises(UnreadableError, match=re.escape(message)):
        parse(content)


def test_every_cut_of_a_list_is_refused_or_empty():
    for length in range(1, len(FULL)):
        with pytest.raises(UnreadableError):
            parse(FULL[:length])


def test_the_manuals_table_of_lines_is_true():
    page = (Path(__file__).parents[2] / "docs/steering.rst").read_text(encoding="utf-8")
    rows = re.findall(r"\* - ``(.+)``\n +- ``(\{\"name.+)``\n", page)
    assert len(rows) >= 7
    for line, entry in rows:
        assert meaning(line) == meaning(entry)
        assert meaning(line)[0][0] == json.loads(entry)["name"]
